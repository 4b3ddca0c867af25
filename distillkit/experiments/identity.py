"""Whether two runs are the same run."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from distillkit.experiments.plugins import plugin_entries
from distillkit.files import digest
from distillkit.recipe.plugins import without_folder
from distillkit.recipe.schema import Recipe
from distillkit.recipe.validation import parameters_of
from distillkit.recipe.values import Keys

LOADED_CODE = "plugin code as loaded"
Defaults = dict[Keys, dict[str, Any]]  # for each mapping in a recipe, what an absent key stands for


@dataclass
class Identity:
    """All that a run's weights depend on. Files count by their content, not their place."""

    values: dict[str, Any]
    defaults: Defaults

    def changes_from(self, stored: dict[str, Any]) -> list[str]:
        """Both get today's defaults, so a run is not changed by a key that was added after it."""
        pythons = {values.get(LOADED_CODE, {}).get("python") for values in (stored, self.values)}
        ignored = () if len(pythons) == 1 else (LOADED_CODE,)  # bytecode compares within one version only
        return list(differences(self._comparable(stored, ignored), self._comparable(self.values, ignored)))

    def key(self) -> str:
        return digest(json.dumps(self._comparable(self.values, ()), sort_keys=True))

    def _comparable(self, values: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
        kept = self._filled({key: value for key, value in values.items() if key not in ignored}, ())
        student = kept.get("student")
        if isinstance(student, dict) and not student.get("whiten"):  # format 1 stored these even so, to no effect
            kept["student"] = student | {"whiten_stages": [], "whiten_pool": None}
        return kept

    def _filled(self, value: Any, keys: Keys) -> Any:
        if not isinstance(value, dict):
            return _without_place(value, keys[-1]) if isinstance(value, str) else value
        whole = self.defaults.get(keys, {}) | value
        return {name: self._filled(item, (*keys, name)) for name, item in whole.items()}


def defaults_of(recipe: Recipe) -> Defaults:
    defaults = dict(_schema_defaults(recipe, ()))
    for entry in plugin_entries(recipe.as_plain()):
        options = parameters_of(entry.find()).values()
        optional = {option.name: option.default for option in options if option.default is not option.empty}
        usual = {"type": entry.keys[-1]} | ({"weight": 1} if "weight" in entry.registry.reserved else {})
        defaults[entry.keys] = usual | json.loads(json.dumps(optional, default=lambda _: None))
    del defaults[()]["runtime"]
    return defaults


def _schema_defaults(value: Any, keys: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        optional = {name: field.default for name, field in fields if not field.is_required()}
        yield keys, to_jsonable_python({name: default for name, default in optional.items() if default is not None})
    if isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _schema_defaults(item, (*keys, name))


def _without_place(value: str, key: str) -> str:
    if key == "backbone" and value.startswith("local-dir:"):
        return f"local-dir:{os.path.basename(value.partition(':')[2])}"
    if key in ("type", "backbone", "pool"):
        return without_folder(value).partition("#")[0]
    return os.path.basename(value) if key == "gallery_embeddings" else value


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"
