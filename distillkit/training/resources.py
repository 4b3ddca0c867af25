"""What every part of a run works with."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from distillkit.cache import Cache
from distillkit.data.decoded import Decoder
from distillkit.data.items import Dataset
from distillkit.distributed import World
from distillkit.evaluation.embedder import Embedder
from distillkit.evaluation.own_gallery import OwnGallery
from distillkit.evaluation.protocols import Scorer
from distillkit.models.device import uses_bf16
from distillkit.models.encoder import Encoder
from distillkit.models.torch_model import TorchModel
from distillkit.recipe.schema import Recipe


class Resources:
    def __init__(self, recipe: Recipe, dataset: Dataset, world: World, trusted: Sequence[str] = ()) -> None:
        self.trusted = trusted  # the code that stored models and checkpoints may run
        self.recipe, self.runtime, self.dataset, self.world = recipe, recipe.runtime, dataset, world
        self.device = world.device
        self.bf16 = uses_bf16(self.device, self.runtime.precision)
        self.cache = Cache(self.runtime.cache_gb)
        self.decoder = Decoder(self.cache, dataset.size)
        self.embedder = Embedder(dataset, world, self.cache, self.decoder, self.runtime.workers)
        self.own_gallery: np.ndarray | None = None

    def load_own_gallery(self, teacher: Encoder | None) -> None:
        """Read and verify the user's own teacher embeddings of the gallery images, if the recipe names any."""
        if teacher and (file := self.recipe.data.gallery_embeddings):
            gallery = OwnGallery.read(file)
            self.own_gallery = gallery.rows_for([item.path for item in self.test.holdout.gallery])
            gallery.verify(TorchModel(teacher))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    @cached_property
    def test(self) -> Scorer:
        return Scorer(self.dataset.test, self.embedder, self.recipe.data.split_seed)

    @cached_property
    def val(self) -> Scorer | None:
        return Scorer(self.dataset.val, self.embedder, self.recipe.data.split_seed) if self.dataset.val else None
