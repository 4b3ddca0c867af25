"""The records that a data set is made of."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from distillkit.files import digest

Kind = Literal["classes", "unlabelled", "copies"]


@dataclass(slots=True)
class Item:
    """One image. For copies, the label is the original's identity, and None marks a query with no source."""

    path: str
    label: str | None = None
    split: str | None = None  # train, val or test
    role: str | None = None  # query or gallery; None is both
    edits: tuple[str, ...] = ()
    digest: str = ""  # of the file's bytes
    aspect: float = 1.0  # width / height, upright


def short_digests(items: list[Item]) -> np.ndarray:
    """Enough to tell later whether a model was trained on an image."""
    return np.array([int(item.digest[:15], 16) for item in items], dtype=np.int64)


def fingerprint(items: list[Item]) -> str:
    """What a split holds, wherever its files lie."""
    return f"{len(items)} images, {digest([(item.digest, item.label, item.role) for item in items])[:16]}"


@dataclass
class Holdout:
    """Images to score on. For copies without queries, the evaluation edits the gallery to make some."""

    kind: Kind
    queries: list[Item]
    gallery: list[Item]

    @property
    def same_images(self) -> bool:
        return self.queries is self.gallery

    @property
    def items(self) -> list[Item]:
        return self.gallery if self.same_images else self.queries + self.gallery


@dataclass
class Dataset:
    kind: Kind
    train: list[Item]
    val: Holdout | None
    test: Holdout
    unreadable: dict[str, str] = field(default_factory=dict)  # path -> reason
    in_train_and_test: int = 0
    repeated: list[str] = field(default_factory=list)  # held-out files whose bytes another one has
    trained_on_left_out: int = 0
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each split as it was listed

    @property
    def items(self) -> list[Item]:
        return self.train + self.test.items + (self.val.items if self.val else [])

    @property
    def size(self) -> int:
        return len(self.train) + len(self.test.items) + len(self.val.items if self.val else ())

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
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

    @cached_property
    def labels(self) -> np.ndarray | None:
        """Each training image's class, numbered from 0."""
        if self.kind == "unlabelled":
            return None
        numbers: dict[str | None, int] = {}
        return np.array([numbers.setdefault(item.label, len(numbers)) for item in self.train], dtype=np.int64)
