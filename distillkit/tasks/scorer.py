"""Scoring a query model against a gallery model on held-out images."""

from functools import partial

import numpy as np

from distillkit.data.items import Holdout, Item
from distillkit.evaluation.embedder import Embedder
from distillkit.evaluation.neighbours import cosines, nearest
from distillkit.evaluation.ranking import ArrayGallery
from distillkit.models.base import readable_in
from distillkit.models.encoder import Encoder
from distillkit.models.postprocessing import background_of
from distillkit.tasks.base import Embedded, Task

ALIGNED_COSINE = 0.5
AGREEMENT_IMAGES, NEIGHBOURS = 512, 10


class Scorer:
    def __init__(self, task: Task, holdout: Holdout, embedder: Embedder) -> None:
        self.task, self.holdout, self.embedder = task, holdout, embedder
        self.own_gallery: tuple[Encoder, np.ndarray] | None = None  # a user's embeddings, in this model's stead

    def embed(self, query_model: Encoder, gallery_model: Encoder, teacher: Encoder | None = None) -> Embedded:
        holdout, unreadable = self.holdout, self.embedder.unreadable
        gallery = self._embed(gallery_model, holdout.gallery)
        symmetric = holdout.same_images and query_model is gallery_model
        queries = gallery if symmetric else self._embed(query_model, holdout.queries)
        asked = self.task.answerable(holdout, unreadable)
        kept = [row for row, item in enumerate(holdout.gallery) if item.key not in unreadable]
        return Embedded(
            [holdout.queries[row] for row in asked],
            [holdout.gallery[row] for row in kept],
            queries[asked],
            ArrayGallery(gallery[kept], gallery_model.spec.normalize),
            holdout.same_images,
            background_of(query_model.postprocess),
            partial(self.embed, teacher, teacher) if teacher else None,
        )

    def _embed(self, model: Encoder, items: list[Item]) -> np.ndarray:
        if self.own_gallery and model is self.own_gallery[0] and items is self.holdout.gallery:
            return self.own_gallery[1]
        return self.embedder(model, items)

    def headline(self, query_model: Encoder, gallery_model: Encoder, teacher: Encoder | None) -> float:
        return float(self.task.score(self.embed(query_model, gallery_model, teacher))[self.task.headline])

    def agreement(self, student: Encoder, teacher: Encoder, others: np.ndarray) -> float:
        """How high the student ranks the images that the teacher finds nearest, as an mAP. Uses no labels.

        The distance between their embeddings would also fall if the student gave every image the average one.
        `others` are the teacher's embeddings of further images, without which a few would be too easy to rank.
        """
        images = sorted(self.holdout.items, key=lambda item: item.digest or "")[:AGREEMENT_IMAGES]
        found, wanted = (self.embedder(model, images) for model in (student, teacher))
        readable = readable_in(found, wanted)
        found, wanted = found[readable], wanted[readable]
        gallery = np.concatenate([wanted, others[readable_in(others)]])
        k = min(NEIGHBOURS, max(1, len(gallery) // 8))
        is_near = (nearest(found, gallery, len(gallery))[:, :, None] == nearest(wanted, gallery, k)[:, None]).any(2)
        precision = is_near.cumsum(1) / np.arange(1, len(gallery) + 1)
        return float(precision[is_near].mean())

    def lands_in_space(self, student: Encoder, teacher: Encoder) -> bool:
        """Whether the student's embedding of an image is near the teacher's, and finds it. Uses no labels."""
        if student.spec.dim != teacher.spec.dim:
            return False
        found, wanted = (self.embedder(model, self.holdout.gallery) for model in (student, teacher))
        readable = readable_in(found, wanted)
        found, wanted = found[readable], wanted[readable]
        own_is_near = (nearest(found, wanted, max(1, len(found) // 20)) == np.arange(len(found))[:, None]).any(1)
        return bool(cosines(found, wanted).mean() >= ALIGNED_COSINE and own_is_near.mean() >= 0.5)
