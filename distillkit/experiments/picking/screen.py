"""Scoring teachers and students in closed form, before any is trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np
import torch

from distillkit.data.items import Item
from distillkit.errors import DistillkitError
from distillkit.evaluation.cost import gflops
from distillkit.experiments.export import pixels_of
from distillkit.experiments.picking.budget import Budget
from distillkit.experiments.setup import trusted_by
from distillkit.models.build import build_encoder, copy_of_teacher
from distillkit.models.encoder import Encoder
from distillkit.models.projection import least_squares
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.schema import Options, Recipe, Student
from distillkit.results import Candidate
from distillkit.tasks.run_data import RunData
from distillkit.training.features import readable_rows, start_projection
from distillkit.training.run_models import RunModels

ZOOM = 1.6
CORRECTION_RIDGE = 10  # heavy, so that what a few images cannot show stays as it is
CALIBRATION_IMAGES, TIMED_IMAGES = 96, 24
RecipeFor = Callable[[Options, Options], Recipe]  # from a teacher's entry and a student's


def name_of(teacher: Encoder, student: Encoder, entry: Options, is_copy: bool) -> str:
    ours, theirs = (network.spec.backbone.rpartition("/")[2] for network in (student, teacher))
    changes = [f"{key} {value}" for key, value in entry.items() if key not in ("backbone", "init", "size", "pool")]
    shape = ", ".join([f"{student.size} px", *changes])
    return f"{ours} at {shape}, taught by {'itself' if is_copy else theirs} at {teacher.size} px"


class Screen:
    """One teacher as its first phase would start it, and its students."""

    def __init__(self, entry: Options, recipe_for: RecipeFor, data: RunData, trusted: Sequence[str]) -> None:
        self.entry, self.recipe_for, self.data, self.trusted = entry, recipe_for, data, trusted
        recipe = recipe_for(entry, {})
        models = RunModels(recipe.model_copy(update={"student": None}), data, trusted_by(recipe, trusted))
        models.start([], aligns=False)
        self.teacher = teacher = models.started["teacher"]
        self.teacher_score = data.test.headline(teacher, teacher, teacher)

    def candidates(self, entry: Options, budget: Budget) -> Iterator[Candidate]:
        student, settings = self._student(entry)
        if "size" in entry and not budget.is_time and gflops(student) > budget.limit:
            raise DistillkitError(f"it exceeds {budget}")
        for size in [student.size] if "size" in entry else budget.sizes(student, self.teacher.size, self._pixels):
            student.resize(size)
            yield {
                "name": name_of(self.teacher, student, entry, bool(settings.init)),
                "teacher": self.entry,
                "student": entry | {"size": size},
                "has_own_size": "size" in entry,
                "gflops": gflops(student),
                "teacher_score": self.teacher_score,
                "screen_score": self._score_at_best_zoom(student, settings),
            }

    def measure(self, candidate: Candidate, budget: Budget) -> None:
        """Add its networks' speeds. For a budget in ms, add its export's time, at a smaller size if need be."""
        student, settings = self._student(candidate["student"])
        if budget.is_time:
            if student.has_random_projection:
                start_projection(student, self.data, self.teacher)
            candidate["latency_ms"] = budget.confirm(student, self._pixels, not candidate["has_own_size"])
            candidate["export_seconds"] = budget.export_seconds
            if student.size != candidate["student"]["size"]:
                candidate["screen_score"] = self._score_at_best_zoom(
                    *self._student(candidate["student"] | {"size": student.size})
                )
            candidate["student"]["size"], candidate["gflops"] = student.size, gflops(student)
            candidate["name"] = name_of(self.teacher, student, candidate["student"], bool(settings.init))
        candidate["seconds_an_image"] = {"teacher": self._pace(self.teacher), "student": self._pace(student)}

    def _student(self, entry: Options) -> tuple[Encoder, Student]:
        recipe = self.recipe_for(self.entry, entry)
        settings = recipe.student
        assert settings
        torch.manual_seed(recipe.seed)
        if settings.init:
            student = copy_of_teacher(self.teacher, settings)
        else:
            student = build_encoder(settings, False, self.teacher, trusted_by(recipe, self.trusted))
        if student.spec.dim != self.teacher.spec.dim:
            raise DistillkitError(f"it has dimension {student.spec.dim}, and the teacher {self.teacher.spec.dim}")
        return student.place(self.teacher.device), settings

    def _score_at_best_zoom(self, student: Encoder, settings: Student) -> float:
        if settings.zoom == "auto" and self.teacher.size >= ZOOM * student.size:
            return max(self._score(student, 1), self._score(student, ZOOM))
        return self._score(student, settings.zoom if isinstance(settings.zoom, float) else 1)

    @torch.no_grad()
    def _score(self, student: Encoder, zoom: float) -> float:
        """After a ridge regression from its features onto what it gets wrong: the part of training that is linear."""
        data, teacher, train = self.data, self.teacher, self.data.splits.train
        student = student.variant(student.spec.zoomed_into(teacher.spec, zoom))
        if student.has_random_projection:
            start_projection(student, data, teacher)
        headless = student.headless()
        features, found, wanted = readable_rows(*(data.embedder(one, train) for one in (headless, student, teacher)))
        weight, bias = least_squares(features, wanted - found, CORRECTION_RIDGE)
        embedded = data.test.embed(student, teacher, teacher)
        correction = torch.from_numpy(data.embedder(headless, embedded.query_items)).double() @ weight.T + bias
        queries = student.finish(torch.from_numpy(embedded.queries) + correction.float()).embedding.numpy()
        return float(data.task.score(replace(embedded, queries=queries))[data.task.headline])

    def _readable(self, count: int) -> list[Item]:
        train = (self.data.splits.train[row] for row in self.data.sample(count))
        return [item for item in train if item.key not in self.data.splits.unreadable]

    def _pixels(self, network: Encoder) -> np.ndarray:
        return pixels_of(self._readable(CALIBRATION_IMAGES), network)

    def _pace(self, network: Encoder) -> float:
        """The seconds that it takes to embed an image, among many."""
        model = TorchModel(network)
        images = self._readable(max(TIMED_IMAGES, 2 * model.batch))
        model.embed(images[: model.batch])
        started = perf_counter()
        model.embed(images)
        return (perf_counter() - started) / len(images)
