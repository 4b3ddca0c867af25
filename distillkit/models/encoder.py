"""Backbone -> pooling -> L2 -> projection -> L2 -> post-processors."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distillkit.errors import DistillkitError, first_line
from distillkit.files import digest
from distillkit.models.part import keep_tensors
from distillkit.models.pooling import Features, MultiStage, Pooling
from distillkit.models.spec import ModelSpec, PartSpec
from distillkit.models.stages import STAGES, matrices_of_stages, stage_indices
from distillkit.models.user_module import AdaptedModule, constants_of
from distillkit.recipe.loaded_code import passed_through_users_code


@dataclass
class Output:
    """What a network made of some views. In a `Step`, every tensor starts with (images, views)."""

    embedding: Tensor
    raw: Tensor
    maps: tuple[Tensor, ...] = ()

    @property
    def stages(self) -> tuple[Tensor, ...]:
        if not self.maps:
            raise DistillkitError('a loss that reads `stages` must say so: needs = {"stages"}')
        return tuple(stage.to(self.raw.dtype) for stage in self.maps)  # autocast leaves them in bf16

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.embedding, self.raw, *self.maps

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Output":
        return Output(change(self.embedding), change(self.raw), tuple(map(change, self.maps)))

    @staticmethod
    def concatenate(outputs: Sequence["Output"]) -> "Output":
        embedding, raw, *maps = (torch.cat(parts) for parts in zip(*(output.tensors for output in outputs)))
        return Output(embedding, raw, tuple(maps))


class Encoder(nn.Module):
    """Takes RGB from 0 to 1. It is always in eval mode: BatchNorm statistics stay frozen, and a second pass
    over the same views gives the same output, which is what lets a batch be cut up."""

    mean: Tensor
    std: Tensor
    pooling: Pooling
    projection: nn.Linear | None
    postprocess: Any

    def __init__(self, backbone: nn.Module, pooling: Pooling, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.backbone: Any = backbone
        for name in ("pooling", "projection"):  # a stored optimiser state has the parameters in this order
            self.register_module(name, None)
        self.postprocess = nn.ModuleList()
        self.has_random_projection = False
        self.trained_on = torch.zeros(0, dtype=torch.int64)  # shortened digests of the training images
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(spec.preprocessing, name)).view(3, 1, 1), persistent=False)
        self.eval()
        self.set_pooling(pooling, spec.pool, spec.extra_stages, spec.extra_pool)
        self.reset_head(spec.projection_dim)

    def set_pooling(
        self, pooling: Pooling, spec: PartSpec, extra_stages: tuple[int, ...] = (), extra_pool: str = "avg"
    ) -> None:
        """A new pooling is set up here. `reset_head` must follow."""
        if pooling not in self.modules():
            if type(pooling).setup is not Pooling.setup:
                pooling.setup(self._probe(lambda blank: self.features(blank).last.shape[1], "run"))
            keep_tensors(pooling)
        pooling = MultiStage(pooling, extra_stages, shared=extra_pool != "avg") if extra_stages else pooling
        self.pooling = pooling.to(self.device).eval()
        self.describe(pool=spec, extra_stages=extra_stages, extra_pool=extra_pool)

    def reset_head(self, dim: int | None) -> None:
        """Drop all that follows the pooling. With `dim`, add a projection with random weights."""
        self.projection = nn.Linear(self.pooled_dim(), dim).to(self.device) if dim else None
        self.has_random_projection = bool(dim)
        self.describe(projection_dim=dim)
        self.set_postprocess([], [], dim or self.pooled_dim())

    def set_postprocess(self, layers: Sequence[nn.Module], specs: Sequence[PartSpec], dim: int | None = None) -> None:
        self.postprocess = nn.ModuleList(layers).to(self.device).eval()
        dim = dim or self._probe(lambda blank: self(blank).raw.shape[1], "run")
        self.describe(postprocess=tuple(specs), dim=dim)

    def pooled_dim(self) -> int:
        shape = self._probe(lambda blank: self.pooling.read(self.features(blank)).shape, "run")
        if len(shape) != 2 or shape[0] != 1:
            raise DistillkitError(f"the pooling {self.spec.pool.type} must give (images, width), not {tuple(shape)}")
        return shape[1]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @property
    def size(self) -> int:
        return self.spec.preprocessing.size

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def blank(self, count: int = 1) -> Tensor:
        """A batch of black images."""
        return torch.zeros(count, 3, *self.spec.preprocessing.shape, device=self.device)

    def resize(self, size: int) -> None:
        """Refuses a size that the backbone or the pooling cannot take."""
        if size != self.size:
            width, self.spec = self.pooled_dim(), self.spec.preprocessed(size=size)
            if self.pooled_dim() != width:
                raise DistillkitError(f"the pooling {self.spec.pool.type} gives another width at {size} px")

    def place(self, device: torch.device) -> Self:
        for tensor in self.to(device).parameters():
            if tensor.ndim == 4 and not isinstance(self.backbone, AdaptedModule):
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        return self

    def describe(self, **changes: object) -> None:
        self.spec = self.spec.model_copy(update=changes)

    def variant(self, spec: ModelSpec) -> "Encoder":
        """The same weights, not a copy of them, under another description."""
        variant = copy(self)
        variant._modules, variant.spec = dict(self._modules), spec
        return variant

    @torch.no_grad()  # TorchScript would otherwise copy its weights as results of the originals
    def clone(self) -> Self:
        return deepcopy(self)

    def headless(self) -> "Encoder":
        """The same weights, giving the pooled features at unit length."""
        variant = self.variant(self.spec.model_copy(update={"normalize": True}))
        variant.reset_head(None)
        return variant

    def framed_like(self, other: "Encoder") -> "Encoder":
        """The same weights, shown the part of an image that the other sees, at its size."""
        return self.variant(self.spec.preprocessed(size=other.size, **other.spec.preprocessing.framing))

    def forward(self, images: Tensor, stages: bool = False) -> Output:
        features = self.features(images, stages)
        raw = self.pooling.read(features)
        with torch.autocast(images.device.type, enabled=False):
            if self.projection:
                raw = self.projection(F.normalize(raw))
            for layer in self.postprocess:
                if layer.changes_embeddings:
                    raw = layer(F.normalize(raw) if self.spec.normalize or layer.replaces_projection else raw)
            return self.finish(raw, tuple(features.stages) if stages else ())

    def finish(self, raw: Tensor, maps: tuple[Tensor, ...] = ()) -> Output:
        return Output(F.normalize(raw, dim=-1) if self.spec.normalize else raw, raw, maps)

    def features(self, images: Tensor, stages: bool = False) -> Features:
        images, aspect = (images - self.mean) / self.std, self.spec.preprocessing.aspect
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        if not self.spec.architecture:
            return Features(self.backbone(images), (), None, aspect)
        if stages or (self.pooling and self.pooling.needs_stages):
            output, maps = self.backbone.forward_intermediates(images, indices=stage_indices(self.backbone))
            return Features(output, maps, self.backbone, aspect)
        return Features(self.backbone.forward_features(images), (), self.backbone, aspect)

    def learn_except(self, stages: Sequence[int]) -> None:
        """Freeze these stages' matrices. Their norms and biases still learn, like everything else."""
        for parameter in self.parameters():
            parameter.requires_grad_(True)
        for weight in matrices_of_stages(self.backbone, stages):
            weight.requires_grad_(False)

    def stage_channels(self) -> tuple[int, ...]:
        maps = self._probe(lambda blank: self.features(blank, stages=True).stages, "give its stages")
        if len(maps) != STAGES:
            raise DistillkitError(f"{self.spec.backbone} does not have {STAGES} stages, and the recipe reads them")
        return tuple(stage.shape[1] for stage in maps)

    def _probe(self, measure: Callable[[Tensor], Any], what: str) -> Any:
        try:
            with torch.no_grad():
                return measure(self.blank())
        except (RuntimeError, AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
            if not self.spec.architecture:
                error.add_note("The module must map an (n, 3, size, size) tensor to (n, dim) or (n, c, h, w).")
            if not self.spec.architecture or passed_through_users_code(error):
                raise
            raise DistillkitError(
                f"{self.spec.backbone} cannot {what} at {self.size} px: {first_line(error)}"
            ) from error

    def fingerprint(self) -> str:
        """Changes with anything that changes the function from pixels to embeddings. Stored runs hold it."""
        spec, layers = self.spec, [layer for layer in self.postprocess if layer.changes_embeddings]
        modules = [self.backbone, self.pooling, *([self.projection] if self.projection else []), *layers]
        weights = [value for module in modules for value in module.state_dict().values()] + constants_of(self.backbone)
        pool = spec.pool.name
        return digest(
            spec.architecture and spec.architecture.partition(".")[0],
            spec.arguments,
            spec.code_digest,
            pool if spec.extra_pool == "avg" else (pool, spec.extra_pool),
            spec.extra_stages,
            spec.normalize,
            (spec.preprocessing.mean, spec.preprocessing.std),
            *((part.code_digest, part.options) for part in spec.users_parts),
            *(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data for weight in weights),
        )
