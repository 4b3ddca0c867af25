"""Finding every mistake in a recipe before anything is trained."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from distillkit.console import log
from distillkit.errors import DistillkitError, RecipeError, did_you_mean
from distillkit.experiments.plugins import plugin_entries
from distillkit.losses.base import LearnerLoss
from distillkit.losses.registry import LOSSES
from distillkit.models.backbones import check_backbone, is_function
from distillkit.models.encoder import Encoder
from distillkit.models.postprocessing import POSTPROCESSORS
from distillkit.models.spec import ModelSpec
from distillkit.models.stages import matrices_of_stages
from distillkit.recipe.layers import Layer, flatten_layers, section
from distillkit.recipe.schema import Phase, Recipe
from distillkit.recipe.validation import Problems, validate
from distillkit.tasks.run_data import RunData
from distillkit.training.batches import choose_sampler
from distillkit.training.objective import Objective
from distillkit.training.trackers import check_installed


def resolve_recipe(layers: list[Layer]) -> Recipe:
    """Checks the schema, backbones and plugins together. Reads neither images nor weights."""
    plain, problems = flatten_layers(layers), Problems()
    if section(plain, "student").get("init") == "auto":
        plain["student"] = _copy_if_possible(plain["student"], section(plain, "teacher"))
    recipe = problems.attempt(validate, Recipe, plain)
    for role in ("teacher", "student"):
        if isinstance(backbone := section(plain, role).get("backbone"), str):
            problems.attempt(_check_backbone, backbone, f"{role}.backbone")
    for entry in plugin_entries(plain, nested=False):
        if entry.registry is not LOSSES:  # those are built below, with their weights
            problems.attempt(entry.registry.build, entry.type, entry.options, ".".join(entry.keys))
    if recipe:
        problems.attempt(check_installed, recipe.runtime.log_to)
    phases = section(plain, "phases")
    for name, phase in phases.items():
        if isinstance(phase, dict) and "learn" not in phase and (hint := did_you_mean(name, phases.keys() - {name})):
            problems.found.append(f"phases.{name}: this starts a new phase{hint}")
        losses = {loss: entry for loss, entry in section(phase, "losses").items() if isinstance(entry, dict)}
        objective = problems.attempt(Objective, losses, f"phases.{name}.losses")
        if recipe and objective:
            problems.found += (f"phases.{name}.{text}" for text in _misfits(recipe, recipe.phases[name], objective))
    problems.raise_any()
    assert recipe
    return recipe


def _copy_if_possible(student: Layer, teacher: Layer) -> Layer:
    """`init: auto` copies a timm teacher. One that needs the user's code leaves the student its own backbone."""
    needs_code = is_function(str(teacher.get("backbone")))
    with suppress(DistillkitError):  # the schema reports a missing model
        if "backbone" not in teacher and teacher.get("weights"):
            needs_code = not ModelSpec.of_folder(Path(str(teacher["weights"]))).architecture
    dropped = ("init",) if needs_code else ("init", "backbone", "pool")
    return {key: value for key, value in student.items() if key not in dropped}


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
    if phase.reuse > 1 and objective.needs("stages"):
        yield "reuse: only the teacher's embeddings are stored, and a loss reads its stages"


def check_against_data(recipe: Recipe, data: RunData, networks: dict[str, Encoder]) -> None:
    objectives = {name: Objective(phase.losses, name) for name, phase in recipe.phases.items()}
    if problems := list(_data_misfits(recipe, objectives, data, networks)):
        raise RecipeError(*problems)
    student, teacher = networks.get("student"), networks.get("teacher")
    learners = {role for phase in recipe.phases.values() for role in phase.learn}
    for role, network in networks.items():
        is_new = not getattr(recipe, role).is_saved_model and getattr(recipe, role).pool
        if is_new and role not in learners and network.spec.pool.code_digest and list(network.pooling.parameters()):
            log.warning("%s.pool has parameters, but no phase trains the %s, so they stay as they start", role, role)
    if not (recipe.student and student and teacher and data.task.asymmetric and "student" in learners):
        return
    layers = POSTPROCESSORS.build_all(recipe.student.postprocessors, "student.postprocess")
    if any(objective.aligns for objective in objectives.values()):
        for name in (name for name in layers if layers[name].leaves_space):
            if layers[name].replaces_projection:
                key = "student.whiten" if name == "whiten" and recipe.student.whiten else f"student.postprocess.{name}"
                raise RecipeError(
                    f"{key}: the losses teach the student the teacher's space, and this would then replace its "
                    f"projection and leave that space; remove {key}"
                )
            log.warning("%s takes the student out of the teacher's space, so it must embed the gallery itself", name)
    elif student.spec.dim == teacher.spec.dim:
        log.warning(
            "no loss says that it aligns the student with the teacher, so the asymmetric score may be at chance"
        )


def _data_misfits(
    recipe: Recipe, objectives: dict[str, Objective], data: RunData, networks: dict[str, Encoder]
) -> Iterator[str]:
    splits, ranks, student = data.splits, data.compute.world.size, recipe.student
    is_fitted = any(network.has_random_projection for network in networks.values()) or (
        student and student.postprocessors
    )
    if not splits.train and (recipe.phases or is_fitted):
        yield "data: no images are left to train on"
        return
    if student and student.whiten_stages:
        networks["student"].stage_channels()
    if student and student.zoom not in (None, "auto", 1) and not networks["teacher"].spec.preprocessing.crop_fraction:
        yield "student.zoom: the teacher squashes the whole image, so there is no centre crop to narrow"
    if recipe.data.gallery_embeddings and any("teacher" in phase.learn for phase in recipe.phases.values()):
        yield "data.gallery_embeddings: they would no longer match the teacher once a phase has trained it"
    if not splits.task.has_labels and not recipe.teacher:
        yield "data: without labels, a model is scored by its agreement with a teacher, and there is none"
    for name, phase in recipe.phases.items():
        key, objective = f"phases.{name}", objectives[name]
        if objective.needs("labels") and not splits.task.has_labels:
            yield f"{key}.losses: they need labels, and the images have none; use class folders, or set {key}=null"
        if phase.batch < ranks:
            yield f"{key}.batch: {phase.batch} images are too few for {ranks} processes"
        if objective.aligns and (ours := networks["student"].spec.dim) != (theirs := networks["teacher"].spec.dim):
            yield f"student.dim: the student has dimension {ours} and the teacher {theirs}; {key} needs them equal"
        try:
            choose_sampler(phase, splits, objective.needs("labels"), 0)
            for role in networks if objective.needs("stages") else phase.learn if phase.freeze_stages else ():
                networks[role].stage_channels()
            for role in phase.learn:
                matrices_of_stages(networks[role].backbone, phase.freeze_stages)
        except DistillkitError as error:
            yield f"{key}: {error}"
