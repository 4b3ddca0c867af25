"""Saying what a run would do, and whether its scores could be trusted."""

from collections.abc import Mapping
from typing import Any

from distillkit.experiments.scoring import count_seen
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.recipe.layers import RecipeLike
from distillkit.recipe.plugins import Trusted
from distillkit.results import Checked
from distillkit.training.batches import step_count
from distillkit.training.rehearsal import rehearse


def check(recipe: RecipeLike, overrides: Mapping[str, Any] | None = None, trust_code: Trusted = ()) -> Checked:
    """Validate a recipe, its plugins and its data, and try a step of each phase. Nothing is kept.

    Args:
        recipe: A YAML file, a shipped name, or a dict.
        overrides: Values by dotted key, as in `{"data.root": "photos"}`.
        trust_code: The files, modules or classes that a saved model in the recipe may run.

    Returns:
        What a run would have: counts of images, the networks, and each phase's steps.
    """
    setup = Setup(load_recipe(recipe, overrides), trust_code, stop_early=False)
    with setup.running_plugins():
        rehearse(setup.models)
    splits, networks = setup.data.splits, setup.models.initial
    return {
        "data": splits.summary() | {"test_images_trained_on": count_seen(networks, splits.test)},
        "networks": {role: f"{n.spec.backbone} at {n.size} px, dimension {n.spec.dim}" for role, n in networks.items()},
        "steps": {name: step_count(phase, len(splits.train)) for name, phase in setup.recipe.phases.items()},
    }
