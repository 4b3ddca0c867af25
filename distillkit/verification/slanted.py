"""Finding a print or a screen in a photograph, and straightening it."""

import cv2
import numpy as np
from PIL import Image

from distillkit.verification.picture import CORNERS, Picture, clockwise, scaled, warped
from distillkit.verification.regions import SIDE, seams

MIN_AREA, MAX_AREA = 0.05, 0.9
MIN_SEAMS, CLEAR_SEAM, SAME_CORNERS, MOST = 8, 5, 0.08, 2
PERCENTILES = 10, 30, 50, 70, 90


def quadrilaterals(picture: Picture) -> list[np.ndarray]:
    """For the shapes with the four clearest straight sides, the matrices that take a unit square to them."""
    found = []
    for corners in _four_cornered(cv2.GaussianBlur(picture.at_side(SIDE), (0, 0), 1)):
        matrix = cv2.getPerspectiveTransform(CORNERS, corners)
        found.append((np.nan_to_num(seams(picture, matrix)).clip(max=CLEAR_SEAM).sum(), corners, matrix))
    distinct: list[tuple[np.ndarray, np.ndarray]] = []
    for strength, corners, matrix in sorted(found, key=lambda shape: -shape[0]):
        if strength > MIN_SEAMS and all(np.abs(corners - other).max() > SAME_CORNERS for other, _ in distinct):
            distinct.append((corners, matrix))
    return [matrix for _, matrix in distinct[:MOST]]


def _four_cornered(grey: np.ndarray) -> list[np.ndarray]:
    """Among the outlines of its edges, and of its darker and lighter parts."""
    masks = [cv2.dilate(cv2.Canny(grey, 20, 50), np.ones((2, 2), np.uint8))]
    masks += [(grey <= level).astype(np.uint8) for level in np.percentile(grey, PERCENTILES)]
    shapes = []
    for mask in masks:
        for hull in map(cv2.convexHull, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]):
            if MIN_AREA < cv2.contourArea(hull) / grey.size < MAX_AREA:
                shapes.append(cv2.approxPolyDP(hull, 0.03 * cv2.arcLength(hull, True), True)[:, 0])
    return [clockwise(((shape + 0.5) / grey.shape[::-1]).astype(np.float32)) for shape in shapes if len(shape) == 4]


def straightened(picture: Picture, to_picture: np.ndarray) -> Picture:
    pixels = scaled(np.asarray(picture.image), min(1, 2 * SIDE / picture.side))
    return Picture(Image.fromarray(warped(pixels, to_picture, (SIDE, SIDE))))
