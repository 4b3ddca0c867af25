"""The view steps that recipes know by name."""

from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from distillkit import views
from distillkit.errors import DistillkitError
from distillkit.recipe.registry import Registry
from distillkit.recipe.schema import Options
from distillkit.recipe.validation import check_options, construct, parameters_of
from distillkit.views.kornia_step import KorniaStep, is_kornias
from distillkit.views.step import ViewStep


class SomeOf(ViewStep):
    """Applies `n` of its steps, or from n[0] to n[1] of them, in their order."""

    def __init__(
        self, steps: dict[str, Options], n: NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] = 1
    ) -> None:
        self.steps = VIEW_STEPS.build_all(steps, "steps")
        self.fewest, self.most = (n, n) if isinstance(n, int) else sorted(n)
        if self.most > len(steps):
            raise DistillkitError(f"cannot pick {self.most} of {len(steps)} steps")

    def pick(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(steps, count) booleans. Each view shuffles the steps, and takes those in the first places."""
        places = rng.random((len(self.steps), count)).argsort(0)
        return places < rng.integers(self.fewest, self.most + 1, count)


class _ViewSteps(Registry[ViewStep]):
    def check(self, found: Any, name: str) -> None:
        if not is_kornias(found):
            super().check(found, name)

    def construct(self, cls: Any, options: Options, key: str) -> ViewStep:
        """Every step has `p`, also one whose constructor does not."""
        if "p" in parameters_of(cls) and not is_kornias(cls):
            step = construct(cls, options, key)
        else:
            others = {option: value for option, value in options.items() if option != "p"}
            step = KorniaStep(cls, others, key) if is_kornias(cls) else construct(cls, others, key)
        if options.get("p") is not None:
            vars(step).update(check_options(ViewStep, {"p": options["p"]}, key))  # also on a frozen dataclass
        return step


BUILT_IN: dict[str, type[ViewStep]] = {name.lower(): getattr(views, name) for name in views.__all__}
BUILT_IN["some_of"] = SomeOf
VIEW_STEPS = _ViewSteps(ViewStep, "view step", "distillkit.view_steps", BUILT_IN, ("render", "draw"))
