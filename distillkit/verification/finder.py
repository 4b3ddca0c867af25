"""Finding a query's sources: shortlists from the whole query and its regions, each candidate then verified.

The cheap steps come first, and each later one looks only at what is still unexplained.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from PIL import Image

from distillkit.errors import UnreadableImage
from distillkit.models.base import Model
from distillkit.verification import regions
from distillkit.verification.features import SIDE, Features
from distillkit.verification.pairs import verify
from distillkit.verification.picture import Picture, cells_in
from distillkit.verification.proof import Proof
from distillkit.verification.references import Candidate, References

SHORTLIST, REGION_SHORTLIST = 64, 16
# How many candidates may fail in a row before a shortlist is left.
PATIENCE, REGION_PATIENCE, PATIENCE_AFTER_MATCH = 4, 3, 2
REGIONS_AT_ONCE = 4
MIN_UNEXPLAINED = 0.03
SMALL_REGION = 0.15  # of the query's area
TURNS = (Image.Transpose.FLIP_LEFT_RIGHT, *(Image.Transpose[f"ROTATE_{degrees}"] for degrees in (90, 180, 270)))


@dataclass
class Findings:
    proofs: dict[Candidate, Proof] = field(default_factory=dict)  # of all that were compared
    unreadable: dict[Candidate, str] = field(default_factory=dict)  # originals that were needed, with the reasons
    nearest: Candidate | None = None  # by the whole query's embedding

    @contextmanager
    def noting_unreadable(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except UnreadableImage as error:
            self.unreadable[candidate] = error.reason

    def ranked(self) -> list[tuple[Candidate, Proof]]:
        return sorted(self.proofs.items(), key=lambda pair: (-pair[1].score, -pair[0].score, pair[0].key))

    def matches(self) -> list[tuple[Candidate, Proof]]:
        return [(candidate, proof) for candidate, proof in self.ranked() if proof.holds]


def find_sources(image: Image.Image, digest: str | None, model: Model, references: References) -> Findings:
    return _Search(Picture(image), model, references).run(digest)


class _Search:
    def __init__(self, query: Picture, model: Model, references: References) -> None:
        self.query, self.model, self.references = query, model, references
        self.features, self.findings = Features.of(query), Findings()
        self.unexplained = query.content.copy()
        self.tried_boxes = np.array([[0.0, 0, 1, 1]])
        self.by_content: dict[str, Proof] = {}

    def run(self, digest: str | None) -> Findings:
        for candidate in self.references.with_digest(digest) if digest else ():
            self._record(candidate, Proof(1))
        [shortlist] = self._shortlists([self.query.image], SHORTLIST)
        self.findings.nearest = next(iter(shortlist), None)
        self._walk(shortlist, PATIENCE)
        if self.unexplained.mean() >= MIN_UNEXPLAINED:
            self._search_boxes(regions.rectangles(self.query), 0.4)
        if self.unexplained.mean() >= MIN_UNEXPLAINED:
            self._search_boxes(regions.windows(self.query), 0.8 if self.findings.matches() else 0.4)
        if not self.findings.matches():  # a small crop is far from its source in the embedding
            self._walk(shortlist, SHORTLIST)
        if not self.findings.matches():
            for turned in self._shortlists([self.query.image.transpose(turn) for turn in TURNS], REGION_SHORTLIST):
                self._walk(turned, REGION_PATIENCE)
        return self.findings

    def _shortlists(self, images: Sequence[Image.Image], length: int) -> list[list[Candidate]]:
        return self.references.nearest(self.model.embed_decoded(images), length)

    def _search_boxes(self, boxes: Iterable[np.ndarray], least_unexplained: float) -> None:
        def is_open(box: np.ndarray) -> bool:
            return self.unexplained[cells_in(regions.corners_of(box))].mean() >= least_unexplained

        waiting = (box for box in boxes if regions.overlap(box, self.tried_boxes).max() < 0.8 and is_open(box))
        while batch := list(islice(waiting, REGIONS_AT_ONCE)):
            self.tried_boxes = np.vstack([self.tried_boxes, *batch])
            crops = [self.query.crop(box) for box in batch]
            for box, crop, shortlist in zip(batch, crops, self._shortlists(crops, REGION_SHORTLIST)):
                if is_open(box) and not self._walk(shortlist, REGION_PATIENCE):
                    self._look_closer(box, crop, shortlist)

    def _look_closer(self, box: np.ndarray, crop: Image.Image, shortlist: list[Candidate]) -> None:
        """The whole query's features are too coarse for a small region."""
        if regions.area_of(box) > SMALL_REGION or self.query.side < 1.5 * SIDE:
            return
        close = Features.of(picture := Picture(crop), min(SIDE, picture.side))
        size = close.size / (box[2:] - box[:2])
        close = replace(close, size=size, points=box[:2] + close.points * (box[2:] - box[:2]))
        for candidate in shortlist[:REGION_PATIENCE]:
            if not self.by_content.get(candidate.content, Proof()).holds:
                self._compare(candidate, close)

    def _walk(self, shortlist: list[Candidate], patience: int) -> bool:
        """Returns whether it found a new match."""
        known, failed = len(self.findings.matches()), set[str]()
        for candidate in shortlist:
            if candidate.content in self.by_content:
                self._record(candidate, self.by_content[candidate.content])
            elif candidate not in self.findings.unreadable:
                self._compare(candidate, self.features)
            if self.findings.proofs.get(candidate, Proof()).holds:
                patience, failed = PATIENCE_AFTER_MATCH, set()
            else:
                failed.add(candidate.content)
            if len(failed) >= patience:
                break
        return len(self.findings.matches()) > known

    def _compare(self, candidate: Candidate, features: Features) -> None:
        with self.findings.noting_unreadable(candidate):
            theirs = self.references.features(candidate)
            self._record(candidate, verify(features, theirs, lambda: (self.query, self.references.picture(candidate))))

    def _record(self, candidate: Candidate, proof: Proof) -> None:
        is_new_match = proof.holds and self.by_content.get(candidate.content) is not proof
        self.findings.proofs[candidate] = self.by_content[candidate.content] = proof
        if is_new_match:
            self.unexplained &= ~proof.explained
            for twin in self.references.with_digest(candidate.digest) if candidate.digest else ():
                self.findings.proofs[twin] = proof
