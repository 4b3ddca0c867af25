"""What poolings and post-processors share: they are plugins that are saved with a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from distillkit.errors import DistillkitError
from distillkit.models.spec import PartSpec
from distillkit.recipe.loaded_code import loaded_digest
from distillkit.recipe.plugins import find_trusted, source_digest, without_folder
from distillkit.recipe.registry import Registry
from distillkit.recipe.schema import Options

P = TypeVar("P", bound=nn.Module)


def build_part(registry: Registry[P], name: str, entry: Options, key: str) -> tuple[P, PartSpec]:
    """The part, and what a saved model needs to make it again."""
    part = registry.build(name, entry, key).eval()
    cls, options = type(part), registry.options_of(entry)
    if names := [known for known, built_in in registry.built_in.items() if built_in is cls]:
        return part, PartSpec(type=names[0], options=options)
    reference = without_folder(entry.get("type", name))
    return part, PartSpec(type=reference, options=options, code_digest=source_digest(cls) or loaded_digest(cls))


def rebuild_part(registry: Registry[P], spec: PartSpec, trusted: Sequence[str], source: object) -> P:
    name = find_trusted(spec.type, trusted, source) if ":" in spec.type else spec.type
    return registry.build(name, spec.options, f"{source}: {spec.type}").eval()


def is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-3 * expected.norm())


@torch.no_grad()
def check_per_image(function: Callable[[Tensor], Tensor], batch: Tensor, name: str) -> None:
    if not is_close(function(batch[:1].clone()), function(batch.clone())[:1]):
        raise DistillkitError(
            f"{name} gives an image another result when it is alone, so a query would not match its gallery. "
            "It must use no chance, and nothing from the rest of the batch"
        )


def keep_tensors(part: nn.Module) -> None:
    """Its plain tensors become buffers, and so are saved and follow the model to its device."""
    for module in part.modules():
        for name in [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            module.register_buffer(name, vars(module).pop(name).detach())


def make_room(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give a module the buffers that this state has. A queue grows, and a fitted tensor starts, after set-up."""
    for key in state:
        parent, _, name = key.rpartition(".")
        with suppress(AttributeError):  # loading then names the key
            owner = module.get_submodule(parent)
            buffer, saved = owner._buffers.get(name), state[key]
            fits = buffer is not None and (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype)
            if not fits and name not in owner._parameters and isinstance(saved, Tensor):
                vars(owner).pop(name, None)
                owner._buffers[name] = torch.empty_like(saved)
