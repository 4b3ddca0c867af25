"""Finding a query's sources: shortlists from the whole query and its regions, each candidate then verified.

The cheap steps come first, and each later one looks only at what is still unexplained.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, tee

import numpy as np
from PIL import Image

from distillkit.errors import UnreadableImage
from distillkit.models.base import Model
from distillkit.verification import regions
from distillkit.verification.features import SIDE, Features
from distillkit.verification.geometry import MIN_INLIERS
from distillkit.verification.one_thread import opencv_on_one_thread
from distillkit.verification.pairs import verify
from distillkit.verification.picture import WHOLE, Picture, cells_in
from distillkit.verification.proof import Proof
from distillkit.verification.references import Candidate, Changed, References
from distillkit.verification.slanted import quadrilaterals, straightened

DEEP = 64  # candidates, from each of two shortlists, for a query that nothing else explains
# How many candidates may fail in a row before a shortlist is left.
PATIENCE, REGION_PATIENCE, PATIENCE_AFTER_MATCH = 4, 3, 2
CLEAR_MATCH = 0.75  # a lower score may be a second shot, with the source further down the list
INLIERS_AFTER_MATCH = 16  # another version of that picture has many more than a look-alike
REGIONS_AT_ONCE = 4
OPEN, OPEN_AFTER_MATCH = 0.3, 0.6  # the share of a region that must be unexplained content
MARGIN = 0.05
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
    with opencv_on_one_thread():
        return _Search(Picture(image), model, references).run(digest)


class _Search:
    def __init__(self, query: Picture, model: Model, references: References) -> None:
        self.query, self.model, self.references = query, model, references
        self.features, self.findings = Features.of(query), Findings()
        self.unexplained = query.content.copy()
        self.tried_boxes = np.array([[0.0, 0, 1, 1]])
        self.by_content: dict[str, Proof] = {}

    def run(self, digest: str | None) -> Findings:
        if digest and self.references.with_digest(digest):
            self._record(Candidate("", digest), Proof(1.0))
        [whole] = self._shortlists([self.query.image])
        first, shortlist, again = tee(whole, 3)
        self.findings.nearest = next(first, None)
        self._walk(shortlist, PATIENCE)
        if not self.findings.matches() or regions.patches(self.unexplained):
            self._search_regions()
        if not self.findings.matches():
            self._search_slanted()
        if not self.findings.matches():
            self._search_deeper(again)
        return self.findings

    def _search_regions(self) -> None:
        clear, faint = regions.rectangles(self.query)
        for box in clear:
            if self._is_open(box) and regions.has_seams(self.query, box):
                self._search_boxes([box])
        self._search_boxes(regions.patches(self.unexplained))
        for boxes in (faint, regions.windows(self.query)):
            if self._may_hold_more():
                self._search_boxes(boxes)

    def _may_hold_more(self) -> bool:
        """What surrounds a single picture is its background, but one cell of a collage promises others."""
        matches = self.findings.matches()
        if len({candidate.content for candidate, _ in matches}) != 1:
            return True
        region = matches[0][1].region
        return bool((region.min(0) < MARGIN).sum() + (region.max(0) > 1 - MARGIN).sum() >= 2)

    def _search_slanted(self) -> None:
        """A photograph of a print or a screen, straightened."""
        for to_query in quadrilaterals(self.query):
            straight = straightened(self.query, to_query)
            features = Features.of(straight)
            for candidate in islice(self._shortlists([straight.image])[0], REGION_PATIENCE):
                self._compare(candidate, features, to_query)
            if self.findings.matches():
                return

    def _search_deeper(self, shortlist: Iterator[Candidate]) -> None:
        """Small crops, and images on their side, lie far from their sources in the embedding."""
        image = self.query.image
        views = [regions.zoomed_out(image, self.model.spec.preprocessing.size), *map(image.transpose, TURNS)]
        zoomed, *turned = self._shortlists(views)
        for candidates in turned:
            self._walk(candidates, REGION_PATIENCE)
        if not self.findings.matches():
            self._walk(chain.from_iterable(islice(zip(shortlist, zoomed), DEEP)), 2 * DEEP)

    def _shortlists(self, images: Sequence[Image.Image]) -> list[Iterator[Candidate]]:
        return self.references.shortlists(self.model.embed_decoded(images))

    def _search_boxes(self, boxes: Iterable[np.ndarray]) -> None:
        waiting = (box for box in boxes if regions.overlap(box, self.tried_boxes).max() < 0.8 and self._is_open(box))
        while batch := list(islice(waiting, REGIONS_AT_ONCE)):
            self.tried_boxes = np.vstack([self.tried_boxes, *batch])
            crops = [self.query.crop(box) for box in batch]
            for box, crop, shortlist in zip(batch, crops, self._shortlists(crops)):
                best = list(islice(shortlist, REGION_PATIENCE))
                if self._is_open(box) and not self._walk(chain(best, shortlist), REGION_PATIENCE):
                    self._look_closer(box, crop, best)

    def _is_open(self, box: np.ndarray) -> bool:
        least = OPEN_AFTER_MATCH if self.findings.matches() else OPEN
        return bool(self.unexplained[cells_in(regions.corners_of(box))].mean() >= least)

    def _look_closer(self, box: np.ndarray, crop: Image.Image, shortlist: list[Candidate]) -> None:
        """The whole query's features are too coarse for a small region."""
        if regions.area_of(box) > SMALL_REGION or self.query.side < 1.5 * SIDE:
            return
        close = Features.of(picture := Picture(crop), min(SIDE, picture.side))
        for candidate in shortlist:
            self._compare(candidate, close, regions.placing(box))

    def _walk(self, shortlist: Iterable[Candidate], patience: int) -> bool:
        """Returns whether it found a new match."""
        min_inliers = MIN_INLIERS
        known, failed = len(self.findings.matches()), set[str]()
        for candidate in shortlist:
            if candidate.content not in self.by_content:
                self._compare(candidate, self.features, WHOLE, min_inliers)
            proof = self.by_content.get(candidate.content, Proof())
            if proof.score >= CLEAR_MATCH:
                patience = PATIENCE_AFTER_MATCH
                min_inliers = MIN_INLIERS if regions.patches(self.unexplained) else INLIERS_AFTER_MATCH
            if proof.holds:
                failed.clear()
            else:
                failed.add(candidate.content)
            if len(failed) >= patience:
                break
        return len(self.findings.matches()) > known

    def _compare(
        self, candidate: Candidate, features: Features, to_query: np.ndarray, min_inliers: int = MIN_INLIERS
    ) -> None:
        """`to_query` places the part of the query that the features are of."""
        if self.by_content.get(candidate.content, Proof()).holds:
            return
        for twin in chain([candidate], self._twins(candidate)):  # any of them that can be read will do
            if twin not in self.findings.unreadable:
                with self.findings.noting_unreadable(twin):
                    theirs, pictures = self.references.features(twin), partial(self._pictures, twin)
                    return self._record(twin, verify(features, theirs, pictures, to_query, min_inliers))

    def _pictures(self, candidate: Candidate) -> tuple[Picture, Picture]:
        return self.query, self.references.picture(candidate)

    def _twins(self, candidate: Candidate) -> Iterator[Candidate]:
        """The files with its bytes."""
        yield from self.references.with_digest(candidate.digest) if candidate.digest else [candidate]

    def _record(self, candidate: Candidate, proof: Proof) -> None:
        if proof.score < self.by_content.get(candidate.content, proof).score:
            return
        self.by_content[candidate.content] = proof
        if not proof.holds:
            self.findings.proofs[candidate] = proof
            return
        self.unexplained &= ~proof.explained
        for twin in self._twins(candidate):
            if twin == candidate or not self._has_changed(twin):
                self.findings.proofs[twin] = proof

    def _has_changed(self, candidate: Candidate) -> bool:
        """The digest of a file that is merely gone still proves what it held."""
        try:
            self.references.check(candidate)
        except Changed as error:
            self.findings.unreadable[candidate] = error.reason
            return True
        except UnreadableImage:
            pass
        return False
