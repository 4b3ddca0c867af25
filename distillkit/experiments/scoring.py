"""The scores and costs of a run's models."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from distillkit.console import log
from distillkit.data.items import Holdout, short_digests
from distillkit.evaluation.cost import measure_cost
from distillkit.files import digest
from distillkit.models.encoder import Encoder
from distillkit.models.slimming import patch_of, set_patch
from distillkit.recipe.schema import Recipe
from distillkit.report.page import Panel
from distillkit.report.samples import query_panels, views_panel
from distillkit.report.tables import judged_setting
from distillkit.results import Metrics
from distillkit.tasks.run_data import RunData
from distillkit.tasks.verified import score_verified
from distillkit.training.batches import plan_for


class Scoring:
    def __init__(self, networks: dict[str, Encoder], recipe: Recipe, data: RunData) -> None:
        self.networks, self.recipe, self.data = networks, recipe, data
        self.teacher = teacher = networks.get("teacher")
        if teacher and data.own_gallery is not None:
            data.test.own_gallery = teacher, data.own_gallery
        # Each setting's query model and gallery model.
        self.settings = {"teacher": (teacher, teacher)} if teacher else {}
        if not (student := networks.get("student")):
            return
        if teacher:
            naive = teacher.framed_like(student)
            patch = patch_of(student) if student.spec.architecture == teacher.spec.architecture else None
            if patch and patch_of(teacher):  # larger patches take no training either
                set_patch(naive, patch)
            if naive.spec.preprocessing.rule != teacher.spec.preprocessing.rule and _runs(naive):
                self.settings["naive"] = naive, teacher
            if student.spec.dim == teacher.spec.dim and self._may_search(student, teacher):
                self.settings["asymmetric"] = student, teacher
        self.settings["student"] = student, student
        if "untrained" in networks:
            untrained = networks["untrained"].framed_like(student)
            self.settings["untrained"] = untrained, untrained

    def _may_search(self, student: Encoder, teacher: Encoder) -> bool:
        """One outside the teacher's space is scored there too, if it was meant to land there."""
        added = [
            layer
            for layer, part in zip(student.postprocess, student.spec.postprocess)
            if part not in teacher.spec.postprocess
        ]
        has_left = any(layer.leaves_space for layer in added)
        whitened = self.recipe.student and self.recipe.student.whiten  # before model format 4, that left no layer
        return student.spec.space == teacher.spec.space or (self.data.task.asymmetric and not has_left and not whitened)

    def metrics(self) -> Metrics:
        data, scorer, teacher, settings = self.data, self.data.test, self.teacher, self.settings
        retrieval = {name: data.task.score(scorer.embed(*models, teacher)) for name, models in settings.items()}
        if data.task.verifies and data.settings.score_on == "test":  # trials are judged by their embeddings
            retrieval["verified"] = score_verified(scorer, *settings[judged_setting(settings)])
        # The counts are the same in every setting, and the scores are then all fractions.
        counts = {
            key: scores.pop(key) for scores in retrieval.values() for key in list(scores) if key.startswith("queries")
        }
        costed = {name: settings[name][0] for name in ("teacher", "naive", "student") if name in settings}
        seen = count_seen(self.networks, data.splits.test)
        metrics: dict[str, Any] = {
            "headline": data.task.headline,
            "scored_on": data.settings.score_on,
            "retrieval": retrieval,
            "cost": data.compute.world.on_main_process(lambda: {name: measure_cost(m) for name, m in costed.items()}),
            "data": data.splits.summary() | counts | {"test_images_trained_on": seen},
            "device": data.compute.device.type,
            "scoring": data.task.scoring,
        }
        if teacher and not data.task.has_labels:  # its ranking is then the truth, so only scores against it compare
            framing = digest(teacher.spec.preprocessing.rule)[:6]
            metrics["agreement_with"] = f"{teacher.spec.space} at {teacher.size} px, framing {framing}"
        return cast(Metrics, metrics)

    def panels(self) -> list[Panel]:
        judged, phases = judged_setting(self.settings), list(self.recipe.phases.values())
        shown = dict.fromkeys(name for name in ("naive", judged, "teacher") if name in self.settings)
        embedded = {name: self.data.test.embed(*self.settings[name], self.teacher) for name in shown}
        panels = query_panels(embedded, judged, self.data.task)
        if not phases:
            return panels
        trained = {role: network for role, network in self.networks.items() if role != "untrained"}
        views, rules = phases[-1].views, {role: network.spec.preprocessing for role, network in trained.items()}
        plan = plan_for(views, trained.values())
        return [views_panel(plan, views.coupled, self.data.splits.train, rules), *panels]


def _runs(encoder: Encoder) -> bool:
    """Some models accept one size only."""
    try:
        with torch.no_grad():
            encoder(encoder.blank())
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


def count_seen(networks: Mapping[str, Encoder], test: Holdout) -> int:
    """How many of the scored images these models were trained on, with a warning."""
    digests = short_digests(test.items)
    seen = np.zeros(len(digests), bool)
    for role, network in networks.items():
        trained_on = network.trained_on.numpy()
        if len(trained_on) and len(np.unique(np.concatenate([digests, trained_on]) < 0)) > 1:
            log.warning("a Dataset's pixels do not compare with files, so the %s may have trained on test images", role)
        found = np.isin(digests, trained_on)
        if (found & ~seen).any():
            log.warning("%d test images were in the %s's training data, so its scores are too good", found.sum(), role)
        seen |= found
    return int(seen.sum())
