"""The user's recipe, with one candidate or another in it."""

from collections.abc import Iterator, Mapping

from distillkit.console import log
from distillkit.errors import DistillkitError, RecipeError
from distillkit.experiments.setup import open_data
from distillkit.experiments.validation import resolve_recipe
from distillkit.recipe.layers import Layer
from distillkit.recipe.schema import Options, Recipe
from distillkit.tasks.classes import MIN_CLASSES_TO_SPLIT
from distillkit.tasks.validation import can_spare_images, shares_classes
from distillkit.training.batches import step_count
from distillkit.training.objective import Objective


class Recipes:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers, base = layers, resolve_recipe(layers)
        objectives = {name: Objective(phase.losses, name) for name, phase in base.phases.items()}
        if not base.pick:
            raise RecipeError(
                "pick: missing; list some candidates, or start from best/asymmetric-small, which has them"
            )
        if not base.teacher or not base.student or not any(objective.aligns for objective in objectives.values()):
            raise RecipeError("phases: pick finds a query model, so a phase must align a student with a teacher")
        self.plan, self.data = base.pick, open_data(base)
        if not self.data.task.asymmetric:
            raise DistillkitError("pick finds a query model for a teacher's gallery, which a copy detector is not")
        has_labels = self.data.task.has_labels
        if not has_labels and (unusable := [name for name in objectives if objectives[name].needs("labels")]):
            log.info("the images have no labels, so the phase %s is left out", " and ".join(unusable))
            self.layers = [*layers, {"phases": dict.fromkeys(unusable)}]
        keeps_teacher = base.teacher.is_brought or base.data.gallery_embeddings or not has_labels
        self.teachers = [{}] if keeps_teacher else self.plan.teachers or [{}]
        self.base = self.in_full({}, {})
        for teacher, student in self.pairs():  # a mistake in the last must not wait for the others
            try:
                self.in_full(teacher, student)
            except RecipeError as error:
                raise RecipeError(*(f"pick, with {teacher} and {student}: {text}" for text in error.problems)) from None

    def pairs(self) -> Iterator[tuple[Options, Options]]:
        """A student with its teacher's backbone does better as a copy, where that is listed."""
        students = self.plan.students or [{}]
        for teacher in self.teachers:
            for student in students:
                is_twin = "backbone" in student and student["backbone"] == teacher.get("backbone")
                if not (is_twin and {"init": "teacher"} in students):
                    yield teacher, student

    def in_full(
        self, teacher: Options, student: Options, steps: Mapping[str, int] | None = None, *more: Layer
    ) -> Recipe:
        phases = {name: {"steps": count} for name, count in (steps or {}).items()}
        return resolve_recipe([*self.layers, {"teacher": teacher, "student": student, "phases": phases}, *more])

    def steps(self, teacher: Options, student: Options) -> dict[str, int]:
        phases = self.in_full(teacher, student).phases
        return {name: step_count(phase, len(self.data.splits.train)) for name, phase in phases.items()}

    def on_validation(self, teacher: Options, student: Options, steps: Mapping[str, int] | None = None) -> Recipe:
        """Held out as the test images are: new classes, or further images of the training classes."""
        train, test = self.data.splits.train, self.data.splits.test.items
        are_few = len({item.label for item in train}) < MIN_CLASSES_TO_SPLIT
        by_images = (shares_classes(train, test) or are_few) and can_spare_images(train)
        phases = {name: {"min_class_images": 2} for name in self.base.phases}  # a sample's classes are smaller
        data = {"score_on": "val", "val_by": "images" if by_images else "classes", "gallery_embeddings": None}
        return self.in_full(teacher, student, steps, {"data": data, "phases": phases, "runtime": {"log_to": []}})
