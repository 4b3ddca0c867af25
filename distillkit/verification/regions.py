"""The parts of a query that could be a picture of their own. A box is left, top, right and bottom, as shares."""

from itertools import product

import cv2
import numpy as np
from PIL import Image

from distillkit.verification.picture import CORNERS, Picture, moved

SIDE, LINES, STEP_LEVELS = 288, 14, 8
MIN_OUTLINE, CLEAR_OUTLINE = 0.6, 0.85  # shares of a box's sides
MIN_SIDE, MAX_ASPECT = 0.1, 3
MOST_RECTANGLES, MOST_FAINT = 24, 6
WINDOWS = 1, 0.55  # of the shorter side
MOST_ALONG, SOLID_CELLS = 8, 7
SEAM_REACH, SEAM_SAMPLES, NO_SEAM = 0.06, (64, 25), 1.3


def corners_of(box: np.ndarray) -> np.ndarray:
    return (box[:2] + CORNERS * (box[2:] - box[:2])).astype(np.float32)


def placing(box: np.ndarray) -> np.ndarray:
    """The matrix that takes a unit square to the box."""
    return np.array([[box[2] - box[0], 0, box[0]], [0, box[3] - box[1], box[1]], [0, 0, 1]])


def area_of(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)


def overlap(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union."""
    shared = area_of(np.concatenate([np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])], 1))
    return shared / (area_of(box) + area_of(others) - shared)


def rectangles(picture: Picture) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Upright boxes with a straight edge along each side, as in a collage: the clear ones, and the faint ones."""
    width, height = (max(8, round(length * SIDE / picture.side)) for length in picture.grey.shape[::-1])
    pixels = cv2.resize(np.asarray(picture.image), (width, height), interpolation=cv2.INTER_AREA)
    columns, down = _lines(pixels)
    rows, across = _lines(cv2.transpose(pixels))
    pairs = [np.triu_indices(len(places), 1) for places in (columns, rows)]
    (left, right), (top, bottom) = (index[:, None] for index in pairs[0]), pairs[1]
    x0, y0, x1, y1 = np.broadcast_arrays(columns[left], rows[top], columns[right], rows[bottom])
    sides = [(down[line, y1] - down[line, y0]) / (y1 - y0) for line in (left, right)]
    sides += [(across[line, x1] - across[line, x0]) / (x1 - x0) for line in (top, bottom)]
    outline = (np.min(sides, 0) + np.mean(sides, 0)) / 2
    shorter, longer = np.minimum(x1 - x0, y1 - y0), np.maximum(x1 - x0, y1 - y0)
    fits = (outline > MIN_OUTLINE) & (shorter > MIN_SIDE * SIDE) & (longer < MAX_ASPECT * shorter)
    boxes = np.stack([x0, y0, x1, y1], -1)[fits] / (width, height, width, height)
    # A collage's cells come before the boxes that several of them make.
    order = np.argsort(0.2 * np.sqrt(area_of(boxes)) - outline[fits], kind="stable")
    boxes, outlines = boxes[order], outline[fits][order]
    clear: list[np.ndarray] = []
    faint: list[np.ndarray] = []
    while len(boxes) and len(clear) + len(faint) < MOST_RECTANGLES:
        (clear if outlines[0] > CLEAR_OUTLINE else faint).append(boxes[0])
        is_other = overlap(boxes[0], boxes) < 0.7
        boxes, outlines = boxes[is_other], outlines[is_other]
    return clear, faint[:MOST_FAINT]


def has_seams(picture: Picture, box: np.ndarray) -> bool:
    """Rough texture outlines any box, but gives it no seams."""
    return not (seams(picture, placing(box)) < NO_SEAM).any()


def _lines(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns with the longest upright edges, and for each the count of edge pixels above every row."""
    height, width = pixels.shape[:2]
    red, green, blue = cv2.split(cv2.absdiff(pixels[:, 2:], pixels[:, :-2]))
    step = cv2.max(cv2.max(red, green), blue).astype(np.float32)
    # Texture has steps everywhere. An edge stands out from the calmer of its sides.
    beside = np.pad(step, ((0, 0), (3, 3)), constant_values=255)
    is_edge = step > 1.5 * np.minimum(beside[:, :-6], beside[:, 6:]) + STEP_LEVELS
    run = max(3, round(MIN_SIDE * SIDE))
    in_long_run = cv2.blur(is_edge.astype(np.float32), (1, run)) > 0.75
    strength = in_long_run.sum(0, dtype=np.float32)[None]
    is_peak = (strength == cv2.dilate(strength, np.ones((1, 5), np.uint8)))[0] & (strength[0] > run / 4)
    is_peak[1:] &= ~is_peak[:-1].copy()
    peaks = np.flatnonzero(is_peak)
    peaks = np.sort(peaks[np.argsort(-strength[0, peaks], kind="stable")[:LINES]])
    near_edge = cv2.dilate(is_edge.astype(np.uint8), np.ones((1, 3), np.uint8))[:, peaks].T
    marks = np.vstack([np.ones(height), near_edge, np.ones(height)])  # the image's own sides
    return np.array([0, *(peaks + 1), width]), np.pad(marks.cumsum(1), ((0, 0), (1, 0)))


def windows(picture: Picture) -> list[np.ndarray]:
    """Squares that overlap by about a half, for a picture that has no straight outline."""
    size, boxes = np.array(picture.grey.shape[::-1]), []
    for share in WINDOWS:
        extent = share * size.min() / size
        counts = np.round(2 * (1 - extent) / extent).clip(max=MOST_ALONG - 1).astype(int) + 1
        starts = [np.linspace(0, 1 - length, count) for length, count in zip(extent, counts)]
        boxes += [np.array([*start, *(start + extent)]) for start in product(*starts)]
    return boxes


def patches(cells: np.ndarray) -> list[np.ndarray]:
    """The boxes of a mask's solid parts. Lines of text are not solid."""
    solid = cv2.morphologyEx(cells.astype(np.uint8), cv2.MORPH_OPEN, np.ones((SOLID_CELLS, SOLID_CELLS), np.uint8))
    parts = cv2.connectedComponentsWithStats(solid, connectivity=4)[2][1:]
    return [np.array([left, top, left + width, top + height]) / len(cells) for left, top, width, height, _ in parts]


def zoomed_out(image: Image.Image, size: int) -> Image.Image:
    """At half its scale, amid its mirror images. A small crop then shows its source's textures at their own size."""
    half = np.asarray(image.resize((size // 2, size // 2)))
    return Image.fromarray(np.pad(half, ((size // 4,) * 2, (size // 4,) * 2, (0, 0)), "symmetric"))


def seams(picture: Picture, matrix: np.ndarray) -> np.ndarray:
    """How many times stronger than its surroundings an edge is, along each side of a unit square that `matrix` places.

    The sides are top, right, bottom and left. One with no room beyond it in the picture gives NaN.
    """
    along, across = np.linspace(0.05, 0.95, SEAM_SAMPLES[0]), np.linspace(-SEAM_REACH, SEAM_REACH, SEAM_SAMPLES[1])
    strengths, middle = np.full(4, np.nan), SEAM_SAMPLES[1] // 2
    for side, (start, step) in enumerate(zip(CORNERS, np.roll(CORNERS, -1, 0) - CORNERS)):
        points = start + step * along[:, None, None] + (step[1], -step[0]) * across[:, None]
        places = moved(points.reshape(-1, 2), matrix).reshape(points.shape)
        just_beyond = places[:, middle + 3]
        if (has_room := ((just_beyond > 0) & (just_beyond < 1)).all(1)).mean() < 0.5:
            continue
        where = (places[has_room] * picture.grey.shape[::-1] - 0.5).astype(np.float32)
        strip = cv2.remap(picture.grey, where, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        profile = np.median(cv2.absdiff(strip[:, 2:], strip[:, :-2]), 0)
        strengths[side] = profile[middle - 3 : middle + 2].max() / (np.median(profile) + 1)
    return strengths
