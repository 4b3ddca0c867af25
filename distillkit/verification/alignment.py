"""The part that two pictures share, drawn from each on one grid of pixels."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from distillkit.verification.geometry import MIN_INLIERS, fit
from distillkit.verification.picture import CORNERS, Picture, moved, scaled, to_pixels, warped
from distillkit.verification.regions import placing

TILE, MIN_SIDE = 16, 96
MIN_OVERLAP = 0.01  # of the reference's area
SAME_PLACE = 0.03
TRACKED_PIXELS, TRACK_WINDOW = 0.6, 19
TRACK_UNTIL = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.03


def clipped(polygon: np.ndarray) -> np.ndarray:
    """The part of a convex polygon that lies within the image. It has no corners if there is none."""
    # A side that lies exactly on the image's edge can make OpenCV miss corners.
    area, corners = cv2.intersectConvexConvex(polygon * 1000, (CORNERS - 0.5) * 1000.31 + 500)
    return (corners[:, 0] / 1000).clip(0, 1) if area > 0 and corners is not None else CORNERS[:0]


def shown_share(matrix: np.ndarray) -> float:
    """How much of an image the matrix places within the other."""
    if len(within := clipped(moved(CORNERS, matrix))) < 3:
        return 0
    return float(cv2.contourArea(moved(within, np.linalg.inv(matrix))))


@dataclass
class Alignment:
    """The grid is upright in the reference. The matrices take shares of the grid to shares of each picture."""

    to_query: np.ndarray
    to_reference: np.ndarray
    size: tuple[int, int]
    query_source: np.ndarray  # its pixels at about the grid's scale
    sharp_reference: np.ndarray
    blurs: tuple[float, float] = 0, 0  # in pixels, of the query and the reference

    @classmethod
    def of(cls, query: Picture, reference: Picture, matrix: np.ndarray, side: float) -> Self | None:
        """It has at most that side, and no finer pixels than either picture."""
        in_query = clipped(moved(CORNERS, matrix))
        if len(in_query) < 3:
            return None
        in_reference = moved(in_query, np.linalg.inv(matrix)).clip(0, 1)
        if (area := cv2.contourArea(in_reference)) < MIN_OVERLAP:
            return None
        sides = query.side * np.sqrt(cv2.contourArea(in_query)), reference.side * np.sqrt(area)
        side = max(MIN_SIDE, min(side, *sides))
        start, extent = in_reference.min(0), np.ptp(in_reference, axis=0)
        tiles = np.round(extent * reference.grey.shape[::-1] * side / sides[1] / TILE).clip(1, 256)
        size = int(tiles[0]) * TILE, int(tiles[1]) * TILE
        to_reference = placing(np.concatenate([start, start + extent]))
        # Shrinking first keeps fine detail from aliasing.
        ours, theirs = (scaled(p.grey, min(1, side / own)) for p, own in zip((query, reference), sides))
        return cls(matrix @ to_reference, to_reference, size, ours, warped(theirs, to_reference, size))

    @property
    def query(self) -> np.ndarray:
        return _blurred(warped(self.query_source, self.to_query, self.size), self.blurs[0])

    @property
    def reference(self) -> np.ndarray:
        return _blurred(self.sharp_reference, self.blurs[1])

    @property
    def matrix(self) -> np.ndarray:
        """From the reference to the query."""
        return self.to_query @ np.linalg.inv(self.to_reference)

    @property
    def is_in_place(self) -> bool:
        """Whether the two pictures lie edge to edge."""
        return bool(np.abs(moved(CORNERS, self.matrix) - CORNERS).max() < SAME_PLACE)

    def distortion(self, tiles: np.ndarray) -> tuple[float, float]:
        """By how many pixels these tiles lie off the best affine map, and off the best with no turn or shear."""
        centres = self.tile_centres()[tiles]
        sources = np.column_stack([centres * self.size, np.ones(len(centres))])
        targets = moved(centres, self.to_query) * self.query_source.shape[::-1]
        affine = np.linalg.lstsq(sources, targets)[0]
        upright = np.zeros((3, 2))
        for axis in (0, 1):
            upright[[axis, 2], axis] = np.linalg.lstsq(sources[:, [axis, 2]], targets[:, axis])[0]
        scale = np.sqrt(abs(np.linalg.det(affine[:2]))) + 1e-9
        misses = [np.linalg.norm(sources @ fitted - targets, axis=1).mean() / scale for fitted in (affine, upright)]
        return float(misses[0]), float(misses[1])

    def finer(self, query: Picture, reference: Picture, side: float) -> Self:
        """The same part, with more pixels if the pictures have them."""
        finer = (not any(self.blurs) and self.of(query, reference, self.matrix, side)) or replace(self)
        finer.refine()
        return finer

    def tile_centres(self) -> np.ndarray:
        """(rows, columns, 2), as shares of the grid."""
        columns, rows = ((np.arange(length // TILE) + 0.5) * TILE / length for length in self.size)
        return np.stack(np.meshgrid(columns, rows), -1).astype(np.float32)

    def tiles_in_query(self) -> np.ndarray:
        centres = self.tile_centres()
        places = moved(centres.reshape(-1, 2), self.to_query).reshape(centres.shape)
        return (places.min(-1) > 0) & (places.max(-1) < 1)

    def refine(self) -> np.ndarray:
        """Features are found in small images. Tracking each tile (Lucas and Kanade 1981) makes the map exact.

        Returns:
            (rows, columns, 2): by how many pixels each tile is still out of place. NaN where that is not known.
        """
        to_grid, inside = to_pixels(*self.size), self.tiles_in_query()
        shifts = np.full((*inside.shape, 2), np.nan, np.float32)
        if inside.sum() < MIN_INLIERS:
            return shifts
        starts = moved(self.tile_centres()[inside], to_grid)
        images = _evenly_lit(self.reference), _evenly_lit(self.query)
        ends, found, _ = cv2.calcOpticalFlowPyrLK(
            *images, starts, starts.copy(), winSize=(TRACK_WINDOW, TRACK_WINDOW), maxLevel=1, criteria=TRACK_UNTIL
        )
        if (tracked := found[:, 0] > 0).sum() < MIN_INLIERS:
            return shifts
        correction, inliers = fit(starts[tracked], ends[tracked], TRACKED_PIXELS)
        corners = moved(CORNERS, to_grid)
        if inliers < MIN_INLIERS or not np.abs(moved(corners, correction) - corners).max() < max(self.size) / 4:
            return shifts
        self.to_query = self.to_query @ np.linalg.inv(to_grid) @ correction @ to_grid
        shifts[inside] = np.where(tracked[:, None], ends - moved(starts, correction), np.nan)
        return shifts


def _blurred(grey: np.ndarray, blur: float) -> np.ndarray:
    return cv2.GaussianBlur(grey.astype(np.float32), (0, 0), blur) if blur else grey


def _evenly_lit(grey: np.ndarray) -> np.ndarray:
    """With the same brightness and contrast everywhere, since tracking compares raw values."""
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 1)
    detail = smooth - cv2.blur(smooth, (13, 13))
    return cv2.convertScaleAbs(detail / (cv2.blur(np.abs(detail), (21, 21)) + 1), alpha=30, beta=128)
