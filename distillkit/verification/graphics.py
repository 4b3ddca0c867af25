"""Text pages and screenshots. Different ones share letterheads, menus and buttons, so nearly all must agree."""

import cv2
import numpy as np

from distillkit.verification.alignment import Alignment, warped
from distillkit.verification.picture import Picture
from distillkit.verification.tiles import Tiles, gradients, tile_means

SIDE = 480  # words must be told apart
PAPER_LEVELS, PAPER_SHARE, INK_LEVELS = 8, 0.3, 64
INK_SHARES, MOST_REPLACED = (0.5, 0.8), (0.45, 0.1)  # the more ink, the less may be replaced
EDGE_LEVELS, HAS_EDGES, SAME_DIRECTION, KEPT = 6, 0.08, 0.85, 0.72
ADDED_WEIGHT = 0.2


def replacement(query: Picture, reference: Picture, alignment: Alignment, tiles: Tiles) -> float:
    """Above 1 if they share a frame and no more. For a photo it is 0."""
    if (ink := _ink_share(reference, alignment, tiles)) < INK_SHARES[0]:
        return 0
    return _replaced_share(query, reference, alignment.matrix) / float(np.interp(ink, INK_SHARES, MOST_REPLACED))


def _ink_share(reference: Picture, alignment: Alignment, tiles: Tiles) -> float:
    """How much of what agrees is sharp marks on a plain ground."""
    spread = cv2.morphologyEx(reference.grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    rows, columns = tiles.weight.shape
    size = 32 * columns, 32 * rows
    spread = warped(spread, alignment.to_reference, size).reshape(rows, 32, columns, 32)
    is_ink = ((spread <= PAPER_LEVELS).mean((1, 3)) > PAPER_SHARE) & (spread.max((1, 3)) > INK_LEVELS)
    return float(np.average(is_ink, weights=tiles.shared_weight * tiles.agreeing + 1e-9))


def _replaced_share(query: Picture, reference: Picture, matrix: np.ndarray) -> float:
    """How much of the content is another in each image. A stamp or a scribble leaves the old edges showing."""
    if not (alignment := Alignment.of(query, reference, matrix, SIDE)):
        return 1
    alignment.refine()
    ours, theirs = (gradients(image, 1) for image in (alignment.query, alignment.reference))
    lengths = [cv2.magnitude(*cv2.split(field)) for field in (ours, theirs)]
    product = ours * theirs
    is_parallel = product[..., 0] + product[..., 1] > SAME_DIRECTION * lengths[0] * lengths[1] + 0.25
    edges = [length**2 / (length**2 + EDGE_LEVELS**2) for length in lengths]
    amounts = [tile_means(edge) for edge in edges]
    lost = [tile_means(edge * is_parallel) < KEPT * amount for edge, amount in zip(edges, amounts)]
    has_edges = (np.maximum(*amounts) > HAS_EDGES) & alignment.tiles_in_query()
    is_added = np.minimum(*amounts) < np.maximum(*amounts) / 10  # one image is blank here
    differs = np.where(is_added, lost[0] | lost[1], lost[0] & lost[1])
    weights = has_edges * np.where(is_added, ADDED_WEIGHT, 1)
    return float((differs * weights).sum() / (weights.sum() + 1))
