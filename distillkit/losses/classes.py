"""Cosine classifiers that cost the same at any number of classes, and the losses on their logits."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from distillkit.losses.base import Context, LearnerLoss, Loss, Step


class CosineClassifier(nn.Module):
    """Each class's row starts as the mean of its images' features. Rows get sparse gradients."""

    centre: Tensor

    def __init__(self, features: Tensor, context: Context, scale: float, centred: bool = False) -> None:
        super().__init__()
        assert context.labels is not None
        # Shallow features all point the same way; their differences show only once the mean is gone.
        self.register_buffer("centre", features.mean(0) if centred else torch.zeros(features.shape[1]))
        rows = torch.zeros(context.classes, features.shape[1]).index_add_(0, context.labels, features)
        rows.addr_(context.labels.bincount().float(), self.centre, alpha=-1)
        self.rows = nn.Parameter(F.normalize(rows, out=rows))
        self.scale = scale

    def forward(self, features: Tensor, classes: Tensor) -> Tensor:
        """(images, views, channels) -> (images * views, len(classes))."""
        rows = F.normalize(F.embedding(classes, self.rows, sparse=True))
        return self.scale * F.normalize(features.flatten(0, 1) - self.centre) @ rows.T


class ClassLoss(Loss):
    """Scores against all classes, or beyond `max_classes` against the batch's own and a random sample."""

    needs: Collection[str] = ("labels",)
    per_image = True

    def __init__(self, scale: PositiveFloat = 20, max_classes: PositiveInt = 1024, **options: Any) -> None:
        super().__init__(**options)
        self.scale, self.max_classes = scale, max_classes

    def setup(self, context: Context) -> None:
        self.classes, self.views = context.classes, context.views

    def sample_classes(self, step: Step) -> tuple[Tensor, Tensor]:
        """The step's classes, alike in each of its pieces, and each view's target among them."""
        assert step.batch_labels is not None
        others = np.random.default_rng(step.index).choice(self.classes, min(self.classes, self.max_classes), False)
        classes = torch.from_numpy(np.union1d(step.batch_labels.numpy(), others)).to(
            step.image_ids.device, non_blocking=True
        )
        return classes, torch.searchsorted(classes, step.labels).repeat_interleave(self.views)


def soft_cross_entropy(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    return F.cross_entropy(student / temperature, (teacher.detach() / temperature).softmax(1)) * temperature**2


class Classify(ClassLoss, LearnerLoss):
    """Cross-entropy of a cosine classifier on the learner's embedding."""

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.classifier = CosineClassifier(self.own(context).embeddings(), context, self.scale)

    def forward(self, step: Step) -> Tensor:
        classes, targets = self.sample_classes(step)
        return F.cross_entropy(self.classifier(self.own(step).embedding, classes), targets)


class Logits(ClassLoss):
    """Logit distillation (Hinton et al.) between cosine classifiers. The teacher's learns the labels."""

    def __init__(self, temperature: PositiveFloat = 4, **options: Any) -> None:
        super().__init__(**options)
        self.temperature = temperature

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.teacher_head = CosineClassifier(context.teacher.embeddings(), context, self.scale)
        self.student_head = CosineClassifier(context.student.embeddings(), context, self.scale)

    def forward(self, step: Step) -> dict[str, Tensor]:
        classes, targets = self.sample_classes(step)
        teacher = self.teacher_head(step.teacher.embedding, classes)
        student = self.student_head(step.student.embedding, classes)
        return {
            "soft": soft_cross_entropy(student, teacher, self.temperature),
            "teacher": F.cross_entropy(teacher, targets),
        }
