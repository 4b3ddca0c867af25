"""Ending a phase with the weights that scored best on the validation images."""

from copy import deepcopy
from typing import Any, Literal

from pydantic import PositiveInt

from distillkit.training.callbacks.base import Callback
from distillkit.training.loop import PhaseLoop

DISTRACTORS = 96


class KeepBest(Callback):
    """Scores at the start, and `validations` times more. Without validation images it does nothing.

    It goes `by` the run's headline score, or by an aligned student's agreement with its teacher, without labels.
    """

    def __init__(self, validations: PositiveInt = 1, by: Literal["score", "agreement"] = "score") -> None:
        self.validations, self.by = validations, by
        self.best: dict[str, Any] = {}

    def before_step(self, loop: PhaseLoop) -> None:
        if loop.step == 0 and self._validate(loop, 0) is not None and "student" in loop.learners:
            self.best["start"] = {key: self.best[key] for key in ("weights", "framings")}

    def after_step(self, loop: PhaseLoop) -> None:
        if loop.ends_part(self.validations) and (score := self._validate(loop, loop.step)) is not None:
            loop.log(validation=score)

    def _validate(self, loop: PhaseLoop, step: int) -> float | None:
        if self.by == "agreement" and loop.objective.aligns and loop.data.val:
            student, teacher = loop.networks["student"], loop.networks["teacher"]
            score: float | None = loop.data.val.agreement(student, teacher, loop.embed(teacher, DISTRACTORS))
        else:
            score = loop.score("val")
        if score is not None and (not self.best or score >= self.best["score"]):
            weights = {role: deepcopy(network.state_dict()) for role, network in loop.learners.items()}
            self.best |= {"score": score, "step": step, "weights": weights, "framings": _framings(loop)}
        return score

    def finish(self, loop: PhaseLoop) -> dict[str, Any]:
        if not self.best:
            return {}
        if loop.step < loop.steps:  # it was stopped early, perhaps at its best
            self._validate(loop, loop.step)
        if (start := self.best.get("start")) and start["framings"] != _framings(loop):
            _load(loop, start["weights"])  # a better framing must not hide what training did
            self._validate(loop, 0)
        _load(loop, self.best["weights"])
        for role, network in loop.learners.items():
            network.spec = network.spec.preprocessed(**self.best["framings"].get(role, {}))
        return {"kept_step": self.best["step"], "validation": self.best["score"]}

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state


def _framings(loop: PhaseLoop) -> dict[str, Any]:
    """Another callback may change what a network sees, and a score holds only for what it saw."""
    return {role: network.spec.preprocessing.framing for role, network in loop.learners.items()}


def _load(loop: PhaseLoop, weights: dict[str, Any]) -> None:
    for role, network in loop.learners.items():
        network.load_state_dict(weights[role])
