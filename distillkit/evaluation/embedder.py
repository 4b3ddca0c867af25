"""A run's exact embeddings of its images: shared between processes, and cached by content."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np
import PIL
import timm
import torch

from distillkit import __version__
from distillkit.cache import Cache
from distillkit.data.decoded import Decoder
from distillkit.data.inspection import note_unreadable, refuse_many
from distillkit.data.items import Dataset, Item
from distillkit.distributed import World
from distillkit.files import digest
from distillkit.models.encoder import Encoder
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.loaded_code import loaded_digest


def model_key(encoder: Encoder) -> str:
    """All that an encoder's outputs depend on besides the image, the code that runs it included."""
    versions = __version__, torch.__version__, timm.__version__, PIL.__version__
    code = None if encoder.spec.architecture else loaded_digest(*(type(module) for module in encoder.modules()))
    return digest(versions, code, encoder.device.type, encoder.fingerprint(), encoder.spec.preprocessing.model_dump())


class Embedder:
    def __init__(self, dataset: Dataset, world: World, cache: Cache, decoder: Decoder, workers: int | None) -> None:
        self.dataset, self.world, self.cache, self.workers = dataset, world, cache, workers
        self.decoder = decoder
        self.saved_seconds = 0.0  # what the cached work had cost
        self._seen: set[str] = set()

    def __call__(self, encoder: Encoder, items: Sequence[Item], stages: bool = False) -> np.ndarray:
        """The row of a file that has become unreadable is NaN."""
        part = self.world.shard(len(items))
        own, failures = items[part.start : part.stop], {}
        key = digest("embeddings", model_key(encoder), stages, [item.digest for item in own])
        if found := self.cache.read(key):
            rows, seconds = found
            self.saved_seconds += 0 if key in self._seen else seconds
        else:
            started = perf_counter()
            model = TorchModel(encoder, stages)
            rows = model.embed_readable(
                own, lambda row, error: failures.update({own[row].path: error.reason}), self.decoder.load, self.workers
            )
            if not failures:
                self.cache.write(key, rows, perf_counter() - started)
        self._seen.add(key)
        self.leave_out(failures)
        return np.concatenate(self.world.all_gather_object(rows)) if self.world.size > 1 else rows

    def leave_out(self, failures: dict[str, str]) -> set[str]:
        """Record the files that failed on any process, and return their paths."""
        failures = {path: reason for found in self.world.all_gather_object(failures) for path, reason in found.items()}
        for path in sorted(failures.keys() - self.dataset.unreadable.keys()):
            note_unreadable(path, failures[path], self.dataset.unreadable)
            refuse_many(self.dataset.unreadable, self.dataset.size)
        return set(failures)
