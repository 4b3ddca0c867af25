"""A layer's values as the schema takes them: absolute paths, and references in place of Python objects."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from distillkit.errors import RecipeError
from distillkit.files import PathLike
from distillkit.recipe.plugins import reference_to

PATH_KEYS = (
    "data.root",
    "data.gallery_embeddings",
    "teacher.weights",
    "student.weights",
    "pick.teachers.weights",
    "pick.students.weights",
)
PLUGIN_LISTS = ("losses", "steps", "callbacks", "postprocess")  # each holds entries by name
CODE_KEYS = ("type", "backbone", "pool", "dataset")
Keys = tuple[str, ...]


def absolute_path(path: PathLike, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(str(path).replace("\\", "/")))


def resolve_values(value: Any, folder: Path, keys: Keys = ()) -> Any:
    """A copy. Paths become absolute while it is still known which file they are relative to."""
    if keys == ("data",) and _is_dataset(value):
        value = {"dataset": value}
    if isinstance(value, Mapping):
        if len(keys) > 1 and keys[-2] in PLUGIN_LISTS and ".py:" in keys[-1] and "type" not in value:
            value = {"type": keys[-1], **value}
        return {str(name): resolve_values(item, folder, (*keys, str(name))) for name, item in value.items()}
    if ".".join(keys) in PATH_KEYS and isinstance(value, str | os.PathLike):
        return absolute_path(value, folder)
    is_data = keys[:2] == ("data", "dataset")
    if is_data or keys[-1] in CODE_KEYS:
        if isinstance(value, str) and ".py:" in value:
            path, _, name = value.rpartition(":")
            return f"{absolute_path(path, folder)}:{name}"
        if (is_data and _is_dataset(value)) or (callable(value) and hasattr(value, "__name__")):
            return reference_to(value)
    return _plain(value, folder, keys)


def _is_dataset(value: Any) -> bool:
    return not isinstance(value, str | Mapping) and any(hasattr(value, name) for name in ("__getitem__", "__iter__"))


def _plain(value: Any, folder: Path, keys: Keys) -> Any:
    """A run stores its recipe and is compared by it, so it may hold only what YAML can."""
    if isinstance(value, list | tuple):
        return [resolve_values(item, folder, keys) for item in value]
    if hasattr(value, "tolist"):  # from NumPy or torch
        return value.tolist()
    if isinstance(value, str | int | float | date | os.PathLike | None):
        return value
    advice = {
        "root": "give a Dataset as data.dataset",
        "backbone": "give a function that returns the module and its preprocessing",
    }.get(keys[-1], "give a plugin as {'type': its class}, with numbers, text, lists and dicts as its options")
    raise RecipeError(f"{'.'.join(keys)}: a recipe cannot hold a {type(value).__name__}; {advice}")
