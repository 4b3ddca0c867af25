"""A timm backbone's four stages, and its weight matrices."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from distillkit.errors import DistillkitError

STAGES = 4


def stage_indices(backbone: Any) -> list[int]:
    """The last four resolutions; where the resolution never changes, as in a ViT, four equal parts."""
    reductions = [level["reduction"] for level in backbone.feature_info]
    if len(set(reductions)) == 1:
        return [len(reductions) * (part + 1) // STAGES - 1 for part in range(STAGES)]
    return list(range(len(reductions)))[-STAGES:]


def matrices(layers: Any) -> list[Tensor]:
    """The weights of the convolutions and the linear layers among these."""
    return [layer.weight for layer in layers if isinstance(layer, nn.Conv2d | nn.Linear)]


def matrices_of_stages(backbone: Any, stages: Sequence[int]) -> list[Tensor]:
    if not stages:
        return []
    # A stage ends with the last layer within the module that gives its features, which may be only a norm.
    layers, ends = {f"{name}.": layer for name, layer in backbone.named_modules()}, [0]
    for module in (backbone.feature_info[index]["module"] for index in stage_indices(backbone)):
        within = [place for place, name in enumerate(layers, 1) if name.startswith(f"{module}.")]
        if not within:
            raise DistillkitError("freeze_stages: timm does not say where this backbone's stages end")
        ends.append(max(within))
    return matrices(layer for stage in stages for layer in list(layers.values())[ends[stage - 1] : ends[stage]])
