"""The plugin interface: `Loss`, the `Step` that it is given, and the `Context` that it is set up in."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from distillkit.errors import DistillkitError
from distillkit.models.encoder import Output
from distillkit.recipe.schema import Role

T = TypeVar("T")


@dataclass
class Networks(Generic[T]):
    networks: Mapping[str, T]
    learners: tuple[str, ...]

    def network(self, role: str) -> T:
        if role not in self.networks:
            raise DistillkitError(f"a loss reads the {role}, which takes no part in this phase")
        return self.networks[role]

    @property
    def student(self) -> T:
        return self.network("student")

    @property
    def teacher(self) -> T:
        return self.network("teacher")

    @property
    def learner(self) -> T:
        if len(self.learners) != 1:
            raise DistillkitError("a loss reads `learner`, but both networks learn in this phase")
        return self.networks[self.learners[0]]


@dataclass
class Step(Networks[Output]):
    """The networks' outputs for some images of a batch, with what is known about those images."""

    index: int  # optimiser steps done before this one, in this phase
    image_ids: Tensor  # positions in the training set
    views: Mapping[str, Mapping[str, Tensor]]  # step name -> parameter -> (images, views, ...)
    rows: slice  # where these images lie in the whole batch
    batch_labels: Tensor | None  # of the whole batch, on the CPU

    @property
    def labels(self) -> Tensor:
        if self.batch_labels is None:
            raise DistillkitError("a loss reads labels, but the data has none")
        return self.batch_labels[self.rows].to(self.image_ids.device, non_blocking=True)


@dataclass
class NetworkInfo:
    dim: int
    stage_channels: tuple[int, ...]  # empty unless a loss of the phase needs stages
    # Goes through the unaugmented training images in order, some thousands at a time. Each item holds their
    # embeddings, then each stage's mean, as (images, channels).
    features: Callable[[], Iterator[tuple[Tensor, ...]]]


@dataclass
class Context(Networks[NetworkInfo]):
    images: int
    classes: int  # 0 without labels
    labels: Tensor | None  # of each training image
    views: int  # of each image in a step
    steps: int
    resumed: bool = False  # if so, a checkpoint is about to replace the parameters' and buffers' values

    def teacher_embeddings(self) -> Tensor:
        """(images, dim), indexed by `Step.image_ids`, as the teacher is at the start of the phase."""
        return torch.cat([embeddings.clone() for embeddings, *_ in self.teacher.features()])


class Loss(nn.Module):
    """Subclass it and write `forward`. Recipe options are checked against the constructor's signature."""

    needs: Collection[str] = ()  # "labels", "stages"
    per_image = False  # a mean over images that never compares two, so it can be computed a micro-batch at a time
    aligns = False  # pulls the student into the teacher's space
    reads_teacher = True  # false spares a frozen teacher's forward pass
    min_views = 1  # of each image

    def setup(self, context: Context) -> None:
        """Build whatever depends on the networks or the data."""

    def after_step(self, step: Step) -> None:
        """Change state here: it runs once an optimiser step, on the detached whole batch.

        `forward` returns a scalar or a dict of them. It may run several times a step, and must change nothing.
        """


class LearnerLoss(Loss):
    """A loss on one network: the one that learns, or where both do, the one that `network` names."""

    reads_teacher = False

    def __init__(self, network: Role | None = None) -> None:
        super().__init__()
        self.network = network

    def own(self, networks: Networks[T]) -> T:
        return networks.network(self.network) if self.network else networks.learner

    def rows_and_labels(self, step: Step) -> tuple[Tensor, Tensor]:
        """The embeddings with every view as a row, and each row's label."""
        embedding = self.own(step).embedding
        return embedding.flatten(0, 1), step.labels.repeat_interleave(embedding.shape[1])
