"""What the tasks share, and where they may differ."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.console import log
from distillkit.data.items import Holdout, Item
from distillkit.errors import DistillkitError, some
from distillkit.evaluation.ranking import ArrayGallery, Ranking, rank, rank_others
from distillkit.recipe.schema import Data


@dataclass
class Embedded:
    """The readable queries and gallery images of a holdout, and their embeddings."""

    query_items: list[Item]
    gallery_items: list[Item]
    queries: np.ndarray
    gallery: ArrayGallery
    same_images: bool = False
    background: np.ndarray | None = None
    by_teacher: Callable[[], "Embedded"] | None = None  # gives the same images, all embedded by the teacher

    def ranking(self, k: int) -> Ranking:
        return rank(self.queries, self.gallery, k, self.background)

    def neighbours(self, k: int) -> np.ndarray:
        """Gallery rows, without a query's own image."""
        return rank_others(self.queries, self.gallery, k) if self.same_images else self.ranking(k).ids

    def neighbours_of(self, row: int, k: int) -> list[int]:
        places = rank(self.queries[[row]], self.gallery, k + 1).ids[0]
        return [place for place in places.tolist() if not (self.same_images and place == row)][:k]

    def with_labels(self) -> tuple[np.ndarray, list[str], np.ndarray, list[str], bool]:
        labels, gallery_labels = ([i.label or "" for i in items] for items in (self.query_items, self.gallery_items))
        return self.queries, labels, self.gallery.rows, gallery_labels, self.same_images


class Task(ABC):
    name: str
    headline: str  # the metric that models are judged by
    right_match: str  # completes "A right match is"
    has_labels = True
    per_class = 1  # images of each class in a batch, where a loss needs labels
    whole_images = False  # models see the whole image, squashed
    asymmetric = True  # a student is meant to search its teacher's gallery
    verifies = False  # its models are copy detectors, whose matches are verified

    # Splitting

    groups, too_few_hint = "different images", ""
    most_held_out: int | None = 5000

    def group(self, item: Item) -> str | None:
        """Images of one group go to the same side of a split."""
        return item.digest

    def distinct(self, items: list[Item]) -> list[Item]:
        """An image that is listed twice would be its own best match."""
        if len({item.key for item in items}) == len(items):
            return items
        unique: dict[tuple[str, str | None, str | None], Item] = {}
        for item in items:
            first = unique.setdefault((item.key, item.split, item.role), item)
            if first.label != item.label:
                raise DistillkitError(f"{item.key} is listed with two labels, {first.label!r} and {item.label!r}")
        return list(unique.values())

    def default_val_fraction(self, train: list[Item], data: Data) -> float:
        return 0

    def without_held_out(self, train: list[Item], shared: list[Item]) -> list[Item]:
        """`shared` are the training images whose bytes are also held out."""
        keys, digests = [item.key for item in shared], {item.digest for item in shared}
        log.warning("%d training images are also held out, and are not trained on: %s", len(keys), some(keys))
        return [item for item in train if item.digest not in digests]

    def content(self, item: Item) -> object:
        """Held-out images for which this is equal count once."""
        return item.digest

    def by_role(self, items: list[Item]) -> Holdout:
        gallery = [item for item in items if item.role != "query"]
        if not any(item.role for item in items):
            return Holdout(gallery, gallery)
        queries = [item for item in items if item.role != "gallery"]
        if {item.key for item in queries} & {item.key for item in gallery}:
            raise DistillkitError("give every held-out image one role, query or gallery, or give none a role")
        return Holdout(queries, gallery)

    def check(self, holdout: Holdout) -> None:
        if not holdout.queries or len(holdout.gallery) < 2:
            raise DistillkitError("the held-out images need at least one query and two gallery images")

    def may_shrink(self, holdout: Holdout) -> bool:
        """Whether images that a model was trained on can be taken out."""
        return True

    # Scoring

    scoring = 2  # the version of the rules: 2 frames the baselines like the student, and counts identical files once

    def with_queries(self, holdout: Holdout, data: Data, cache: Path | None, workers: int | None) -> Holdout:
        return holdout

    def answerable(self, holdout: Holdout, unreadable: Container[str]) -> list[int]:
        """The queries that can still be scored."""
        return [row for row, query in enumerate(holdout.queries) if query.key not in unreadable]

    @abstractmethod
    def score(self, embedded: Embedded) -> dict[str, Any]: ...

    @abstractmethod
    def score_each(self, embedded: Embedded) -> np.ndarray:
        """How well each query did; NaN where that cannot be said."""

    def right_matches(self, embedded: Embedded, row: int) -> set[int]:
        labels = embedded.query_items[row].labels
        return {place for place, item in enumerate(embedded.gallery_items) if item.label in labels}

    # Showing

    answer_caption: str | None = None  # where a query has one right match, it is shown beside the query

    def caption(self, item: Item) -> str:
        return os.path.basename(item.key)
