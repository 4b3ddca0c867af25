"""Ending a phase with the weights that scored best on the validation images."""

from copy import deepcopy
from typing import Any, Literal

from pydantic import PositiveInt

from distillkit.training.callbacks.base import Callback
from distillkit.training.loop import PhaseLoop


class KeepBest(Callback):
    """Scores at the start, and `validations` times more. Without validation images it does nothing.

    It goes `by` the run's headline score, or by an aligned student's agreement with its teacher, without labels.
    """

    def __init__(self, validations: PositiveInt = 1, by: Literal["score", "agreement"] = "score") -> None:
        self.validations, self.by = validations, by
        self.best: dict[str, Any] = {}

    def before_step(self, loop: PhaseLoop) -> None:
        if loop.step == 0:
            self._validate(loop)

    def after_step(self, loop: PhaseLoop) -> None:
        if loop.ends_part(self.validations) and (score := self._validate(loop)) is not None:
            loop.log(validation=score)

    def _validate(self, loop: PhaseLoop) -> float | None:
        if self.by == "agreement" and loop.objective.aligns and loop.data.val:
            score: float | None = loop.data.val.agreement(loop.networks["student"], loop.networks["teacher"])
        else:
            score = loop.score("val")
        if score is not None and (not self.best or score >= self.best["score"]):
            weights = {role: deepcopy(network.state_dict()) for role, network in loop.learners.items()}
            # Another callback may change what a network sees, and the score holds only for what it saw.
            framings = {role: network.spec.preprocessing.framing for role, network in loop.learners.items()}
            self.best = {"score": score, "step": loop.step, "weights": weights, "framings": framings}
        return score

    def finish(self, loop: PhaseLoop) -> dict[str, Any]:
        if not self.best:
            return {}
        if loop.step < loop.steps:  # it was stopped early, perhaps at its best
            self._validate(loop)
        for role, network in loop.learners.items():
            network.load_state_dict(self.best["weights"][role])
            network.spec = network.spec.preprocessed(**self.best["framings"].get(role, {}))
        return {"kept_step": self.best["step"], "validation": self.best["score"]}

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state
