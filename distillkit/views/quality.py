"""Steps that degrade an image, as sharing it does."""

from typing import Annotated, Any

import numpy as np
import torch
from kornia.enhance import jpeg_codec_differentiable
from kornia.filters import gaussian_blur2d
from pydantic import Field
from torch import Tensor

from distillkit.views.step import Drawn, Params, Shares, ViewStep, per_view, resize

Quality = Annotated[int, Field(ge=1, le=100)]


class Blur(ViewStep):
    def __init__(self, sigma: Shares = (0.002, 0.015), **options: Any) -> None:
        super().__init__(**options)
        self.sigma = sigma

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"sigma": rng.uniform(*self.sigma, len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        size = images.shape[-1]
        radius = min(size - 1, int(3 * self.sigma[1] * size) + 1)
        return gaussian_blur2d(images, 2 * radius + 1, (params["sigma"] * size)[:, None].expand(-1, 2))


class Noise(ViewStep):
    on_host = ("seed",)

    def __init__(self, std: Shares = (0.01, 0.08), **options: Any) -> None:
        super().__init__(**options)
        self.std = std

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"std": rng.uniform(*self.std, len(aspects)), "seed": rng.integers(2**31, size=len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        noise, generator = torch.empty_like(images), torch.Generator(images.device)
        for field, seed in zip(noise, params["seed"].tolist()):
            field.normal_(generator=generator.manual_seed(seed))
        return torch.addcmul(images, noise, per_view(params["std"])).clamp_(0, 1)


class Jpeg(ViewStep):
    on_host = ("quality",)

    def __init__(self, quality: tuple[Quality, Quality] = (15, 90), **options: Any) -> None:
        super().__init__(**options)
        self.quality = min(quality), max(quality)

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"quality": rng.uniform(*self.quality, len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        return jpeg_codec_differentiable(images, params["quality"]).clamp_(0, 1)


class Rescale(ViewStep):
    """Shrinks the image and enlarges it again."""

    on_host = ("scale",)

    def __init__(self, scale: Shares = (0.25, 0.75), **options: Any) -> None:
        super().__init__(**options)
        self.scale = scale

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"scale": rng.uniform(*self.scale, len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        size = images.shape[-1]
        sides = [max(1, round(scale * size)) for scale in params["scale"].tolist()]
        return torch.stack([resize(resize(image, side, side), size, size) for image, side in zip(images, sides)])
