"""Trying one step of each phase on copies of the networks, so that no phase fails after hours of the one before."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from distillkit.data.items import Item
from distillkit.errors import DistillkitError, RecipeError
from distillkit.evaluation.embedder import Embedder
from distillkit.models.encoder import Encoder
from distillkit.training.batches import DEFAULT_PER_CLASS, step_count
from distillkit.training.finishing import finish_students
from distillkit.training.loop import PhaseLoop
from distillkit.training.objective import Objective
from distillkit.training.resources import Resources
from distillkit.training.starting import start_networks

IMAGES = 8
REPAYS_STEPS = 50
QUICK = {"compile": False, "teacher_precision": "float", "cache_gb": 0}


class _SampledEmbedder(Embedder):
    """Embeds a few images, and stands noisy copies of their rows in for the rest."""

    def __call__(self, encoder: Encoder, items: Sequence[Item], stages: bool = False) -> np.ndarray:
        rows = super().__call__(encoder, items[: max(IMAGES, self.world.size)], stages)
        rows = np.resize(rows, (len(items), rows.shape[1]))
        return rows * (0.9 + 0.2 * np.random.default_rng(0).random(rows.shape, np.float32))


def repays_rehearsal(resources: Resources) -> bool:
    """Whether a fault in the last phase would waste many steps of the others."""
    *earlier, _ = [step_count(phase, len(resources.dataset.train)) for phase in resources.recipe.phases.values()] or [0]
    return sum(earlier) >= REPAYS_STEPS


def rehearse(resources: Resources, fresh: dict[str, Encoder]) -> None:
    """Raises what the run would raise. It writes nothing, and leaves the networks as they are."""
    recipe, fresh, networks = resources.recipe, _clones(fresh), dict[str, Encoder]()
    for name, phase in recipe.phases.items():
        try:
            aligns = Objective(phase.losses, name).aligns
            start_networks(networks, fresh, _stand_in(resources), "student" in phase.learn, aligns)
            _try_phase(name, networks, resources)
        except DistillkitError as error:
            raise RecipeError(f"phases.{name}: {error}") from error
    if recipe.student and recipe.student.whiten:
        stand_in = _stand_in(resources)
        start_networks(networks, fresh, stand_in, student=True, aligned=False)
        stand_in.dataset.train = stand_in.dataset.train[:IMAGES]
        finish_students([networks["student"]], recipe.student, 1, stand_in)


def _clones(networks: dict[str, Encoder]) -> dict[str, Encoder]:
    return {role: network.clone() for role, network in networks.items()}


def _stand_in(resources: Resources, **changes: object) -> Resources:
    recipe = resources.recipe.model_copy(update={"runtime": resources.runtime.model_copy(update=QUICK), **changes})
    stand_in = Resources(recipe, replace(resources.dataset), resources.world, resources.trusted)
    stand_in.embedder = _SampledEmbedder(
        stand_in.dataset, stand_in.world, stand_in.cache, stand_in.decoder, recipe.runtime.workers
    )
    return stand_in


def _try_phase(name: str, networks: dict[str, Encoder], resources: Resources) -> None:
    """A loss may need more images than a few, so only a failure on the phase's own batch counts."""
    phase = resources.recipe.phases[name]
    few = max(IMAGES, 2 * (phase.per_class or DEFAULT_PER_CLASS), resources.world.size)
    if few < phase.batch:
        loop = _loop(name, few, networks, resources)
        with suppress(Exception):
            _take_step(loop)
            return
    _take_step(_loop(name, phase.batch, networks, resources))


def _loop(name: str, batch: int, networks: dict[str, Encoder], resources: Resources) -> PhaseLoop:
    phase = resources.recipe.phases[name]
    steps = step_count(phase, len(resources.dataset.train))
    short = phase.model_copy(update={"batch": batch, "steps": steps, "reuse": 1})
    return PhaseLoop(name, _clones(networks), _stand_in(resources, phases={name: short}))


def _take_step(loop: PhaseLoop) -> None:
    if batch := loop.batches.load(0):
        loop.train_on(batch)
        loop.read_terms()
