"""Spending a small student's pixels on the middle of the teacher's view, where the photos reward that."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from distillkit.console import log
from distillkit.models.encoder import Encoder
from distillkit.models.spec import USUAL_CROP
from distillkit.recipe.schema import Recipe
from distillkit.training.features import sample_of
from distillkit.training.resources import Resources

CANDIDATES = 1.0, 1.25, 1.6, 2.0
TRIAL_SHARE = 0.2  # of the steps; an untrained student prefers any zoom that restores the teacher's scale
JUDGED_IMAGES = 128
CLEAR_GAIN = 2  # standard errors


def zoom_of(networks: Mapping[str, Encoder], recipe: Recipe) -> float:
    """The student's crop records its zoom, so that checkpoints, saved models and exports all carry it."""
    crops = {role: network.spec.preprocessing.crop_fraction for role, network in networks.items()}
    whole = crops.get("teacher") or USUAL_CROP
    if not (recipe.student and recipe.student.zoom):  # a saved student may bring one; the usual crop is none
        whole = min(whole, USUAL_CROP)
    return max(1, whole / (crops.get("student") or whole))


def set_zoom(network: Encoder, teacher: Encoder, zoom: float) -> None:
    if seen := teacher.spec.preprocessing.crop_fraction:
        network.spec = network.spec.preprocessed(crop_fraction=seen / zoom)


def choose_zoom(errors: Mapping[float, np.ndarray], teacher_errors: Callable[[float], np.ndarray]) -> float:
    """The zoom with the least error, if it clearly beats none. Errors are of each image; NaN for an unreadable one.

    Where the teacher itself does worse with only that middle, the edges matter, and more training would show it.
    """
    for zoom in sorted(errors, key=lambda zoom: np.nanmean(errors[zoom])):
        gains = errors[1] - errors[zoom]
        if not np.nanmean(gains) > CLEAR_GAIN * np.nanstd(gains) / len(gains) ** 0.5:
            break
        if np.nanmean(teacher_errors(zoom)) <= np.nanmean(errors[zoom]):
            return zoom
    return 1


class ZoomTrial:
    """A phase's first steps take the zooms in turn. The student then keeps the one that lands nearest the teacher."""

    def __init__(self, networks: Mapping[str, Encoder], steps: int, resources: Resources) -> None:
        student, teacher = self.student, self.teacher = networks["student"], networks["teacher"]
        self.resources = resources
        most = teacher.size / student.size if teacher.spec.preprocessing.crop_fraction else 1
        self.zooms = [zoom for zoom in CANDIDATES if zoom <= max(1, most)]  # beyond that, the teacher sees less detail
        rounds = int(TRIAL_SHARE * steps) // len(self.zooms) if len(self.zooms) > 1 else 0
        self.steps = rounds * len(self.zooms)

    def before_step(self, step: int) -> None:
        if step < self.steps:
            set_zoom(self.student, self.teacher, self.zooms[step % len(self.zooms)])
        elif step == self.steps > 0:
            zoom = self._judge()
            set_zoom(self.student, self.teacher, zoom)
            log.info("the student keeps a zoom of %g", zoom)

    def _judge(self) -> float:
        items = sample_of(self.resources.dataset.train, JUDGED_IMAGES)
        wanted = self.resources.embedder(self.teacher, items)

        def errors(network: Encoder, zoom: float) -> np.ndarray:
            set_zoom(zoomed := network.variant(network.spec), self.teacher, zoom)
            return np.square(self.resources.embedder(zoomed, items) - wanted).sum(1)

        return choose_zoom({zoom: errors(self.student, zoom) for zoom in self.zooms}, partial(errors, self.teacher))
