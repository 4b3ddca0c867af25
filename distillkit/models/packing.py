"""Convolutions that keep their weights in oneDNN's layout, for inference on the CPU.

torch converts the weights in every call, which for one small image takes longer than the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn


class PackedConv(nn.Conv2d):
    _packed: tuple[torch.Size, Tensor] | None = None  # the best layout depends on the images' shape
    _works = True  # the operators are private to torch, so any release may rename them or change their arguments

    def forward(self, input: Tensor) -> Tensor:
        if self._works and input.dtype == torch.float32:  # it is not, under a caller's autocast
            try:
                return self._packed_forward(input)
            except (AttributeError, RuntimeError, TypeError):
                self._works = False
        return super().forward(input)

    def _packed_forward(self, input: Tensor) -> Tensor:
        geometry = self.padding, self.stride, self.dilation, self.groups
        # torch.compile emits these two operators for a frozen convolution, but takes seconds to start.
        if not (packed := self._packed) or packed[0] != input.shape[1:]:
            weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, input.shape)
            packed = self._packed = input.shape[1:], weight
        return torch.ops.mkldnn._convolution_pointwise(input, packed[1], self.bias, *geometry, "none", [], "")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # it can be neither pickled nor copied


def pack_convolutions(frozen: nn.Module) -> None:
    """The weights must not change afterwards."""
    for layer in frozen.modules() if torch.backends.mkldnn.is_available() else ():
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            layer.__class__ = PackedConv
