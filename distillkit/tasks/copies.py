"""Finding the original that an edited image came from."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.cache import folder_for_images
from distillkit.console import log
from distillkit.data.items import Holdout, Item
from distillkit.evaluation.copies import MATCHES, copy_metrics, found_first, true_matches
from distillkit.evaluation.ranking import Ranking
from distillkit.evaluation.retrieval import per_query_metrics
from distillkit.recipe.schema import Data
from distillkit.tasks.base import Embedded, Task
from distillkit.tasks.edited_queries import with_edited_queries


class Copies(Task):
    name, headline, right_match = "copies", "micro_ap", "the source"
    whole_images, asymmetric, verifies = True, False, True
    scoring = 3  # it added `verified`, and layouts to the generated queries
    answer_caption = "its source"

    def distinct(self, items: list[Item]) -> list[Item]:
        """Each original is a class, and identical ones are one. A query whose source is unreadable is dropped."""
        classes = {item.key: item.digest for item in items if item.role != "query"}
        unique: dict[tuple[str | None, str], Item] = {}
        for item in items:
            originals = item.labels if item.role == "query" else (item.key,)
            if all(original in classes for original in originals):
                item.set_labels(classes[original] for original in originals)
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

    def with_queries(self, holdout: Holdout, data: Data, cache: Path | None, workers: int | None) -> Holdout:
        if holdout.queries:
            return holdout
        folder = folder_for_images(cache, "edited")
        return with_edited_queries(holdout, data.split_seed, data.generated_queries, folder, workers)

    def answerable(self, holdout: Holdout, unreadable: Container[str]) -> list[int]:
        lost = {item.label for item in holdout.gallery if item.key in unreadable}
        return [row for row in super().answerable(holdout, unreadable) if lost.isdisjoint(holdout.queries[row].labels)]

    def score(self, embedded: Embedded) -> dict[str, Any]:
        return score_ranking(embedded.ranking(MATCHES), embedded.query_items, embedded.gallery_items)

    def score_each(self, embedded: Embedded) -> np.ndarray:
        """One over the rank of the source, or of the first that is listed."""
        return per_query_metrics(*embedded.with_labels())[:, 0]


def score_ranking(
    ranking: Ranking, queries: list[Item], gallery: list[Item], threshold: float | None = None
) -> dict[str, Any]:
    """With a threshold, also what a user sees who is shown only the matches that reach it."""
    rows = {item.label: row for row, item in enumerate(gallery)}
    sources = [[rows[label] for label in query.labels if label in rows] for query in queries]
    metrics: dict[str, Any] = copy_metrics(*ranking, sources)
    true, counts = true_matches(ranking.ids, sources)
    metrics["recall_at_10"] = float(true[:, :MATCHES].sum() / counts.sum())
    if threshold is not None:
        listed = ranking.scores >= threshold
        metrics["sources_listed"] = float((listed & true).sum() / counts.sum())
        metrics["wrongly_matched"] = float((listed & ~true).any(1).mean())
    by_edit: dict[str, list[bool]] = {}
    for query, found in zip(queries, found_first(ranking.scores, true)):
        for edit in query.edits if query.label else ():
            by_edit.setdefault(edit, []).append(found)
    if by_edit:
        metrics["top1_by_edit"] = {edit: float(np.mean(by_edit[edit])) for edit in sorted(by_edit)}
    return metrics | {"queries": len(queries), "queries_without_source": int((counts == 0).sum())}
