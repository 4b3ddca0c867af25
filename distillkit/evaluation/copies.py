"""Copy-detection scores."""

import numpy as np
from numpy.typing import ArrayLike

from distillkit.errors import DistillkitError

MATCHES = 10


def found_first(scores: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Whether each query's source scores above all its other matches."""
    return np.where(true, scores, -np.inf).max(1) > np.where(true, -np.inf, scores).max(1)


def copy_metrics(scores: ArrayLike, matches: ArrayLike, sources: ArrayLike) -> dict[str, float]:
    """Score a search for each query's source.

    Args:
        scores: (queries, k), of each query's best matches.
        matches: (queries, k), the reference that each score belongs to.
        sources: Each query's true reference, or -1 for none.

    Returns:
        `top1`, and over all the pairs pooled, `micro_ap` and `recall_at_p90`; each from 0 to 1.
    """
    scores, sources = np.asarray(scores, float), np.asarray(sources)
    has_source = sources >= 0
    if not has_source.any():
        raise DistillkitError("no query has a source")
    true = (np.asarray(matches) == sources[:, None]) & has_source[:, None]
    pooled = true.ravel()[np.lexsort((true.ravel(), -scores.ravel()))]  # best first, and false first among ties
    hits = pooled.cumsum()
    precision = hits / np.arange(1, len(pooled) + 1)
    return {
        "top1": float(found_first(scores, true)[has_source].mean()),
        "micro_ap": float(precision[pooled].sum() / has_source.sum()),
        "recall_at_p90": float(hits[precision >= 0.9].max(initial=0) / has_source.sum()),
    }
