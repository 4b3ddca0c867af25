"""The pixels of a run's images. A camera's photo takes longer to decode than to train on, so the cache keeps them."""

import os
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import PIL
from PIL import Image

from distillkit import __version__
from distillkit.cache import Cache
from distillkit.data.images import decoded_size, load_with_digest
from distillkit.data.items import Item
from distillkit.errors import UnreadableImage
from distillkit.files import digest

LARGE_FILE_BYTES = 500_000  # from here on, decoding takes several times as long as reading the pixels back
CACHE_SHARE = 0.3  # for each size; a larger set would flush the cache before any image came round again


def load_item(item: Item, at_least: int) -> Image.Image:
    """Refuses an image that has changed since it was inspected, whose results would be stored under the old digest."""
    image, content = load_with_digest(item, at_least)
    if content != item.digest:
        raise UnreadableImage(item.key, "it changed during the run")
    return image


def load_reduced(item: Item, at_least: int) -> Image.Image:
    """In any format, shrunk by the largest whole factor that leaves both sides that long."""
    image = load_item(item, at_least)
    return image.reduce(factor) if (factor := min(image.size) // at_least) > 1 else image


class Decoder:
    """Gives the pixels of the uncached functions, for a data set of `images` images."""

    def __init__(self, cache: Cache, images: int) -> None:
        self.cache, self.images = cache, images

    def load(self, item: Item, at_least: int) -> Image.Image:
        """As `load_item`. Nearby sizes decode alike, and share an entry."""

        def variant() -> object:
            return decoded_size(item.key, at_least) if item.is_file else ("whole", at_least)

        return self._fetch(load_item, item, at_least, variant)

    def load_reduced(self, item: Item, at_least: int) -> Image.Image:
        return self._fetch(load_reduced, item, at_least, lambda: at_least)

    def _fetch(
        self, load: Callable[[Item, int], Image.Image], item: Item, at_least: int, variant: Callable[[], object]
    ) -> Image.Image:
        key = None
        with suppress(Exception):  # loading then says what is wrong with the file
            if (os.path.getsize(item.key) if item.is_file else item.length) >= LARGE_FILE_BYTES:
                key = digest("pixels", __version__, PIL.__version__, item.digest, variant())
        if key and (found := self.cache.read(key)):
            return Image.fromarray(found[0])
        image = load(item, at_least)
        if key and self.images * 3 * image.width * image.height <= CACHE_SHARE * self.cache.capacity:
            self.cache.write(key, np.asarray(image), 0)
        return image
