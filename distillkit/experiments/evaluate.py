"""Scoring a run's saved models again, also on other data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from distillkit.console import log, silenced
from distillkit.data.dataset import leave_out_trained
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
from distillkit.experiments.scoring import score_networks
from distillkit.experiments.setup import open_resources
from distillkit.files import PathLike
from distillkit.ledger import Ledger
from distillkit.models.encoder import Encoder
from distillkit.models.saved import load_encoder
from distillkit.models.spec import DESCRIPTION
from distillkit.recipe.layers import file_layers, flatten_layers, override_layer, section
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.recipe.schema import Recipe
from distillkit.recipe.validation import validate
from distillkit.training.resources import Resources

SIZES = ("teacher.size", "student.size")
NOTHING_HELD_BACK = {"data.test_fraction": 1, "data.val_fraction": None, "data.score_on": "test"}


def load_networks(folder: Path, trusted: Sequence[str]) -> dict[str, Encoder]:
    networks = {role: load_encoder(folder / role, trusted) for role in MODELS if (folder / role / DESCRIPTION).exists()}
    if not networks:
        raise DistillkitError(f"{folder} has no saved models yet; finish the run first")
    return networks


def scoring_recipe(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe with its saved models in it, so that nothing it was trained from is needed."""
    trained = flatten_layers(file_layers(recipe_file(folder)))
    saved: dict[str, Any] = {role: {"weights": folder / role} for role in ("teacher", "student") if role in networks}
    if "student" in saved:
        saved["student"]["whiten"] = section(trained, "student").get("whiten")
    kept = {key: section(trained, key) for key in ("data", "runtime")}
    if "data.root" in overrides:
        kept["data"].pop("gallery_embeddings", None)
    return validate(Recipe, flatten_layers([kept | saved, override_layer(overrides)]))


def open_own_data(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> Resources:
    """With the run's split, and its list of images."""
    recipe = scoring_recipe(folder, networks, overrides)
    return open_resources(recipe, once_unreadable=once_unreadable(folder, recipe.data))


def _is_own_data(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> bool:
    with suppress(DistillkitError), silenced():
        return has_images(folder, open_own_data(folder, networks, overrides).dataset)
    return False


def _data_to_score(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> Resources:
    """The run's own data, also in a new place, keeps its split. Of other data, all is scored that was not learnt."""
    runtime = {key: value for key, value in overrides.items() if key.startswith("runtime")}
    if "data.root" not in overrides or _is_own_data(folder, networks, runtime | {"data.root": overrides["data.root"]}):
        resources = open_own_data(folder, networks, overrides)
    else:
        resources = open_resources(scoring_recipe(folder, networks, NOTHING_HELD_BACK | dict(overrides)))
    if not has_images(folder, resources.dataset):
        leave_out_trained(resources.dataset, {role: network.trained_on.numpy() for role, network in networks.items()})
    return resources


def evaluate(run_dir: PathLike, overrides: Mapping[str, Any] | None = None, trust_code: Trusted = ()) -> dict[str, Any]:
    """Writes the scores to a new file under evaluations/, and returns them."""
    folder, overrides = Path(run_dir).absolute(), dict(overrides or {})
    read_identity(folder)
    if idle := [key for key in overrides if key not in SIZES and key.partition(".")[0] not in ("data", "runtime")]:
        raise DistillkitError(
            f"{some(idle)} cannot change saved models; evaluate takes data.*, runtime.*, {some(SIZES)}"
        )
    if isinstance(overrides.get("data"), dict):
        overrides = {f"data.{key}": value for key, value in overrides.pop("data").items()} | overrides
    networks = load_networks(folder, trusted_places(trust_code))
    resources = _data_to_score(folder, networks, overrides)
    recipe = resources.recipe
    if resources.dataset.kind == "unlabelled" and "teacher" not in networks:
        raise DistillkitError("without labels, a model is scored by its agreement with a teacher, and the run has none")
    for role, network in networks.items():
        settings = recipe.teacher if role == "teacher" else recipe.student
        network.resize((settings and settings.size) or network.size)
        if resources.dataset.kind == "copies":
            network.spec = network.spec.preprocessed(crop_fraction=None)
        network.place(resources.device)
    resources.load_own_gallery(networks.get("teacher"))
    metrics = score_networks(networks, resources)

    def save() -> None:
        name = next(name for number in count(1) if not (folder / (name := f"{EVALUATIONS}/{number}.json")).exists())
        Ledger(folder, EVALUATIONS_LEDGER).write_json(name, metrics | {"recipe": recipe.as_plain()})
        log.info("wrote %s", folder / name)

    resources.world.on_main_process(save)
    return metrics
