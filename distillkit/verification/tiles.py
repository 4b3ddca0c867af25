"""How well two aligned images agree, tile by tile."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from distillkit.verification.alignment import TILE, Alignment

SMOOTHING = 1.1  # pixels
BLURS, BLUR_GAIN = (1.2, 2.4, 3.6, 5), 0.002
AGREES, TEXTURED = 0.75, 0.2


def tile_means(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, None, fx=1 / TILE, fy=1 / TILE, interpolation=cv2.INTER_AREA)


def gradients(grey: np.ndarray, smoothing: float) -> np.ndarray:
    """(height, width, 2)."""
    smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), smoothing)
    return cv2.merge([cv2.Sobel(smooth, -1, 1, 0, ksize=1), cv2.Sobel(smooth, -1, 0, 1, ksize=1)])


def weighted_quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    order = np.argsort(values, axis=None)
    below = weights.ravel()[order].cumsum(dtype=float)
    return float(values.ravel()[order[below.searchsorted(share * below[-1])]])


@dataclass
class Tiles:
    """Each array is (rows, columns). Weights run from 0 for a plain tile to 1, and are 0 outside the query."""

    correlation: np.ndarray
    weight: np.ndarray  # a half where only one of the images has texture
    shared_weight: np.ndarray  # of the plainer one

    @classmethod
    def of(cls, alignment: Alignment) -> Self:
        fields = [gradients(image, SMOOTHING) for image in (alignment.query, alignment.reference)]
        return cls.of_gradients(fields[0], fields[1], alignment.tiles_in_query())

    @classmethod
    def of_gradients(cls, ours: np.ndarray, theirs: np.ndarray, inside: np.ndarray) -> Self:
        """The two directions count alike. Otherwise any two lines of text would agree, for being lines."""
        means = tile_means(ours), tile_means(theirs)
        variances = [
            (tile_means(field * field) - mean * mean).clip(min=0) for field, mean in zip((ours, theirs), means)
        ]
        covariance = tile_means(ours * theirs) - means[0] * means[1]
        textures = [variance / (variance + 1) for variance in variances]
        weights = (textures[0] + textures[1]) / 2
        correlations = covariance / np.sqrt(variances[0] * variances[1] + 1e-4)
        correlation = ((weights * correlations).sum(-1) / (weights.sum(-1) + 1e-6)).clip(-1, 1)
        return cls(correlation, weights.mean(-1) * inside, np.minimum(*textures).mean(-1) * inside)

    def quantile(self, share: float) -> float:
        return weighted_quantile(self.correlation, self.weight, share)

    def mean(self) -> float:
        return float((self.correlation.clip(min=0) * self.weight).sum() / (self.weight.sum() + 1e-6))

    @cached_property
    def agreeing(self) -> np.ndarray:
        """A tile that agrees by chance seldom has two neighbours that do."""
        alike = (self.correlation > AGREES) & (self.weight > TEXTURED)
        around = cv2.boxFilter(alike.astype(np.uint8), -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT)
        return alike & (around >= 3)

    @cached_property
    def hull(self) -> np.ndarray:
        """The convex hull of the agreeing tiles. Of a crop that was pasted on another image, that is the crop."""
        return hull_of(self.agreeing)


def hull_of(tiles: np.ndarray) -> np.ndarray:
    mask = np.zeros(tiles.shape, np.uint8)
    cv2.fillConvexPoly(mask, cv2.convexHull(np.argwhere(tiles)[:, ::-1].astype(np.int32)), 1)
    return mask > 0


def lost_sharpness(alignment: Alignment, tiles: Tiles) -> tuple[float, float]:
    """The blurs, for the query and the reference, that make the sharper one most like the other."""
    images, inside = (alignment.query, alignment.reference), alignment.tiles_in_query()
    for sharper in (1, 0):
        best, before = 0.0, tiles
        other = gradients(images[1 - sharper], SMOOTHING)
        for blur in BLURS:
            tried = Tiles.of_gradients(gradients(images[sharper], np.hypot(SMOOTHING, blur)), other, inside)
            # Different words also agree more once they are blurred, but the letterhead then agrees less.
            if tried.mean() <= before.mean() + BLUR_GAIN or tried.quantile(0.9) < before.quantile(0.9) - BLUR_GAIN:
                break
            best, before = blur, tried
        if best:
            # Below its blur, the blurred image holds only noise.
            own, others = float(np.hypot(best, best / 2)), best / 2
            return (others, own) if sharper else (own, others)
    return 0, 0
