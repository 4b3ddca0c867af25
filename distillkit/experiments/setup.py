"""From a recipe to checked data and fresh networks: all that `run` does before it writes anything."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from distillkit.data.dataset import load_dataset
from distillkit.errors import DistillkitError
from distillkit.evaluation.embedder import model_key
from distillkit.experiments.validation import check_against_data, resolve_recipe
from distillkit.files import PathLike, digest, seed_from
from distillkit.losses.registry import find_loss
from distillkit.models.build import build_encoder, copy_of_teacher
from distillkit.models.device import choose_device
from distillkit.models.encoder import Encoder
from distillkit.recipe.layers import file_layers, override_layer
from distillkit.recipe.plugins import source_digest
from distillkit.recipe.schema import Recipe
from distillkit.team import Team
from distillkit.training.resources import Resources


def load_recipe(source: PathLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    return resolve_recipe([*file_layers(source), override_layer(overrides or {})])


def refuse_torchrun(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise DistillkitError(f"start {command} without torchrun")


def open_resources(recipe: Recipe, stop_early: bool = True) -> Resources:
    team = Team(choose_device(recipe.runtime.device))
    return Resources(
        recipe, team.by_leader(lambda: load_dataset(recipe.data, recipe.runtime.workers, stop_early)), team
    )


@dataclass
class Setup:
    resources: Resources
    networks: dict[str, Encoder]

    @classmethod
    def of(cls, recipe: Recipe, stop_early: bool = True) -> "Setup":
        resources = open_resources(recipe, stop_early)
        networks: dict[str, Encoder] = {}
        whole_image = resources.dataset.kind == "copies"
        for role, settings in (("teacher", recipe.teacher), ("student", recipe.student)):
            torch.manual_seed(seed_from(recipe.seed, role))
            if recipe.student and settings is recipe.student and recipe.student.init:
                networks[role] = copy_of_teacher(networks["teacher"], recipe.student)
            elif settings:
                networks[role] = build_encoder(settings, whole_image, networks.get("teacher")).place(resources.device)
        check_against_data(recipe, resources.dataset, networks, resources.team.size)
        resources.load_own_gallery(networks.get("teacher"))  # a bad file must not wait for the training to end
        return cls(resources, networks)

    def identity(self) -> dict[str, Any]:
        """All that the trained weights depend on. Files count by their content, not their place.

        Stored runs hold this too, so a key that is added to the schema must default to None, which is left out.
        """
        recipe = self.resources.recipe
        places = {"data": {"root"}, "teacher": {"weights"}, "student": {"weights"}}
        exclude: Any = {"runtime": True, "tune": True, **places}
        return {
            **recipe.model_dump(mode="json", exclude=exclude, exclude_none=True),
            # A mapping compares equal in any order, but these run in theirs.
            "order": {name: list(phase.views.steps) for name, phase in recipe.phases.items()}
            | {"phases": list(recipe.phases)},
            "images": self.resources.dataset.fingerprints,
            "starting weights": {role: network.fingerprint() for role, network in self.networks.items()},
            "plugin source": {name: _plugin_digests(recipe, name) for name in recipe.phases},
        }

    def key(self) -> str:
        return digest(json.dumps(self.identity(), sort_keys=True))

    def teacher_key(self) -> str | None:
        """Equal for runs whose teacher phases give the same teacher."""
        resources, recipe = self.resources, self.resources.recipe
        if not recipe.teacher_phases:
            return None
        phases = [
            (name, recipe.phases[name].model_dump(), _plugin_digests(recipe, name)) for name in recipe.teacher_phases
        ]
        images = [resources.dataset.fingerprints[split] for split in ("train", "val")]
        teacher = model_key(self.networks["teacher"]), self.networks["teacher"].spec.backbone
        return digest("teacher", teacher, recipe.seed, phases, images, resources.dataset.kind, resources.bf16)


def _plugin_digests(recipe: Recipe, phase: str) -> dict[str, str]:
    losses = recipe.phases[phase].losses
    digests = {name: source_digest(find_loss(str(entry.get("type", name)))) for name, entry in losses.items()}
    return {name: value for name, value in digests.items() if value}
