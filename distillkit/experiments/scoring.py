"""The scores and costs of a run's models."""

from typing import Any

import torch

from distillkit.evaluation.cost import measure_cost
from distillkit.experiments.check import count_seen
from distillkit.files import digest
from distillkit.models.encoder import Encoder
from distillkit.report.page import Panel
from distillkit.report.samples import query_panels, views_panel
from distillkit.report.tables import judged_setting
from distillkit.training.resources import Resources
from distillkit.training.zoom import zoom_of

Settings = dict[str, tuple[Encoder, Encoder]]
SCORING = 2  # the version of the rules: 2 frames the baselines like the student, and counts identical files once


def settings_for(networks: dict[str, Encoder], resources: Resources) -> Settings:
    """Each setting's query model and gallery model."""
    teacher, student = networks.get("teacher"), networks.get("student")
    settings = {"teacher": (teacher, teacher)} if teacher else {}
    if teacher and student:
        naive = teacher.framed_like(student)
        if naive.spec != teacher.spec and _runs(naive):
            settings["naive"] = naive, teacher
        # A copy detector or a whitened student is used on its own, unless it is in the teacher's space.
        alone = resources.dataset.kind == "copies" or (resources.recipe.student and resources.recipe.student.whiten)
        if student.spec.dim == teacher.spec.dim and (not alone or student.spec.space == teacher.spec.space):
            settings["asymmetric"] = student, teacher
    if student:
        settings["student"] = student, student
        if "untrained" in networks:
            untrained = networks["untrained"].framed_like(student)
            settings["untrained"] = untrained, untrained
    return settings


def _runs(encoder: Encoder) -> bool:
    """Some models accept one size only."""
    try:
        with torch.no_grad():
            encoder(encoder.blank())
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


def score_networks(networks: dict[str, Encoder], resources: Resources) -> dict[str, Any]:
    scorer, dataset, teacher = resources.test, resources.dataset, networks.get("teacher")
    if teacher and resources.own_gallery is not None:
        scorer.own_gallery = teacher, resources.own_gallery
    settings = settings_for(networks, resources)
    retrieval = {name: scorer.score(*models, teacher) for name, models in settings.items()}
    # The counts are the same in every setting, and the scores are then all fractions.
    counts = {
        key: scores.pop(key) for scores in retrieval.values() for key in list(scores) if key.startswith("queries")
    }
    costed = {name: settings[name][0] for name in ("teacher", "naive", "student") if name in settings}
    return {
        "headline": scorer.headline,
        "scored_on": resources.recipe.data.score_on,
        "retrieval": retrieval,
        "cost": resources.world.on_main_process(lambda: {name: measure_cost(model) for name, model in costed.items()}),
        "data": dataset.summary() | counts | {"test_images_trained_on": count_seen(networks, dataset)},
        "device": resources.device.type,
        "scoring": SCORING,
        # Without labels, the teacher's ranking is the truth, so only scores against one teacher compare.
        **({"agreement_with": _teacher_name(teacher)} if teacher and dataset.kind == "unlabelled" else {}),
    }


def _teacher_name(teacher: Encoder) -> str:
    return f"{teacher.spec.space} at {teacher.size} px, framing {digest(teacher.spec.preprocessing.model_dump())[:6]}"


def panels_for(networks: dict[str, Encoder], resources: Resources) -> list[Panel]:
    dataset, phases = resources.dataset, list(resources.recipe.phases.values())
    settings = settings_for(networks, resources)
    judged = judged_setting(settings)
    shown = dict.fromkeys(name for name in ("naive", judged, "teacher") if name in settings)
    panels = query_panels({name: resources.test.embed(*settings[name]) for name in shown}, judged, dataset.kind)
    if not phases:
        return panels
    sizes = {role: network.spec.preprocessing for role, network in networks.items() if role != "untrained"}
    return [views_panel(phases[-1].views, dataset.train, sizes, zoom_of(networks, resources.recipe)), *panels]
