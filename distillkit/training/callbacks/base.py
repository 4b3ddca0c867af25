"""The plugin interface `Callback`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distillkit.training.loop import PhaseLoop


class Callback:
    """Subclass it and write any of the first four methods. They run on every rank, in the recipe's order."""

    def setup(self, loop: "PhaseLoop") -> None:
        """Before the phase's first step, and again before a resume loads the state."""

    def before_step(self, loop: "PhaseLoop") -> None:
        """`loop.step` optimiser steps are done."""

    def after_step(self, loop: "PhaseLoop") -> None:
        """`loop.step` counts this step. The parameters still have their gradients."""

    def finish(self, loop: "PhaseLoop") -> Mapping[str, Any] | None:
        """After the last step. Numbers or text that it returns join the phase's entry in metrics.json."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep: tensors, numbers and text, also in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On a resume. By default, each entry becomes the attribute of its name. Tensors come on the CPU."""
        vars(self).update(state)
