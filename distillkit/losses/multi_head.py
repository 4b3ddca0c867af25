"""Multi-head distillation for same-source retrieval: our reading of Xiamen Meiya Pico's patent."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from distillkit.errors import DistillkitError
from distillkit.losses.base import Context, NetworkInfo, Step
from distillkit.losses.classes import ClassLoss, CosineClassifier, class_means, margin_cross_entropy, soft_cross_entropy
from distillkit.models.encoder import Output
from distillkit.models.projection import least_squares


class MultiHead(ClassLoss):
    """Soft labels after stages 1 and 2, a feature distance after stage 3, and hard labels for both networks."""

    needs = ("labels", "stages")
    teacher_features: Tensor
    teacher_centre: Tensor

    def __init__(
        self,
        soft1: NonNegativeFloat = 0.2,
        soft2: NonNegativeFloat = 0.2,
        distance3: NonNegativeFloat = 0.2,
        hard_teacher: NonNegativeFloat = 0.2,
        hard_student: NonNegativeFloat = 0.2,
        temperature: PositiveFloat = 4,
        feature_dim: PositiveInt = 256,
        margin: NonNegativeFloat = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.weights = {
            "soft1": soft1,
            "soft2": soft2,
            "distance3": distance3,
            "hard_teacher": hard_teacher,
            "hard_student": hard_student,
        }
        if not math.isclose(total := sum(self.weights.values()), 1, abs_tol=1e-6):
            raise DistillkitError(f"the weights {', '.join(self.weights)} must sum to 1, not {total:g}")
        self.temperature, self.feature_dim, self.margin = temperature, feature_dim, margin

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.teacher_heads = self._classifiers(context.teacher, context)
        self.student_heads = self._classifiers(context.student, context)
        teacher_stage3, student_stage3 = (next(network.features())[3] for network in (context.teacher, context.student))
        # Nothing could train the teacher's feature head but towards a constant, so it is a fixed rotation.
        self.register_buffer("teacher_centre", teacher_stage3.mean(0))
        self.register_buffer(
            "teacher_features", nn.init.orthogonal_(torch.empty(self.feature_dim, teacher_stage3.shape[1]))
        )
        weight, bias = least_squares(F.normalize(student_stage3), self.teacher_feature_head(teacher_stage3))
        self.student_features = nn.Linear(student_stage3.shape[1], self.feature_dim)
        self.student_features.load_state_dict({"weight": weight, "bias": bias})

    def _classifiers(self, network: NetworkInfo, context: Context) -> nn.ModuleList:
        last, *shallow = class_means(network, context, stages=2)
        heads = [CosineClassifier(means, self.scale, centred=True) for means in shallow]
        return nn.ModuleList([*heads, CosineClassifier(last, self.scale)])

    def teacher_feature_head(self, stage3: Tensor) -> Tensor:
        return F.normalize((stage3 - self.teacher_centre) @ self.teacher_features.T, dim=-1)

    def student_feature_head(self, stage3: Tensor) -> Tensor:
        return self.student_features(F.normalize(stage3, dim=-1))

    def read(self, output: Output, heads: nn.ModuleList, classes: Tensor) -> tuple[list[Tensor], Tensor]:
        """The three classifiers' logits, and the pooled third stage."""
        first, second, third = (stage.mean((-2, -1), dtype=output.raw.dtype) for stage in output.maps[:3])
        return [head(features, classes) for head, features in zip(heads, (first, second, output.embedding))], third

    def forward(self, step: Step) -> dict[str, Tensor]:
        classes, targets = self.sample_classes(step)
        teacher, teacher_stage3 = self.read(step.teacher, self.teacher_heads, classes)
        student, student_stage3 = self.read(step.student, self.student_heads, classes)
        difference = self.student_feature_head(student_stage3) - self.teacher_feature_head(teacher_stage3.detach())
        hard = partial(margin_cross_entropy, targets=targets, margin=self.scale * self.margin)
        terms = {
            "soft1": soft_cross_entropy(student[0], teacher[0], self.temperature),
            "soft2": soft_cross_entropy(student[1], teacher[1], self.temperature),
            "distance3": difference.norm(dim=-1).mean(),
            # The shallow classifiers learn the labels too; otherwise their soft labels would be noise.
            "hard_teacher": torch.stack([hard(logits) for logits in teacher]).sum(),
            "hard_student": hard(student[2]),
        }
        return {name: self.weights[name] * term for name, term in terms.items()}
