"""One update of everything that learns."""

import math
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

from distillkit.recipe.schema import Phase

FIRST_RATE, LAST_RATE = 0.1, 1e-4  # as shares of the peak
MOMENTUM = 0.9
NEWTON_SCHULZ = 5, [(3.4445, -4.775, 2.0315)]  # iterations, and Muon's published coefficients
ADAM_STEP_SIZE = 0.2  # root mean square; giving Muon the same lets one learning rate serve both


def one_cycle(step: int, steps: int, warmup: float) -> float:
    """The learning rate as a share of its peak: half a cosine up, and half a cosine down."""
    peak = warmup * steps
    low, distance = (FIRST_RATE, 1 - step / peak) if step < peak else (LAST_RATE, (step - peak) / (steps - peak))
    return low + (1 - low) * (1 + math.cos(math.pi * distance)) / 2


def _as_stored(tensor: Tensor) -> Tensor:
    """A channels-last tensor with its axes in the order of its memory."""
    return tensor if tensor.is_contiguous() or tensor.ndim != 4 else tensor.movedim(1, -1)


class Optimiser:
    """AdamW, and on request Muon for the backbones' weight matrices."""

    def __init__(self, parameters: list[Tensor], backbone_weights: list[Tensor], phase: Phase, bf16: bool) -> None:
        self.parameters, self.phase = parameters, phase
        self.lr = 0.0 if phase.lr == "auto" else phase.lr  # a callback then sets it
        self.momenta = {p: torch.zeros_like(p) for p in backbone_weights} if phase.optimizer == "muon" else {}
        # timm's and torch's Muon classes always use bf16, which crawls on a processor without it.
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        # Fused AdamW copies every tensor that is not contiguous, so it gets channels-last weights as they lie.
        self.aliases = {p: _as_stored(p.detach()) for p in parameters if p not in self.momenta}
        others = self.aliases.values()
        groups = [
            {"params": [p for p in others if p.ndim > 0], "weight_decay": phase.weight_decay},
            {"params": [p for p in others if p.ndim == 0], "weight_decay": 0},  # GeM's exponent
        ]
        self.adam = torch.optim.AdamW(groups, fused=True)

    def gradient_norm(self) -> Tensor | None:
        """None if nothing has a gradient."""
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        return torch.nn.utils.get_total_norm(values) if values else None

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """`rate` is a share of the peak."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                # A table takes a plain step: Adam's cost and memory would grow with its rows.
                rows, parameter.grad = parameter.grad.coalesce(), None
                parameter.index_add_(0, rows.indices()[0], rows.values(), alpha=-self.phase.table_lr * rate)
            elif parameter.grad is not None and parameter in self.momenta:
                self._muon_step(parameter, parameter.grad, self.lr * rate)
        for parameter, alias in self.aliases.items():
            alias.grad = None if parameter.grad is None else _as_stored(parameter.grad)
        for group in self.adam.param_groups:
            group["lr"] = self.lr * rate
        self.adam.step()
        self.adam.zero_grad()

    def _muon_step(self, weight: Tensor, gradient: Tensor, lr: float) -> None:
        """Nesterov momentum, orthogonalised, so that a step moves the weight equally in all its directions."""
        direction = gradient.lerp(self.momenta[weight].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
        weight, direction = _as_stored(weight), _as_stored(direction)
        matrix = zeropower_via_newtonschulz(direction.flatten(1), *NEWTON_SCHULZ, eps=1e-12, dtype=self.dtype)
        weight.mul_(1 - lr * self.phase.weight_decay)
        weight.add_(matrix.reshape(weight.shape), alpha=-lr * ADAM_STEP_SIZE * max(matrix.shape) ** 0.5)

    def reset(self) -> None:
        """Forget the steps so far."""
        self.adam.state.clear()
        for momentum in self.momenta.values():
            momentum.zero_()

    def state(self) -> dict[str, Any]:
        return {"adam": self.adam.state_dict(), "momenta": list(self.momenta.values())}

    def load_state(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self.momenta.values(), state["momenta"]):
            momentum.copy_(saved)
