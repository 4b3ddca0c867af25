"""What a model offers, whichever runtime is behind it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from distillkit.console import progress
from distillkit.data.images import ImageLike, load_image
from distillkit.data.source import ImageSource
from distillkit.errors import DistillkitError, UnreadableImage
from distillkit.models.spec import ModelSpec
from distillkit.threads import map_ahead

CPU_BATCH_PIXELS = 8 * 224 * 224  # more would push a layer's maps out of the processor's cache


def cpu_batch(size: int) -> int:
    return max(1, CPU_BATCH_PIXELS // size**2)


def readable_in(*embeddings: np.ndarray) -> np.ndarray:
    """Which rows have an embedding in all of these results of `embed_readable`."""
    return ~np.isnan(sum(rows[:, 0] for rows in embeddings))


def one_or_many(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    return [images] if isinstance(images, str | bytes | os.PathLike | Image.Image | ImageSource) else list(images)


class Model(ABC):
    """A trained model, from `load_model`."""

    spec: ModelSpec
    batch: int
    background: np.ndarray | None  # embeddings of training images, for score normalisation

    @property
    def detects_copies(self) -> bool:
        """Before model format 6, only a background told."""
        return self.background is not None if self.spec.detects_copies is None else self.spec.detects_copies

    @abstractmethod
    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(n, size, size, 3) uint8 -> (n, dim) float32."""

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> np.ndarray:
        """Paths, PIL images or the bytes of image files, to a float32 array (n, dim). An unreadable one raises."""

        def refuse(_: int, error: UnreadableImage) -> None:
            raise error

        return self.embed_readable(one_or_many(images), refuse)

    def embed_readable(
        self,
        images: Sequence[Any],
        skip: Callable[[int, UnreadableImage], None],
        load: Callable[[Any, int], Image.Image] = load_image,
        workers: int | None = None,
    ) -> np.ndarray:
        """An unreadable image is reported to `skip`, and its row is NaN."""
        embeddings = np.full((len(images), self.spec.dim), np.nan, np.float32)
        prepare = partial(self._prepare, load)
        if len(images) == 1:  # a lone query gains nothing from threads
            workers = 0
        waiting: dict[int, np.ndarray] = {}
        with progress("embedding", len(images), shown=len(images) > self.batch) as advance:
            for row, pixels in enumerate(map_ahead(prepare, images, workers, 2 * self.batch)):
                if isinstance(pixels, UnreadableImage):
                    skip(row, pixels)
                else:
                    waiting[row] = pixels
                if waiting and (len(waiting) == self.batch or row == len(images) - 1):
                    embeddings[list(waiting)] = self._embed_checked(list(waiting.values()))
                    advance(len(waiting))
                    waiting.clear()
        return embeddings

    def embed_decoded(self, images: Sequence[Image.Image]) -> np.ndarray:
        """A few RGB images, in one call."""
        return self._embed_checked([self.spec.preprocessing.pixels(image) for image in images])

    def _embed_checked(self, pixels: list[np.ndarray]) -> np.ndarray:
        embeddings = self.embed_pixels(np.stack(pixels))
        if not np.isfinite(embeddings).all():
            raise DistillkitError(f"{self.spec.backbone} gives non-finite embeddings; its weights are bad")
        return embeddings

    def _prepare(self, load: Callable[[Any, int], Image.Image], image: Any) -> np.ndarray | UnreadableImage:
        try:
            return self.spec.preprocessing.pixels(load(image, self.spec.preprocessing.decode_size))
        except UnreadableImage as error:
            return error
