"""Finding a backbone's weights in a checkpoint, however the tool that trained it nested and named them."""

import builtins
import inspect
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from distillkit.console import log
from distillkit.errors import DistillkitError, some

Weights = dict[str, Tensor]
PREFERRED = ("state_dict_ema", "model_ema", "state_dict", "model")  # as timm chooses among a checkpoint's entries
TIMM_ADAPTERS = (
    "checkpoint_filter_fn",
    "checkpoint_filter_fn_classifier",
    "_filter_fn",
    "_filter_torchvision_pretrained",
)
USUAL_EXTRAS = (
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
HARMLESS = ("numpy.", "torch.", "functools.", "datetime.", "collections.")  # whose functions stand among settings
MAX_DEPTH = 4


class _Candidate(NamedTuple):
    nesting: tuple[str, ...]
    prefix: str
    weights: Weights
    unused: list[str]  # the keys beside it, without that prefix

    def __str__(self) -> str:
        return "".join(f"[{key!r}]" for key in self.nesting) + (f" {self.prefix}*" if self.prefix else "")


def load_weights_file(module: nn.Module, path: Path) -> None:
    """Under one nesting and key prefix, every key must match, but for the classifier that an encoder does without."""
    own = module.state_dict()
    candidates = [
        candidate._replace(weights=_adapted(candidate.weights, module, own))
        for nesting, weights in _state_dicts(_read(path), ())
        for candidate in _by_prefix(nesting, weights, len(own))
    ]
    if not candidates:
        raise DistillkitError(f"{path} is neither safetensors nor a torch file of plain tensors")
    fitting = [candidate for candidate in candidates if not _faults(own, candidate.weights)]
    if not fitting:
        nearest = max(candidates, key=lambda candidate: len(own.keys() & candidate.weights.keys()))
        load_exactly(module, nearest.weights, path)
    preferred = ([candidate for candidate in fitting if candidate.nesting == (key,)] for key in PREFERRED)
    chosen, *others = next(filter(None, preferred), fitting)
    if any(not _equal(chosen.weights, other.weights) for other in others):
        raise DistillkitError(
            f"{path} holds several networks that fit: {some([chosen, *others])}. Save the one that you want by itself"
        )
    if chosen.unused and not others:
        log.warning("only the keys %s* of %s are used, not: %s", chosen.prefix, path, some(chosen.unused))
    load_exactly(module, chosen.weights, path)


def load_exactly(module: nn.Module, weights: Weights, source: object) -> None:
    own = module.state_dict()
    if faults := _faults(own, weights):
        raise DistillkitError(f"the keys in {source} do not match the network ({faults})")
    module.load_state_dict(own | weights)


def _faults(own: Weights, weights: Weights) -> str:
    faults = {
        "missing": [key for key in own if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [key for key in own if key in weights and weights[key].shape != own[key].shape],
    }
    return "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in faults.items() if keys)


def _equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


class _Ignored:
    """Stands in for a value such as a NumPy score, so that unpickling builds none."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _AsMapping:
    """Stands in for any other class, such as a training tool's settings, so that none of its code runs."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _AsList:
    def __new__(cls, *_: object) -> Any:
        return []


def _read(path: Path) -> object:
    refused: list[str] = []
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        with path.open("rb") as file:
            names = set(USUAL_EXTRAS)
            if zipfile.is_zipfile(path):
                names.update(torch.serialization.get_unsafe_globals_in_checkpoint(file))
                file.seek(0)
            refused = sorted(name for name in names if not _stand_in(name))
            stand_ins: list[Any] = [(_stand_in(name), name) for name in names if name not in refused]
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = f": loading it would call {some(refused)}" if refused else ""
        raise DistillkitError(f"{path} is neither safetensors nor a torch file of plain tensors{cause}") from error


def _stand_in(name: str) -> type | None:
    """None for any other function: a file that calls one is a program, not weights."""
    module, _, last = name.rpartition(".")
    if name == "collections.deque":
        return _AsList
    if name == "collections.defaultdict" or (last[:1].isupper() and not name.startswith("numpy.")):
        return _AsMapping
    is_type = module == "builtins" and isinstance(getattr(builtins, last, None), type)
    return _Ignored if is_type or name.startswith(HARMLESS) else None


def _state_dicts(stored: object, nesting: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Weights]]:
    if not isinstance(stored, Mapping) or len(nesting) > MAX_DEPTH:
        return
    tensors = {key: value for key, value in stored.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if tensors:
        yield nesting, tensors
    for key, value in stored.items():
        if isinstance(key, str):  # an optimiser's state goes by numbers
            yield from _state_dicts(value, (*nesting, key))


def _by_prefix(nesting: tuple[str, ...], weights: Weights, wanted: int) -> Iterator[_Candidate]:
    """All the keys, then those under each prefix that has enough of them to be the backbone."""
    paths = [key.split(".")[:-1] for key in weights]
    counts = Counter(tuple(path[:depth]) for path in paths for depth in range(1, min(len(path), MAX_DEPTH) + 1))
    for prefix in ("", *(".".join(parts) + "." for parts, count in counts.items() if count >= wanted / 2)):
        inside = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        yield _Candidate(nesting, prefix, inside, [key for key in weights if not key.startswith(prefix)])


def _adapted(weights: Weights, module: nn.Module, own: Weights) -> Weights:
    """Without the classifier; and if need be, converted by timm from the form that the model's authors publish."""
    config = getattr(module, "pretrained_cfg", {})
    classifier = config.get("classifier") or ()
    names = [classifier] if isinstance(classifier, str) else list(classifier)
    # Some heads have a norm too, and go as a whole.
    parents = (name.rpartition(".")[0] for name in names if "." in name)
    names += [parent for parent in parents if not any(key.startswith(f"{parent}.") for key in own)]
    heads = tuple(f"{name}." for name in names)

    def headless(weights: Weights) -> Weights:
        return {key: value for key, value in weights.items() if not key.startswith(heads)}

    if _faults(own, headless(weights)) and timm.is_model(config.get("architecture", "")):
        family = inspect.getmodule(timm.models.model_entrypoint(config["architecture"]))
        for adapt in (getattr(family, name) for name in TIMM_ADAPTERS if hasattr(family, name)):
            with suppress(Exception):  # it assumes the authors' keys
                arguments = (dict(weights), module)[: len(inspect.signature(adapt).parameters)]
                if not _faults(own, converted := headless(adapt(*arguments))):
                    return converted
    return headless(weights)
