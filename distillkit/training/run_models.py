"""A run's models through their life: built, started, trained, and finished. Nothing else assigns a space."""

import re
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any

import torch

from distillkit.data.items import short_digests
from distillkit.files import seed_from
from distillkit.models.build import build_encoder, copy_of_teacher
from distillkit.models.encoder import Encoder
from distillkit.models.migration import with_zoom
from distillkit.models.postprocessing import background_of
from distillkit.recipe.schema import Recipe
from distillkit.tasks.run_data import RunData
from distillkit.training.features import can_inherit_projection, inherit_projection, start_projection
from distillkit.training.postprocess import drop_stale_layers, fit_postprocessors


def give_own_space(network: Encoder) -> None:
    name = re.split(r"[/:]", network.spec.backbone)[-1]
    network.describe(space=f"{name}@{network.fingerprint()[:12]}", distilled_at=None)


class RunModels:
    """`initial` has each model as the recipe describes it. It joins `started` when its first phase needs it."""

    def __init__(self, recipe: Recipe, data: RunData, trusted: Sequence[str] = ()) -> None:
        self.recipe, self.data, self.trusted = recipe, data, trusted
        self.initial: dict[str, Encoder] = {}
        self.started: dict[str, Encoder] = {}  # teacher, student, and the student `untrained`
        for role, settings in (("teacher", recipe.teacher), ("student", recipe.student)):
            if not settings:
                continue
            torch.manual_seed(seed_from(recipe.seed, role))
            if recipe.student and settings is recipe.student and recipe.student.init:
                network = copy_of_teacher(self.initial["teacher"], recipe.student)
            else:
                network = build_encoder(settings, data.task.whole_images, self.initial.get("teacher"), trusted)
            self.initial[role] = network.place(data.compute.device)
            if not network.spec.space and not network.has_random_projection:
                give_own_space(network)

    def on_trial(self, data: RunData) -> "RunModels":
        """Copies that can be started and trained on other data."""
        trial = copy(self)
        trial.data, trial.started = data, {}
        trial.initial = {role: network.clone() for role, network in self.initial.items()}
        return trial

    def start(self, learners: Collection[str], aligns: bool) -> None:
        """The teacher always starts; the student does if it is about to learn."""
        if "teacher" in self.initial and "teacher" not in self.started:
            torch.manual_seed(seed_from(self.recipe.seed, "teacher's projection"))
            self._start("teacher", self.initial["teacher"])
        if "student" not in learners or "student" in self.started or not (settings := self.recipe.student):
            return
        torch.manual_seed(seed_from(self.recipe.seed, "student's projection"))
        teacher, student = self.started.get("teacher"), self.initial["student"]
        if teacher and settings.init:  # the teacher may have trained since
            student = copy_of_teacher(teacher, settings).place(teacher.device)
            if student.has_random_projection and can_inherit_projection(student, teacher):
                inherit_projection(student, teacher, self.data)
        else:
            student.spec = with_zoom(student.spec, teacher.spec if teacher else None)
        if teacher and isinstance(settings.zoom, float):
            student.spec = student.spec.zoomed_into(teacher.spec, settings.zoom)
        self._start("student", student, teacher if aligns else None)
        self.started["untrained"] = student.clone()

    def _start(self, role: str, network: Encoder, aligned_to: Encoder | None = None) -> None:
        if network.has_random_projection:
            by_class = role == "teacher" and bool(self.recipe.teacher and self.recipe.teacher.whiten_classes)
            start_projection(network, self.data, aligned_to, by_class)
        if not network.spec.space:
            give_own_space(network)
        if self.data.task.verifies or network.spec.detects_copies is None:
            network.describe(detects_copies=self.data.task.verifies or background_of(network.postprocess) is not None)
        self.started[role] = network

    def frozen_fingerprints(self, learners: Collection[str]) -> dict[str, str]:
        return {role: network.fingerprint() for role, network in self.started.items() if role not in learners}

    def end_phase(self, learners: Collection[str], aligns: bool) -> dict[str, Any]:
        """Training puts a model in a new space, unless a loss pulled it into the teacher's. Returns statistics."""
        trained_on = torch.from_numpy(short_digests(self.data.splits.train))
        for network in (self.started[role] for role in learners):
            drop_stale_layers(network)
            give_own_space(network)
            network.describe(detects_copies=self.data.task.verifies)
            network.trained_on = torch.cat([network.trained_on, trained_on]).unique()
        if not aligns:
            return {}
        self._enter_teachers_space()
        student, teacher = (self.started[role].spec.preprocessing for role in ("student", "teacher"))
        was_asked = self.recipe.student and self.recipe.student.zoom
        return {"zoom": round(student.zoom / teacher.zoom, 3)} if was_asked or student.zoom > teacher.zoom else {}

    def finish(self) -> None:
        """After the last phase. The baseline gets all that takes no training: the framing and the post-processors."""
        self.start(["student"], aligns=False)
        if not self.recipe.student:
            return
        student, teacher = self.started["student"], self.started.get("teacher")
        self.started["untrained"] = untrained = self.started["untrained"].framed_like(student)
        unproven = teacher and student.spec.space != teacher.spec.space
        has_learnt = any("student" in phase.learn for phase in self.recipe.phases.values())
        fitted = [student, untrained] if has_learnt else [student]
        has_left = fit_postprocessors(fitted, self.started.values(), self.recipe, self.data)
        if not has_learnt:
            self.started["untrained"] = untrained = student.clone()
        if has_left:
            give_own_space(student)
            give_own_space(untrained)
        elif unproven and teacher and (self.data.val or self.data.test).lands_in_space(student, teacher):
            self._enter_teachers_space()

    def _enter_teachers_space(self) -> None:
        student = self.started["student"]
        student.describe(space=self.started["teacher"].spec.space, distilled_at=student.size)
