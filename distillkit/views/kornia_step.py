"""Any of kornia's 2D augmentations as a view step.

They draw from torch's global generator, and work in pixels. So a view's draw is a seed, and views are rendered at one
size for both networks.
"""

import warnings
from typing import Any

import numpy as np
import torch
from kornia.augmentation import AugmentationBase2D, ImageSequential, MixAugmentationBaseV2
from kornia.augmentation.auto import PolicyAugmentBase
from torch import Tensor

from distillkit.errors import DistillkitError, RecipeError, did_you_mean, first_line
from distillkit.recipe.schema import Options
from distillkit.recipe.validation import parameters_of
from distillkit.views.step import Drawn, Params, ViewStep, resize_views

PLAN_DECIDES = ("p", "p_batch", "same_on_batch", "keepdim", "data_keys")


def is_kornias(cls: Any) -> bool:
    kinds = AugmentationBase2D, MixAugmentationBaseV2, PolicyAugmentBase, ImageSequential
    return isinstance(cls, type) and issubclass(cls, kinds)


class KorniaStep(ViewStep):
    in_pixels = True
    on_host = ("seed",)

    def __init__(self, cls: Any, options: Options, key: str) -> None:
        parameters = parameters_of(cls)
        known = [name for name in parameters if name not in PLAN_DECIDES]
        if unknown := [name for name in options if name not in known]:
            hint = did_you_mean(unknown[0], known) or f"; known: {', '.join(['p', *known])}"
            raise RecipeError(f"{key}.{unknown[0]}: unknown key{hint}")
        # Some of kornia's annotations are narrower than what it takes, so it checks the values itself.
        arguments = {name: _as_argument(value, parameters[name].annotation) for name, value in options.items()}
        if "p" in parameters and parameters["p"].default is parameters["p"].empty:
            arguments["p"] = 1.0
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self.augmentation = cls(**arguments)
        except Exception as error:
            raise RecipeError(f"{key}: {cls.__name__} refuses these options: {first_line(error)}") from error
        # Its probability becomes the step's, so that the draw says which views it applies to.
        self.p = getattr(self.augmentation, "p", 1.0) * getattr(self.augmentation, "p_batch", 1.0)
        self.augmentation.p = self.augmentation.p_batch = 1.0
        self.takes_partner = any(isinstance(part, MixAugmentationBaseV2) for part in self.augmentation.modules())

    def draw(self, rng: np.random.Generator, aspects: np.ndarray) -> Drawn:
        return {"seed": rng.integers(2**31, size=len(aspects))}

    def render(self, images: Tensor, params: Params) -> Tensor:
        """One view at a time, since some augmentations draw once for a whole batch."""
        groups = torch.stack([images, params["partner_pixels"]], 1) if self.takes_partner else images[:, None]
        results = []
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            for group, seed in zip(groups, params["seed"].tolist()):
                torch.default_generator.manual_seed(seed)
                if images.is_cuda:
                    torch.cuda.manual_seed(seed)
                results.append(self._augment(group.contiguous()))
        return torch.cat(results).clamp_(0, 1)

    def _augment(self, group: Tensor) -> Tensor:
        """`group` is a view and any partner. Gives the view's result."""
        try:
            drawn = self.augmentation.forward_parameters(group.shape)
            _pair_with_partner(drawn)
            result = self.augmentation(group, params=drawn)[:1]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            name, size = type(self.augmentation).__name__, group.shape[-1]
            raise DistillkitError(f"{name} fails on views of {size} px: {first_line(error)}") from error
        return resize_views(result, group.shape[2:])


def _pair_with_partner(drawn: Any) -> None:
    """A shuffle of two would mix a view with itself half of the time. A container lists its parts' draws."""
    if isinstance(drawn, list):
        for part in drawn:
            _pair_with_partner(part.data)
    elif drawn:
        for name in drawn.keys() & {"mix_pairs", "mixup_pairs"}:
            drawn[name] = torch.tensor([1, 0]).expand_as(drawn[name])


def _as_argument(value: Any, annotation: Any) -> Any:
    """YAML has lists where kornia wants tuples or tensors."""
    if annotation is Tensor or (isinstance(value, list) and annotation == Tensor | None):
        return torch.tensor(value, dtype=torch.float32)
    return tuple(_as_argument(item, None) for item in value) if isinstance(value, list) else value
