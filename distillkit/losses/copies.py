"""InfoNCE with entropy, as in SSCD (Pizzi et al.)."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from distillkit.losses.base import LearnerLoss, Step


class InfoNCE(LearnerLoss):
    """Views of one image are copies, set against all others; the entropy term pushes the nearest other away."""

    min_views = 2

    def __init__(self, temperature: PositiveFloat = 0.05, entropy: NonNegativeFloat = 10, **options: Any) -> None:
        super().__init__(**options)
        self.temperature, self.entropy = temperature, entropy

    def forward(self, step: Step) -> dict[str, Tensor]:
        rows = self.own(step).embedding.flatten(0, 1)
        sources = step.image_ids.repeat_interleave(self.own(step).embedding.shape[1])
        same = sources[:, None] == sources
        copies = same & ~torch.eye(len(rows), dtype=torch.bool, device=rows.device)
        similarities = rows @ rows.T
        others = similarities.masked_fill(same, -1e4)
        against = (others / self.temperature).logsumexp(1, keepdim=True)
        contrast = F.softplus(against - similarities / self.temperature)
        nearest_squared = (2 - 2 * others.amax(1)).clamp(1e-6, 4)
        return {
            "contrast": ((contrast * copies).sum(1) / copies.sum(1)).mean(),
            "entropy": -self.entropy * nearest_squared.log().mean() / 2,
        }
