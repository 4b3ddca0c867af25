"""The images that are searched: an index, or an evaluation's gallery."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from distillkit.data.images import digest_of, load_with_digest
from distillkit.data.source import ImageSource
from distillkit.errors import UnreadableImage
from distillkit.verification.features import Features
from distillkit.verification.picture import DECODE_SIZE, Picture

SHORTLIST, LONGEST_SHORTLIST, CACHED_FEATURES = 16, 4096, 4096


@dataclass(frozen=True)
class Candidate:
    key: str
    digest: str | None  # an imported embedding has none
    score: float = field(default=0, compare=False)  # of the embeddings

    @property
    def content(self) -> str:
        """Equal for files with the same bytes."""
        return self.digest or self.key


class Changed(UnreadableImage):
    """A file that is no longer the one that was embedded proves nothing about it."""


def _check_digest(key: str, wanted: str | None, found: str) -> None:
    if wanted and wanted != found:
        raise Changed(key, "it has changed since it was indexed")


def read_picture(source: ImageSource, digest: str | None) -> Picture:
    image, found = load_with_digest(source, DECODE_SIZE)
    _check_digest(source.key, digest, found)
    return Picture(image)


class References(ABC):
    def __init__(self) -> None:
        self.features = lru_cache(CACHED_FEATURES)(self._features)

    @abstractmethod
    def nearest(self, vectors: np.ndarray, k: int) -> list[list[Candidate]]: ...

    @abstractmethod
    def with_digest(self, digest: str) -> list[Candidate]: ...

    def shortlists(self, vectors: np.ndarray) -> list[Iterator[Candidate]]:
        """Each has identical files once, and is fetched longer as it is read."""
        return [self._extended(*row) for row in zip(vectors, self.nearest(vectors, SHORTLIST))]

    def _extended(self, vector: np.ndarray, found: list[Candidate]) -> Iterator[Candidate]:
        seen, length = set(), SHORTLIST
        while True:
            for candidate in found:
                if candidate.content not in seen:
                    seen.add(candidate.content)
                    yield candidate
            if len(found) < length or length >= LONGEST_SHORTLIST:
                return
            length *= 4
            [found] = self.nearest(vector[None], length)

    def check(self, candidate: Candidate) -> None:
        """Raises if its file cannot be read, or has changed. No pixels are decoded."""
        _check_digest(candidate.key, candidate.digest, digest_of(self.source(candidate)))

    def source(self, candidate: Candidate) -> ImageSource:
        return ImageSource(candidate.key)

    def stored_features(self, digest: str) -> bytes | None:
        return None

    def picture(self, candidate: Candidate) -> Picture:
        return read_picture(self.source(candidate), candidate.digest)

    def _features(self, candidate: Candidate) -> Features:
        stored = self.stored_features(candidate.digest) if candidate.digest else None
        return Features.from_bytes(stored) or Features.of(self.picture(candidate))
