"""Verifying one pair of images. Features come first, so that most originals are never read."""

from collections.abc import Callable

import numpy as np

from distillkit.verification.alignment import shown_share
from distillkit.verification.features import Features
from distillkit.verification.geometry import MIN_INLIERS, locate, locate_whole
from distillkit.verification.picture import WHOLE, Picture
from distillkit.verification.proof import DOUBTFUL, Proof, prove, prove_plain


def verify(
    ours: Features,
    theirs: Features,
    pictures: Callable[[], tuple[Picture, Picture]],
    to_query: np.ndarray = WHOLE,
    min_inliers: int = MIN_INLIERS,
    min_overlap: float = 0,
) -> Proof:
    """`pictures` reads the query and the reference. If `ours` are of a part of the query, `to_query` places it.

    One of the two must lie within the other by the share `min_overlap`.
    """
    matrix, whole = locate(ours, theirs, min_inliers), locate_whole(ours, theirs)
    if min_overlap and matrix is not None and max(map(shown_share, (matrix, np.linalg.inv(matrix)))) < min_overlap:
        return Proof()
    if matrix is None and whole is None:
        return Proof()
    query, reference = pictures()
    proofs = [Proof() if matrix is None else prove(query, reference, to_query @ matrix)]
    if proofs[0].score > DOUBTFUL and not proofs[0].holds:  # few features give a start that one pass cannot mend
        proofs.append(prove(query, reference, proofs[0].matrix))
    if whole is not None and not proofs[-1].holds:
        proofs += [prove(query, reference, to_query @ whole), prove_plain(query, reference)]
    return max(proofs, key=lambda proof: proof.score)
