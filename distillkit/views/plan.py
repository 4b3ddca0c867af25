"""A recipe's view steps, and drawing their parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeInt

from distillkit.data.items import Item
from distillkit.errors import DistillkitError, RecipeError, did_you_mean
from distillkit.files import seed_from
from distillkit.recipe.schema import Options
from distillkit.recipe.validation import Problems, construct
from distillkit.views import colour, geometry, overlays, quality
from distillkit.views.step import Drawn, Probability, ViewStep

# For each step, its parameters and `on` (whether it applies), as arrays that start with (images, views).
Draws = dict[str, Drawn]


class SomeOf:
    """Applies `n` of its steps, or from n[0] to n[1] of them, in their order."""

    def __init__(
        self,
        steps: dict[str, Options],
        n: NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] = 1,
        p: Probability = 1.0,
    ) -> None:
        self.steps, self.p = build_steps(steps, "steps"), p
        self.fewest, self.most = (n, n) if isinstance(n, int) else sorted(n)
        if self.most > len(steps):
            raise DistillkitError(f"cannot pick {self.most} of {len(steps)} steps")

    def pick(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(steps, count) booleans."""
        places = rng.random((len(self.steps), count)).argsort(0)
        return places < rng.integers(self.fewest, self.most + 1, count)


STEPS: dict[str, Callable[..., ViewStep | SomeOf]] = {
    "crop": geometry.Crop,
    "flip": geometry.Flip,
    "rotate": geometry.Rotate,
    "turn": geometry.Turn,
    "perspective": geometry.Perspective,
    "jitter": colour.Jitter,
    "grey": colour.Grey,
    "blur": quality.Blur,
    "noise": quality.Noise,
    "jpeg": quality.Jpeg,
    "rescale": quality.Rescale,
    "pad": overlays.Pad,
    "paste": overlays.Paste,
    "text": overlays.Text,
    "shape": overlays.Shape,
    "mixup": overlays.Mixup,
    "some_of": SomeOf,
}


def build_steps(steps: dict[str, Options], key: str) -> dict[str, ViewStep | SomeOf]:
    problems = Problems()
    built = {name: problems.attempt(_build_step, name, options, f"{key}.{name}") for name, options in steps.items()}
    problems.raise_any()
    return {name: step for name, step in built.items() if step}


def _build_step(name: str, options: Options, key: str) -> ViewStep | SomeOf:
    kind = str(options.get("type", name))
    if kind not in STEPS:
        raise RecipeError(f"{key}: unknown view step" + (did_you_mean(kind, STEPS) or f"; known: {', '.join(STEPS)}"))
    return construct(STEPS[kind], {option: value for option, value in options.items() if option != "type"}, key)


@dataclass
class _Slot:
    step: ViewStep
    choices: tuple[tuple[str, SomeOf, int], ...]  # the groups that must pick it, and its place in each


class ViewPlan:
    def __init__(self, steps: dict[str, Options], count: int = 1, key: str = "steps") -> None:
        self.count, self.settings = count, steps
        self._slots: dict[str, _Slot] = {}
        self._add(build_steps(steps, key), "", None, ())
        self.steps = {name: slot.step for name, slot in self._slots.items()}
        # How many following images of the batch can reach into a view.
        self.partners = sum(step.takes_partner for step in self.steps.values())

    def _add(
        self,
        steps: dict[str, ViewStep | SomeOf],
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
    values = values.astype(np.float32) if values.dtype == np.float64 else values
    return values.reshape(images, -1, *values.shape[1:])
