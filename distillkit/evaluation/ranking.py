"""Ranking a gallery for some queries. Search and evaluation both get their best matches from `rank`.

Only mAP does without it: it needs the place of every positive in the whole gallery, and counts those.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from distillkit.evaluation.neighbours import cosines, nearest

VECTORS_AT_ONCE = 16_384
BACKGROUND_NEIGHBOURS, BACKGROUND_CANDIDATES = 3, 12
SAME_IMAGE_COSINE = 0.95
NO_MATCH = -1


class Gallery(Protocol):
    """The embeddings that are searched, by id."""

    unit: bool  # whether they have unit length

    def candidates(self, queries: np.ndarray, k: int) -> np.ndarray:
        """For each query, ids among which its best k are. `NO_MATCH` fills a short row."""

    def vectors(self, ids: np.ndarray) -> np.ndarray: ...


@dataclass
class ArrayGallery:
    rows: np.ndarray
    unit: bool = True

    def candidates(self, queries: np.ndarray, k: int) -> np.ndarray:
        return nearest(queries, self.rows, k)

    def vectors(self, ids: np.ndarray) -> np.ndarray:
        return self.rows[ids]


class Ranking(NamedTuple):
    """Both are (queries, up to k), the best first."""

    scores: np.ndarray
    ids: np.ndarray


def rank(queries: np.ndarray, gallery: Gallery, k: int, background: np.ndarray | None = None) -> Ranking:
    """The gallery proposes candidates, and their exact vectors give the scores and the order."""
    ids = gallery.candidates(queries, k)
    scores = np.empty(ids.shape, np.float32)
    at_once = max(1, VECTORS_AT_ONCE // ids.shape[1])
    for start in range(0, len(queries), at_once):
        rows = slice(start, start + at_once)
        scores[rows] = _score(queries[rows], ids[rows], gallery, background)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return Ranking(np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1))


def rank_others(queries: np.ndarray, gallery: Gallery, k: int) -> np.ndarray:
    """The best k ids, where query i is the image with the id i and must not find itself."""
    ids = rank(queries, gallery, k + 1).ids
    # A stable sort moves a query's own id to the end of its row, and the last column goes.
    own_last = np.argsort(ids == np.arange(len(ids))[:, None], axis=1, kind="stable")
    return np.take_along_axis(ids, own_last[:, :-1], 1)


def _score(queries: np.ndarray, ids: np.ndarray, gallery: Gallery, background: np.ndarray | None) -> np.ndarray:
    found = ids != NO_MATCH
    if not found.any():
        return np.full(ids.shape, -np.inf)
    # Each vector is fetched once. A gap gets the first of them, and its score is then overwritten.
    distinct = np.unique(ids[found])
    matches = gallery.vectors(distinct)[distinct.searchsorted(ids)]
    scores = np.where(found, _similarity(queries, matches, gallery.unit), -np.inf)
    if background is None:
        return scores
    best = matches[np.arange(len(queries)), scores.argmax(1)]
    return scores - _background_score(queries, best, background, gallery.unit)[:, None]


def _similarity(queries: np.ndarray, others: np.ndarray, unit: bool) -> np.ndarray:
    """For (n, dim) and (n, k, dim): the cosine of unit vectors, otherwise minus the distance."""
    return np.einsum("nd,nkd->nk", queries, others) if unit else -np.linalg.norm(others - queries[:, None], axis=2)


def _background_score(queries: np.ndarray, best: np.ndarray, background: np.ndarray, unit: bool) -> np.ndarray:
    """What each query scores on its nearest unrelated images.

    People index their training images, so the query and its best match never count as unrelated.
    """
    near = background[nearest(queries, background, BACKGROUND_CANDIDATES)]
    unrelated = np.maximum(cosines(queries[:, None], near), cosines(best[:, None], near)) < SAME_IMAGE_COSINE
    counted = unrelated & (unrelated.cumsum(1) <= BACKGROUND_NEIGHBOURS)  # the first few that are unrelated
    return (counted * _similarity(queries, near, unit)).sum(1) / np.maximum(counted.sum(1), 1)
