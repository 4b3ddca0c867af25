"""Choosing the training images that a run sets aside, to see whether its phases help."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice

from distillkit.data.items import Item
from distillkit.files import digest
from distillkit.tasks.base import Task
from distillkit.tasks.classes import MIN_CLASSES_TO_SPLIT, Classes

WATCHED_SHARE, MOST_WATCHED = 0.1, 400
MIN_WATCHED_IMAGES, MIN_TO_SPARE_TWO = 4, 4


def shuffled(groups: Iterable[str | None], seed: object) -> list[str | None]:
    """Each once, in an order that further groups do not change."""
    return sorted(set(groups), key=lambda group: digest(f"{seed}{group}".encode(errors="surrogatepass")))


def split_off(items: list[Item], held: set[str | None]) -> tuple[list[Item], list[Item]]:
    """The rest, and the images with these digests."""
    return [item for item in items if item.digest not in held], [item for item in items if item.digest in held]


def shares_classes(train: list[Item], test: list[Item]) -> bool:
    """Whether the task is to find classes that training has seen."""
    seen = {item.label for item in train}
    return sum(item.label in seen for item in test) > len(test) / 2


def from_each_class(items: list[Item], share: float, seed: object) -> set[str | None]:
    """Digests. A class gives two images or none, since a query needs a match, and keeps as many."""
    classes = defaultdict(list)
    for item in items:
        classes[item.label].append(item.digest)
    held: set[str | None] = set()
    for digests in (shuffled(digests, seed) for digests in classes.values()):
        count = min(max(2, round(share * len(digests))), len(digests) - 2)
        held.update(digests[:count] if count > 1 else ())
    return held


def can_spare_images(train: list[Item]) -> bool:
    return max(Counter(item.label for item in train).values(), default=0) >= MIN_TO_SPARE_TWO


def set_aside(train: list[Item], task: Task, new_classes: bool, seed: object) -> tuple[list[Item], list[Item]]:
    """The images to train on, and those to watch.

    Whole classes show what training does to `new_classes`, and images of the others make those hard to find.
    """
    share = min(WATCHED_SHARE, MOST_WATCHED / 2 / len(train))
    if not isinstance(task, Classes):
        digests = shuffled((item.digest for item in train), seed)
        count = round(2 * share * len(digests))
        return split_off(train, set(digests[:count] if count >= MIN_WATCHED_IMAGES else ()))
    members: dict[str | None, set[str | None]] = defaultdict(set)
    for item in train:
        members[item.label].add(item.digest)
    labels = shuffled((label for label in members if len(members[label]) > 1), seed)
    is_open = new_classes or not can_spare_images(train)
    whole = labels[: max(2, round(share * len(labels)))] if is_open and len(labels) >= MIN_CLASSES_TO_SPLIT else []
    smallest = 1 / WATCHED_SHARE if is_open else MIN_TO_SPARE_TWO
    large = (label for label in labels if label not in whole and len(members[label]) >= smallest)
    others = set(islice(large, max(2, round(share * len(train)))))
    watched = from_each_class([item for item in train if item.label in others], share if whole else 2 * share, seed)
    for label in whole:
        watched.update(shuffled(members[label], seed)[: MOST_WATCHED // len(whole)])
    rest, val = split_off(train, watched)
    return [item for item in rest if item.label not in whole], val
