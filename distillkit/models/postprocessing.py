"""Post-processors: what is fitted to a trained student, from training images alone."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from distillkit.models.projection import whitening
from distillkit.recipe.registry import Registry

USUAL_IMAGES = 4096


class TrainingFeatures(Protocol):
    """What a post-processor takes in, for up to `images` training images. The tensors are on the CPU."""

    widths: list[int]  # of the parts of a row: each of `stages`, then the rest

    def embeddings(self, images: int = USUAL_IMAGES) -> Tensor:
        """(images, dim), without augmentation."""

    def labels(self, images: int = USUAL_IMAGES) -> Tensor:
        """The class of each row of `embeddings`, numbered from 0."""

    def view_embeddings(self, images: int = USUAL_IMAGES) -> Tensor:
        """(views, dim), of four views an image, drawn like the last phase's.

        Without a phase they are edits for copy data, and there are none for other data.
        """


class PostProcessor(nn.Module):
    """Subclass it, and write `fit`, `forward` or both. It becomes the model's last layer, with the tensors it keeps."""

    keeps_space = False  # true if its results still match galleries that were embedded without it
    # It takes the pooled features, and the model loses its projection. Only then do the next two count.
    replaces_projection = False
    stages: Sequence[int] = ()  # earlier stages, 1 to 3, that are pooled beside the last
    pool: str | None = None  # `gem`, `avg` or `max`, for all of these in place of the model's pooling

    def setup(self, dim: int) -> None:
        """Build any layers, for rows of this width. It runs before `fit`, and before a saved model is loaded."""

    def fit(self, features: TrainingFeatures) -> None:
        """Keep the results as tensors. One that is called `background` normalises the model's scores."""

    def forward(self, embeddings: Tensor) -> Tensor:
        """(images, dim) to (images, any width). The model then scales the rows to unit length, if it does so at all."""
        return embeddings

    @property
    def changes_embeddings(self) -> bool:
        return self.replaces_projection or type(self).forward is not PostProcessor.forward

    @property
    def leaves_space(self) -> bool:
        return self.changes_embeddings and not self.keeps_space


class Whitening(PostProcessor):
    """PCA whitening of the pooled features. Views are in the fit too, so it plays down what edits change."""

    replaces_projection = True

    def __init__(
        self, dim: PositiveInt, stages: Sequence[Literal[1, 2, 3]] = (), pool: Literal["gem"] | None = None
    ) -> None:
        super().__init__()
        self.dim, self.stages, self.pool = dim, stages, pool

    def setup(self, dim: int) -> None:
        self.linear = nn.Linear(dim, min(dim, self.dim))

    def fit(self, features: TrainingFeatures) -> None:
        originals = features.embeddings()
        # Shallow stages vary far less than the last, and would be lost beside it. Each gets a total variance of 1.
        parts = originals.split(features.widths, 1)
        scales = torch.cat([(part.var(0, correction=0).sum() + 1e-12).rsqrt().expand(part.shape[1]) for part in parts])
        weight, bias = whitening(torch.cat([originals, features.view_embeddings()]) * scales, self.dim)
        self.linear.load_state_dict({"weight": weight * scales, "bias": bias})

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.linear(embeddings)


class ScoreNormalisation(PostProcessor):
    """Subtracts from a query's scores what it scores on unrelated images, as in SSCD (Pizzi et al.)."""

    def __init__(self, images: PositiveInt) -> None:
        super().__init__()
        self.images = images

    def fit(self, features: TrainingFeatures) -> None:
        self.background = features.embeddings(self.images).half()


def background_of(layers: Any) -> np.ndarray | None:
    """The last one among a model's post-processors, unless the embeddings change after it."""
    for layer in reversed(layers):
        if (background := getattr(layer, "background", None)) is not None:
            return background.half().float().cpu().numpy()  # as an export stores it
        if layer.changes_embeddings:
            break
    return None


BUILT_IN: dict[str, type[PostProcessor]] = {"whiten": Whitening, "background": ScoreNormalisation}
POSTPROCESSORS = Registry(PostProcessor, "post-processor", "distillkit.postprocessors", BUILT_IN, ("fit", "forward"))
