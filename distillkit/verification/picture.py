"""An image as verification sees it. Places in it are shares of its width and height."""

from functools import cached_property

import cv2
import numpy as np
from PIL import Image

DECODE_SIZE = 480
LARGEST_SIDE = 1024  # every `side` in this package is that of a square with the same area
CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
WHOLE = np.eye(3)
CONTENT_CELLS, CONTENT_SIDE, FLAT_LEVELS = 48, 192, 2


def side_of(pixels: np.ndarray) -> float:
    return float(np.sqrt(pixels.shape[0] * pixels.shape[1]))


def scaled(pixels: np.ndarray, factor: float) -> np.ndarray:
    size = max(1, round(pixels.shape[1] * factor)), max(1, round(pixels.shape[0] * factor))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC)


def to_pixels(width: float, height: float) -> np.ndarray:
    """The matrix from shares to OpenCV's coordinates, which start at the first pixel's centre."""
    return np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])


def moved(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(np.asarray(points, np.float32)[None], matrix)[0]


def warped(pixels: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`matrix` takes shares of the result to shares of the image."""
    full = to_pixels(*pixels.shape[1::-1]) @ matrix @ np.linalg.inv(to_pixels(*size))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(pixels, full, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def clockwise(corners: np.ndarray) -> np.ndarray:
    """From the top left."""
    offsets = corners - corners.mean(0)
    corners = corners[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))]
    return np.roll(corners, -corners.sum(1).argmin(), 0)


def cells_in(polygon: np.ndarray) -> np.ndarray:
    """A mask like `Picture.content`."""
    mask = np.zeros((CONTENT_CELLS, CONTENT_CELLS), np.uint8)
    cv2.fillConvexPoly(mask, np.round((polygon * CONTENT_CELLS - 0.5) * 16).astype(np.int32), 1, shift=4)
    return mask > 0


class Picture:
    def __init__(self, image: Image.Image) -> None:
        factor = int(np.sqrt(image.width * image.height) / LARGEST_SIDE + 0.5)
        self.image = image.reduce(factor) if factor > 1 else image
        self.grey = np.asarray(self.image.convert("L"))
        self.side = side_of(self.grey)

    def at_side(self, side: float) -> np.ndarray:
        return scaled(self.grey, side / self.side)

    def crop(self, box: np.ndarray) -> Image.Image:
        """`box` is left, top, right and bottom."""
        (left, top), (right, bottom) = np.floor(box[:2] * self.image.size), np.ceil(box[2:] * self.image.size)
        return self.image.crop((left, top, min(right, self.image.width), min(bottom, self.image.height)))

    @cached_property
    def content(self) -> np.ndarray:
        """Which cells of a coarse grid are not one plain tone, as borders, paper and an app's background are."""
        cell = CONTENT_SIDE // CONTENT_CELLS
        small = cv2.resize(self.grey, (CONTENT_SIDE, CONTENT_SIDE), interpolation=cv2.INTER_AREA)
        spread = cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((cell, cell), np.uint8))
        return spread[cell // 2 :: cell, cell // 2 :: cell] > FLAT_LEVELS

    def content_share(self, cells: np.ndarray) -> float:
        """How much of the content these cells hold. Of a plain image, how much of its area."""
        return float(cells[self.content].mean() if self.content.any() else cells.mean())
