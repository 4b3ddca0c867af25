"""From a recipe to checked data and fresh networks: all that `run` does before it writes anything."""

import json
import platform
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from distillkit.cache import cache_root
from distillkit.data.dataset import load_dataset
from distillkit.distributed import World, launched_world_size
from distillkit.errors import DistillkitError
from distillkit.evaluation.embedder import model_key
from distillkit.experiments.identity import LOADED_CODE, without_places
from distillkit.experiments.validation import check_against_data, resolve_recipe
from distillkit.files import PathLike, digest, seed_from
from distillkit.losses.registry import find_loss
from distillkit.models.backbones import is_function
from distillkit.models.build import build_encoder, copy_of_teacher
from distillkit.models.device import choose_device
from distillkit.models.encoder import Encoder
from distillkit.recipe.layers import file_layers, override_layer
from distillkit.recipe.loaded_code import loaded_digest, running
from distillkit.recipe.plugins import Trusted, import_object, source_digest, trusted_places
from distillkit.recipe.schema import Recipe
from distillkit.training.resources import Resources

PYTHON = ".".join(platform.python_version_tuple()[:2])


def load_recipe(source: PathLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    return resolve_recipe([*file_layers(source), override_layer(overrides or {})])


def refuse_torchrun(command: str) -> None:
    if launched_world_size() > 1:
        raise DistillkitError(f"start {command} without torchrun")


def open_resources(
    recipe: Recipe,
    trust_code: Trusted = (),
    stop_early: bool = True,
    once_unreadable: Mapping[str, str] | None = None,
) -> Resources:
    """Code that the recipe names is trusted too, since the user passed the recipe."""
    runtime, world = recipe.runtime, World(choose_device(recipe.runtime.device))
    trusted = *trusted_places(trust_code), *(reference.rpartition(":")[0] for reference in _code_named_in(recipe))
    cache = cache_root(runtime.cache_gb)
    dataset = world.on_main_process(
        lambda: load_dataset(recipe.data, cache, runtime.workers, stop_early, once_unreadable)
    )
    return Resources(recipe, dataset, world, trusted)


def _code_named_in(recipe: Recipe) -> list[str]:
    losses = (str(entry.get("type", name)) for phase in recipe.phases.values() for name, entry in phase.losses.items())
    return [*_functions(recipe).values(), *(loss for loss in losses if ":" in loss)]


def _functions(recipe: Recipe) -> dict[str, str]:
    """The backbones that come from the user's code, by role."""
    networks = {"teacher": recipe.teacher, "student": recipe.student}
    return {role: net.backbone for role, net in networks.items() if net and net.backbone and is_function(net.backbone)}


@dataclass
class Setup:
    resources: Resources
    networks: dict[str, Encoder]
    loaded_code: dict[str, str]  # taken before any of it has run

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        trust_code: Trusted = (),
        stop_early: bool = True,
        once_unreadable: Mapping[str, str] | None = None,
    ) -> "Setup":
        resources = open_resources(recipe, trust_code, stop_early, once_unreadable)
        loaded_code = {name: found for name, thing in _code(recipe).items() if (found := loaded_digest(thing))}
        networks: dict[str, Encoder] = {}
        whole_image = resources.dataset.kind == "copies"
        for role, settings in (("teacher", recipe.teacher), ("student", recipe.student)):
            torch.manual_seed(seed_from(recipe.seed, role))
            if recipe.student and settings is recipe.student and recipe.student.init:
                networks[role] = copy_of_teacher(networks["teacher"], recipe.student)
            elif settings:
                encoder = build_encoder(settings, whole_image, networks.get("teacher"), resources.trusted)
                networks[role] = encoder.place(resources.device)
        check_against_data(recipe, resources.dataset, networks, resources.world.size)
        resources.load_own_gallery(networks.get("teacher"))  # a bad file must not wait for the training to end
        return cls(resources, networks, loaded_code)

    def running_plugins(self) -> AbstractContextManager[None]:
        return running(_code(self.resources.recipe).values())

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
            **({LOADED_CODE: self.loaded_code | {"python": PYTHON}} if self.loaded_code else {}),
        }

    def key(self) -> str:
        return digest(json.dumps(without_places(self.identity()), sort_keys=True))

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
        code = [
            self.loaded_code.get(f"{name}.{loss}") for name in recipe.teacher_phases for loss in _losses(recipe, name)
        ]
        return digest("teacher", teacher, code, recipe.seed, phases, images, resources.dataset.kind, resources.bf16)


def _losses(recipe: Recipe, phase: str) -> dict[str, type]:
    return {name: find_loss(str(entry.get("type", name))) for name, entry in recipe.phases[phase].losses.items()}


def _plugin_digests(recipe: Recipe, phase: str) -> dict[str, str]:
    return {name: found for name, loss in _losses(recipe, phase).items() if (found := source_digest(loss))}


def _code(recipe: Recipe) -> dict[str, Any]:
    code = {f"{phase}.{name}": loss for phase in recipe.phases for name, loss in _losses(recipe, phase).items()}
    return code | {role: import_object(reference) for role, reference in _functions(recipe).items()}
