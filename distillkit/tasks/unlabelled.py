"""Finding what the teacher finds, where there are no labels to judge by."""

from typing import Any

import numpy as np

from distillkit.console import log
from distillkit.data.items import Holdout
from distillkit.tasks.base import Embedded, Task

TOP = 10


class Unlabelled(Task):
    name, headline, right_match = "unlabelled", f"agreement_at_{TOP}", f"in the teacher's top {TOP}"
    has_labels = False

    def check(self, holdout: Holdout) -> None:
        super().check(holdout)
        warn_if_few(len(holdout.gallery))

    def score(self, embedded: Embedded) -> dict[str, Any]:
        return {self.headline: float(self.score_each(embedded).mean())}

    def score_each(self, embedded: Embedded) -> np.ndarray:
        return overlap(embedded.neighbours(TOP), _teachers_own(embedded).neighbours(TOP))

    def right_matches(self, embedded: Embedded, row: int) -> set[int]:
        return set(_teachers_own(embedded).neighbours_of(row, TOP))


def _teachers_own(embedded: Embedded) -> Embedded:
    assert embedded.by_teacher  # a run without labels has a teacher
    return embedded.by_teacher()


def overlap(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each row, the share of the found ids that are wanted."""
    return (found[:, :, None] == wanted[:, None]).any(2).mean(1)


def warn_if_few(images: int) -> None:
    if images < 5 * TOP:
        log.warning("any top %d covers much of %d images, so the agreement will read high", TOP, images)
