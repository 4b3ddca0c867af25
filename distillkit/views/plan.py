"""A recipe's view steps, and drawing their parameters."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from distillkit.data.items import Item
from distillkit.errors import DistillkitError
from distillkit.files import checksum, digest, seed_from
from distillkit.recipe.loaded_code import loaded_digest
from distillkit.recipe.plugins import source_digest
from distillkit.recipe.schema import Options
from distillkit.views.kornia_step import KorniaStep
from distillkit.views.registry import BUILT_IN, VIEW_STEPS, SomeOf
from distillkit.views.step import Drawn, ViewStep

# For each view step, its parameters and `on` (whether it applies), as arrays that start with (images, views).
Draws = dict[str, Drawn]


@dataclass
class _Slot:
    step: ViewStep
    choices: tuple[tuple[str, SomeOf, int], ...]  # the groups that must pick it, and its place in each


class ViewPlan:
    def __init__(self, steps: dict[str, Options], count: int = 1, size: int = 224) -> None:
        """`size` is the side at which view steps that work in pixels are rendered."""
        self.count, self.settings, self.size = count, steps, size
        self._slots: dict[str, _Slot] = {}
        self._add(VIEW_STEPS.build_all(steps, "steps"), "", None, ())
        self.steps = {name: slot.step for name, slot in self._slots.items()}
        # How many following images of the batch can reach into a view.
        self.partners = sum(step.takes_partner for step in self.steps.values())
        self.in_pixels = any(step.in_pixels for step in self.steps.values())
        plugins = {name: step for name, step in self.steps.items() if type(step) not in BUILT_IN.values()}
        # What they make of a fixed input also shows an edit to any code that they call.
        self._results = [_try_out(name, step, size) for name, step in plugins.items()]

    def with_count(self, count: int) -> "ViewPlan":
        plan = copy(self)
        plan.count = count
        return plan

    @cached_property
    def key(self) -> str:
        """Changes with anything but the draw and the count that changes a view."""
        classes = (type(step.augmentation if isinstance(step, KorniaStep) else step) for step in self.steps.values())
        code = [(source_digest(cls), loaded_digest(cls)) for cls in classes]
        return digest(self.settings, self.in_pixels and self.size, code, self._results)

    def _add(
        self,
        steps: dict[str, ViewStep],
        prefix: str,
        group: SomeOf | None,
        choices: tuple[tuple[str, SomeOf, int], ...],
    ) -> None:
        for place, (name, step) in enumerate(steps.items()):
            needed = (*choices, (prefix, group, place)) if group else choices
            if isinstance(step, SomeOf):
                self._add(step.steps, f"{prefix}{name}.", step, needed)
            else:
                self._slots[prefix + name] = _Slot(step, needed)

    def draw(self, seed: int, items: Sequence[Item]) -> Draws:
        """Each step has its own generator, so that changing one step leaves the others' draws as they were."""
        aspects = np.repeat([item.aspect for item in items], self.count)
        partners = np.repeat(np.roll(np.arange(len(items)), -1), self.count)
        views = {}
        for name, slot in self._slots.items():
            rng = np.random.default_rng(seed_from(seed, name))
            drawn = {"on": rng.random(len(aspects)) < slot.step.p} | slot.step.draw(rng, aspects)
            for group_name, group, place in slot.choices:
                rng = np.random.default_rng(seed_from(seed, group_name))
                drawn["on"] &= (rng.random(len(aspects)) < group.p) & group.pick(rng, len(aspects))[place]
            if slot.step.takes_partner:
                drawn["partner"] = partners
            views[name] = {key: _by_image(values, len(items)) for key, values in drawn.items()}
        return views


def _by_image(values: np.ndarray, images: int) -> np.ndarray:
    values = np.asarray(values)
    values = values.astype(np.float32) if values.dtype == np.float64 else values
    return values.reshape(images, -1, *values.shape[1:])


def _try_out(name: str, step: ViewStep, size: int, views: int = 8) -> str:
    """Returns a digest of its result. A step with chance of its own would give the two networks different views."""
    images, partners = torch.rand(2, views, 3, size, size, generator=torch.Generator().manual_seed(0))
    results = []
    for _ in range(2):
        drawn = step.draw(np.random.default_rng(0), np.ones(views))
        if not isinstance(drawn, dict) or any(np.shape(values)[:1] != (views,) for values in drawn.values()):
            raise DistillkitError(f"the view step {name}: `draw` must give a dict of arrays with a row for each view")
        params = {key: torch.from_numpy(_by_image(values, 1)[0]) for key, values in drawn.items()}
        params |= {"on": torch.ones(views, dtype=torch.bool), "partner": torch.zeros(views), "partner_pixels": partners}
        results.append(result := step.render(images.clone(), params))
        if not isinstance(result, torch.Tensor) or result.shape != images.shape:
            raise DistillkitError(f"the view step {name}: `render` must return a tensor of its input's shape")
    if not torch.allclose(results[0], results[1], equal_nan=True):
        raise DistillkitError(
            f"the view step {name} gives another result each time, so the teacher and the student would see different "
            "views. Take all chance from `rng` in `draw`, and read it from `params` in `render`"
        )
    return checksum(result.detach().float().contiguous().numpy().data)
