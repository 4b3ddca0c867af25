"""The one training loop. It knows no method by name."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from distillkit.errors import DistillkitError
from distillkit.evaluation.protocols import Scorer
from distillkit.files import seed_from
from distillkit.losses.base import Context
from distillkit.models.encoder import Encoder
from distillkit.training.batches import Batch, Batches
from distillkit.training.features import network_info
from distillkit.training.gradients import Gradients
from distillkit.training.objective import Objective
from distillkit.training.optimiser import Optimiser, one_cycle
from distillkit.training.resources import Resources
from distillkit.training.targets import FrozenTeacher
from distillkit.training.zoom import zoom_of

COMPILE_REPAYS_VIEWS = 1_000_000


class PhaseLoop:
    def __init__(
        self, name: str, networks: dict[str, Encoder], resources: Resources, saved: dict[str, Any] | None = None
    ) -> None:
        self.name, self.networks, self.resources = name, networks, resources
        self.phase = phase = resources.recipe.phases[name]
        self.seed = seed_from(resources.recipe.seed, name)
        torch.manual_seed(self.seed)
        self.objective = objective = Objective(phase.losses, f"phases.{name}.losses")
        self.learners: dict[str, Encoder] = {role: networks[role] for role in sorted(phase.learn)}
        for learner in self.learners.values():
            learner.learn_except(phase.freeze_stages)
        frozen = networks.get("teacher") if objective.reads_teacher and "teacher" not in phase.learn else None
        present = self.learners | ({"teacher": frozen} if frozen else {})
        largest = max(network.size for network in present.values())
        if "teacher" not in present:
            largest = round(largest * zoom_of(networks, resources.recipe))
        self.batches = Batches(phase, resources, self.seed, objective.needs("labels"), largest)
        self.step, self.steps, self.views = 0, self.batches.steps, 0
        self._set_up_losses(present, resumed=saved is not None)
        self.teacher = FrozenTeacher(frozen, self.batches, resources) if frozen else None
        wish = resources.runtime.compile
        repays = resources.device.type == "cuda" and self.steps * phase.batch * phase.views.count > COMPILE_REPAYS_VIEWS
        compiled = repays if wish == "auto" else wish
        self.gradients = Gradients(self.learners, self.teacher, objective, resources, phase.views.count, compiled)
        matrices = [weight for learner in self.learners.values() for weight in learner.backbone_weights().values()]
        learning = [weight for weight in matrices if weight.requires_grad]
        self.optimiser = Optimiser(self.gradients.parameters, learning, phase, resources.bf16)
        self.terms: dict[str, Tensor] = {}
        self._fault: Tensor | None = None  # the first step whose terms were not finite, then those terms
        self.best: dict[str, Any] = {}
        if saved:
            self._load_state(saved)

    def _set_up_losses(self, present: dict[str, Encoder], resumed: bool) -> None:
        resources, labels = self.resources, self.resources.dataset.labels
        context = Context(
            {
                role: network_info(network, self.objective.needs("stages"), resources)
                for role, network in present.items()
            },
            tuple(self.learners),
            images=len(resources.dataset.train),
            classes=0 if labels is None else int(labels.max()) + 1,
            labels=None if labels is None else torch.from_numpy(labels),
            views=self.phase.views.count,
            steps=self.steps,
            resumed=resumed,
        )
        for loss in self.objective.losses.values():
            loss.setup(context)
        self.objective.place(resources.device)
        resources.world.broadcast([*self.objective.modules.parameters(), *self.objective.modules.buffers()])

    def run(self, before_step: Callable[[int], None] | None = None) -> Iterator[None]:
        """Yields after each step, when the state is whole and can be saved."""
        validates = self.phase.validations if self.resources.val else 0
        if validates and self.step == 0:
            self.validate()
        for batch in self.batches.from_step(self.step):
            if before_step:
                before_step(self.step)
            if batch:
                self.train_on(batch)
            self.step += 1
            if self.step * validates // self.steps > (self.step - 1) * validates // self.steps:
                self.validate()
            yield
        for role, weights in self.best.get("weights", {}).items():
            self.learners[role].load_state_dict(weights)
        for role, crop in self.best.get("crops", {}).items():  # as they were scored; the zoom may have moved since
            self.learners[role].spec = self.learners[role].spec.preprocessed(crop_fraction=crop)

    def train_on(self, batch: Batch) -> None:
        torch.manual_seed(seed_from(self.seed, self.step))  # a loss's draws are then the same after a resume
        batch.zoom = zoom_of(self.networks, self.resources.recipe)
        terms, whole_step = self.gradients.compute(batch, self.step)
        if (norm := self.optimiser.gradient_norm()) is None:
            raise DistillkitError(f"no loss of the phase {self.name} depends on anything that learns")
        self.terms = terms | {"grad_norm": norm}
        self._watch_for_faults()
        self.optimiser.step(one_cycle(self.step, self.steps, self.phase.warmup))
        torch.manual_seed(seed_from(self.seed, self.step, "after"))  # each process drew for its own pieces
        with torch.no_grad():
            for name in self.objective.stateful if whole_step else ():
                self.objective.losses[name].after_step(whole_step)  # type: ignore[arg-type]
        self.views += len(batch.ids) * self.phase.views.count

    def _watch_for_faults(self) -> None:
        """Keeps the evidence on the device, so that no step waits for a GPU."""
        values = torch.stack([torch.full_like(self.terms["grad_norm"], self.step + 1), *self.terms.values()])
        if self._fault is not None and self._fault.shape == values.shape:
            values = torch.where(self._fault.isfinite().all(), values, self._fault)
        self._fault = values
        if values.device.type == "cpu":
            self.read_terms()

    def read_terms(self) -> dict[str, float]:
        """The last step's terms. Raises if any step's were not finite."""
        if self._fault is None:
            return {}
        step, *values = self._fault.tolist()
        terms = dict(zip(self.terms, values))
        if bad := [f"{name} = {value}" for name, value in terms.items() if not math.isfinite(value)]:
            raise DistillkitError(
                f"non-finite loss in the phase {self.name}, step {step:.0f}: {', '.join(bad)}. "
                "Lower the learning rate or check the loss; the last checkpoint is untouched"
            )
        return terms

    def validate(self) -> None:
        """Remember the weights if they are the best so far on the validation images."""
        assert self.resources.val
        self.read_terms()
        score = self.score(self.resources.val)
        if not self.best or score >= self.best["score"]:
            weights = {role: deepcopy(network.state_dict()) for role, network in self.learners.items()}
            crops = {role: network.spec.preprocessing.crop_fraction for role, network in self.learners.items()}
            self.best = {"score": score, "step": self.step, "weights": weights, "crops": crops}

    def score(self, scorer: Scorer) -> float:
        teacher = self.networks.get("teacher")
        query_model = self.learners.get("student") or self.learners["teacher"]
        gallery_model = teacher if teacher and self.objective.aligns else query_model
        return float(scorer.score(query_model, gallery_model, teacher)[scorer.headline])

    def state(self) -> dict[str, Any]:
        losses, optimiser = self.objective.modules.state_dict(), self.optimiser.state()
        return {"step": self.step, "views": self.views, "best": self.best, "losses": losses, "optimiser": optimiser}

    def _load_state(self, state: dict[str, Any]) -> None:
        self.step, self.views, self.best = state["step"], state["views"], state["best"]
        self.objective.load_state(state["losses"])
        self.objective.place(self.resources.device)
        self.optimiser.load_state(state["optimiser"])
