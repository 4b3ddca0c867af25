"""The images that are searched: an index, or an evaluation's gallery."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from distillkit.data.images import load_with_digest
from distillkit.data.source import ImageSource
from distillkit.errors import UnreadableImage
from distillkit.verification.features import Features
from distillkit.verification.picture import DECODE_SIZE, Picture

CACHED_FEATURES = 4096


@dataclass(frozen=True)
class Candidate:
    key: str
    digest: str | None  # an imported embedding has none
    score: float = field(default=0, compare=False)  # of the embeddings

    @property
    def content(self) -> str:
        """Equal for files with the same bytes."""
        return self.digest or self.key


def read_picture(source: ImageSource, digest: str | None) -> Picture:
    """A file that is no longer the one that was embedded proves nothing about it."""
    image, found = load_with_digest(source, DECODE_SIZE)
    if digest and digest != found:
        raise UnreadableImage(source.key, "it has changed since it was indexed")
    return Picture(image)


class References(ABC):
    def __init__(self) -> None:
        self.features = lru_cache(CACHED_FEATURES)(self._features)

    @abstractmethod
    def nearest(self, vectors: np.ndarray, k: int) -> list[list[Candidate]]: ...

    @abstractmethod
    def with_digest(self, digest: str) -> list[Candidate]: ...

    def source(self, candidate: Candidate) -> ImageSource:
        return ImageSource(candidate.key)

    def stored_features(self, digest: str) -> bytes | None:
        return None

    def picture(self, candidate: Candidate) -> Picture:
        return read_picture(self.source(candidate), candidate.digest)

    def _features(self, candidate: Candidate) -> Features:
        stored = self.stored_features(candidate.digest) if candidate.digest else None
        return Features.from_bytes(stored) or Features.of(self.picture(candidate))
