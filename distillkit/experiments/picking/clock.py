"""Fitting runs into the time that is left."""

import math
from collections.abc import Container, Mapping
from time import perf_counter

from distillkit.console import log
from distillkit.recipe.schema import Recipe
from distillkit.tasks.splits import Splits
from distillkit.training.callbacks.base import Callback
from distillkit.training.callbacks.zoom_trial import JUDGED_IMAGES
from distillkit.training.features import FOR_A_COVARIANCE
from distillkit.training.loop import PhaseLoop

LEARNING_PASSES = 3  # the backward pass costs twice the forward one
LOADING_SECONDS, EXPORT_SECONDS = 10, 25
Pace = Mapping[str, float]  # for each network, the seconds that it takes to embed an image


class Clock:
    def __init__(self, minutes: float | None) -> None:
        self._started, self.seconds = perf_counter(), 60 * minutes if minutes else math.inf

    @property
    def used(self) -> float:
        return perf_counter() - self._started

    def left(self, share: float = 1) -> float:
        """The seconds until this share of the time has gone."""
        return share * self.seconds - self.used


def starting_seconds(pace: Pace, recipe: Recipe, splits: Splits) -> float:
    """What a run takes however few its steps are, before the final scores."""
    looks = sum(phase.validations + 1 for phase in recipe.phases.values() if phase.validations)
    watched = looks * len(splits.val.items) if splits.val else 0
    images = min(len(splits.train), FOR_A_COVARIANCE) + watched + JUDGED_IMAGES
    return LOADING_SECONDS + images * (pace["teacher"] + pace["student"])


def scoring_seconds(pace: Pace, splits: Splits) -> float:
    """The teacher embeds the test images once, and three models do at the student's size."""
    return LOADING_SECONDS + len(splits.test.items) * (pace["teacher"] + 3 * pace["student"])


def training_seconds(pace: Pace, recipe: Recipe, steps: Mapping[str, int]) -> float:
    seconds = 0.0
    for name, phase in recipe.phases.items():
        targets = 0 if "teacher" in phase.learn else pace["teacher"] / phase.reuse
        a_view = targets + LEARNING_PASSES * sum(pace[role] for role in phase.learn)
        seconds += steps[name] * phase.batch * phase.views.count * a_view
    return seconds


def scaled(steps: Mapping[str, int], share: float) -> dict[str, int]:
    return {name: max(1, round(min(1, share) * count)) for name, count in steps.items()}


class Deadline(Callback):
    """Stops a phase that the estimates got wrong. The `spared` ones are shared with other runs, and must be whole."""

    def __init__(self, seconds: float, spared: Container[str]) -> None:
        self.end, self.spared = perf_counter() + seconds, spared

    def after_step(self, loop: PhaseLoop) -> None:
        if perf_counter() > self.end and loop.name not in self.spared and not loop.is_finished:
            log.warning("time is up, so the phase %s ends after %d of %d steps", loop.name, loop.step, loop.steps)
            loop.statistics["out_of_time"] = True
            loop.stop()
