"""The rows of a comparison: several recipes, or one suite file's variants."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from distillkit.errors import DistillkitError
from distillkit.recipe.layers import Layer, RecipeLike, find_recipe, override_layer, recipe_layers, recipe_name
from distillkit.recipe.schema import Options, Strict
from distillkit.recipe.text import read_mapping
from distillkit.recipe.validation import validate

MAX_ROWS = 1000


class Suite(Strict):
    base: str | Options
    set: Options = {}
    variants: dict[str, Options] = {}  # overrides; `base` names another recipe
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    seeds: PositiveInt = 3
    setting: Literal["teacher", "naive", "asymmetric", "student", "untrained", "verified"] | None = None


@dataclass
class Rows:
    layers: dict[str, list[Layer]]  # by the row's name; the first is the baseline
    seeds: int = 3
    setting: str | None = None


def read_rows(recipes: RecipeLike | Sequence[RecipeLike]) -> Rows:
    sources = [recipes] if isinstance(recipes, str | os.PathLike | Mapping) else list(recipes)
    if len(sources) == 1:
        first = sources[0]
        path = None if isinstance(first, Mapping) else find_recipe(first)
        document: Any = read_mapping(path) if path else first
        if {"base", "variants", "grid"} & document.keys():
            return _suite_rows(validate(Suite, dict(document)), path.parent if path else Path())
    names = [recipe_name(source) for source in sources]
    repeated = {name for name in names if names.count(name) > 1}
    for number, source in enumerate(sources):
        if names[number] in repeated:
            names[number] = f"{names[number]} {number + 1}" if isinstance(source, Mapping) else str(source)
    if len(set(names)) < len(names):
        raise DistillkitError("a recipe is named twice")
    return Rows({name: recipe_layers(source) for name, source in zip(names, sources)})


def _suite_rows(suite: Suite, folder: Path) -> Rows:
    if max(1, len(suite.variants)) * math.prod(map(len, suite.grid.values())) > MAX_ROWS:
        raise DistillkitError(f"the suite has over {MAX_ROWS} rows")
    rows = {}
    for (variant, changes), values in product((suite.variants or {"": {}}).items(), product(*suite.grid.values())):
        point = dict(zip(suite.grid, values))
        name = ", ".join(
            filter(None, [variant, *(f"{key}={getattr(value, '__name__', value)}" for key, value in point.items())])
        )
        own = {key: value for key, value in changes.items() if key != "base"}
        overrides = [override_layer(layer, folder) for layer in (suite.set, own, point)]
        rows[name or (suite.base if isinstance(suite.base, str) else recipe_name(suite.base))] = [
            *recipe_layers(changes.get("base", suite.base), folder),
            *overrides,
        ]
    return Rows(rows, suite.seeds, suite.setting)
