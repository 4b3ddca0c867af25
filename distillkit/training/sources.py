"""The decoded images that views are cut from."""

import os
from contextlib import suppress

import PIL
import torch
from torch import Tensor

from distillkit import __version__
from distillkit.cache import Cache
from distillkit.data.items import Item
from distillkit.files import digest
from distillkit.views.render import load_source

LARGE_FILE_BYTES = 500_000  # from here on, decoding a file takes several times as long as reading its pixels back
CACHE_SHARE = 0.5  # a larger set would flush the cache before any image came round again


def cached_source(item: Item, size: int, cache: Cache, images: int) -> Tensor:
    """A camera's photo takes longer to decode than to train on, so it is decoded once, if `images` like it fit."""
    key = None
    with suppress(OSError):  # decoding says what is wrong with the file
        if os.path.getsize(item.path) >= LARGE_FILE_BYTES:
            key = digest("source", __version__, PIL.__version__, item.digest, size)
    if key and (found := cache.read(key)):
        return torch.from_numpy(found[0]).permute(2, 0, 1)
    source = load_source(item, size)
    if key and images * source.nbytes <= CACHE_SHARE * cache.capacity:
        cache.write(key, source.permute(1, 2, 0).numpy(), 0)
    return source
