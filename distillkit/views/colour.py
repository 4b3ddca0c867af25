"""Steps that change colours."""

from typing import Annotated, Any

import numpy as np
import torch
from kornia import enhance
from kornia.color import rgb_to_grayscale
from pydantic import Field
from torch import Tensor

from distillkit.views.step import Drawn, Params, Probability, ViewStep, per_view


class Jitter(ViewStep):
    """Brightness, contrast, saturation and hue, in that order."""

    keeps_middle = True  # but for the mean that contrast turns on, which moves a little

    def __init__(
        self,
        brightness: Probability = 0.4,
        contrast: Probability = 0.4,
        saturation: Probability = 0.4,
        hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.factors, self.hue = {"brightness": brightness, "contrast": contrast, "saturation": saturation}, hue

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        factors = {name: rng.uniform(1 - most, 1 + most, len(aspects)) for name, most in self.factors.items()}
        return factors | {"hue": rng.uniform(-self.hue, self.hue, len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        images = enhance.adjust_brightness_accumulative(images, params["brightness"])
        images = enhance.adjust_contrast_with_mean_subtraction(images, params["contrast"])
        images = enhance.adjust_saturation_with_gray_subtraction(images, params["saturation"])
        return shift_hue(images, params["hue"]) if self.hue else images


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """kornia's `adjust_hue` without its gathers, which on a CPU cost more than all the other steps together."""
    red, green, blue = images.split(1, dim=1)
    top = torch.maximum(torch.maximum(red, green), blue)
    low = torch.minimum(torch.minimum(red, green), blue)
    chroma = top - low
    # Sixths of a turn between the hue and red, on green's side or on blue's.
    from_red = (green + blue).sub_(red).sub_(low).add_(chroma).div_(chroma.clamp(min=1e-8))
    hue = from_red.copysign_(green - blue).add_(per_view(turns) * 6)
    from_primary = hue - per_view(torch.arange(0.0, 6, 2, device=images.device)[None])
    from_primary = from_primary.sub_(from_primary.div(6).round_(), alpha=6).abs_()
    return torch.addcmul(top, chroma, from_primary.sub_(1).clamp_(0, 1), value=-1)


class Grey(ViewStep):
    keeps_middle = True

    def render(self, images: Tensor, params: Params) -> Tensor:
        return rgb_to_grayscale(images).expand_as(images)
