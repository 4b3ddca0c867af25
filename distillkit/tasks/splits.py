"""From a recipe's data section to checked, split images."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.console import log, silenced
from distillkit.data.inspection import inspect_items
from distillkit.data.items import Holdout, Item, fingerprint, short_digests
from distillkit.data.readers import PUBLISHED, list_items
from distillkit.errors import DistillkitError, some
from distillkit.recipe.schema import Data
from distillkit.tasks.base import Task
from distillkit.tasks.classes import Classes
from distillkit.tasks.copies import Copies
from distillkit.tasks.unlabelled import Unlabelled
from distillkit.tasks.validation import from_each_class, set_aside, shares_classes, shuffled, split_off

SCORED_VAL_FRACTION = 0.5


@dataclass
class Splits:
    task: Task
    train: list[Item]
    val: Holdout | None
    test: Holdout
    fingerprints: dict[str, str]  # of each split as it was listed
    in_train_and_test: int
    repeated: list[str]  # held-out images whose bytes another one has
    unreadable: dict[str, str] = field(default_factory=dict)  # key -> reason
    trained_on_left_out: int = 0

    @property
    def items(self) -> list[Item]:
        return self.train + self.test.items + (self.val.items if self.val else [])

    @cached_property
    def labels(self) -> np.ndarray | None:
        """Each training image's class, numbered from 0."""
        if not self.task.has_labels:
            return None
        numbers: dict[str | None, int] = {}
        return np.array([numbers.setdefault(item.label, len(numbers)) for item in self.train], dtype=np.int64)

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self.task.name,
            "train_images": len(self.train),
            "val_images": len(self.val.items) if self.val else 0,
            "test_images": len(self.test.items),
            "in_train_and_test": self.in_train_and_test,
            "repeated": len(self.repeated),
            "repeated_files": self.repeated,
            "trained_on_left_out": self.trained_on_left_out,
            "unreadable": len(self.unreadable),
            "unreadable_files": dict(self.unreadable),
        }

    def leave_out_trained(self, trained_on: Mapping[str, np.ndarray]) -> None:
        """Take the models' training images, as short digests, out of the test set."""
        items = self.test.items
        scored = short_digests(items)
        by_role = {role: np.isin(scored, digests) for role, digests in trained_on.items()}
        seen = np.any(list(by_role.values()), 0)
        if not seen.any() or not self.task.may_shrink(self.test):
            return
        if (~seen).sum() < 2:
            raise DistillkitError("the models were trained on these images, so there is nothing left to score them on")
        keys = [item.key for item, is_seen in zip(items, seen) if is_seen]
        role = max(by_role, key=lambda role: by_role[role].sum())
        log.warning("%d test images were in the %s's training data, and are left out: %s", len(keys), role, some(keys))
        self.test = _holdout([item for item, is_seen in zip(items, seen) if not is_seen], self.task)
        self.trained_on_left_out = len(keys)


def load_splits(
    data: Data,
    cache: Path | None = None,
    workers: int | None = None,
    stop_early: bool = True,
    once_unreadable: Mapping[str, str] | None = None,
) -> Splits:
    """`once_unreadable` asks for the list of a run of format 1: by suffix, and without the files it could not read."""
    items = list_items(data, cache, by_content=once_unreadable is None)
    reasons = once_unreadable or {}
    passed_over = {item.key: reasons[item.key] for item in items if item.key in reasons}
    wanted = [item for item in items if item.key not in passed_over]
    unreadable = inspect_items(wanted, cache, workers, stop_early) | passed_over
    items = [item for item in items if item.digest]
    if not items:
        raise DistillkitError(f"no readable images in {data.root or 'the dataset'}")
    splits = split_items(items, data)
    splits.unreadable = unreadable
    return splits


def choose_task(items: list[Item], data: Data) -> Task:
    if data.layout == "copies":
        return Copies()
    bare = [item.key for item in items if item.label is None]
    if data.labelled and 0 < len(bare) < len(items):
        raise DistillkitError(f"some images have no label: {some(bare)}. Label them, or set data.labelled=false")
    return Classes() if data.labelled and not bare else Unlabelled()


def split_items(items: list[Item], data: Data) -> Splits:
    task = choose_task(items, data)
    items = task.distinct(items)
    train, val, test = ([i for i in items if (i.split or "train") == name] for name in ("train", "val", "test"))
    if val and not test:
        val, test = [], val
    if not test:
        train, test = _hold_out(train, task, data.test_fraction, ("test", data.split_seed))
    if not val and (train or data.score_on == "val"):
        train, val = _with_validation(train, test, task, data)
    if data.score_on == "val":
        val, test = [], val
    held_out = {item.digest for item in val + test}
    if shared := [item for item in train if item.digest in held_out]:
        train = task.without_held_out(train, shared)
    listed = {"train": train, "val": task.by_role(val).items, "test": task.by_role(test).items}
    fingerprints = {name: fingerprint(split) for name, split in listed.items()}
    repeated: list[str] = []
    if data.layout not in PUBLISHED:  # those are scored on their official lists, as the papers do
        test, val, repeated = _each_once(test, val, task)
    with silenced() if data.watch else nullcontext():  # the warning about few images is for scores that people read
        validation = _holdout(val, task) if val else None
    return Splits(task, train, validation, _holdout(test, task), fingerprints, len(shared), repeated)


def _with_validation(train: list[Item], test: list[Item], task: Task, data: Data) -> tuple[list[Item], list[Item]]:
    seed, fraction = ("val", data.split_seed), data.val_fraction or 0
    if data.score_on == "val":
        fraction = fraction or SCORED_VAL_FRACTION
    elif data.val_fraction is None and data.watch:
        train, val = set_aside(train, task, data.watch != "images" and not shares_classes(train, test), seed)
        return train, [replace(item, role=None) for item in val]  # a training image's role means nothing
    elif data.val_fraction is None:
        fraction = task.default_val_fraction(train, data)
    if fraction and data.val_by == "images" and isinstance(task, Classes):
        return split_off(train, from_each_class(train, fraction, seed))
    return _hold_out(train, task, fraction, seed) if fraction else (train, [])


def _hold_out(items: list[Item], task: Task, fraction: float, seed: object) -> tuple[list[Item], list[Item]]:
    groups = [task.group(item) for item in items]
    order = shuffled(groups, seed)
    count = max(2, round(len(order) * fraction))
    if task.most_held_out and fraction < 1:
        count = min(count, task.most_held_out)
    if len(order) < count + (fraction < 1):
        raise DistillkitError(
            f"{len(order)} {task.groups} are too few to train on some and score on others{task.too_few_hint}"
        )
    held = set(order[:count])
    return (
        [item for item, group in zip(items, groups) if group not in held],
        [item for item, group in zip(items, groups) if group in held],
    )


def _each_once(test: list[Item], val: list[Item], task: Task) -> tuple[list[Item], list[Item], list[str]]:
    """A copy of a held-out file would be its best match. The test set keeps such a file, and there the gallery."""
    first: dict[object, Item] = {}
    for items in (test, val):
        for item in sorted(items, key=lambda item: item.role == "query"):
            first.setdefault(task.content(item), item)
    kept = set(map(id, first.values()))
    repeated = [item.key for item in test + val if id(item) not in kept]
    if repeated:
        log.warning("%d held-out files repeat another's bytes, and count once: %s", len(repeated), some(repeated))
    return [item for item in test if id(item) in kept], [item for item in val if id(item) in kept], repeated


def _holdout(items: list[Item], task: Task) -> Holdout:
    task.check(holdout := task.by_role(items))
    return holdout
