"""Finding the original that an edited image came from."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.cache import folder_for_images
from distillkit.console import log
from distillkit.data.items import Holdout, Item
from distillkit.evaluation.copies import MATCHES, copy_metrics, found_first
from distillkit.evaluation.retrieval import per_query_metrics
from distillkit.tasks.base import Embedded, Task
from distillkit.tasks.edited_queries import with_edited_queries


class Copies(Task):
    name, headline, right_match = "copies", "micro_ap", "the source"
    whole_images, asymmetric = True, False
    answer_caption = "its source"

    def distinct(self, items: list[Item]) -> list[Item]:
        """Each original is a class, and identical ones are one. A query whose source is unreadable is dropped."""
        classes: dict[str | None, str | None] = {item.key: item.digest for item in items if item.role != "query"}
        classes[None] = None
        unique: dict[tuple[str | None, str], Item] = {}
        for item in items:
            original = item.label if item.role == "query" else item.key
            if original in classes:
                item.label = classes[original]
                unique.setdefault((item.split, item.key if item.role == "query" else item.digest), item)
        return list(unique.values())

    def without_held_out(self, train: list[Item], shared: list[Item]) -> list[Item]:
        """They stay, since people index the originals that they train on."""
        log.warning("%d training originals are also references; scores on them will not hold for new ones", len(shared))
        return train

    def content(self, item: Item) -> object:
        """A query with an original's bytes is a fair one."""
        return item.digest, item.role

    def by_role(self, items: list[Item]) -> Holdout:
        return Holdout([i for i in items if i.role == "query"], [i for i in items if i.role != "query"])

    def check(self, holdout: Holdout) -> None:
        """Originals alone will do."""

    def may_shrink(self, holdout: Holdout) -> bool:
        """A ground truth's references stay."""
        return not holdout.queries

    def with_queries(self, holdout: Holdout, seed: int, cache: Path | None, workers: int | None) -> Holdout:
        if holdout.queries:
            return holdout
        return with_edited_queries(holdout, seed, folder_for_images(cache, "edited"), workers)

    def answerable(self, holdout: Holdout, unreadable: Container[str]) -> list[int]:
        lost = {item.label for item in holdout.gallery if item.key in unreadable}
        return [row for row in super().answerable(holdout, unreadable) if holdout.queries[row].label not in lost]

    def score(self, embedded: Embedded) -> dict[str, Any]:
        scores, matches = embedded.ranking(MATCHES)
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

    def score_each(self, embedded: Embedded) -> np.ndarray:
        """One over the source's rank."""
        return per_query_metrics(*embedded.with_labels())[:, 0]
