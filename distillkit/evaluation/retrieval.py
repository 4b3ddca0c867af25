"""Exact full-ranking retrieval metrics, in bounded memory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distillkit.errors import DistillkitError
from distillkit.threads import cpu_count

RECALL_RANKS = (1, 2, 4, 8, 10, 100)
BLOCK_SCORES = 2**26
NAMES = ("map", "map_trapezoid", "map_at_r", "r_precision", *(f"recall_at_{rank}" for rank in RECALL_RANKS))


def retrieval_metrics(
    queries: ArrayLike,
    labels: ArrayLike | Sequence[Any],
    gallery: ArrayLike | None = None,
    gallery_labels: ArrayLike | Sequence[Any] | None = None,
    same_images: bool = False,
) -> dict[str, float]:
    """Score a retrieval by class. It ranks by Euclidean distance, and ties count against the query.

    Args:
        queries: (n, dim) embeddings, as an array or a tensor.
        labels: Each query's class.
        gallery: (m, dim) embeddings. Without them, each query searches all the other queries.
        gallery_labels: Each gallery row's class.
        same_images: Whether gallery row i is query i's own image, which is then left out.

    Returns:
        `map`, `map_trapezoid`, `map_at_r`, `r_precision` and `recall_at_K` from 0 to 1, and the counts `queries` and
        `queries_without_positive`.
    """
    scores = per_query_metrics(queries, labels, gallery, gallery_labels, same_images)
    scored = ~np.isnan(scores[:, 0])
    if not scored.any():
        raise DistillkitError("no query has another image of its class in the gallery")
    counts = {"queries": int(scored.sum()), "queries_without_positive": int((~scored).sum())}
    return dict(zip(NAMES, scores[scored].mean(0).tolist())) | counts


def per_query_metrics(queries: Any, labels: Any, gallery: Any, gallery_labels: Any, same_images: bool) -> np.ndarray:
    """(queries, NAMES); NaN for a query with no positive."""
    if (gallery is None) != (gallery_labels is None):
        raise DistillkitError("give the gallery and its labels together")
    if gallery is None:
        gallery, gallery_labels, same_images = queries, labels, True
    queries, gallery = _as_matrices(queries, gallery)
    labels, gallery_labels = _as_array(labels), _as_array(gallery_labels)
    if labels.shape != (len(queries),) or gallery_labels.shape != (len(gallery),):
        raise DistillkitError("there must be one label for each embedding")
    if same_images and len(queries) != len(gallery):
        raise DistillkitError(f"same_images needs a gallery row for each query, not {len(gallery)} for {len(queries)}")
    classes = np.unique(np.concatenate([labels, gallery_labels]), return_inverse=True)[1]
    order = np.argsort(classes[len(queries) :], kind="stable")  # a class is then a slice of each row of scores
    starts, ends = (
        np.searchsorted(classes[len(queries) :][order], classes[: len(queries)], s) for s in ("left", "right")
    )
    own = np.argsort(order) if same_images else None  # where each query's own row went
    gallery = gallery[order]
    # Nearer in Euclidean distance means a larger q.g - |g|^2 / 2, since |q| is the same for the whole row.
    halves = np.square(gallery).sum(1) / 2
    results = np.empty((len(queries), len(NAMES)))
    block = max(1, min(len(queries), BLOCK_SCORES // len(gallery)))
    buffer, workers = np.empty((block, len(gallery)), np.float32), cpu_count()
    with ThreadPoolExecutor(workers) as pool:
        for first in range(0, len(queries), block):
            rows = slice(first, first + block)
            scores = np.matmul(queries[rows], gallery.T, out=buffer[: len(queries[rows])])
            if np.ptp(halves) > 1e-5 * halves.max():  # equal lengths change no order, but their rounding breaks ties
                scores -= halves
            if own is not None:
                scores[np.arange(len(scores)), own[rows]] = -np.inf
            parts = [slice(part[0], part[-1] + 1) for part in np.array_split(range(len(scores)), workers) if len(part)]
            results[rows] = np.concatenate(list(pool.map(partial(_score, scores, starts[rows], ends[rows]), parts)))
    return results


def _score(scores: np.ndarray, starts: np.ndarray, ends: np.ndarray, part: slice) -> np.ndarray:
    """Ranks come from counting the negatives that reach each positive, so no order of the gallery is built."""
    scores, starts, ends = scores[part], starts[part], ends[part]
    # Move each row's positives, its columns from start to end, into a table that is padded with -inf.
    width = max(1, int((ends - starts).max()))
    columns = starts[:, None] + np.arange(width)
    inside = columns < ends[:, None]
    rows, columns = np.nonzero(inside)[0], columns[inside]
    positives = np.full(inside.shape, -np.inf, np.float32)
    positives[inside], scores[rows, columns] = scores[rows, columns], -np.inf
    positives = -np.sort(-positives)
    real = positives > -np.inf
    counts = real.sum(1)
    # The j-th best positive has the rank j, plus the number of negatives that score at least as much.
    scores.sort()
    beaten = np.array([row.searchsorted(wanted) for row, wanted in zip(scores, positives)])
    found = np.arange(1, width + 1)
    ranks = found + scores.shape[1] - beaten
    precision = real * found / ranks
    before = real * np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1)  # the precision one rank earlier
    within_r = real & (ranks <= counts[:, None])
    # In the order of NAMES.
    sums = precision.sum(1), (precision + before).sum(1) / 2, (precision * within_r).sum(1), within_r.sum(1)
    results = np.column_stack([np.column_stack(sums) / np.maximum(counts, 1)[:, None], ranks[:, :1] <= RECALL_RANKS])
    return np.where(counts[:, None] > 0, results, np.nan)


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, perhaps on a GPU or in bf16
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def _as_matrices(queries: Any, gallery: Any) -> tuple[np.ndarray, np.ndarray]:
    queries, gallery = (np.ascontiguousarray(_as_array(values), np.float32) for values in (queries, gallery))
    for name, values in (("queries", queries), ("gallery", gallery)):
        if values.ndim != 2 or not values.size:
            raise DistillkitError(f"the {name} must be a matrix with a row for each image, not of shape {values.shape}")
        if not np.isfinite(values).all():
            raise DistillkitError(f"the {name} hold non-finite values")
    if queries.shape[1] != gallery.shape[1]:
        raise DistillkitError(f"the queries have dimension {queries.shape[1]} and the gallery {gallery.shape[1]}")
    return queries, gallery
