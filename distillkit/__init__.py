"""Distil a large image-retrieval model into a cheap query model."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Resolved on first use, because importing torch takes seconds and `--help` and ONNX searches do without it.
_HOMES = {
    "Context": "losses.base",
    "DistillkitError": "errors",
    "Index": "search.index",
    "Loss": "losses.base",
    "Step": "losses.base",
    "check": "experiments.check",
    "compare": "experiments.compare",
    "copy_metrics": "evaluation.copies",
    "embed": "search.embeddings",
    "evaluate": "experiments.evaluate",
    "export": "experiments.export",
    "index": "search.update",
    "load_image": "data.images",
    "load_model": "models.loading",
    "retrieval_metrics": "evaluation.retrieval",
    "run": "experiments.run",
    "tune": "experiments.tune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distillkit' has no attribute {name!r}")
    return getattr(import_module(f"distillkit.{_HOMES[name]}"), name)
