"""Losses on a view's similarities to its nearest neighbours in the teacher's space."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from distillkit.losses.base import Context, Loss, Step


class _Neighbours(Loss):
    """A view's neighbours are its own teacher embedding, then the nearest of the stored training images."""

    per_image = True
    aligns = True
    stored: Tensor

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def setup(self, context: Context) -> None:
        self.register_buffer("stored", context.teacher_embeddings())

    def similarities(self, step: Step) -> tuple[Tensor, Tensor]:
        """The teacher's and the student's, each (images * views, k)."""
        teacher, student = step.teacher.embedding.detach().flatten(0, 1), step.student.embedding.flatten(0, 1)
        nearest, places = (teacher @ self.stored.T).topk(min(self.k - 1, len(self.stored)))
        return (
            torch.cat([teacher.square().sum(1, keepdim=True), nearest], 1),
            torch.cat([(student * teacher).sum(1, keepdim=True), (student @ self.stored.T).gather(1, places)], 1),
        )


class Contextual(_Neighbours):
    """Contextual similarity distillation (Wu et al. 2022): KL between softmaxes over the k neighbours."""

    def __init__(
        self, k: PositiveInt = 256, teacher_temperature: PositiveFloat = 0.01, student_temperature: PositiveFloat = 1
    ) -> None:
        super().__init__(k)
        self.temperatures = teacher_temperature, student_temperature

    def forward(self, step: Step) -> Tensor:
        teacher, student = (
            (values / t).log_softmax(1) for values, t in zip(self.similarities(step), self.temperatures)
        )
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


class RecentContextual(Contextual):
    """Contextual similarity against the teacher's last `k` views, which cost no pass over the training set."""

    def setup(self, context: Context) -> None:
        self.register_buffer("stored", torch.zeros(0, context.teacher.dim))

    def after_step(self, step: Step) -> None:
        self.stored = torch.cat([step.teacher.embedding.flatten(0, 1), self.stored])[: self.k - 1]


class D3still(_Neighbours):
    """Decoupled differential distillation (Xie et al. 2024): alignment, and the order of pairs of neighbours."""

    per_image = False  # the alignment term is one norm over the batch

    def __init__(
        self,
        k: PositiveInt = 10,
        feature: NonNegativeFloat = 100,
        inconsistent: NonNegativeFloat = 5,
        consistent: NonNegativeFloat = 1,
        margin: PositiveFloat = 0.1,
    ) -> None:
        super().__init__(k)
        self.feature, self.inconsistent, self.consistent, self.margin = feature, inconsistent, consistent, margin

    def forward(self, step: Step) -> dict[str, Tensor]:
        teacher, student = self.similarities(step)
        wanted, found = (values[:, 1:, None] - values[:, None, 1:] for values in (teacher, student))
        errors = (found - wanted) / (self.margin + wanted.abs())
        wrong_order = found * wanted < 0
        pairs = max(1, teacher.shape[1] - 1)
        return {
            "feature": self.feature * (student[:, 0] - teacher[:, 0]).norm() / len(student),
            "inconsistent": self.inconsistent * torch.linalg.matrix_norm(errors * wrong_order).mean() / pairs,
            "consistent": self.consistent * torch.linalg.matrix_norm(errors * ~wrong_order).mean() / pairs,
        }
