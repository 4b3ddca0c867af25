"""Trying one step of each phase on copies of the networks, so that no phase fails after hours of the one before."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from distillkit.data.items import Item
from distillkit.errors import DistillkitError, RecipeError
from distillkit.evaluation.embedder import Embedder
from distillkit.models.compute import Compute
from distillkit.models.encoder import Encoder
from distillkit.recipe.schema import Recipe
from distillkit.tasks.run_data import RunData
from distillkit.training.batches import step_count
from distillkit.training.loop import PhaseLoop
from distillkit.training.objective import Objective
from distillkit.training.postprocess import fit_postprocessors
from distillkit.training.run_models import RunModels

IMAGES = 8
REPAYS_STEPS = 50
QUICK = {"compile": False, "teacher_precision": "float", "cache_gb": 0}


class _SampledEmbedder(Embedder):
    """Embeds a few images, and stands noisy copies of their rows in for the rest."""

    def __call__(self, encoder: Encoder, items: Sequence[Item], stages: bool = False) -> np.ndarray:
        rows = super().__call__(encoder, items[: max(IMAGES, self.compute.world.size)], stages)
        rows = np.resize(rows, (len(items), rows.shape[1]))
        return rows * (0.9 + 0.2 * np.random.default_rng(0).random(rows.shape, np.float32))


def repays_rehearsal(recipe: Recipe, images: int) -> bool:
    """Whether a fault in the last phase, or in a post-processor of the user's, would waste many steps before it."""
    steps = [step_count(phase, images) for phase in recipe.phases.values()]
    return sum(steps if recipe.student and recipe.student.postprocess else steps[:-1]) >= REPAYS_STEPS


def rehearse(models: RunModels) -> None:
    """Raises what the run would raise. It writes nothing, calls no callback, and leaves the models as they are."""
    recipe, splits = models.recipe, models.data.splits
    compute = Compute(recipe.runtime.model_copy(update=QUICK))
    models = models.on_trial(RunData(recipe.data, splits, compute, _SampledEmbedder))
    for name, phase in recipe.phases.items():
        try:
            models.start(phase.learn, Objective(phase.losses, name).aligns)
            _try_phase(name, models)
        except DistillkitError as error:
            raise RecipeError(f"phases.{name}: {error}") from error
    if recipe.student and (recipe.student.whiten or recipe.student.postprocess):
        models.start(["student"], aligns=False)
        fit_postprocessors([models.started["student"]], models.started.values(), recipe, models.data, IMAGES)


def _try_phase(name: str, models: RunModels) -> None:
    """A loss may need more images than a few, so only a failure on the phase's own batch counts."""
    phase, data = models.recipe.phases[name], models.data

    def loop(batch: int) -> PhaseLoop:
        steps = step_count(phase, len(data.splits.train))
        short = phase.model_copy(update={"batch": batch, "steps": steps, "reuse": 1})
        networks = {role: network.clone() for role, network in models.started.items()}
        return PhaseLoop(name, short, networks, data, models.recipe.seed)

    few = max(IMAGES, 2 * (phase.per_class or 1), data.compute.world.size)
    if few < phase.batch:
        small = loop(few)
        with suppress(Exception):
            _take_step(small)
            return
    _take_step(loop(phase.batch))


def _take_step(loop: PhaseLoop) -> None:
    if batch := loop.batches.load(0):
        loop.train_on(batch)
        loop.state()  # raises if the loss was not finite
