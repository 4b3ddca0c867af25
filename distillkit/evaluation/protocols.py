"""Scoring a query model against a gallery model, as each kind of data asks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distillkit.cache import folder_for_images
from distillkit.data.items import Holdout, Item
from distillkit.evaluation.copies import MATCHES, copy_metrics, found_first
from distillkit.evaluation.edited import with_edited_queries
from distillkit.evaluation.embedder import Embedder
from distillkit.evaluation.neighbours import best_matches, cosines, nearest
from distillkit.evaluation.retrieval import retrieval_metrics
from distillkit.models.base import readable_in
from distillkit.models.encoder import Encoder

HEADLINES = {"classes": "map", "copies": "micro_ap", "unlabelled": "agreement_at_10"}
AGREEMENT_RANK = 10
ALIGNED_COSINE = 0.5


@dataclass
class Embedded:
    """The readable queries and gallery images of a holdout, and their embeddings."""

    query_items: list[Item]
    gallery_items: list[Item]
    queries: np.ndarray
    gallery: np.ndarray
    same_images: bool
    unit: bool
    background: np.ndarray | None

    def neighbours(self, k: int) -> np.ndarray:
        return nearest(self.queries, self.gallery, k, self.same_images)

    def neighbours_of(self, row: int, k: int) -> list[int]:
        places = best_matches(self.queries[[row]], self.gallery, MATCHES + 1, self.unit, self.background)[1][0]
        return [place for place in places.tolist() if not (self.same_images and place == row)][:k]

    def with_labels(self) -> tuple[np.ndarray, list[Any], np.ndarray, list[Any], bool]:
        labels, gallery_labels = ([item.label for item in items] for items in (self.query_items, self.gallery_items))
        return self.queries, labels, self.gallery, gallery_labels, self.same_images


class Scorer:
    def __init__(self, holdout: Holdout, embedder: Embedder, split_seed: int) -> None:
        if holdout.kind == "copies" and not holdout.queries:
            folder = folder_for_images(embedder.cache.root, "edited")
            holdout = with_edited_queries(holdout, split_seed, folder, embedder.workers)
        self.holdout, self.embedder = holdout, embedder
        self.headline = HEADLINES[holdout.kind]
        self.own_gallery: tuple[Encoder, np.ndarray] | None = None  # a user's embeddings, in this model's stead

    def embed(self, query_model: Encoder, gallery_model: Encoder) -> Embedded:
        holdout = self.holdout
        gallery = self._embed(gallery_model, holdout.gallery)
        symmetric = holdout.same_images and query_model is gallery_model
        queries = gallery if symmetric else self._embed(query_model, holdout.queries)
        unreadable = self.embedder.dataset.unreadable
        lost_sources = {item.label for item in holdout.gallery if item.path in unreadable and holdout.kind == "copies"}
        asked = [
            row for row, q in enumerate(holdout.queries) if q.path not in unreadable and q.label not in lost_sources
        ]
        kept = [row for row, item in enumerate(holdout.gallery) if item.path not in unreadable]
        return Embedded(
            [holdout.queries[row] for row in asked],
            [holdout.gallery[row] for row in kept],
            queries[asked],
            gallery[kept],
            holdout.same_images,
            gallery_model.spec.normalize,
            query_model.background_rows(),
        )

    def _embed(self, model: Encoder, items: list[Item]) -> np.ndarray:
        if self.own_gallery and model is self.own_gallery[0] and items is self.holdout.gallery:
            return self.own_gallery[1]
        return self.embedder(model, items)

    def score(self, query_model: Encoder, gallery_model: Encoder, teacher: Encoder | None) -> dict[str, Any]:
        return self.score_embedded(self.embed(query_model, gallery_model), teacher)

    def score_embedded(self, embedded: Embedded, teacher: Encoder | None) -> dict[str, Any]:
        if self.holdout.kind == "classes":
            return retrieval_metrics(*embedded.with_labels())
        if self.holdout.kind == "copies":
            return score_copies(embedded)
        assert teacher
        return {self.headline: float(agreement(embedded, self.embed(teacher, teacher)).mean())}

    def lands_in_space(self, student: Encoder, teacher: Encoder) -> bool:
        """Whether the student's embedding of an image is near the teacher's, and finds it. Uses no labels."""
        if student.spec.dim != teacher.spec.dim:
            return False
        found, wanted = (self.embedder(model, self.holdout.gallery) for model in (student, teacher))
        readable = readable_in(found, wanted)
        found, wanted = found[readable], wanted[readable]
        own_is_near = (nearest(found, wanted, max(1, len(found) // 20)) == np.arange(len(found))[:, None]).any(1)
        return bool(cosines(found, wanted).mean() >= ALIGNED_COSINE and own_is_near.mean() >= 0.5)


def agreement(embedded: Embedded, teacher: Embedded) -> np.ndarray:
    """For each query, the share of the teacher's own top 10 that is in its top 10."""
    return overlap(embedded.neighbours(AGREEMENT_RANK), teacher.neighbours(AGREEMENT_RANK))


def overlap(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return (found[:, :, None] == wanted[:, None]).any(2).mean(1)


def score_copies(embedded: Embedded) -> dict[str, Any]:
    scores, matches = best_matches(embedded.queries, embedded.gallery, MATCHES, embedded.unit, embedded.background)
    rows = {item.label: row for row, item in enumerate(embedded.gallery_items)}
    sources = np.array([rows.get(query.label, -1) for query in embedded.query_items])
    metrics: dict[str, Any] = copy_metrics(scores, matches, sources)
    by_edit: dict[str, list[bool]] = {}
    for query, found in zip(embedded.query_items, found_first(scores, matches == sources[:, None])):
        for edit in query.edits if query.label else ():
            by_edit.setdefault(edit, []).append(found)
    if by_edit:
        metrics["top1_by_edit"] = {edit: float(np.mean(by_edit[edit])) for edit in sorted(by_edit)}
    return metrics | {"queries": len(sources), "queries_without_source": int((sources < 0).sum())}
