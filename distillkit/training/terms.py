"""Noticing a loss that is not finite, without making any step wait for a GPU."""

import math

import torch
from torch import Tensor

from distillkit.errors import DistillkitError


class Terms:
    """Keeps the last step's terms on the device; or those of the first step whose terms were not finite."""

    def __init__(self, phase: str) -> None:
        self.phase, self.names = phase, list[str]()
        self._values: Tensor | None = None  # the step, then its terms

    def record(self, step: int, terms: dict[str, Tensor]) -> None:
        values = torch.stack([torch.full_like(terms["grad_norm"], step), *terms.values()])
        if self._values is not None and self._values.shape == values.shape:
            values = torch.where(self._values.isfinite().all(), values, self._values)
        self.names, self._values = list(terms), values
        if values.device.type == "cpu":
            self.read()

    def read(self) -> dict[str, float]:
        """Raises if any step's terms were not finite."""
        step, *values = [0] if self._values is None else self._values.tolist()
        terms = dict(zip(self.names, values))
        if bad := [f"{name} = {value}" for name, value in terms.items() if not math.isfinite(value)]:
            raise DistillkitError(
                f"non-finite loss in the phase {self.phase}, step {step:.0f}: {', '.join(bad)}. "
                "Lower the learning rate or check the loss; the last checkpoint is untouched"
            )
        return terms
