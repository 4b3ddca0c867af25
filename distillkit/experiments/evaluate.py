"""Scoring a run's saved models again, also on other data."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.console import log
from distillkit.data.items import short_digests
from distillkit.errors import DistillkitError, some
from distillkit.experiments.folder import EVALUATIONS, MODELS, RECIPE, read_identity
from distillkit.experiments.scoring import score_networks
from distillkit.experiments.setup import open_resources
from distillkit.files import PathLike, write_json
from distillkit.models.encoder import Encoder
from distillkit.models.saved import load_encoder
from distillkit.models.spec import DESCRIPTION
from distillkit.recipe.layers import file_layers, flatten_layers, override_layer
from distillkit.recipe.schema import Recipe
from distillkit.recipe.validation import validate
from distillkit.training.resources import Resources

SIZES = ("teacher.size", "student.size")


def load_networks(folder: Path) -> dict[str, Encoder]:
    networks = {role: load_encoder(folder / role) for role in MODELS if (folder / role / DESCRIPTION).exists()}
    if not networks:
        raise DistillkitError(f"{folder} has no saved models yet; finish the run first")
    return networks


def scoring_recipe(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> Recipe:
    """The run's recipe with its saved models in it, so that nothing it was trained from is needed."""
    trained = flatten_layers(file_layers(folder / RECIPE))
    saved = {role: {"weights": str(folder / role)} for role in ("teacher", "student") if role in networks}
    kept = {key: trained[key] for key in ("data", "runtime")}
    if "data.root" in overrides:
        kept["data"].pop("gallery_embeddings", None)
    return validate(Recipe, flatten_layers([kept | saved, override_layer(overrides)]))


def _data_to_score(folder: Path, networks: dict[str, Encoder], overrides: Mapping[str, Any]) -> Resources:
    """Other data needs nothing held out. The run's own, also in a new place, keeps the run's split."""
    if "data.root" in overrides:
        everything = {"data.test_fraction": 1, "data.val_fraction": None, "data.score_on": "test"}
        resources = open_resources(scoring_recipe(folder, networks, everything | dict(overrides)))
        digests = short_digests(resources.dataset.test.items)
        if not any(np.isin(digests, network.trained_on.numpy()).any() for network in networks.values()):
            return resources
    return open_resources(scoring_recipe(folder, networks, overrides))


def evaluate(run_dir: PathLike, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Writes the scores to a new file under evaluations/, and returns them."""
    folder, overrides = Path(run_dir).absolute(), overrides or {}
    read_identity(folder)
    if idle := [key for key in overrides if key not in SIZES and key.partition(".")[0] not in ("data", "runtime")]:
        raise DistillkitError(
            f"{some(idle)} cannot change saved models; evaluate takes data.*, runtime.*, {some(SIZES)}"
        )
    networks = load_networks(folder)
    resources = _data_to_score(folder, networks, overrides)
    recipe = resources.recipe
    if resources.dataset.kind == "unlabelled" and "teacher" not in networks:
        raise DistillkitError("without labels, a model is scored by its agreement with a teacher, and the run has none")
    for role, network in networks.items():
        settings = recipe.teacher if role == "teacher" else recipe.student
        network.spec = network.spec.preprocessed(size=(settings and settings.size) or network.size)
        if resources.dataset.kind == "copies":
            network.spec = network.spec.preprocessed(crop_fraction=None)
        network.place(resources.device)
    resources.load_own_gallery(networks.get("teacher"))
    metrics = score_networks(networks, resources)

    def save() -> None:
        path = next(path for number in count(1) if not (path := folder / EVALUATIONS / f"{number}.json").exists())
        write_json(path, metrics | {"recipe": recipe.as_plain()})
        log.info("wrote %s", path)

    resources.team.by_leader(save)
    return metrics
