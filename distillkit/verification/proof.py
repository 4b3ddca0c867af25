"""Whether a query holds a copy of a reference, and where. docs/methods.md gives the reasons for each rule."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from distillkit.verification.alignment import Alignment, clipped
from distillkit.verification.frames import FrameTest
from distillkit.verification.picture import CONTENT_CELLS, CORNERS, Picture, cells_in, clockwise, moved, warped
from distillkit.verification.regions import corners_of, seams
from distillkit.verification.tiles import TEXTURED, Tiles, lost_sharpness, weighted_quantile

VERIFIED = 0.5  # the least score of a match
DOUBTFUL = 0.25
SIDE, MIN_TILES, DIFFERS, EXACT = 224, 4, 0.5, 0.99
MIN_CONTENT = 0.1, 0.2  # a shared part smaller than this in both images is a logo or a sticker
WEAK_SEAM, SEAM = 1.7, 2
PHOTOGRAPH_SHOWS = 0.8
PHOTOGRAPH_CORRELATIONS, PHOTOGRAPH_SCORES = (0.2, 0.6, 1), (0, VERIFIED, 0.85)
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
    score = max(_as_edit(query, alignment, tiles, shifts, edges), _as_photograph(alignment, tiles, edges))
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


def _as_edit(query: Picture, alignment: Alignment, tiles: Tiles, shifts: np.ndarray, edges: np.ndarray) -> float:
    """An edit moves all pixels by one exact map; a second shot does not. The weights are a logistic regression's."""
    tracked = tiles.agreeing & ~np.isnan(shifts[..., 0])
    if not tracked.any():
        return 0
    parallax = weighted_quantile(np.linalg.norm(shifts[tracked], axis=1), tiles.shared_weight[tracked], 0.5)
    # A crop that was pasted is judged alone. A part that stays in its place while the rest changes is a frame.
    weights = tiles.weight if alignment.is_in_place else tiles.weight * tiles.hull
    agreeing_sides = [
        side.mean() for side in (tiles.agreeing[0], tiles.agreeing[:, -1], tiles.agreeing[-1], tiles.agreeing[:, 0])
    ]
    scene_goes_on = ((edges < WEAK_SEAM) & (np.array(agreeing_sides) > 0.4)).any()  # beyond the reference's edge
    log_odds = (
        -1.75 * np.log(parallax + 0.02)
        - 1.65 * np.log(1.002 - weighted_quantile(tiles.correlation, weights, 0.5))
        + 1.8 * np.log(tiles.agreeing.sum())
        + 4.7 * np.average(tiles.hull, weights=tiles.weight)
        - 1.1 * np.log(min(_perspective(query, alignment, tiles), 0.5) + 0.05)
        - 3.4 * scene_goes_on
        - 3.7 * tiles.shared_weight[tiles.hull].mean()  # faint texture cannot agree as well
        - 19.3
    )
    return float(1 / (1 + np.exp(-log_odds / 3)))  # flattened, so that scores near 1 still differ


def _perspective(query: Picture, alignment: Alignment, tiles: Tiles) -> float:
    """By how many of the grid's pixels the best affine map misses, on average."""
    centres = alignment.tile_centres()[tiles.hull]
    sources = np.column_stack([centres * alignment.size, np.ones(len(centres))])
    targets = moved(centres, alignment.to_query) * query.image.size
    affine = np.linalg.lstsq(sources, targets)[0]
    scale = np.sqrt(abs(np.linalg.det(affine[:2]))) + 1e-9
    return float(np.linalg.norm(sources @ affine - targets, axis=1).mean() / scale)


def _as_photograph(alignment: Alignment, tiles: Tiles, edges: np.ndarray) -> float:
    """A photograph of a print or a screen aligns loosely, but shows the picture's edges and all between them."""
    shown = clipped(moved(clipped(moved(CORNERS, alignment.matrix)), np.linalg.inv(alignment.matrix)))
    if (edges > SEAM).sum() < 2 or len(shown) < 3 or cv2.contourArea(shown) < PHOTOGRAPH_SHOWS:
        return 0
    correlation = tiles.quantile(0.4)
    return float(np.interp(correlation, PHOTOGRAPH_CORRELATIONS, PHOTOGRAPH_SCORES))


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
