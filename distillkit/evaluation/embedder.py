"""A run's exact embeddings of its images: shared between processes, and cached by content."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np
import PIL
import timm
import torch

from distillkit import __version__
from distillkit.data.decoded import Decoder
from distillkit.data.inspection import note_unreadable, refuse_many
from distillkit.data.items import Item
from distillkit.files import digest
from distillkit.models.compute import Compute
from distillkit.models.encoder import Encoder
from distillkit.models.saved import probe
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.loaded_code import loaded_digest


def model_key(encoder: Encoder) -> str:
    """All that an encoder's outputs depend on besides the image, the code that runs it included."""
    versions = __version__, torch.__version__, timm.__version__, PIL.__version__
    code = loaded_digest(*dict.fromkeys(map(type, encoder.modules())))
    # A plugin's output for a fixed input also shows an edit to any code that it calls.
    probed = probe(encoder).tolist() if encoder.spec.users_parts else None
    return digest(
        versions, code, probed, encoder.device.type, encoder.fingerprint(), encoder.spec.preprocessing.model_dump()
    )


class Embedder:
    """For a data set of `images` images. Those that fail are added to `unreadable`."""

    def __init__(self, compute: Compute, images: int, unreadable: dict[str, str]) -> None:
        self.compute, self.images, self.unreadable = compute, images, unreadable
        self.decoder = Decoder(compute.cache, images)
        self._seen: set[str] = set()

    def __call__(self, encoder: Encoder, items: Sequence[Item], stages: bool = False) -> np.ndarray:
        """The row of an image that has become unreadable is NaN."""
        compute, shard = self.compute, self.compute.world.shard(len(items))
        own, failures = items[shard.start : shard.stop], {}
        key = digest("embeddings", model_key(encoder), stages, [item.digest for item in own])
        if found := compute.cache.read(key):
            rows, seconds = found
            compute.cached_seconds += 0 if key in self._seen else seconds
        else:
            started = perf_counter()
            rows = TorchModel(encoder, stages).embed_readable(
                own,
                lambda row, error: failures.update({own[row].key: error.reason}),
                self.decoder.load,
                compute.runtime.workers,
            )
            if not failures:
                compute.cache.write(key, rows, perf_counter() - started)
        self._seen.add(key)
        self.leave_out(failures)
        return np.concatenate(compute.world.all_gather_object(rows)) if compute.world.size > 1 else rows

    def leave_out(self, failures: dict[str, str]) -> set[str]:
        """Record the images that failed on any rank, and return their keys."""
        everyone = self.compute.world.all_gather_object(failures)
        failures = {key: reason for found in everyone for key, reason in found.items()}
        for key in sorted(failures.keys() - self.unreadable.keys()):
            note_unreadable(key, failures[key], self.unreadable)
            refuse_many(self.unreadable, self.images)
        return set(failures)
