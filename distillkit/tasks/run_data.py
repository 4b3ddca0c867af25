"""A run's images, with the means to embed them and to score on them."""

from functools import cached_property
from heapq import nsmallest

import numpy as np

from distillkit.data.items import Holdout
from distillkit.evaluation.embedder import Embedder
from distillkit.evaluation.own_gallery import OwnGallery
from distillkit.models.compute import Compute
from distillkit.models.encoder import Encoder
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.schema import Data
from distillkit.tasks.scorer import Scorer
from distillkit.tasks.splits import Splits


class RunData:
    def __init__(self, settings: Data, splits: Splits, compute: Compute, embedder: type[Embedder] = Embedder) -> None:
        self.settings, self.splits, self.task, self.compute = settings, splits, splits.task, compute
        self.embedder = embedder(compute, len(splits.items), splits.unreadable)
        self.own_gallery: np.ndarray | None = None

    def sample(self, count: int) -> list[int]:
        """Training images. Digests are as good as random and do not depend on the seed, so seeds share embeddings."""
        train = self.splits.train
        rows = range(len(train))
        return list(rows) if len(train) <= count else nsmallest(count, rows, key=lambda row: train[row].digest)

    def embed_sample(self, encoder: Encoder, count: int) -> np.ndarray:
        """The row of an image that has become unreadable is NaN."""
        return self.embedder(encoder, [self.splits.train[row] for row in self.sample(count)])

    def load_own_gallery(self, teacher: Encoder | None) -> None:
        """Read and verify the user's own teacher embeddings of the gallery images, if the recipe names any."""
        if teacher and (file := self.settings.gallery_embeddings):
            gallery = OwnGallery.read(file)
            self.own_gallery = gallery.rows_for([item.key for item in self.test.holdout.gallery])
            gallery.verify(TorchModel(teacher))

    @cached_property
    def test(self) -> Scorer:
        return self._scorer(self.splits.test)

    @cached_property
    def val(self) -> Scorer | None:
        return self._scorer(self.splits.val) if self.splits.val else None

    def _scorer(self, holdout: Holdout) -> Scorer:
        cache, workers = self.compute.cache.root, self.compute.runtime.workers
        return Scorer(self.task, self.task.with_queries(holdout, self.settings, cache, workers), self.embedder)
