"""Telling a difference between recipes from the noise between seeds."""

from collections.abc import Mapping

import numpy as np
from scipy.stats import t as student_t

CONFIDENCE = 0.95
BySeed = Mapping[int, float]


def paired_difference(scores: BySeed, baseline: BySeed) -> dict[str, float | None] | None:
    """The mean over shared seeds, with Student's interval if there are two or more."""
    differences = np.array([scores[seed] - baseline[seed] for seed in scores if seed in baseline])
    if not (count := len(differences)):
        return None
    mean = float(differences.mean())
    if count == 1:
        return {"mean": mean, "low": None, "high": None}
    margin = float(student_t.ppf((1 + CONFIDENCE) / 2, count - 1) * differences.std(ddof=1) / count**0.5)
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def beats(scores: BySeed, other: BySeed) -> bool:
    difference = paired_difference(scores, other)
    return bool(difference and (difference["low"] or 0) > 0)


def winner(rows: Mapping[str, BySeed]) -> str | None:
    """The row that beats each of the others beyond the noise."""
    for name, scores in rows.items() if len(rows) > 1 else ():
        if all(beats(scores, rows[other]) for other in rows if other != name):
            return name
    return None
