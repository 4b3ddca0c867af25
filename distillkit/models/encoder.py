"""Backbone -> pooling -> L2 -> projection -> L2."""

import re
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distillkit.errors import DistillkitError, first_line
from distillkit.files import digest
from distillkit.models.spec import ModelSpec
from distillkit.models.user_module import AdaptedModule, constants_of

STAGES = 4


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


class GeM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.tensor(3.0))

    def forward(self, features: Tensor) -> Tensor:
        return features.clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p)


class Encoder(nn.Module):
    """Takes RGB from 0 to 1. It is always in eval mode: BatchNorm statistics stay frozen, and a second pass
    over the same views gives the same output, which is what lets a batch be cut up."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.backbone: Any = backbone
        self.gem = GeM() if spec.pool == "gem" else None
        self.projection: nn.Linear | None = None
        self.background: Tensor | None = None
        self.trained_on = torch.zeros(0, dtype=torch.int64)  # shortened digests of the training images
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(spec.preprocessing, name)).view(3, 1, 1), persistent=False)
        self.eval()
        if spec.projected:
            self.projection = nn.Linear(self.pooled_dim(), spec.dim)
        else:
            self.describe(dim=self.pooled_dim())

    def pooled_dim(self) -> int:
        return self._probe(lambda blank: self.pooled(blank)[0].shape[1], "run")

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
        """Refuses a size that the backbone cannot take."""
        if size != self.size:
            self.spec = self.spec.preprocessed(size=size)
            self.pooled_dim()

    def background_rows(self) -> np.ndarray | None:
        return None if self.background is None else self.background.float().numpy()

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

    def unprojected(self) -> "Encoder":
        """Gives what the projection takes."""
        variant = self.variant(self.spec.model_copy(update={"dim": self.pooled_dim(), "normalize": True}))
        variant.projection = None
        return variant

    def forward(self, images: Tensor, stages: bool = False) -> Output:
        pooled, maps = self.pooled(images, stages)
        with torch.autocast(images.device.type, enabled=False):
            return self.finish(self.projection(F.normalize(pooled)) if self.projection else pooled, maps)

    def finish(self, raw: Tensor, maps: tuple[Tensor, ...] = ()) -> Output:
        return Output(F.normalize(raw, dim=-1) if self.spec.normalize else raw, raw, maps)

    def pooled(self, images: Tensor, stages: bool = False) -> tuple[Tensor, tuple[Tensor, ...]]:
        images = (images - self.mean) / self.std
        if not torch.compiler.is_exporting():
            images = images.contiguous(memory_format=torch.channels_last)
        maps = []
        if not self.spec.architecture:
            features = self.backbone(images)
        else:
            if stages or self.spec.extra_stages:
                features, maps = self.backbone.forward_intermediates(images, indices=self._stage_indices())
            else:
                features = self.backbone.forward_features(images)
            features = self.backbone.forward_head(features) if self.spec.pool == "native" else self._as_map(features)
        pooled = self._pool(features.float(), self.spec.pool)
        if self.spec.extra_stages:
            extras = [self._pool(maps[stage - 1].float(), self.spec.extra_pool) for stage in self.spec.extra_stages]
            pooled = torch.cat([F.normalize(part) for part in (*extras, pooled)], 1)
        return pooled, tuple(maps) if stages else ()

    def pool_all_by_gem(self) -> None:
        self.gem = self.gem or GeM().to(self.device)
        self.describe(pool="gem", extra_pool="gem")

    def _pool(self, features: Tensor, pool: str) -> Tensor:
        if features.ndim == 2:
            return features
        if self.gem and pool == "gem":
            return self.gem(features)
        return features.amax((2, 3)) if pool == "max" else features.mean((2, 3))

    def _as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            return features[:, getattr(self.backbone, "num_prefix_tokens", 0) :].transpose(1, 2).unsqueeze(3)
        return features.permute(0, 3, 1, 2) if getattr(self.backbone, "output_fmt", "") == "NHWC" else features

    def _stage_indices(self) -> list[int]:
        """The last four resolutions; where the resolution never changes, as in a ViT, four equal parts."""
        reductions = [level["reduction"] for level in self.backbone.feature_info]
        if len(set(reductions)) == 1:
            return [len(reductions) * (part + 1) // STAGES - 1 for part in range(STAGES)]
        return list(range(len(reductions)))[-STAGES:]

    def backbone_weights(self) -> dict[str, Tensor]:
        """The convolutions' and linear layers' matrices, in the order of the layers."""
        layers = self.backbone.named_modules()
        return {f"{name}.": layer.weight for name, layer in layers if isinstance(layer, nn.Conv2d | nn.Linear)}

    def learn_except(self, stages: Sequence[int]) -> None:
        """Freeze these stages' matrices. Their norms and biases still learn, like everything else."""
        for parameter in self.parameters():
            parameter.requires_grad_(True)
        for weight in self.weights_of_stages(stages) if stages else ():
            weight.requires_grad_(False)

    def weights_of_stages(self, stages: Sequence[int]) -> list[Tensor]:
        # A stage ends with the last layer within the module that gives its features, which may be only a norm.
        layers = {f"{name}.": layer for name, layer in self.backbone.named_modules()}
        ends = [0]
        for module in (self.backbone.feature_info[index]["module"] for index in self._stage_indices()):
            within = [place for place, name in enumerate(layers, 1) if name.startswith(f"{module}.")]
            if not within:
                raise DistillkitError(f"freeze_stages: timm does not say where the stages of {self.spec.backbone} end")
            ends.append(max(within))
        inside = [layer for stage in stages for layer in list(layers.values())[ends[stage - 1] : ends[stage]]]
        return [layer.weight for layer in inside if isinstance(layer, nn.Conv2d | nn.Linear)]

    def stage_channels(self) -> tuple[int, ...]:
        channels = self._probe(lambda blank: tuple(m.shape[1] for m in self.pooled(blank, True)[1]), "give its stages")
        if len(channels) != STAGES:
            raise DistillkitError(f"{self.spec.backbone} does not have {STAGES} stages, and a loss reads them")
        return channels

    def _probe(self, measure: Callable[[Tensor], Any], what: str) -> Any:
        try:
            with torch.no_grad():
                return measure(self.blank())
        except (RuntimeError, AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
            if not self.spec.architecture:
                error.add_note("The module must map an (n, 3, size, size) tensor to (n, dim) or (n, c, h, w).")
                raise
            raise DistillkitError(
                f"{self.spec.backbone} cannot {what} at {self.size} px: {first_line(error)}"
            ) from error

    def fingerprint(self) -> str:
        """Changes with anything that changes the function from pixels to embeddings."""
        spec, weights = self.spec, (*self.state_dict().values(), *constants_of(self.backbone))
        tensors = (tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data for tensor in weights)
        architecture = spec.architecture and spec.architecture.partition(".")[0]
        normalisation = spec.preprocessing.mean, spec.preprocessing.std
        return digest(
            architecture,
            spec.arguments,
            spec.code_digest,
            spec.pool if spec.extra_pool == "avg" else (spec.pool, spec.extra_pool),  # stored fingerprints stay valid
            spec.extra_stages,
            spec.normalize,
            normalisation,
            *tensors,
        )

    def enter_own_space(self) -> None:
        name = re.split(r"[/:]", self.spec.backbone)[-1]
        self.describe(space=f"{name}@{self.fingerprint()[:12]}", distilled_at=None)

    def enter_space_of(self, teacher: "Encoder") -> None:
        self.describe(space=teacher.spec.space, distilled_at=self.size)

    def framed_like(self, other: "Encoder") -> "Encoder":
        """The same weights, shown the part of an image that the other sees, at its size."""
        return self.variant(self.spec.preprocessed(size=other.size, **other.spec.preprocessing.framing))
