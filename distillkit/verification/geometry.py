"""Where a reference lies in a query: matched features, and RANSAC (Fischler and Bolles 1981)."""

import cv2
import numpy as np

from distillkit.evaluation.neighbours import two_nearest_codes
from distillkit.verification.features import Features
from distillkit.verification.picture import CORNERS, moved

RATIO = 0.85  # Lowe's test: the nearest feature must be this much nearer than the next
MIN_INLIERS, INLIER_PIXELS, TRIES = 6, 2.5, 300
PERSPECTIVE_GAIN = 1.15  # a homography must explain this many times the points that an affine map does
MAX_ZOOM, MAX_STRETCH = 10, 3
MIRROR = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
MAX_SHAPE_CHANGE, SAME_THUMBNAIL, PLAIN_THUMBNAIL = 1.1, 0.9, 3


def locate(query: Features, reference: Features, min_inliers: int = MIN_INLIERS) -> np.ndarray | None:
    """The 3 x 3 matrix that takes the reference's points to the query's, if enough features agree on one."""
    if min(len(query.codes), len(reference.codes)) < min_inliers:
        return None
    best, most = None, min_inliers - 1
    tries = [(_pairs(query.codes, reference.codes), np.eye(3)), (_pairs(query.mirrored_codes, reference.codes), MIRROR)]
    for (ours, theirs), flip in sorted(tries, key=lambda attempt: -len(attempt[0][0])):
        if len(ours) <= most:
            break
        sources = moved(reference.points[theirs], flip) * reference.size
        matrix, inliers = fit(sources, query.points[ours] * query.size, INLIER_PIXELS)
        if inliers > most and _is_plausible(matrix, CORNERS * reference.size):
            best, most = np.diag([*1 / query.size, 1]) @ matrix @ np.diag([*reference.size, 1]) @ flip, inliers
    return best


def locate_whole(query: Features, reference: Features) -> np.ndarray | None:
    """For images with too few features, or with ones that repeat: edge to edge, if the thumbnails are alike."""
    shapes = [features.size[0] / features.size[1] for features in (query, reference)]
    if max(shapes) > MAX_SHAPE_CHANGE * min(shapes):
        return None
    ours, theirs = (features.thumbnail.astype(np.float32) for features in (query, reference))
    if np.abs(ours - theirs).max() <= PLAIN_THUMBNAIL:
        return np.eye(3)
    ours, theirs = ours - ours.mean(), theirs - theirs.mean()
    plain, mirrored = (ours * theirs).sum(), (ours * theirs[:, ::-1]).sum()
    if max(plain, mirrored) <= SAME_THUMBNAIL * np.linalg.norm(ours) * np.linalg.norm(theirs):
        return None
    return MIRROR if mirrored > plain else np.eye(3)


def fit(sources: np.ndarray, targets: np.ndarray, pixels: float) -> tuple[np.ndarray, int]:
    """An affine map, or a homography where that is clearly better; and how many points it takes to their targets."""
    sources, targets = sources.astype(np.float32), targets.astype(np.float32)
    affine, is_inlier = cv2.estimateAffine2D(sources, targets, ransacReprojThreshold=pixels, maxIters=TRIES)
    if affine is None or not np.isfinite(affine).all():
        return np.eye(3), 0
    inliers = int(is_inlier.sum())
    needed = PERSPECTIVE_GAIN * inliers + 2  # it has two more parameters
    if inliers >= MIN_INLIERS and len(sources) > needed:
        homography, is_inlier = cv2.findHomography(sources, targets, cv2.USAC_FAST, pixels, maxIters=TRIES)
        if homography is not None and is_inlier.sum() > needed:
            return homography, int(is_inlier.sum())
    return np.vstack([affine, (0, 0, 1)]), inliers


def _pairs(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of features that match, each at most once."""
    distances, nearest = two_nearest_codes(theirs, ours)
    clear = np.flatnonzero(distances[:, 0] < RATIO * distances[:, 1])
    clear = clear[np.argsort(distances[clear, 0], kind="stable")]
    clear = clear[np.sort(np.unique(nearest[clear, 0], return_index=True)[1])]
    return nearest[clear, 0], clear


def _is_plausible(matrix: np.ndarray, corners: np.ndarray) -> bool:
    depths = np.column_stack([corners, np.ones(4)]) @ matrix[2]
    if not 1 / MAX_STRETCH < depths.min() / depths.max() < MAX_STRETCH:
        return False
    seen = moved(corners, matrix)
    across, down = (seen[1] - seen[0] + seen[2] - seen[3]) / 2, (seen[3] - seen[0] + seen[2] - seen[1]) / 2
    linear = np.column_stack([across, down]) / corners[2]
    largest, smallest = np.linalg.svd(linear, compute_uv=False)
    return bool(
        np.linalg.det(linear) > 0 and smallest > 1 / MAX_ZOOM and largest < min(MAX_ZOOM, MAX_STRETCH * smallest)
    )
