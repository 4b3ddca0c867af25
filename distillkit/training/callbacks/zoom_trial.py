"""Spending a small student's pixels on the middle of the teacher's view, where the photos reward that."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from distillkit.console import log
from distillkit.errors import DistillkitError
from distillkit.models.encoder import Encoder
from distillkit.training.callbacks.base import Callback
from distillkit.training.loop import PhaseLoop

JUDGED_IMAGES = 128
CLEAR_GAIN = 2  # standard errors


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


class ZoomTrial(Callback):
    """A phase's first steps take the zooms in turn. The student then keeps the one that lands nearest the teacher.

    They are a `share` of the phase, since an untrained student prefers any zoom that restores the teacher's scale.
    """

    def __init__(
        self,
        zooms: Sequence[Annotated[float, Field(gt=1, le=8)]] = (1.25, 1.6, 2.0),
        share: Annotated[float, Field(gt=0, lt=1)] = 0.2,
    ) -> None:
        self.zooms, self.share = [1.0, *zooms], share

    def setup(self, loop: PhaseLoop) -> None:
        if "student" not in loop.learners or not loop.objective.aligns:
            raise DistillkitError(f"a zoom trial needs a phase that aligns the student, and {loop.name} does not")
        student, teacher = self.student, self.teacher = loop.networks["student"], loop.networks["teacher"]
        most = teacher.size / student.size if teacher.spec.preprocessing.crop_fraction else 1
        self.zooms = [zoom for zoom in self.zooms if zoom <= max(1, most)]  # beyond that, the teacher sees less detail
        rounds = int(self.share * loop.steps) // len(self.zooms) if len(self.zooms) > 1 else 0
        self.steps = rounds * len(self.zooms)

    def before_step(self, loop: PhaseLoop) -> None:
        if loop.step < self.steps:
            zoom = self.zooms[loop.step % len(self.zooms)]
        elif loop.step == self.steps > 0:
            zoom = self._judge(loop)
            log.info("the student keeps a zoom of %g", zoom)
        else:
            return
        self.student.spec = self.student.spec.zoomed_into(self.teacher.spec, zoom)

    def _judge(self, loop: PhaseLoop) -> float:
        wanted = loop.embed(self.teacher, JUDGED_IMAGES)

        def errors(network: Encoder, zoom: float) -> np.ndarray:
            zoomed = network.variant(network.spec.zoomed_into(self.teacher.spec, zoom))
            return np.square(loop.embed(zoomed, JUDGED_IMAGES) - wanted).sum(1)

        return choose_zoom({zoom: errors(self.student, zoom) for zoom in self.zooms}, partial(errors, self.teacher))
