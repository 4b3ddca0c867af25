"""The scores and costs of a run's models."""

from typing import Any

import torch

from distillkit.evaluation.cost import measure_cost
from distillkit.experiments.check import count_seen
from distillkit.models.encoder import Encoder
from distillkit.report.page import Gallery
from distillkit.report.samples import query_galleries, views_gallery
from distillkit.report.tables import judged_setting
from distillkit.training.resources import Resources
from distillkit.training.zoom import zoom_of

Settings = dict[str, tuple[Encoder, Encoder]]


def settings_for(networks: dict[str, Encoder], kind: str) -> Settings:
    """Each setting's query model and gallery model."""
    teacher, student = networks.get("teacher"), networks.get("student")
    settings = {"teacher": (teacher, teacher)} if teacher else {}
    if teacher and student:
        small = teacher.variant(teacher.spec.preprocessed(size=student.size))
        if student.size != teacher.size and _runs(small):
            settings["naive"] = small, teacher
        # A copy detector is used on its own, unless it was taught the teacher's space.
        if student.spec.dim == teacher.spec.dim and (kind != "copies" or student.spec.space == teacher.spec.space):
            settings["asymmetric"] = student, teacher
    return settings | {role: (networks[role], networks[role]) for role in ("student", "untrained") if role in networks}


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
    settings = settings_for(networks, dataset.kind)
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
        "cost": resources.team.by_leader(lambda: {name: measure_cost(model) for name, model in costed.items()}),
        "data": dataset.summary() | counts | {"test_images_trained_on": count_seen(networks, dataset)},
        "device": resources.device.type,
    }


def galleries_for(networks: dict[str, Encoder], resources: Resources) -> list[Gallery]:
    dataset, phases = resources.dataset, list(resources.recipe.phases.values())
    settings = settings_for(networks, dataset.kind)
    judged = judged_setting(settings)
    shown = dict.fromkeys(name for name in ("naive", judged, "teacher") if name in settings)
    galleries = query_galleries({name: resources.test.embed(*settings[name]) for name in shown}, judged, dataset.kind)
    if not phases:
        return galleries
    sizes = {role: network.spec.preprocessing for role, network in networks.items() if role != "untrained"}
    return [views_gallery(phases[-1].views, dataset.train, sizes, zoom_of(networks, resources.recipe)), *galleries]
