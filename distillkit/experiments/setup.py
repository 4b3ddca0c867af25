"""From a recipe to checked data and fresh models: all that `run` does before it writes anything."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from distillkit.distributed import launched_world_size
from distillkit.errors import DistillkitError
from distillkit.evaluation.embedder import model_key
from distillkit.experiments.identity import LOADED_CODE, Identity, defaults_of
from distillkit.experiments.plugins import plugin_entries
from distillkit.experiments.validation import check_against_data, resolve_recipe
from distillkit.files import digest
from distillkit.models.backbones import is_function
from distillkit.models.compute import Compute
from distillkit.recipe.layers import RecipeLike, override_layer, recipe_layers
from distillkit.recipe.loaded_code import SCHEME, loaded_digest, running
from distillkit.recipe.plugins import Trusted, import_object, source_digest, trusted_places
from distillkit.recipe.schema import Recipe
from distillkit.recipe.values import Keys
from distillkit.tasks.run_data import RunData
from distillkit.tasks.splits import load_splits
from distillkit.training.run_models import RunModels


def load_recipe(source: RecipeLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    return resolve_recipe([*recipe_layers(source), override_layer(overrides or {})])


def refuse_torchrun(command: str) -> None:
    if launched_world_size() > 1:
        raise DistillkitError(f"start {command} without torchrun")


def open_data(recipe: Recipe, stop_early: bool = True, once_unreadable: Mapping[str, str] | None = None) -> RunData:
    compute = Compute(recipe.runtime)
    settings = recipe.data, compute.cache.root, recipe.runtime.workers, stop_early, once_unreadable
    return RunData(recipe.data, compute.world.on_main_process(lambda: load_splits(*settings)), compute)


def trusted_by(recipe: Recipe, trust_code: Trusted) -> tuple[str, ...]:
    """Code that the recipe names is trusted too, since the user passed the recipe."""
    named = *_functions(recipe).values(), *(entry.type for entry in plugin_entries(recipe.as_plain()))
    return *trusted_places(trust_code), *(reference.rpartition(":")[0] for reference in named if ":" in reference)


def _functions(recipe: Recipe) -> dict[str, str]:
    """The backbones that come from the user's code, by role."""
    networks = {"teacher": recipe.teacher, "student": recipe.student}
    return {role: net.backbone for role, net in networks.items() if net and net.backbone and is_function(net.backbone)}


class Setup:
    def __init__(
        self,
        recipe: Recipe,
        trust_code: Trusted = (),
        stop_early: bool = True,
        once_unreadable: Mapping[str, str] | None = None,
        data: RunData | None = None,
    ) -> None:
        """`data` takes the place of the recipe's."""
        trusted = trusted_by(recipe, trust_code)
        self.recipe, self.data = recipe, data or open_data(recipe, stop_early, once_unreadable)
        self._plugins: dict[Keys, Any] = {entry.keys: entry.find() for entry in plugin_entries(recipe.as_plain())}
        self._code = self._plugins | {(role,): import_object(name) for role, name in _functions(recipe).items()}
        # Taken before any of it has run.
        self._loaded = {keys: found for keys, thing in self._code.items() if (found := loaded_digest(thing))}
        self._sources = {keys: found for keys, cls in self._plugins.items() if (found := source_digest(cls))}
        self.models = RunModels(recipe, self.data, trusted)
        check_against_data(recipe, self.data, self.models.initial)
        self.data.load_own_gallery(self.models.initial.get("teacher"))  # a bad file must not wait for the training

    def running_plugins(self) -> AbstractContextManager[None]:
        return running(self._code.values())

    def identity(self) -> Identity:
        recipe = self.recipe
        places = {"data": {"root", "dataset"}, "teacher": {"weights"}, "student": {"weights"}}
        exclude: Any = {"runtime": True, "tune": True, "pick": True, **places}
        sources: dict[str, Any] = {name: {} for name in recipe.phases}
        for keys, found in self._sources.items():
            if _is_loss(keys):
                sources[keys[1]][keys[3]] = found
            else:
                sources[".".join(keys)] = found
        loaded = {".".join(keys[1::2] if _is_loss(keys) else keys): found for keys, found in self._loaded.items()}
        # A mapping compares equal in any order, but these run in theirs.
        order = {name: list(phase.views.steps) for name, phase in recipe.phases.items()} | {
            "phases": list(recipe.phases)
        }
        lists = {f"{name}.callbacks": list(phase.callbacks) for name, phase in recipe.phases.items()}
        lists["student.postprocess"] = list(recipe.student.postprocess if recipe.student else ())
        values = {
            **recipe.model_dump(mode="json", exclude=exclude, exclude_none=True),
            "order": order | {key: names for key, names in lists.items() if names},
            "images": self.data.splits.fingerprints,
            "starting weights": {role: network.fingerprint() for role, network in self.models.initial.items()},
            "plugin source": sources,
            **({LOADED_CODE: loaded | {"python": SCHEME}} if loaded else {}),
        }
        return Identity(values, defaults_of(recipe))

    def teacher_key(self) -> str | None:
        """Equal for runs whose teacher phases give the same teacher."""
        recipe, data = self.recipe, self.data
        if not recipe.teacher_phases:
            return None
        teacher = self.models.initial["teacher"]
        phases = [(name, recipe.phases[name].model_dump()) for name in recipe.teacher_phases]
        plugins = [keys for keys in self._plugins if keys[0] == "phases" and keys[1] in recipe.teacher_phases]
        code = [(self._sources.get(keys), self._loaded.get(keys)) for keys in plugins]
        images = [data.splits.fingerprints[split] for split in ("train", "val")], data.task.name
        start = model_key(teacher), teacher.spec.backbone, recipe.teacher and recipe.teacher.whiten_classes
        return digest("teacher", start, code, recipe.seed, phases, images, data.compute.bf16)


def _is_loss(keys: Keys) -> bool:
    """Stored runs name a loss by its phase and its name alone."""
    return keys[0] == "phases" and keys[2] == "losses"
