"""Distil a large image-retrieval model into a cheap query model."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.6.0"

if TYPE_CHECKING:
    from distillkit.data.images import load_image
    from distillkit.errors import DistillkitError
    from distillkit.evaluation.copies import copy_metrics
    from distillkit.evaluation.retrieval import retrieval_metrics
    from distillkit.experiments.check import check
    from distillkit.experiments.compare import compare
    from distillkit.experiments.evaluate import evaluate
    from distillkit.experiments.export import export
    from distillkit.experiments.pick import pick
    from distillkit.experiments.run import run
    from distillkit.experiments.tune import tune
    from distillkit.losses.base import Context, Loss, Step
    from distillkit.models.base import Model
    from distillkit.models.loading import load_model
    from distillkit.models.pooling import Features, Pooling
    from distillkit.models.postprocessing import PostProcessor, TrainingFeatures
    from distillkit.search.embeddings import embed
    from distillkit.search.index import Index
    from distillkit.search.update import index
    from distillkit.training.callbacks.base import Callback
    from distillkit.training.loop import PhaseLoop
    from distillkit.views.step import ViewStep
else:
    # Resolved on first use, because importing torch takes seconds and `--help` and ONNX searches do without it.
    _HOMES = {
        "data.images": ["load_image"],
        "errors": ["DistillkitError"],
        "evaluation.copies": ["copy_metrics"],
        "evaluation.retrieval": ["retrieval_metrics"],
        **{f"experiments.{name}": [name] for name in ("check", "compare", "evaluate", "export", "pick", "run", "tune")},
        "losses.base": ["Context", "Loss", "Step"],
        "models.base": ["Model"],
        "models.loading": ["load_model"],
        "models.pooling": ["Features", "Pooling"],
        "models.postprocessing": ["PostProcessor", "TrainingFeatures"],
        "search.embeddings": ["embed"],
        "search.index": ["Index"],
        "search.update": ["index"],
        "training.callbacks.base": ["Callback"],
        "training.loop": ["PhaseLoop"],
        "views.step": ["ViewStep"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"distillkit.{module}"), name)
        raise AttributeError(f"module 'distillkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "Callback", "Context", "DistillkitError", "Features", "Index", "Loss", "Model", "PhaseLoop", "Pooling",
    "PostProcessor", "Step", "TrainingFeatures", "ViewStep", "check", "compare", "copy_metrics", "embed", "evaluate",
    "export", "index", "load_image", "load_model", "pick", "retrieval_metrics", "run", "tune",
]  # fmt: skip
