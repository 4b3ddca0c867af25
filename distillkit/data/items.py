"""The records that a data set is made of."""

from dataclasses import dataclass

import numpy as np

from distillkit.data.source import ImageSource
from distillkit.files import digest


@dataclass(slots=True)
class Item(ImageSource):
    """One image. For copies, the label is the original's identity, and None marks a query with no source."""

    label: str | None = None
    split: str | None = None  # train, val or test
    role: str | None = None  # query or gallery; None is both
    edits: tuple[str, ...] = ()
    digest: str = ""  # of its bytes
    aspect: float = 1.0  # width / height, upright


def short_digests(items: list[Item]) -> np.ndarray:
    """Enough to tell later whether a model was trained on an image."""
    return np.array([int(item.digest[:15], 16) for item in items], dtype=np.int64)


def fingerprint(items: list[Item]) -> str:
    """What a split holds, wherever its images lie."""
    return f"{len(items)} images, {digest([(item.digest, item.label, item.role) for item in items])[:16]}"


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
