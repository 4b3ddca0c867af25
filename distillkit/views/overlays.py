"""Steps that put one picture on another."""

import string
from functools import cache
from typing import Any

import numpy as np
import torch
from kornia.geometry import create_meshgrid
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from distillkit.views.geometry import warp
from distillkit.views.step import Drawn, Params, Positive, Shares, ViewStep, per_view, pixel_box, place_boxes, resize

ALPHABET = string.ascii_letters + string.digits + "@#!?." + " " * 8
GLYPH_WIDTH, GLYPH_HEIGHT, LETTERS = 14, 24, 14


class Mixup(ViewStep):
    keeps_middle = True
    takes_partner = True

    def __init__(self, alpha: Positive = 0.2, **options: Any) -> None:
        super().__init__(**options)
        self.alpha = alpha

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"lambda": rng.beta(self.alpha, self.alpha, len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        return torch.lerp(params["partner_pixels"], images, per_view(params["lambda"]))


class Pad(ViewStep):
    """Shrinks the image onto a plain colour."""

    on_host = ("box",)

    def __init__(self, scale: Shares = (0.6, 0.95), **options: Any) -> None:
        super().__init__(**options)
        self.scale = scale

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        extents = rng.uniform(*self.scale, (len(aspects), 1)) * rng.uniform(0.85, 1.15, (len(aspects), 2))
        return {"box": place_boxes(rng, extents.clip(max=1)), "colour": rng.random((len(aspects), 3))}

    def backgrounds(self, images: Tensor, params: Params) -> Tensor:
        return per_view(params["colour"]).expand_as(images)

    def render(self, images: Tensor, params: Params) -> Tensor:
        results = self.backgrounds(images, params).clone(memory_format=torch.contiguous_format)
        for result, image, box in zip(results, images, params["box"].tolist()):
            rows, columns = pixel_box(box, *image.shape[1:])
            result[:, rows, columns] = resize(image, rows.stop - rows.start, columns.stop - columns.start)
        return results


class Paste(Pad):
    """Shrinks the image onto the next one in the batch."""

    takes_partner = True

    def __init__(self, scale: Shares = (0.45, 0.85), **options: Any) -> None:
        super().__init__(scale, **options)

    def backgrounds(self, images: Tensor, params: Params) -> Tensor:
        return params["partner_pixels"]


class Shape(ViewStep):
    """Covers a part of the image with a coloured rectangle or ellipse."""

    def __init__(self, scale: Shares = (0.1, 0.45), **options: Any) -> None:
        super().__init__(**options)
        self.scale = scale

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        count = len(aspects)
        box = place_boxes(rng, rng.uniform(*self.scale, (count, 2)))
        return {"box": box, "round": rng.random(count) < 0.5} | _draw_paint(rng, count)

    def render(self, images: Tensor, params: Params) -> Tensor:
        start, end = params["box"][:, None, None].split(2, -1)
        offsets = (create_meshgrid(images.shape[2], images.shape[3], device=images.device) + 1 - start - end) / (
            end - start
        )
        reach = torch.where(params["round"][:, None, None], offsets.norm(dim=-1), offsets.abs().amax(-1))
        return _paint(images, (reach < 1)[:, None], params)


class Text(ViewStep):
    """Writes a line of random letters."""

    def __init__(self, height: Shares = (0.08, 0.25), **options: Any) -> None:
        super().__init__(**options)
        self.height = height

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        count = len(aspects)
        extents = rng.uniform(*self.height, (count, 1)) * (LETTERS * GLYPH_WIDTH / GLYPH_HEIGHT, 1)
        matrix = np.tile(np.eye(3), (count, 1, 1))
        matrix[:, (0, 1), (0, 1)] = 1 / extents
        matrix[:, :2, 2] = rng.uniform(-1, 1, (count, 2)) * (0.4, 0.85) / extents
        return {"letters": rng.integers(len(ALPHABET), size=(count, LETTERS)), "matrix": matrix} | _draw_paint(
            rng, count
        )

    def render(self, images: Tensor, params: Params) -> Tensor:
        lines = _glyphs(images.device)[params["letters"]].transpose(1, 2).flatten(2)
        return _paint(images, warp(lines[:, None], params["matrix"], images.shape[-1]), params)


def _draw_paint(rng: np.random.Generator, count: int) -> Drawn:
    return {"colour": rng.beta(0.4, 0.4, (count, 3)), "opacity": rng.uniform(0.6, 1.4, count).clip(max=1)}


def _paint(images: Tensor, mask: Tensor, params: Params) -> Tensor:
    return torch.lerp(images, per_view(params["colour"]), mask * per_view(params["opacity"]))


@cache
def _glyphs(device: torch.device) -> Tensor:
    font, glyphs = ImageFont.load_default(20), []
    for letter in ALPHABET:
        glyph = Image.new("L", (GLYPH_WIDTH, GLYPH_HEIGHT))
        centre = GLYPH_WIDTH / 2, GLYPH_HEIGHT / 2
        ImageDraw.Draw(glyph).text(centre, letter, 255, font, anchor="mm", stroke_width=0.5)
        glyphs.append(np.asarray(glyph))
    return torch.from_numpy(np.stack(glyphs)).to(device) / 255
