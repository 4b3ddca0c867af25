"""Resolution-asymmetric metric learning (Suma and Tolias). Each term stays within one image's views."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from distillkit.losses.base import Loss, Step


class Absolute(Loss):
    """(1 - cosine) ** power between the student's and the teacher's embedding of each view."""

    per_image = True
    aligns = True

    def __init__(self, power: Annotated[float, Field(ge=1)] = 2) -> None:
        super().__init__()
        self.power = power

    def forward(self, step: Step) -> Tensor:
        # Half the squared distance is 1 - cosine on unit vectors, and still right on others.
        return ((step.student.embedding - step.teacher.embedding).square().sum(-1) / 2).pow(self.power).mean()


class _Relational(Loss):
    per_image = True
    min_views = 2

    def error(self, step: Step, similarities: Tensor) -> Tensor:
        teacher, count = step.teacher.embedding, similarities.shape[-1]
        squares = (teacher @ teacher.mT - similarities).square() * (1 - torch.eye(count, device=teacher.device))
        return squares.sum((1, 2)).mean() / (count * count - count)


class RelationalTS(_Relational):
    """Teacher-to-student similarities between an image's views should equal the teacher's own."""

    aligns = True

    def forward(self, step: Step) -> Tensor:
        return self.error(step, step.teacher.embedding @ step.student.embedding.mT)


class RelationalSS(_Relational):
    """The student's similarities between an image's views should equal the teacher's."""

    def forward(self, step: Step) -> Tensor:
        return self.error(step, step.student.embedding @ step.student.embedding.mT)
