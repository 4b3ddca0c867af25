"""Choosing a learning rate by what one step does to the embeddings, which is alike for all architectures.

The rates that suit them are tenfold apart. A trial that compared losses would need many steps to rise above the noise.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from distillkit.console import log
from distillkit.models.encoder import Encoder
from distillkit.training.callbacks.base import Callback
from distillkit.training.loop import PhaseLoop

IMAGES, ROUNDS, BATCHES = 16, 3, 8
FIRST_RATE, CAUTIOUS_RATE, LOWEST_RATE, HIGHEST_RATE = 1e-4, 3e-6, 1e-7, 3e-3
# How far a step should move an embedding, in a phase of USUAL_STEPS: as a share of the student's distance from
# the teacher, or else of the embeddings' distance from their mean.
SHARE_OF_ERROR, SHARE_OF_SPREAD, USUAL_STEPS = 0.28, 0.25, 100


def _length(rows: Tensor) -> float:
    return float(rows.norm(dim=-1).mean())


def rate_for(moved: Callable[[float], float]) -> float:
    """Where `moved` is 1. It grows about in proportion to the rate."""
    rate = FIRST_RATE
    for _ in range(ROUNDS):
        rate = min(max(rate / max(moved(rate), 1e-6), LOWEST_RATE), HIGHEST_RATE)
    return float(f"{rate:.2g}")


class LrTrial(Callback):
    """Takes the phase's first step on trial, measures it on other images, and takes it back."""

    lr: float | None = None

    def before_step(self, loop: PhaseLoop) -> None:
        if self.lr is None:
            self.lr = self._choose(loop)
            log.info("the phase %s takes a learning rate of %g", loop.name, self.lr)
        loop.optimiser.lr = self.lr

    def finish(self, loop: PhaseLoop) -> dict[str, Any]:
        return {"lr": self.lr}

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self.lr}

    def _choose(self, loop: PhaseLoop) -> float:
        parameters, losses = loop.gradients.parameters, deepcopy(loop.objective.modules.state_dict())
        start = [parameter.detach().clone() for parameter in parameters]
        torch.manual_seed(loop.seed)
        for batch in islice(filter(None, loop.batches.from_step(0)), BATCHES):
            loop.gradients.set_for(batch, 0)
            if loop.optimiser.gradient_norm():  # a hinge has none on an easy batch
                break
        else:
            loop.objective.load_state(losses)
            return CAUTIOUS_RATE
        loop.optimiser.lr = FIRST_RATE
        loop.optimiser.step(1)
        loop.optimiser.reset()
        stepped = [parameter.detach().clone() for parameter in parameters]

        @torch.no_grad()
        def go(rate: float) -> None:
            for parameter, before, after in zip(parameters, start, stepped):
                parameter.copy_(before.lerp(after, rate / FIRST_RATE))

        rate = loop.compute.world.on_main_process(partial(self._measure, loop, go))
        go(0)
        loop.objective.load_state(losses)
        return rate

    @torch.no_grad()
    def _measure(self, loop: PhaseLoop, go: Callable[[float], None]) -> float:
        def embedding_of(network: Encoder) -> Callable[[], Tensor]:
            views = loop.batches.sample(IMAGES, 1, network.spec.preprocessing, 1).to(network.device)
            return loop.compute.autocast()(lambda: network(views).embedding)

        go(0)
        embed = {role: embedding_of(network) for role, network in loop.learners.items()}
        before = {role: embed[role]() for role in embed}
        wanted = {role: SHARE_OF_SPREAD * _length(rows - rows.mean(0)) for role, rows in before.items()}
        if loop.objective.aligns:
            wanted["student"] = SHARE_OF_ERROR * _length(before["student"] - embedding_of(loop.networks["teacher"])())
        # A longer phase gets as far with shorter steps.
        scale = loop.phase.lr_scale * (USUAL_STEPS / loop.steps) ** 0.25

        def moved(rate: float) -> float:
            go(rate)
            return max(_length(embed[role]() - before[role]) / max(scale * wanted[role], 1e-12) for role in embed)

        return rate_for(moved)
