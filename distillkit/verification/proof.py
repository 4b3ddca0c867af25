"""Whether a query holds a copy of a reference, and where. docs/methods.md gives the reasons for each rule."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from distillkit.verification.alignment import Alignment, clipped
from distillkit.verification.frames import FrameTest
from distillkit.verification.picture import CONTENT_CELLS, CORNERS, Picture, cells_in, clockwise, moved, warped
from distillkit.verification.regions import corners_of, seams
from distillkit.verification.scores import VERIFIED, as_edit, as_photograph
from distillkit.verification.tiles import TEXTURED, Tiles, lost_sharpness

DOUBTFUL = 0.25
SIDE, MIN_TILES, DIFFERS, EXACT = 224, 4, 0.5, 0.99
MIN_CONTENT = 0.1, 0.2  # a shared part smaller than this in both images is a logo or a sticker
PLAIN_SIDE, PLAIN_MEAN, PLAIN_MOST, PLAIN_SCORE = 512, 2, 16, 0.9


@dataclass
class Proof:
    score: float = 0  # from 0 to 1
    matrix: np.ndarray = field(default_factory=lambda: np.eye(3))  # from the reference to the query
    region: np.ndarray = field(default_factory=CORNERS.copy)  # the copy's four corners in the query
    explained: np.ndarray = field(default_factory=lambda: cells_in(CORNERS))  # the query's cells that agree
    is_page: bool = False  # mostly text or other ink

    @property
    def holds(self) -> bool:
        return self.score >= VERIFIED

    @property
    def region_in_reference(self) -> np.ndarray:
        return moved(self.region, np.linalg.inv(self.matrix))


def prove(query: Picture, reference: Picture, matrix: np.ndarray) -> Proof:
    """Compare the pixels, where `matrix` says that the reference lies."""
    if not (alignment := Alignment.of(query, reference, matrix, SIDE)):
        return Proof()
    shifts = alignment.refine()
    tiles = Tiles.of(alignment)
    if tiles.quantile(0.5) < EXACT and any(blurs := lost_sharpness(alignment, tiles)):
        alignment.blurs = blurs
        shifts = alignment.refine()
        tiles = Tiles.of(alignment)
    if tiles.agreeing.sum() < MIN_TILES or (region := _region(alignment, tiles)) is None:
        return Proof()
    edges = seams(query, alignment.matrix)
    score = max(as_edit(alignment, tiles, shifts, edges), as_photograph(alignment, tiles, edges))
    proof = Proof(score, alignment.matrix, region, _explained(alignment, tiles, region))
    agreeing = _in_cells(tiles.agreeing, alignment.to_query), _in_cells(tiles.agreeing, alignment.to_reference)
    shared = max(query.content_share(agreeing[0]), reference.content_share(agreeing[1]))
    proof.score *= float(np.interp(shared, MIN_CONTENT, (0, 1)))
    if proof.score > DOUBTFUL:
        frame = FrameTest(query, reference, alignment, tiles)
        proof.is_page = frame.is_page
        if (excess := frame.excess()) > 1:
            proof.score *= VERIFIED / excess
    return proof


def prove_plain(query: Picture, reference: Picture) -> Proof:
    """Images with too little texture to align are copies if all their colours are the same."""
    smaller = min(query, reference, key=lambda picture: picture.side)
    size = [max(1, round(length * min(1, PLAIN_SIDE / smaller.side))) for length in smaller.image.size]
    ours, theirs = (cv2.resize(np.asarray(p.image), size, interpolation=cv2.INTER_AREA) for p in (query, reference))
    difference = cv2.blur(cv2.absdiff(ours, theirs), (3, 3))
    return Proof(PLAIN_SCORE if difference.mean() <= PLAIN_MEAN and difference.max() <= PLAIN_MOST else 0)


def _region(alignment: Alignment, tiles: Tiles) -> np.ndarray | None:
    """A side is cut back to the agreeing tiles if what lies beyond them differs."""
    differs = tiles.weight * (tiles.correlation < DIFFERS)
    (top, left), (bottom, right) = np.argwhere(tiles.agreeing).min(0), np.argwhere(tiles.agreeing).max(0) + 1
    beyond = differs[:, :left], differs[:top], differs[:, right:], differs[bottom:]
    # The outermost tiles often differ because of a seam, or a thin frame.
    is_cut = [min(part.shape) > 1 and part.mean() > TEXTURED for part in beyond]
    tight = np.array([left - 0.5, top - 0.5, right + 0.5, bottom + 0.5]) / np.tile(differs.shape[::-1], 2)
    polygon = clipped(moved(corners_of(np.where(is_cut, tight, (0, 0, 1, 1))), alignment.to_query))
    if len(polygon) < 3:
        return None
    return clockwise(polygon if len(polygon) == 4 else cv2.boxPoints(cv2.minAreaRect(polygon)).clip(0, 1))


def _explained(alignment: Alignment, tiles: Tiles, region: np.ndarray) -> np.ndarray:
    differs = (tiles.weight > TEXTURED) & (tiles.correlation < DIFFERS)
    return cells_in(region) & ~_in_cells(differs, alignment.to_query)


def _in_cells(mask: np.ndarray, to_picture: np.ndarray) -> np.ndarray:
    """A mask of tiles, as a mask of a picture's cells."""
    cells = warped(mask.astype(np.float32), np.linalg.inv(to_picture), (CONTENT_CELLS, CONTENT_CELLS))
    return (cells > 0.5) & cells_in(moved(CORNERS, to_picture))
