"""A phase's weighted losses."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from distillkit.errors import DistillkitError
from distillkit.losses.base import Loss, Step
from distillkit.losses.registry import LOSSES
from distillkit.models.part import make_room
from distillkit.recipe.schema import Options
from distillkit.recipe.validation import Problems

NEEDS = ("labels", "stages")


class Objective:
    def __init__(self, entries: dict[str, Options], key: str) -> None:
        problems = Problems()
        self.weights = {name: entry.get("weight", 1.0) for name, entry in entries.items()}
        for name, weight in self.weights.items():
            if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                problems.found.append(f"{key}.{name}.weight: should be a number from 0 up, not {weight!r}")
        self.losses = problems.attempt(LOSSES.build_all, entries, key) or {}
        for name, loss in self.losses.items():
            loss.needs = (loss.needs,) if isinstance(loss.needs, str) else loss.needs
            if unknown := [need for need in loss.needs if need not in NEEDS]:
                problems.found.append(f"{key}.{name}: `needs` may hold {' and '.join(NEEDS)}, not {unknown[0]!r}")
        problems.raise_any()
        self.modules = nn.ModuleList(self.losses.values())
        self.per_image = [name for name, loss in self.losses.items() if loss.per_image]
        self.whole_batch = [name for name, loss in self.losses.items() if not loss.per_image]
        self.stateful = [name for name, loss in self.losses.items() if type(loss).after_step is not Loss.after_step]
        self.aligns = any(loss.aligns and self.weights[name] for name, loss in self.losses.items())
        self.reads_teacher = any(loss.reads_teacher for loss in self.losses.values())

    def needs(self, need: str, names: Iterable[str] | None = None) -> bool:
        return any(need in self.losses[name].needs for name in (self.losses if names is None else names))

    def evaluate(self, names: list[str], step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted total of these losses, and their detached terms before weighting."""
        weighted, terms = [], {}
        for name in names:
            result = self.losses[name](step)
            parts = (
                {f"{name}.{part}": term for part, term in result.items()}
                if isinstance(result, dict)
                else {name: result}
            )
            for part, term in parts.items():
                if not isinstance(term, Tensor) or term.numel() != 1:
                    found = (
                        f"a tensor of shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
                    )
                    raise DistillkitError(f"the loss {part} must return a scalar tensor or a dict of them, not {found}")
                term = term.reshape(()).to(step.image_ids.device)
                weighted.append(self.weights[name] * term)
                terms[part] = term.detach()
        return torch.stack(weighted).sum(), terms

    def place(self, device: torch.device) -> None:
        """Plain tensor attributes move too, so that a plugin written on a CPU also runs on a GPU."""
        for module in self.modules.to(device).modules():
            vars(module).update({name: v.to(device) for name, v in vars(module).items() if isinstance(v, Tensor)})

    def load_state(self, state: dict[str, Any]) -> None:
        make_room(self.modules, state)
        self.modules.load_state_dict(state)
