"""Triplet loss with distance-weighted sampling (Wu et al. 2017)."""

import math
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from distillkit.losses.base import LearnerLoss, Step


class Triplet(LearnerLoss):
    """A hinge on squared distances. Each of an anchor's negatives is drawn from the batch, with one positive."""

    needs = ("labels",)

    def __init__(
        self, margin: NonNegativeFloat = 0.7, negatives: PositiveInt = 4, cutoff: PositiveFloat = 0.5, **options: Any
    ) -> None:
        super().__init__(**options)
        self.margin, self.negatives, self.cutoff = margin, negatives, cutoff

    def negative_weights(self, squared: Tensor, same_class: Tensor, dim: int) -> Tensor:
        """Inverse to the density of distances on the sphere, so that all distances are drawn alike."""
        squared = squared.nan_to_num().clamp(self.cutoff**2, 3.99)
        log_density = (dim - 2) / 2 * squared.log() + (dim - 3) / 2 * (1 - squared / 4).log()
        # Beyond a right angle the density falls again, and the easiest negatives would win the draw.
        log_density = log_density.where(squared < 2, (dim - 2) / 2 * math.log(2) + (dim - 3) / 2 * math.log(0.5))
        return (-log_density).masked_fill(same_class, torch.finfo(squared.dtype).min).softmax(1)

    def sample(self, squared: Tensor, labels: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each anchor's positives and negatives, and whether it has both."""
        same_class = labels[:, None] == labels
        mates = same_class & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        has_mate = mates.any(1, keepdim=True)
        positives = torch.multinomial((mates | ~has_mate).float(), self.negatives, replacement=True)
        negatives = torch.multinomial(self.negative_weights(squared, same_class, dim), self.negatives, replacement=True)
        return positives, negatives, has_mate & ~same_class.all(1, keepdim=True)

    def forward(self, step: Step) -> Tensor:
        embedding, labels = self.rows_and_labels(step)
        lengths = embedding.square().sum(1)
        squared = lengths[:, None] + lengths - 2 * embedding @ embedding.T
        positives, negatives, usable = self.sample(squared.detach(), labels, embedding.shape[1])
        hinge = (squared.gather(1, positives) - squared.gather(1, negatives) + self.margin).relu()
        return (hinge * usable).sum() / (usable.sum() * self.negatives).clamp(min=1)
