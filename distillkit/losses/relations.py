"""Losses that copy the shape of the teacher's batch, but not its place: they do not align the two spaces."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distillkit.losses.base import Loss, Step

ANGLES_AT_ONCE = 2**24


def _rows(step: Step) -> tuple[Tensor, Tensor]:
    return step.student.embedding.flatten(0, 1), step.teacher.embedding.detach().flatten(0, 1)


class RKD(Loss):
    """Relational knowledge distillation (Park et al.): Huber loss on pair distances and triplet angles."""

    def __init__(self, distance: NonNegativeFloat = 25, angle: NonNegativeFloat = 50) -> None:
        super().__init__()
        self.distance, self.angle = distance, angle

    def forward(self, step: Step) -> dict[str, Tensor]:
        student, teacher = _rows(step)
        count = len(student)
        # There are count ** 3 angles, so they are worked out a few corners at a time, and again for the gradient.
        corners = torch.arange(count, device=student.device).split(max(1, ANGLES_AT_ONCE // count**2))
        angles = [checkpoint(_angle_error, student, teacher, part, use_reentrant=False) for part in corners]
        return {
            "distance": self.distance * F.huber_loss(_relative_distances(student), _relative_distances(teacher)),
            "angle": self.angle * torch.stack(angles).sum() / count**3,
        }


def _relative_distances(points: Tensor) -> Tensor:
    distances = F.pdist(points)
    return distances / distances.mean().clamp(min=1e-12)


def _angle_error(student: Tensor, teacher: Tensor, corners: Tensor) -> Tensor:
    found, wanted = (F.normalize(points - points[corners, None], dim=2, eps=1e-6) for points in (student, teacher))
    return F.huber_loss(found @ found.mT, wanted @ wanted.mT, reduction="sum")


class PKT(Loss):
    """Probabilistic knowledge transfer (Passalis and Tefas): KL between rows of (cosine + 1) / 2."""

    def forward(self, step: Step) -> Tensor:
        student, teacher = (F.normalize(points) for points in _rows(step))
        found, wanted = (F.normalize((points @ points.T + 1).clamp(min=1e-7), p=1) for points in (student, teacher))
        return F.kl_div(found.log(), wanted, reduction="batchmean")
