"""What every view step is made of."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field
from torch import Tensor

Drawn = dict[str, np.ndarray]
Params = dict[str, Tensor]


def _ordered(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] > span[1]:
        raise ValueError("give the smaller value first")
    return span


Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Shares = Annotated[tuple[Share, Share], AfterValidator(_ordered)]
Span = Annotated[tuple[Positive, Positive], AfterValidator(_ordered)]


class ViewStep(ABC):
    """Lengths are drawn as shares of the image, so that one draw renders alike at every size."""

    # Such a step also gets `partner_pixels`: the same view of the next image in the batch.
    takes_partner: ClassVar[bool] = False
    # Whether editing the middle of a view gives the middle of the edited view. A zoom then renders only that.
    keeps_middle: ClassVar[bool] = False
    # Parameters that steer Python code. They stay on the host, so that reading them never waits for a GPU.
    on_host: ClassVar[tuple[str, ...]] = ()

    def __init__(self, p: Probability = 1.0) -> None:
        self.p = p

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        """Parameters with one row for each view, given each view's source image's width / height."""
        return {}

    @abstractmethod
    def render(self, images: Tensor, params: Params) -> Tensor:
        """(n, 3, size, size) from 0 to 1, to the same."""


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """Antialiased like the evaluation's Pillow resize; kornia's crops and warps are not."""
    if image.dtype == torch.uint8 and image.device.type != "cpu":
        image = image.float()
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def pixel_box(box: list[float], height: int, width: int) -> tuple[slice, slice]:
    """Rows and columns, at least one of each, for (left, top, right, bottom) given as shares."""
    left, top = min(round(box[0] * width), width - 1), min(round(box[1] * height), height - 1)
    return slice(top, max(top + 1, round(box[3] * height))), slice(left, max(left + 1, round(box[2] * width)))


def place_boxes(rng: np.random.Generator, extents: np.ndarray) -> np.ndarray:
    """Boxes of the given (width, height), anywhere inside the unit square."""
    corners = rng.random(extents.shape) * (1 - extents)
    return np.hstack([corners, corners + extents])


def per_view(values: Tensor) -> Tensor:
    """One number or one colour a view, shaped to broadcast over its pixels."""
    return values.view(len(values), -1, 1, 1)
