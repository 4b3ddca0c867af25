"""How two images of one collection are related: as versions of one picture, or with one shown within the other."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from distillkit.verification.alignment import Alignment
from distillkit.verification.differences import differences
from distillkit.verification.pairs import verify
from distillkit.verification.picture import WHOLE, Picture, cells_in
from distillkit.verification.proof import Proof
from distillkit.verification.references import Candidate, References
from distillkit.verification.regions import seams

# People delete duplicates, so they need more proof than a source does.
DUPLICATE, MIN_INLIERS, MIN_OVERLAP = 0.7, 12, 0.88
NEARLY_ALL = 0.95  # of an image's content
CLEAR_SEAM = 2.5
PAGE_SIDE = 1024


class Link(NamedTuple):
    first: str
    second: str
    score: float
    crop: str | None = None  # the one that lacks a part of the other
    holder: str | None = None  # the one that frames the other, among other things


def link_between(first: Candidate, second: Candidate, references: References) -> Link | None:
    @cache
    def pictures() -> tuple[Picture, Picture]:
        return references.picture(first), references.picture(second)

    proof = verify(references.features(first), references.features(second), pictures, WHOLE, MIN_INLIERS, MIN_OVERLAP)
    if proof.score < DUPLICATE or (proof.is_page and _is_altered(*pictures(), proof)):
        return None
    link, keys = Link(first.key, second.key, proof.score), (first.key, second.key)
    regions, into = (proof.region, proof.region_in_reference), (proof.matrix, np.linalg.inv(proof.matrix))
    shared = [picture.content_share(cells_in(region)) for picture, region in zip(pictures(), regions)]
    larger = int(np.argmin(shared))  # it has the most besides
    if shared[larger] >= NEARLY_ALL:
        return link
    if shared[1 - larger] < NEARLY_ALL:  # each shows what the other lacks, as two shots of a burst do
        return None
    if not (seams(pictures()[larger], into[larger]) > CLEAR_SEAM).any():
        return link._replace(crop=keys[1 - larger])
    return link._replace(holder=keys[larger])


def _is_altered(first: Picture, second: Picture, proof: Proof) -> bool:
    """A form with one other number, or with a signature, is another document."""
    if not (alignment := Alignment.of(first, second, proof.matrix, PAGE_SIDE)):
        return False
    alignment.refine()
    within = cv2.erode(alignment.tiles_in_query().astype(np.uint8), np.ones((3, 3), np.uint8), borderValue=0)
    differs = differences(alignment.query, alignment.reference, pixel=1.2)
    return bool(differs[cv2.resize(within, alignment.size, interpolation=cv2.INTER_NEAREST) > 0].any())
