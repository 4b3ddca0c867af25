"""Telling a shared frame from a copy. Different pages and screenshots share letterheads, menus and wallpapers.

"Ink" is sharp marks on a plain ground, as text and buttons are.
"""

from functools import cached_property

import cv2
import numpy as np

from distillkit.verification.alignment import Alignment
from distillkit.verification.picture import Picture, moved, warped
from distillkit.verification.regions import NO_SEAM, area_of, has_seams, overlap, placing, rectangles, seams
from distillkit.verification.tiles import Tiles, gradients, hull_of, tile_means

SIDE = 480  # words must be told apart
PAPER_OF_INK, PAPER_SHARE, INK_LEVELS, INK_SAMPLES = 0.06, 0.3, 64, 32
INK_SHARES, MOST_REPLACED = (0.55, 0.8), (0.55, 0.1)  # the more ink, the less may be replaced
EDGE_LEVELS, HAS_EDGES, SAME_DIRECTION, KEPT = 6, 0.08, 0.85, 0.72
ADDED_WEIGHT, UPRIGHT_PIXELS = 0.4, 1
EXACT, MOST_ON_WALLPAPER = 0.9, 0.08
MIN_WINDOW, MOST_IN_WINDOW, MOST_IN_PAGE = 0.04, 0.7, 0.15
APART, LARGER = 0.05, 1.1
PAGE_WEIGHT = 1 / 3  # of its area; other comments beside the same photo leave it a copy


class FrameTest:
    def __init__(self, query: Picture, reference: Picture, alignment: Alignment, tiles: Tiles) -> None:
        self.query, self.reference, self.alignment, self.tiles = query, reference, alignment, tiles
        self._reference_ink = self._ink(reference, alignment.to_reference)
        self.ink_share = float(np.average(self._reference_ink, weights=tiles.shared_weight * tiles.agreeing + 1e-9))

    def excess(self) -> float:
        """How many times more is replaced than a copy may have. Above 1, they share a frame and no more."""
        if self.alignment.distortion(self.tiles.hull)[1] > UPRIGHT_PIXELS:  # scans lie askew, but screenshots never do
            return self._in_page()
        return max(self._in_page(), self._on_wallpaper(), self._in_window())

    @property
    def is_page(self) -> bool:
        return self.ink_share > INK_SHARES[1]

    def _in_page(self) -> float:
        if self.ink_share < INK_SHARES[0]:
            return 0
        # Beyond a photo's agreeing part lies what it was pasted on; beyond a letterhead, the letter.
        where = self.tiles.hull | (self.is_page or self.alignment.is_in_place)
        return self._replaced_share(where, where) / float(np.interp(self.ink_share, INK_SHARES, MOST_REPLACED))

    def _on_wallpaper(self) -> float:
        """Each image has ink of its own amid the photo that they share. Captions beside a photo do not count."""
        tiles, photo = self.tiles, self.tiles.agreeing & ~self._reference_ink
        if not photo.any():
            return 0
        wallpaper = hull_of(photo)
        doubtful = wallpaper & (tiles.correlation < EXACT) & (tiles.weight > 0)
        if (doubtful & self._reference_ink).sum() < MOST_ON_WALLPAPER * wallpaper.sum():
            return 0
        inks = self._reference_ink, self._ink(self.query, self.alignment.to_query)
        return min(self._replaced_share(doubtful & ink, wallpaper) for ink in inks) / MOST_ON_WALLPAPER

    def _in_window(self) -> float:
        """Both have a rectangle in one place, with another picture or text in it, and none as large that agrees."""
        tiles, alignment = self.tiles, self.alignment
        others = (tiles.weight > 0) & ~tiles.agreeing
        block = cv2.morphologyEx((tiles.hull & ~tiles.agreeing).astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
        if (tiles.weight * block).sum() < MIN_WINDOW / 2 * tiles.weight.size:
            return 0
        places = moved(alignment.tile_centres().reshape(-1, 2), alignment.to_reference).reshape(*others.shape, 2)
        differing, agreeing = [], []
        for box in rectangles(self.reference)[0]:
            window = np.minimum(places - box[:2], box[2:] - places).min(-1) > 0
            area, weights = float(area_of(box)), tiles.weight * window
            if area < MIN_WINDOW or not weights.any() or not self._is_window(box):
                continue
            share = np.average(others, weights=weights)
            if np.average(self._reference_ink, weights=weights) > INK_SHARES[1]:
                if self._replaced_share(window, window) > MOST_IN_PAGE:
                    differing.append((box, area * PAGE_WEIGHT))
            elif share > MOST_IN_WINDOW:
                differing.append((box, area))
            elif share < 1 - MOST_IN_WINDOW:
                agreeing.append(box)
        for box, area in differing:
            beside = [area_of(other) for other in agreeing if overlap(box, other[None])[0] < APART]
            if area > LARGER * max(beside, default=0):
                return 2
        return 0

    def _is_window(self, box: np.ndarray) -> bool:
        """Whether the query has the reference's rectangle too. Any horizon makes one in a corner, so that is none."""
        sides = seams(self.query, self.alignment.matrix @ placing(box))
        has_opposite_sides = np.isfinite(sides[:2] + sides[2:]).any()
        return bool(has_opposite_sides and not (sides < NO_SEAM).any() and has_seams(self.reference, box))

    def _ink(self, picture: Picture, to_picture: np.ndarray) -> np.ndarray:
        spread = cv2.morphologyEx(picture.grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        rows, columns = self.tiles.weight.shape
        spread = warped(spread, to_picture, (INK_SAMPLES * columns, INK_SAMPLES * rows))
        by_tile = spread.reshape(rows, INK_SAMPLES, columns, INK_SAMPLES).swapaxes(1, 2).reshape(rows, columns, -1)
        sharpest = by_tile.max(-1)
        is_paper = by_tile <= PAPER_OF_INK * sharpest[..., None]  # JPEG and scanners leave it a little rough
        return (is_paper.mean(-1) > PAPER_SHARE) & (sharpest > INK_LEVELS)

    def _replaced_share(self, counted: np.ndarray, among: np.ndarray) -> float:
        """Both are masks of tiles."""
        replaced, weights = self._replaced
        counted, among = (cv2.resize(mask.astype(np.float32), weights.shape[::-1]) for mask in (counted, among))
        return float((replaced * counted).sum() / ((weights * among).sum() + 1))

    @cached_property
    def _replaced(self) -> tuple[np.ndarray, np.ndarray]:
        """On a finer grid: the weights of the tiles that are others in each image, and those of all with edges.

        A stamp or a scribble leaves the old edges showing, and so replaces nothing.
        """
        alignment = self.alignment.finer(self.query, self.reference, SIDE)
        ours, theirs = (gradients(image, 1) for image in (alignment.query, alignment.reference))
        lengths = [cv2.magnitude(*cv2.split(field)) for field in (ours, theirs)]
        product = ours * theirs
        is_parallel = product[..., 0] + product[..., 1] > SAME_DIRECTION * lengths[0] * lengths[1] + 0.25
        edges = [length**2 / (length**2 + EDGE_LEVELS**2) for length in lengths]
        amounts = [tile_means(edge) for edge in edges]
        lost = [tile_means(edge * is_parallel) < KEPT * amount for edge, amount in zip(edges, amounts)]
        has_edges = (np.maximum(*amounts) > HAS_EDGES) & alignment.tiles_in_query()
        is_added = np.minimum(*amounts) < np.maximum(*amounts) / 10  # one image is blank here
        weights = has_edges * np.where(is_added, ADDED_WEIGHT, 1)
        return weights * np.where(is_added, lost[0] | lost[1], lost[0] & lost[1]), weights
