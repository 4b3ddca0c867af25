"""The one training loop. It knows no method by name."""

import json
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Literal

import numpy as np
import torch

from distillkit.errors import DistillkitError
from distillkit.files import seed_from
from distillkit.losses.base import Context
from distillkit.models.encoder import Encoder
from distillkit.models.stages import matrices
from distillkit.recipe.schema import Phase
from distillkit.tasks.run_data import RunData
from distillkit.training.batches import Batch, Batches, plan_for
from distillkit.training.callbacks.base import Callback
from distillkit.training.checkpoint import check_storable
from distillkit.training.features import network_info
from distillkit.training.gradients import Gradients
from distillkit.training.objective import Objective
from distillkit.training.optimiser import Optimiser, one_cycle
from distillkit.training.targets import FrozenTeacher
from distillkit.training.terms import Terms

COMPILE_REPAYS_VIEWS = 1_000_000


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class PhaseLoop:
    """One phase of a run, as a `Callback` is given it.

    Attributes:
        name: The phase's name.
        step: The optimiser steps that are done, of `steps`.
        networks: The run's torch modules so far, by role. `learners` has those that this phase trains.
        objective: Its `losses` and their `weights`, by name.
    """

    def __init__(
        self,
        name: str,
        phase: Phase,
        networks: Mapping[str, Encoder],
        data: RunData,
        seed: int = 0,
        callbacks: Mapping[str, Callback] | None = None,
        saved: dict[str, Any] | None = None,
        started: float | None = None,
    ) -> None:
        self._started = started or perf_counter()
        self.name, self.phase, self.networks, self.data, self.compute = name, phase, networks, data, data.compute
        self.seed = seed_from(seed, name)
        torch.manual_seed(self.seed)
        self.objective = objective = Objective(phase.losses, f"phases.{name}.losses")
        self.learners: dict[str, Encoder] = {role: networks[role] for role in sorted(phase.learn)}
        for learner in self.learners.values():
            learner.learn_except(phase.freeze_stages)
        frozen = networks.get("teacher") if objective.reads_teacher and "teacher" not in phase.learn else None
        present = self.learners | ({"teacher": frozen} if frozen else {})
        plan = plan_for(phase.views, networks.values())
        # A teacher's views are its own size, which lets all its students share its outputs.
        rules = [network.spec.preprocessing for network in present.values()]
        largest = max(rule.size if "teacher" in present else rule.view_size for rule in rules)
        self.batches = Batches(phase, plan, data, self.seed, objective.needs("labels"), largest)
        self.step, self.steps, self.views = 0, self.batches.steps, 0
        self._set_up_losses(present, resumed=saved is not None)
        self.teacher = FrozenTeacher(frozen, self.batches) if frozen else None
        self.gradients = Gradients(self.learners, self.teacher, objective, self.compute, plan.count, self._compiles())
        weights = [weight for learner in self.learners.values() for weight in matrices(learner.backbone.modules())]
        learning = [weight for weight in weights if weight.requires_grad]
        self.optimiser = Optimiser(self.gradients.parameters, learning, phase, self.compute.bf16)
        self.logged: dict[str, float] = {}
        self.statistics: dict[str, Any] = {}
        self._terms = Terms(name)
        self._stopping = False
        self.callbacks = dict(callbacks or {})
        for callback in self.callbacks.values():
            callback.setup(self)
        if saved:
            self._load_state(saved)

    # For callbacks

    @property
    def terms(self) -> dict[str, float]:
        """The last step's `loss`, its terms and `grad_norm`. Reading them waits for a GPU."""
        return self._terms.read()

    @property
    def seconds(self) -> float:
        return perf_counter() - self._started

    @property
    def is_main_process(self) -> bool:
        """Under torchrun, print and write files only where this is true."""
        return self.compute.world.is_main_process

    @property
    def is_finished(self) -> bool:
        return self._stopping or self.step >= self.steps

    def ends_part(self, parts: int) -> bool:
        """Whether the last step ended one of this many equal parts of the phase."""
        return self.step * parts // self.steps > (self.step - 1) * parts // self.steps

    def log(self, **values: Any) -> None:
        """Add numbers to this step's line in log.jsonl, and so to the report and to `runtime.log_to`."""
        if taken := values.keys() & {"phase", "step", "seconds", "resumed_at", *self._terms.names}:
            raise DistillkitError(f"a callback logs {min(taken)!r}, a name that the log uses itself")
        self.logged |= {name: float(value) for name, value in values.items() if value is not None}

    def stop(self) -> None:
        """End the phase after this step."""
        self._stopping = True

    def score(self, split: Literal["val", "test"] = "val") -> float | None:
        """The headline metric of what this phase trains; None without such images. Every rank must call it."""
        self._terms.read()
        if not (scorer := self.data.val if split == "val" else self.data.test):
            return None
        teacher = self.networks.get("teacher")
        query_model = self.learners.get("student") or self.learners["teacher"]
        return scorer.headline(query_model, teacher if teacher and self.objective.aligns else query_model, teacher)

    def embed(self, network: Encoder, images: int) -> np.ndarray:
        """A fixed sample of the training images, unaugmented; NaN for an unreadable one. Every rank must call it."""
        return self.data.embed_sample(network, images)

    # For the trainer

    def run(self, watchers: Sequence[Callback] = ()) -> Iterator[None]:
        """Yields after each step, when the state is whole and can be saved. `watchers` are callbacks without state."""
        callbacks = [*self.callbacks.values(), *watchers]
        for batch in self.batches.from_step(self.step):
            self.logged = {}
            for callback in callbacks:
                callback.before_step(self)
            if batch:
                self.train_on(batch)
            self.step += 1
            for callback in callbacks:
                callback.after_step(self)
            yield
            if self._stopping:
                break
        self._terms.read()
        for callback in self.callbacks.values():
            self.statistics |= json.loads(json.dumps(dict(callback.finish(self) or {}), default=_as_json))

    def train_on(self, batch: Batch) -> None:
        torch.manual_seed(seed_from(self.seed, self.step))  # a loss's draws are then the same after a resume
        terms, whole_step = self.gradients.set_for(batch, self.step)
        if (norm := self.optimiser.gradient_norm()) is None:
            raise DistillkitError(f"no loss of the phase {self.name} depends on anything that learns")
        self._terms.record(self.step + 1, terms | {"grad_norm": norm})
        self.optimiser.step(one_cycle(self.step, self.steps, self.phase.warmup))
        torch.manual_seed(seed_from(self.seed, self.step, "after"))  # each rank drew for its own micro-batches
        with torch.no_grad():
            for name in self.objective.stateful if whole_step else ():
                self.objective.losses[name].after_step(whole_step)  # type: ignore[arg-type]
        self.views += len(batch.ids) * self.phase.views.count

    def state(self) -> dict[str, Any]:
        self._terms.read()
        callbacks = {name: callback.state_dict() for name, callback in self.callbacks.items()}
        for name, state in callbacks.items():
            check_storable(state, f"the state of the callback {name}")
        losses, optimiser = self.objective.modules.state_dict(), self.optimiser.state()
        return {
            "step": self.step,
            "views": self.views,
            "callbacks": callbacks,
            "losses": losses,
            "weights": {name: float(weight) for name, weight in self.objective.weights.items()},
            "optimiser": optimiser,
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        self.step, self.views = state["step"], state["views"]
        self.objective.load_state(state["losses"])
        self.objective.weights |= state.get("weights", {})  # a callback may have changed them
        self.objective.place(self.compute.device)
        self.optimiser.load_state(state["optimiser"])
        for name, saved in state["callbacks"].items():
            self.callbacks[name].load_state_dict(saved)

    def _compiles(self) -> bool:
        wish, views = self.compute.runtime.compile, self.steps * self.phase.batch * self.phase.views.count
        return self.compute.device.type == "cuda" and views > COMPILE_REPAYS_VIEWS if wish == "auto" else wish

    def _set_up_losses(self, present: dict[str, Encoder], resumed: bool) -> None:
        labels, stages = self.data.splits.labels, self.objective.needs("stages")
        context = Context(
            {role: network_info(network, stages, self.data) for role, network in present.items()},
            tuple(self.learners),
            images=len(self.data.splits.train),
            classes=0 if labels is None else int(labels.max()) + 1,
            labels=None if labels is None else torch.from_numpy(labels),
            views=self.phase.views.count,
            steps=self.steps,
            resumed=resumed,
        )
        for loss in self.objective.losses.values():
            loss.setup(context)
        self.objective.place(self.compute.device)
        self.compute.world.broadcast([*self.objective.modules.parameters(), *self.objective.modules.buffers()])
