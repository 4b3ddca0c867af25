"""The module that a user's function returns, made to take any batch of fp32 images."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from distillkit.errors import DistillkitError, first_line
from distillkit.models.spec import Preprocessing
from distillkit.recipe.plugins import import_object

HALF = (torch.float16, torch.bfloat16)


def call_function(reference: str) -> tuple[nn.Module, Preprocessing]:
    made = import_object(reference)()
    is_pair = isinstance(made, tuple) and len(made) == 2
    if not (is_pair and isinstance(made[0], nn.Module | torch.export.ExportedProgram)):
        raise DistillkitError(f'{reference} must return (module, {{"size": ..., "mean": ..., "std": ...}})')
    try:
        preprocessing = Preprocessing.model_validate(made[1])
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
        raise DistillkitError(f"the preprocessing that {reference} returns is wrong: {faults}") from None
    module = made[0] if isinstance(made[0], nn.Module) else made[0].module()
    try:
        _check_storable(module)
    except (RuntimeError, TypeError) as error:
        raise DistillkitError(
            f"the module that {reference} returns cannot be copied and saved ({first_line(error)}); "
            "return it as it was before it was quantised or optimised"
        ) from error
    return _usable(module.cpu(), preprocessing), preprocessing


@torch.no_grad()
def _check_storable(module: nn.Module) -> None:
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor) or value.is_quantized:
            raise TypeError(f"{name} is not a plain tensor")
    if any(constant.is_mkldnn for constant in constants_of(module)):
        raise TypeError("its weights are in oneDNN's layout")


def constants_of(module: nn.Module) -> list[Tensor]:
    """Frozen TorchScript keeps its weights in its graph, where `state_dict` does not see them."""
    frozen: list[Any] = [
        part for part in module.modules() if isinstance(part, torch.jit.ScriptModule) and not part.state_dict()
    ]
    nodes = (node for part in frozen if hasattr(part, "graph") for node in part.graph.findAllNodes("prim::Constant"))
    return [value for node in nodes if isinstance(value := node.output().toIValue(), Tensor)]


@torch.no_grad()
def _usable(module: nn.Module, preprocessing: Preprocessing) -> nn.Module:
    """The first form that runs. If none does, the module itself, whose error the encoder then shows."""
    most = _largest_batch(module)
    if not most and _runs(module, preprocessing):
        return module
    weights = (*module.parameters(), *constants_of(module))
    dtype = next((weight.dtype for weight in weights if weight.dtype in HALF), torch.float32)
    # Half precision is slow on most processors, so it stays only where the module insists on it.
    forms = [(deepcopy(module).float(), torch.float32)] if dtype in HALF else []
    for form, form_dtype in (*forms, (module, dtype)):
        for batch, padded in ((most, False), (_exported_batch(module), True)):
            if _runs(adapted := AdaptedModule(form, form_dtype, batch, padded), preprocessing):
                return adapted
    return module


def _largest_batch(module: nn.Module) -> int | None:
    """Of a graph that was exported for batches up to some size."""
    bounds = [span.upper for span in dict(getattr(module, "range_constraints", ())).values()]
    return min((int(bound) for bound in bounds if bound < 2**31), default=None)


def fixed_batch(module: nn.Module) -> int | None:
    """The number of images that this backbone takes at a time, if it is not free to choose."""
    return module.batch if isinstance(module, AdaptedModule) else None


def _runs(module: nn.Module, preprocessing: Preprocessing) -> bool:
    with suppress(Exception), torch.no_grad():
        batches = (torch.zeros(count, 3, *preprocessing.shape) for count in (1, 3))
        return all(len(module.eval()(x.contiguous(memory_format=torch.channels_last))) == len(x) for x in batches)
    return False


def _exported_batch(module: Any) -> int:
    """A graph keeps the batch size of its example, unless it was told otherwise."""
    with suppress(AttributeError, IndexError, KeyError):
        return int(module.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0])
    return 1


class AdaptedModule(nn.Module):
    """Feeds a module as it was made to be fed: contiguous, in its precision, and if need be in batches of one size."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, batch: int | None, padded: bool) -> None:
        super().__init__()
        self.module, self.dtype, self.batch, self.padded = module, dtype, batch, padded
        with suppress(NotImplementedError):  # an exported graph keeps the mode that it was exported in
            module.eval()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype).contiguous()
        with torch.autocast(images.device.type, enabled=False):
            if not self.batch:
                return self.module(images)
            padding = -len(images) % self.batch if self.padded else 0
            padded = torch.cat([images, images.new_zeros(padding, *images.shape[1:])])
            return torch.cat([self.module(part) for part in padded.split(self.batch)])[: len(images)]
