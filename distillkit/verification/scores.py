"""Two ways in which aligned pixels show a copy. Each gives a score from 0 to 1."""

import numpy as np

from distillkit.verification.alignment import Alignment, shown_share
from distillkit.verification.tiles import Tiles, weighted_quantile

VERIFIED = 0.5  # the least score of a match
WEAK_SEAM, SEAM, REACHES_EDGE = 1.7, 2, 0.4
PHOTOGRAPH_SHOWS = 0.8
PHOTOGRAPH_CORRELATIONS, PHOTOGRAPH_SCORES = (0.2, 0.6, 1), (0, VERIFIED, 0.85)


def as_edit(alignment: Alignment, tiles: Tiles, shifts: np.ndarray, seams: np.ndarray) -> float:
    """An edit moves all pixels by one exact map; a second shot does not. The weights are a logistic regression's."""
    agreeing = tiles.agreeing
    tracked = agreeing & ~np.isnan(shifts[..., 0])
    if not tracked.any():
        return 0
    parallax = weighted_quantile(np.linalg.norm(shifts[tracked], axis=1), tiles.shared_weight[tracked], 0.5)
    # A crop that was pasted is judged alone. A part that stays in its place while the rest changes is a frame.
    weights = tiles.weight if alignment.is_in_place else tiles.weight * tiles.hull
    correlation, where_agreeing = (weighted_quantile(tiles.correlation, w, 0.5) for w in (weights, weights * agreeing))
    sides = np.array([side.mean() for side in (agreeing[0], agreeing[:, -1], agreeing[-1], agreeing[:, 0])])
    scene_goes_on = ((seams < WEAK_SEAM) & (sides > REACHES_EDGE)).any()  # beyond the reference's edge
    perspective, tilt = alignment.distortion(tiles.hull)
    log_odds = (
        -3.2 * np.log(parallax + 0.02)
        + 1.35 * np.log(1.002 - where_agreeing)  # noise explains some parallax
        - 5.8 * tiles.shared_weight[tiles.hull].mean()  # and so does faint texture
        - 1.5 * np.log(1.002 - correlation)
        + 1.5 * np.log(agreeing.sum())
        + 4.5 * np.average(tiles.hull, weights=tiles.weight)
        - 1.05 * np.log(min(perspective, 0.5) + 0.05)
        - 1.1 * np.log(min(tilt, 1) + 0.05)
        - 2.5 * scene_goes_on
        - 11.7
    )
    return float(1 / (1 + np.exp(-log_odds / 3)))  # flattened, so that scores near 1 still differ


def as_photograph(alignment: Alignment, tiles: Tiles, seams: np.ndarray) -> float:
    """A photograph of a print or a screen aligns loosely, but shows the picture's edges and all between them."""
    if (seams > SEAM).sum() < 2 or shown_share(alignment.matrix) < PHOTOGRAPH_SHOWS:
        return 0
    return float(np.interp(tiles.quantile(0.4), PHOTOGRAPH_CORRELATIONS, PHOTOGRAPH_SCORES))
