"""Finding images of the query's class, among classes that training never saw."""

from collections import Counter
from typing import Any

import numpy as np

from distillkit.data.items import Holdout, Item
from distillkit.errors import DistillkitError
from distillkit.evaluation.retrieval import per_query_metrics, retrieval_metrics
from distillkit.recipe.schema import Data
from distillkit.tasks.base import Embedded, Task

MIN_CLASSES_TO_SPLIT, FEW_CLASSES_VAL_FRACTION = 4, 0.3


class Classes(Task):
    name, headline, right_match = "classes", "map", "of the same class"
    per_class = 4
    groups, too_few_hint = "classes", "; if the folders are not classes, set data.labelled=false"
    most_held_out = None

    def group(self, item: Item) -> str | None:
        return item.label

    def default_val_fraction(self, train: list[Item], data: Data) -> float:
        sizes = Counter(item.label for item in train).values()
        are_few = MIN_CLASSES_TO_SPLIT <= len(sizes) < data.val_below_classes
        return FEW_CLASSES_VAL_FRACTION if are_few and min(sizes) > 1 else 0

    def check(self, holdout: Holdout) -> None:
        super().check(holdout)
        sizes = Counter(item.label for item in holdout.gallery)
        if not any(sizes[query.label] > holdout.same_images for query in holdout.queries):
            raise DistillkitError(
                "no held-out query has another image of its class to find; identical files count once"
            )

    def score(self, embedded: Embedded) -> dict[str, Any]:
        return retrieval_metrics(*embedded.with_labels())

    def score_each(self, embedded: Embedded) -> np.ndarray:
        return per_query_metrics(*embedded.with_labels())[:, 0]

    def caption(self, item: Item) -> str:
        return item.label or ""
