"""Poolings: from a backbone's feature maps to one vector an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from distillkit.recipe.registry import Registry


@dataclass
class Features:
    """What a backbone made of some images."""

    output: Tensor  # as the backbone gives it
    stages: Sequence[Tensor]  # four maps, where they were asked for
    timm_model: Any  # None for a user's own module
    aspect: float  # the images' height / width

    @property
    def channel_axis(self) -> int:
        is_last = self.output.ndim == 3 or getattr(self.timm_model, "output_fmt", "") == "NHWC"
        return self.output.ndim - 1 if is_last else 1

    @property
    def last(self) -> Tensor:
        """(images, channels, height, width), unless the backbone gives vectors."""
        if self.output.ndim != 3:
            # Even a move to the same place would enter the ONNX graph, and change how it is quantised.
            return self.output if self.channel_axis == 1 else self.output.movedim(self.channel_axis, 1)
        patches = self.output[:, getattr(self.timm_model, "num_prefix_tokens", 0) :].transpose(1, 2)
        # A transformer lists its patches row by row. Where no grid of the image's shape holds them, they stay a column.
        count = patches.shape[2]
        rows = round((count * self.aspect) ** 0.5)
        return patches.unflatten(2, (rows if count % rows == 0 else count, -1))

    @property
    def native(self) -> Tensor:
        """(images, channels), pooled as the backbone's authors do."""
        pooled = (self.timm_model.forward_head(self.output) if self.timm_model else self.output).float()
        return pooled if pooled.ndim == 2 else pooled.mean((2, 3))


class Pooling(nn.Module):
    """Subclass it and write `forward`. Its parameters learn with the network, and its tensors are saved with it."""

    needs_stages = False  # true fills `Features.stages` for `read`

    def setup(self, channels: int) -> None:
        """Build the layers that depend on the map's number of channels."""

    def forward(self, maps: Tensor) -> Tensor:
        """(images, channels, height, width) in fp32, to (images, any width)."""
        return maps.mean((2, 3))

    def read(self, features: Features) -> Tensor:
        """Override it to pool more than the last map."""
        return self.pool_map(features.last)

    def pool_map(self, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, enabled=False):
            return maps.float() if maps.ndim == 2 else self(maps.float())


class Average(Pooling):
    """The mean over the map."""


class Max(Pooling):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3))


class GeM(Pooling):
    """The generalised mean (Radenovic et al.), whose exponent learns."""

    def __init__(self, p: PositiveFloat = 3.0) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.tensor(float(p)))

    def forward(self, maps: Tensor) -> Tensor:
        return maps.clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p)


class Native(Pooling):
    def read(self, features: Features) -> Tensor:
        return features.native


class MultiStage(Pooling):
    """Earlier stages beside the last, each at unit length. They are averaged, or `shared` the last one's pooling."""

    needs_stages = True

    def __init__(self, last: Pooling, stages: Sequence[int], shared: bool) -> None:
        super().__init__()
        self.last, self.stages, self.average = last, stages, None if shared else Average()

    def read(self, features: Features) -> Tensor:
        earlier = [(self.average or self.last).pool_map(features.stages[stage - 1]) for stage in self.stages]
        return torch.cat([F.normalize(part) for part in (*earlier, self.last.read(features))], 1)


BUILT_IN: dict[str, type[Pooling]] = {"gem": GeM, "avg": Average, "max": Max, "native": Native}
POOLINGS = Registry(Pooling, "pooling", "distillkit.poolings", BUILT_IN, ("forward", "read"))
