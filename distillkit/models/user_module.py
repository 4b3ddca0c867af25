"""The module that a user's function returns, made to take any batch of fp32 images."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from distillkit.errors import DistillkitError
from distillkit.models.spec import Preprocessing
from distillkit.recipe.plugins import import_object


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
    return _usable(module.cpu(), preprocessing), preprocessing


def _usable(module: nn.Module, preprocessing: Preprocessing) -> nn.Module:
    """The first form that runs. If none does, the module itself, whose error the encoder then shows."""
    if _runs(module, preprocessing):
        return module
    dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
    # Half precision is slow on most processors, so it stays only where the module insists on it.
    forms = (
        [(module, dtype)] if dtype == torch.float32 else [(deepcopy(module).float(), torch.float32), (module, dtype)]
    )
    for form, form_dtype in forms:
        for batch in (None, _exported_batch(module)):
            if _runs(adapted := AdaptedModule(form, form_dtype, batch), preprocessing):
                return adapted
    return module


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

    def __init__(self, module: nn.Module, dtype: torch.dtype, batch: int | None) -> None:
        super().__init__()
        self.module, self.dtype, self.batch = module, dtype, batch
        with suppress(NotImplementedError):  # an exported graph keeps the mode that it was exported in
            module.eval()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype).contiguous()
        with torch.autocast(images.device.type, enabled=False):
            if not self.batch:
                return self.module(images)
            padded = torch.cat([images, images.new_zeros(-len(images) % self.batch, *images.shape[1:])])
            return torch.cat([self.module(part) for part in padded.split(self.batch)])[: len(images)]
