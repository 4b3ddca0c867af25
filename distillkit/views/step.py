"""What every view step is made of."""

from collections.abc import Sequence
from typing import Annotated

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


class ViewStep:
    """An augmentation. Subclass it and write `render`, and `draw` if it is random.

    Draw lengths as shares of the image, so that one draw renders alike at every size.
    """

    p: float = 1.0  # the share of the views that it applies to; a recipe may set it for any step
    # Such a step also gets `partner_pixels`: the same view of the next image in the batch.
    takes_partner = False
    # Whether editing the middle of a view gives the middle of the edited view. A zoom then renders only that.
    keeps_middle = False
    # Whether it works in pixels. Views are then rendered at the largest model's size, and shrunk for the other.
    in_pixels = False
    # Parameters that steer Python code. They stay on the host, so that reading them never waits for a GPU.
    on_host: tuple[str, ...] = ()

    def __init__(self, p: Probability | None = None) -> None:
        self.p = self.p if p is None else p

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        """Random parameters, from `rng` alone, with a row for each view. `aspects` are the photos' width / height."""
        return {}

    def render(self, images: Tensor, params: Params) -> Tensor:
        """(views, 3, size, size) from 0 to 1, to the same. `params` has these views' rows of the draw."""
        return images


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """Antialiased like the evaluation's Pillow resize; kornia's crops and warps are not."""
    if image.dtype == torch.uint8 and image.device.type != "cpu":
        image = image.float()
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def resize_views(views: Tensor, shape: Sequence[int]) -> Tensor:
    """As `resize`, for a batch. Views that have that shape already come back as they are."""
    return views if views.shape[2:] == shape else F.interpolate(views, shape, mode="bilinear", antialias=True)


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
