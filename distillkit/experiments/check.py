"""Saying what a run would do, and whether its scores could be trusted."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distillkit.console import log
from distillkit.data.items import Dataset, short_digests
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.files import PathLike
from distillkit.models.encoder import Encoder
from distillkit.recipe.plugins import Trusted
from distillkit.training.batches import step_count
from distillkit.training.rehearsal import rehearse


def count_seen(networks: Mapping[str, Encoder], dataset: Dataset) -> int:
    """How many of the scored images these models were trained on, with a warning."""
    digests = short_digests(dataset.test.items)
    seen = np.zeros(len(digests), bool)
    for role, network in networks.items():
        found = np.isin(digests, network.trained_on.numpy())
        if (found & ~seen).any():
            log.warning("%d test images were in the %s's training data, so its scores are too good", found.sum(), role)
        seen |= found
    return int(seen.sum())


def check(recipe: PathLike, overrides: Mapping[str, Any] | None = None, trust_code: Trusted = ()) -> dict[str, Any]:
    """Validate a recipe, its plugins and its data, try a step of each phase, and say what a run would do."""
    setup = Setup.of(load_recipe(recipe, overrides), trust_code, stop_early=False)
    with setup.running_plugins():
        rehearse(setup.resources, setup.networks)
    dataset, phases = setup.resources.dataset, setup.resources.recipe.phases
    return {
        "data": dataset.summary() | {"test_images_trained_on": count_seen(setup.networks, dataset)},
        "networks": {
            role: f"{n.spec.backbone} at {n.size} px, dimension {n.spec.dim}" for role, n in setup.networks.items()
        },
        "steps": {name: step_count(phase, len(dataset.train)) for name, phase in phases.items()},
    }
