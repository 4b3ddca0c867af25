"""Spending a small student's pixels on the middle of the teacher's view, where the photos reward that."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from distillkit.console import log
from distillkit.errors import DistillkitError
from distillkit.models.encoder import Encoder
from distillkit.models.torch_model import frozen_copy, inference_batch
from distillkit.training.callbacks.base import Callback
from distillkit.training.loop import PhaseLoop
from distillkit.views.plan import ViewPlan
from distillkit.views.step import resize_views

JUDGED_IMAGES = 128  # every other one is framed off centre
OFF_CENTRE = 0.2  # of the side
CLEAR = 2  # standard errors


def _is_clear(gains: np.ndarray) -> bool:
    return bool(gains.mean() > CLEAR * gains.std() / len(gains) ** 0.5)


def choose_zoom(errors: Mapping[float, np.ndarray], teacher_errors: Callable[[float], np.ndarray]) -> float:
    """The zoom with the least error, if it clearly beats none. Errors are of each view, the odd ones off centre.

    A zoom is passed over if it clearly loses on those, or if the teacher itself does worse with only that middle:
    the edges then matter, and more training would show it.
    """
    for zoom in sorted(errors, key=lambda zoom: errors[zoom].mean()):
        gains = errors[1] - errors[zoom]
        if not _is_clear(gains):
            break
        if not _is_clear(-gains[1::2]) and teacher_errors(zoom).mean() <= errors[zoom].mean():
            return zoom
    return 1


def move_off_centre(views: Tensor) -> None:
    """Shift the odd views towards each corner in turn. Their mirror image fills the gap."""
    height, width = views.shape[2:]
    down, across = round(OFF_CENTRE * height), round(OFF_CENTRE * width)
    for number, view in enumerate(views[1::2]):
        top, left = 2 * down * (number % 2), 2 * across * (number // 2 % 2)
        view.copy_(F.pad(view, (across, across, down, down), "reflect")[:, top : top + height, left : left + width])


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
            zoom = loop.compute.world.on_main_process(partial(self._judge, loop))
            log.info("the student keeps a zoom of %g", zoom)
        else:
            return
        self.student.spec = self.student.spec.zoomed_into(self.teacher.spec, zoom)

    @torch.no_grad()
    def _judge(self, loop: PhaseLoop) -> float:
        views = loop.batches.sample(JUDGED_IMAGES, 1, self.teacher.spec.preprocessing, plan=ViewPlan({}))
        move_off_centre(views)
        teacher, student = frozen_copy(self.teacher), frozen_copy(self.student)

        def embed(network: Encoder, zoom: float) -> Tensor:
            top, left = (round(side * (1 - 1 / zoom) / 2) for side in views.shape[2:])
            middles = views[..., top : views.shape[2] - top, left : views.shape[3] - left].split(
                inference_batch(network)
            )
            inputs = (resize_views(part.to(network.device), network.spec.preprocessing.shape) for part in middles)
            with loop.compute.autocast():
                return torch.cat([network(images).embedding for images in inputs])

        wanted = embed(teacher, 1)

        def errors(network: Encoder, zoom: float) -> np.ndarray:
            return (embed(network, zoom) - wanted).square().sum(1).cpu().numpy()

        return choose_zoom({zoom: errors(student, zoom) for zoom in self.zooms}, partial(errors, teacher))
