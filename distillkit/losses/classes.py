"""Cosine classifiers that cost the same at any number of classes, and the losses on their logits."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from distillkit.losses.base import Context, LearnerLoss, Loss, NetworkInfo, Step


def class_means(network: NetworkInfo, context: Context, stages: int = 0) -> list[Tensor]:
    """For the embedding and then the first few stages, each class's mean, as (classes, channels)."""
    assert context.labels is not None
    sums = [torch.zeros(context.classes, width) for width in (network.dim, *network.stage_channels[:stages])]
    done = 0
    for features in () if context.resumed else network.features():
        labels = context.labels[done : (done := done + len(features[0]))]
        for total, values in zip(sums, features):
            total.index_add_(0, labels, values)
    return [total.div_(context.labels.bincount()[:, None]) for total in sums]


class CosineClassifier(nn.Module):
    """Its rows start as the class means, whose memory it takes over. They get sparse gradients."""

    centre: Tensor

    def __init__(self, means: Tensor, scale: float, centred: bool = False) -> None:
        super().__init__()
        # Shallow features all point the same way; their differences show only once the mean is gone.
        self.register_buffer("centre", means.mean(0) * centred)
        self.rows = nn.Parameter(F.normalize(means.sub_(self.centre), out=means))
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
        """The step's classes, alike in each of its micro-batches, and each view's target among them."""
        assert step.batch_labels is not None
        others = np.random.default_rng(step.index).choice(self.classes, min(self.classes, self.max_classes), False)
        classes = torch.from_numpy(np.union1d(step.batch_labels.numpy(), others)).to(
            step.image_ids.device, non_blocking=True
        )
        return classes, torch.searchsorted(classes, step.labels).repeat_interleave(self.views)


def soft_cross_entropy(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    return F.cross_entropy(student / temperature, (teacher.detach() / temperature).softmax(1)) * temperature**2


def margin_cross_entropy(logits: Tensor, targets: Tensor, margin: float) -> Tensor:
    """CosFace (Wang et al.): the true class's logit must lead by the margin."""
    return F.cross_entropy(logits - margin * F.one_hot(targets, logits.shape[1]), targets)


class Classify(ClassLoss, LearnerLoss):
    """Cross-entropy of a cosine classifier on the learner's embedding; a margin makes it CosFace."""

    def __init__(self, margin: NonNegativeFloat = 0, **options: Any) -> None:
        super().__init__(**options)
        self.margin = margin

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.classifier = CosineClassifier(class_means(self.own(context), context)[0], self.scale)

    def forward(self, step: Step) -> Tensor:
        classes, targets = self.sample_classes(step)
        logits = self.classifier(self.own(step).embedding, classes)
        return margin_cross_entropy(logits, targets, self.scale * self.margin)


class Logits(ClassLoss):
    """Logit distillation (Hinton et al.) between cosine classifiers. The teacher's learns the labels."""

    def __init__(self, temperature: PositiveFloat = 4, **options: Any) -> None:
        super().__init__(**options)
        self.temperature = temperature

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.teacher_head = CosineClassifier(class_means(context.teacher, context)[0], self.scale)
        self.student_head = CosineClassifier(class_means(context.student, context)[0], self.scale)

    def forward(self, step: Step) -> dict[str, Tensor]:
        classes, targets = self.sample_classes(step)
        teacher = self.teacher_head(step.teacher.embedding, classes)
        student = self.student_head(step.student.embedding, classes)
        return {
            "soft": soft_cross_entropy(student, teacher, self.temperature),
            "teacher": F.cross_entropy(teacher, targets),
        }
