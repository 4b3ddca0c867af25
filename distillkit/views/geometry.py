"""Steps that move pixels."""

from typing import Annotated, Any

import numpy as np
import torch
from kornia.geometry import create_meshgrid, hflip, warp_grid
from pydantic import Field
from torch import Tensor
from torch.nn.functional import grid_sample

from distillkit.views.step import Drawn, Params, Shares, Span, ViewStep, pixel_box, place_boxes, resize

CROP_TRIES = 10


class Crop(ViewStep):
    """A random resized crop, with torchvision's distribution."""

    on_host = ("box",)

    def __init__(self, area: Shares = (0.08, 1.0), ratio: Span = (3 / 4, 4 / 3), **options: Any) -> None:
        super().__init__(**options)
        self.area, self.ratio = area, ratio

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        shape = len(aspects), CROP_TRIES
        area = rng.uniform(*self.area, shape)
        stretch = np.exp(rng.uniform(np.log(self.ratio[0]), np.log(self.ratio[1]), shape)) / aspects[:, None]
        # (views, tries, 2): a width and a height, as shares of the photo's.
        tries = np.sqrt(np.stack([area * stretch, area / stretch], -1))
        allowed = aspects.clip(*self.ratio) / aspects
        largest = np.stack([allowed, 1 / allowed], -1).clip(max=1)  # where no try fits
        tries = np.concatenate([tries, largest[:, None]], 1)
        first_that_fits = (tries <= 1).all(-1).argmax(1)
        return {"box": place_boxes(rng, tries[np.arange(len(tries)), first_that_fits])}

    def render(self, images: Tensor, params: Params) -> Tensor:
        return torch.stack([cut(image, box, images.shape[-1]) for image, box in zip(images, params["box"].tolist())])


def cut(image: Tensor, box: list[float], size: int) -> Tensor:
    rows, columns = pixel_box(box, *image.shape[1:])
    return resize(image[:, rows, columns], size, size)


class Flip(ViewStep):
    p = 0.5
    keeps_middle = True

    def render(self, images: Tensor, params: Params) -> Tensor:
        return hflip(images)


class Turn(ViewStep):
    """One, two or three right angles."""

    keeps_middle = True
    on_host = ("quarters",)

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"quarters": rng.integers(1, 4, len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        return torch.stack([image.rot90(turns, (1, 2)) for image, turns in zip(images, params["quarters"].tolist())])


class Rotate(ViewStep):
    def __init__(self, degrees: Annotated[float, Field(ge=0, le=180)] = 25, **options: Any) -> None:
        super().__init__(**options)
        self.degrees = degrees

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        angle = np.radians(rng.uniform(-self.degrees, self.degrees, len(aspects)))
        # The photo turns, not the square that it was squashed to.
        matrix = np.tile(np.eye(3), (len(aspects), 1, 1))
        matrix[:, 0, 0] = matrix[:, 1, 1] = np.cos(angle)
        matrix[:, 0, 1], matrix[:, 1, 0] = -np.sin(angle) / aspects, np.sin(angle) * aspects
        return {"matrix": matrix}

    def render(self, images: Tensor, params: Params) -> Tensor:
        return warp(images, params["matrix"], images.shape[-1])


class Perspective(ViewStep):
    def __init__(self, strength: Annotated[float, Field(ge=0, le=0.4)] = 0.2, **options: Any) -> None:
        super().__init__(**options)
        self.strength = strength

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {
            "matrix": np.eye(3) + rng.uniform(-self.strength, self.strength, (len(aspects), 3, 3)) * (1 - np.eye(3))
        }

    def render(self, images: Tensor, params: Params) -> Tensor:
        return warp(images, params["matrix"], images.shape[-1])


def warp(images: Tensor, matrices: Tensor, size: int) -> Tensor:
    """Each matrix maps a point of the result to its source, both from -1 to 1. Outside the source is zero."""
    centres = create_meshgrid(size, size, device=images.device) * (1 - 1 / size)
    return grid_sample(images, warp_grid(centres, matrices), align_corners=False)
