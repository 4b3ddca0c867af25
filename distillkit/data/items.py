"""The records that a data set is made of."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from distillkit.data.source import ImageSource
from distillkit.files import digest

UNKNOWN_FILE = "unknown"


@dataclass(slots=True)
class Item(ImageSource):
    """One image. For copies, the label is the original's identity, and None marks a query with no source."""

    label: str | None = None
    split: str | None = None  # train, val or test
    role: str | None = None  # query or gallery; None is both
    edits: tuple[str, ...] = ()
    digest: str = ""  # of its bytes
    aspect: float = 1.0  # width / height, upright
    origin: str = ""  # where its bytes are no file's: the digest of the file that it came from, or UNKNOWN_FILE
    more_labels: tuple[str, ...] = ()  # a query's further sources, as a collage has

    @property
    def labels(self) -> tuple[str, ...]:
        return () if self.label is None else (self.label, *self.more_labels)

    def set_labels(self, labels: Iterable[str]) -> None:
        distinct = tuple(dict.fromkeys(labels))
        self.label, self.more_labels = next(iter(distinct), None), distinct[1:]


def short_digests(items: list[Item]) -> np.ndarray:
    """Enough to tell later whether a model was trained on an image. Those of bare pixels are negative."""
    digests = (f"-{item.digest}" if item.origin == UNKNOWN_FILE else item.origin or item.digest for item in items)
    return np.array([int(text[:15], 16) for text in digests], dtype=np.int64)


def fingerprint(items: list[Item]) -> str:
    """What a split holds, wherever its images lie."""
    contents = [(item.digest, item.label, item.role, *item.more_labels) for item in items]
    return f"{len(items)} images, {digest(contents)[:16]}"


@dataclass
class Holdout:
    """Images to score on."""

    queries: list[Item]
    gallery: list[Item]

    @property
    def same_images(self) -> bool:
        return self.queries is self.gallery

    @property
    def items(self) -> list[Item]:
        return self.gallery if self.same_images else self.queries + self.gallery
