"""Finding every mistake in a recipe before anything is trained."""

from collections.abc import Iterator
from typing import Any

from distillkit.console import log
from distillkit.data.items import Dataset
from distillkit.errors import DistillkitError, RecipeError, did_you_mean
from distillkit.losses.base import LearnerLoss
from distillkit.models.backbones import check_backbone
from distillkit.models.encoder import Encoder
from distillkit.recipe.layers import Layer, flatten_layers, section
from distillkit.recipe.schema import Phase, Recipe
from distillkit.recipe.validation import Problems, validate
from distillkit.training.batches import choose_sampler
from distillkit.training.objective import Objective
from distillkit.views.plan import build_steps


def resolve_recipe(layers: list[Layer]) -> Recipe:
    """Checks the schema, backbones, losses and view steps together. Reads neither images nor weights."""
    plain, problems = flatten_layers(layers), Problems()
    recipe = problems.attempt(validate, Recipe, plain)
    for role in ("teacher", "student"):
        if isinstance(backbone := section(plain, role).get("backbone"), str):
            problems.attempt(_check_backbone, backbone, f"{role}.backbone")
    phases = section(plain, "phases")
    for name, phase in phases.items():
        if isinstance(phase, dict) and "learn" not in phase and (hint := did_you_mean(name, phases.keys() - {name})):
            problems.found.append(f"phases.{name}: this starts a new phase{hint}")
        problems.attempt(build_steps, _entries(section(phase, "views"), "steps"), f"phases.{name}.views.steps")
        objective = problems.attempt(Objective, _entries(phase, "losses"), f"phases.{name}.losses")
        if recipe and objective:
            problems.found += (f"phases.{name}.{text}" for text in _misfits(recipe, recipe.phases[name], objective))
    problems.raise_any()
    assert recipe
    return recipe


def _entries(parent: Any, key: str) -> dict[str, Any]:
    """Those that are well formed; the schema reports the others."""
    return {name: entry for name, entry in section(parent, key).items() if isinstance(entry, dict)}


def _check_backbone(backbone: str, key: str) -> None:
    try:
        check_backbone(backbone)
    except DistillkitError as error:
        raise RecipeError(f"{key}: {error}") from None


def _misfits(recipe: Recipe, phase: Phase, objective: Objective) -> Iterator[str]:
    for name, loss in objective.losses.items():
        if phase.views.count < loss.min_views:
            yield f"losses.{name}: it compares an image's views, so views.count must be at least {loss.min_views}"
        if loss.aligns and ("student" not in phase.learn or not recipe.teacher):
            yield f"losses.{name}: it pulls the student towards the teacher, so it needs a teacher and learn: [student]"
        if isinstance(loss, LearnerLoss) and (
            loss.network not in phase.learn if loss.network else len(phase.learn) > 1
        ):
            yield f"losses.{name}.network: name the network that it trains: {' or '.join(phase.learn)}"
    if objective.aligns and recipe.student and recipe.student.whiten and recipe.data.layout != "copies":
        yield (
            "losses: they teach the student the teacher's space, and student.whiten would then replace its "
            "projection and leave that space; remove student.whiten"
        )
    if phase.reuse > 1 and objective.needs("stages"):
        yield "reuse: only the teacher's embeddings are stored, and a loss reads its stages"


def check_against_data(recipe: Recipe, dataset: Dataset, networks: dict[str, Encoder], processes: int) -> None:
    objectives = {name: Objective(phase.losses, name) for name, phase in recipe.phases.items()}
    problems = list(_data_misfits(recipe, objectives, dataset, networks, processes))
    if problems:
        raise RecipeError(*problems)
    student, teacher = networks.get("student"), networks.get("teacher")
    taught = [objectives[name] for name, phase in recipe.phases.items() if "student" in phase.learn]
    comparable = student and teacher and student.spec.dim == teacher.spec.dim and dataset.kind != "copies"
    if comparable and taught and not any(objective.aligns for objective in taught):
        log.warning(
            "no loss says that it aligns the student with the teacher, so the asymmetric score may be at chance"
        )


def _data_misfits(
    recipe: Recipe, objectives: dict[str, Objective], dataset: Dataset, networks: dict[str, Encoder], processes: int
) -> Iterator[str]:
    if not dataset.train and (recipe.phases or not all(network.spec.space for network in networks.values())):
        yield "data: no images are left to train on"
        return
    if recipe.student and recipe.student.whiten_stages:
        networks["student"].stage_channels()
    if (
        recipe.student
        and recipe.student.zoom not in (None, "auto", 1)
        and not networks["teacher"].spec.preprocessing.crop_fraction
    ):
        yield "student.zoom: the teacher squashes the whole image, so there is no centre crop to narrow"
    if recipe.data.gallery_embeddings and any("teacher" in phase.learn for phase in recipe.phases.values()):
        yield "data.gallery_embeddings: they would no longer match the teacher once a phase has trained it"
    if dataset.kind == "unlabelled" and not recipe.teacher:
        yield "data: without labels, a model is scored by its agreement with a teacher, and there is none"
    for name, phase in recipe.phases.items():
        key, objective = f"phases.{name}", objectives[name]
        if objective.needs("labels") and dataset.kind == "unlabelled":
            yield f"{key}.losses: they need labels, and the images have none; use class folders, or set {key}=null"
        if phase.batch < processes:
            yield f"{key}.batch: {phase.batch} images are too few for {processes} processes"
        if objective.aligns and (ours := networks["student"].spec.dim) != (theirs := networks["teacher"].spec.dim):
            yield f"student.dim: the student has dimension {ours} and the teacher {theirs}; {key} needs them equal"
        try:
            choose_sampler(phase, dataset, objective.needs("labels"), 0)
            for role in networks if objective.needs("stages") else phase.learn if phase.freeze_stages else ():
                networks[role].stage_channels()
            for role in phase.learn if phase.freeze_stages else ():
                networks[role].weights_of_stages(phase.freeze_stages)
        except DistillkitError as error:
            yield f"{key}: {error}"
