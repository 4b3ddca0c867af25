"""Copy-detection scores."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from distillkit.errors import DistillkitError

MATCHES = 10


def found_first(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Whether a source of each query scores above all its false matches."""
    return np.where(true, scores, -np.inf).max(1) > np.where(true, -np.inf, scores).max(1)


def true_matches(matches: ArrayLike, sources: Iterable[ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
    """Which matches are true, and how many sources each query has."""
    each = [{number for number in np.ravel(numbers).tolist() if number >= 0} for numbers in sources]
    rows = np.asarray(matches).tolist()
    if len(rows) != len(each):
        raise DistillkitError(f"there are matches for {len(rows)} queries, and sources for {len(each)}")
    true = np.array([[match in own for match in row] for row, own in zip(rows, each)], bool)
    return true, np.array([len(own) for own in each])


def copy_metrics(scores: ArrayLike, matches: ArrayLike, sources: Iterable[ArrayLike]) -> dict[str, float]:
    """Score a search for each query's sources.

    Args:
        scores: (queries, k), of each query's best matches.
        matches: (queries, k), the reference that each score belongs to.
        sources: Each query's true reference, a list of several, or -1 for none.

    Returns:
        `top1`, and over all the pairs pooled, `micro_ap` and `recall_at_p90`; each from 0 to 1.
    """
    scores, (true, counts) = np.asarray(scores, float), true_matches(matches, sources)
    if not counts.any():
        raise DistillkitError("no query has a source")
    pooled = true.ravel()[np.lexsort((true.ravel(), -scores.ravel()))]  # best first, and false first among ties
    hits = pooled.cumsum()
    precision = hits / np.arange(1, len(pooled) + 1)
    return {
        "top1": float(found_first(scores, true)[counts > 0].mean()),
        "micro_ap": float(precision[pooled].sum() / counts.sum()),
        "recall_at_p90": float(hits[precision >= 0.9].max(initial=0) / counts.sum()),
    }
