"""Scoring a run's saved models again, also on other data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from distillkit.console import log, silenced
from distillkit.errors import DistillkitError, some
from distillkit.experiments.folder import (
    EVALUATIONS,
    EVALUATIONS_LEDGER,
    MODELS,
    has_images,
    once_unreadable,
    read_identity,
    recipe_file,
)
from distillkit.experiments.scoring import Scoring
from distillkit.experiments.setup import open_data
from distillkit.files import PathLike
from distillkit.ledger import Ledger
from distillkit.models.encoder import Encoder
from distillkit.models.migration import with_zoom
from distillkit.models.saved import load_encoder
from distillkit.models.spec import DESCRIPTION
from distillkit.recipe.layers import flatten_layers, override_layer, recipe_layers, section
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.recipe.schema import Recipe
from distillkit.recipe.validation import validate
from distillkit.results import Metrics
from distillkit.tasks.run_data import RunData

PLACES = ("data.root", "data.dataset")
SIZES = ("teacher.size", "student.size")
NOTHING_HELD_BACK = {"data.test_fraction": 1, "data.val_fraction": None, "data.score_on": "test"}


def load_networks(folder: Path, trusted: Sequence[str], device: torch.device | None = None) -> dict[str, Encoder]:
    networks = {role: load_encoder(folder / role, trusted) for role in MODELS if (folder / role / DESCRIPTION).exists()}
    if not networks:
        raise DistillkitError(f"{folder} has no saved models yet; finish the run first")
    if student := networks.get("student"):
        student.spec = with_zoom(student.spec, networks["teacher"].spec if "teacher" in networks else None)
    return {role: network.place(device or network.device) for role, network in networks.items()}


def scoring_recipe(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe with its saved models in it, so that nothing it was trained from is needed."""
    trained = flatten_layers(recipe_layers(recipe_file(folder)))
    saved: dict[str, Any] = {role: {"weights": folder / role} for role in ("teacher", "student") if role in networks}
    if "student" in saved:
        saved["student"]["whiten"] = section(trained, "student").get("whiten")
    kept = {key: section(trained, key) for key in ("data", "runtime")}
    had_dataset = kept["data"].pop("dataset", None)  # it names code, which stored data never runs
    if overrides.keys() & PLACES:
        kept["data"].pop("gallery_embeddings", None)
    elif had_dataset:
        raise DistillkitError("the run's images came from a Dataset; give it again as data.dataset, or give data.root")
    return validate(Recipe, flatten_layers([kept | saved, override_layer(overrides)]))


def open_own_data(folder: Path, recipe: Recipe) -> RunData:
    """With the run's split, and its list of images."""
    return open_data(recipe, once_unreadable=once_unreadable(folder, recipe.data))


def _is_own_data(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> bool:
    where = {key: value for key, value in overrides.items() if key.startswith("runtime") or key in PLACES}
    with suppress(DistillkitError), silenced():
        return has_images(folder, open_own_data(folder, scoring_recipe(folder, networks, where)).splits)
    return False


def _data_to_score(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> tuple[Recipe, RunData]:
    """The run's own data, also in a new place, keeps its split. Of other data, all is scored that was not learnt."""
    if not overrides.keys() & PLACES or _is_own_data(folder, networks, overrides):
        data = open_own_data(folder, recipe := scoring_recipe(folder, networks, overrides))
    else:
        data = open_data(recipe := scoring_recipe(folder, networks, NOTHING_HELD_BACK | dict(overrides)))
    if not has_images(folder, data.splits):
        data.splits.leave_out_trained({role: network.trained_on.numpy() for role, network in networks.items()})
    return recipe, data


def evaluate(run_dir: PathLike, overrides: Mapping[str, Any] | None = None, trust_code: Trusted = ()) -> Metrics:
    """Score a run's saved models again, also on other data, and write the scores under evaluations/.

    Args:
        run_dir: A finished run's folder.
        overrides: Values by dotted key, for `data.*`, `runtime.*`, `teacher.size` and `student.size`.
        trust_code: The files, modules or classes that the models may run.

    Returns:
        The scores and costs, as in metrics.json.
    """
    folder, layer = Path(run_dir).absolute(), override_layer(overrides or {})
    read_identity(folder)
    changes = {f"{name}.{key}": value for name in layer for key, value in section(layer, name).items()}
    given = [*changes, *(name for name in layer if not isinstance(layer[name], dict))]
    if idle := [key for key in given if key not in SIZES and not key.startswith(("data.", "runtime."))]:
        raise DistillkitError(
            f"{some(idle)} cannot change saved models; evaluate takes data.*, runtime.*, {some(SIZES)}"
        )
    networks = load_networks(folder, trusted_places(trust_code))
    recipe, data = _data_to_score(folder, networks, changes)
    if not data.task.has_labels and "teacher" not in networks:
        raise DistillkitError("without labels, a model is scored by its agreement with a teacher, and the run has none")
    for role, network in networks.items():
        settings = recipe.teacher if role == "teacher" else recipe.student
        network.resize((settings and settings.size) or network.size)
        if data.task.whole_images:
            network.spec = network.spec.seeing_whole_images()
        network.place(data.compute.device)
    data.load_own_gallery(networks.get("teacher"))
    metrics = Scoring(networks, recipe, data).metrics()

    def save() -> None:
        name = next(name for number in count(1) if not (folder / (name := f"{EVALUATIONS}/{number}.json")).exists())
        Ledger(folder, EVALUATIONS_LEDGER).write_json(name, {**metrics, "recipe": recipe.as_plain()})
        log.info("wrote %s", folder / name)

    data.compute.world.on_main_process(save)
    return metrics
