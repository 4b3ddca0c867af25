"""A recipe is a stack of layers: its ancestors, the file itself, then the overrides."""

import os
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from distillkit.errors import DistillkitError, did_you_mean
from distillkit.files import PathLike
from distillkit.recipe.schema import DEMOS
from distillkit.recipe.text import parse_yaml, read_mapping
from distillkit.recipe.values import PATH_KEYS, PLUGIN_LISTS, absolute_path, resolve_values

Layer = dict[str, Any]
MAX_ANCESTORS = 32
RecipeLike = PathLike | Mapping[str, Any]


def shipped_recipes() -> dict[str, Path]:
    folder = Path(str(files("distillkit.recipes")))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def find_recipe(source: PathLike, folder: Path = Path()) -> Path:
    path, shipped = Path(absolute_path(source, folder)), shipped_recipes()
    if path.is_file():
        return path
    if str(source) in shipped:
        return shipped[str(source)]
    raise DistillkitError(f"{source} is neither a file nor a shipped recipe{did_you_mean(source, shipped)}")


def recipe_layers(source: RecipeLike, folder: Path = Path()) -> list[Layer]:
    """The recipe's ancestors, oldest first, then the recipe."""
    if isinstance(source, Mapping):
        own = {key: value for key, value in source.items() if key != "extends"}
        ancestors = recipe_layers(source["extends"], folder) if source.get("extends") else []
        return [*ancestors, override_layer(own, folder)]
    layers: list[Layer] = []
    chain: list[Path] = []
    parent: Any = source
    while parent is not None:
        path = find_recipe(parent, chain[-1].parent if chain else folder)
        if any(path.samefile(child) for child in chain):
            raise DistillkitError(f"extends runs in a circle: {' -> '.join(map(str, [*chain, path]))}")
        if len(chain) > MAX_ANCESTORS:
            raise DistillkitError(f"{source} extends more than {MAX_ANCESTORS} recipes in a row")
        chain.append(path)
        layer = read_mapping(path)
        parent = layer.pop("extends", None)
        layers.insert(0, resolve_values(layer, path.parent))
    return layers


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Command-line KEY=VALUE pairs as a mapping of dotted keys."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise DistillkitError(f"{argument!r} is not KEY=VALUE, as in phases.distill.lr=3e-4")
        is_path = key in PATH_KEYS and text not in ("", "null")
        overrides[key] = text if is_path else parse_yaml(text, f"the value of {key}")
    return overrides


def override_layer(overrides: Mapping[str, Any], folder: Path = Path()) -> Layer:
    layer: Layer = {}
    for dotted, value in overrides.items():
        node, (*parents, last) = layer, dotted.split(".")
        for key in parents:
            if node.setdefault(key, {}) is None or not isinstance(node[key], dict):
                raise DistillkitError(f"{dotted} conflicts with the value given for {key}")
            node[key] = dict(node[key])
            node = node[key]
        both_mappings = isinstance(value, dict) and isinstance(node.get(last), dict)
        node[last] = node[last] | value if both_mappings else value
    return resolve_values(layer, folder)


def flatten_layers(layers: list[Layer]) -> Layer:
    merged: Layer = {}
    for number, layer in enumerate(layers):
        if _brings_teacher(layer):
            # Permission counts only from here on: an earlier one was given for another teacher.
            wishes = [section(later, "teacher").get("retrain") for later in layers[number:]]
            if not next((wish for wish in reversed(wishes) if wish is not None), False):
                merged = _spare_teacher(merged, layer)
        merged = _merge(_without_rivals(merged, layer), layer, ())
        _place_phases(merged)
    return merged


def section(layer: Any, key: str) -> Layer:
    value = layer.get(key) if isinstance(layer, dict) else None
    return value if isinstance(value, dict) else {}


def _brings_teacher(layer: Layer) -> bool:
    teacher = section(layer, "teacher")
    return bool(teacher.get("weights")) or ":" in str(teacher.get("backbone"))


def _spare_teacher(inherited: Layer, layer: Layer) -> Layer:
    """Drop whatever inherited setting would train or reshape the teacher that this layer brings."""
    only_new_weights = _brings_teacher(inherited) and "backbone" not in section(layer, "teacher")
    if only_new_weights and not section(inherited, "teacher").get("retrain"):
        return inherited  # those settings describe the user's own model already
    phases = {}
    for name, phase in section(inherited, "phases").items():
        learn = phase.get("learn") if isinstance(phase, dict) else None
        if not isinstance(learn, list) or "teacher" not in learn:
            phases[name] = phase
        elif "student" in learn:
            phases[name] = phase | {"learn": ["student"]}
        elif name in section(layer, "phases"):  # for this layer to remove, or for the schema to refuse
            phases[name] = phase
    shaping = ("pool", "dim", "size", "normalize", "retrain")
    teacher = {key: value for key, value in section(inherited, "teacher").items() if key not in shaping}
    return inherited | {"teacher": teacher, "phases": phases}


def _without_rivals(inherited: Layer, layer: Layer) -> Layer:
    """A layer that names a network has chosen it, so `pick` loses its inherited list for that role."""
    chosen = [
        f"{role}s" for role in ("teacher", "student") if any(map(section(layer, role).get, ("backbone", "weights")))
    ]
    if not chosen or not (plan := section(inherited, "pick")):
        return inherited
    return inherited | {"pick": {key: value for key, value in plan.items() if key not in chosen}}


def _alternatives(inherited: Layer, path: tuple[str, ...], key: str, value: Any) -> tuple[str, ...]:
    """The inherited keys that setting this one clears."""
    if value is None:
        return ("whiten_stages", "whiten_pool") if (path, key) == (("student",), "whiten") else ()
    if len(path) == 2 and path[0] == "phases":
        return {"steps": ("epochs", "epoch_images"), "epochs": ("steps",)}.get(key, ())
    if path == ("data",) and key in ("root", "dataset"):
        stays = inherited.get("layout") == "copies" or (key == "root" and inherited.get("layout") not in DEMOS)
        return ("root", "dataset") if stays else ("root", "dataset", "layout")
    if path not in (("teacher",), ("student",)):
        return ()
    if key == "weights" and not os.path.isfile(str(value)):
        return "backbone", "pool", "dim", "normalize", "pretrained", "init"
    return {"backbone": ("init", "weights"), "init": ("backbone", "weights", "pool", "dim")}.get(key, ())


def _merge(inherited: Layer, layer: Layer, path: tuple[str, ...]) -> Layer:
    cleared = {old for key, value in layer.items() for old in _alternatives(inherited, path, key, value)}
    merged = {key: value for key, value in inherited.items() if key not in cleared}
    for key, value in layer.items():
        if value is None and key in inherited:
            merged.pop(key, None)
        elif isinstance(value, dict):
            old = section(merged, key)
            if _is_another_plugin(path, key, value, old):
                old = {}
            elif key == "pool" and isinstance(merged.get(key), str):
                old = {"type": merged[key]}
            merged[key] = _merge(old, value, (*path, key))
        else:
            merged[key] = value
    if path[-1:] == ("steps",) and merged.keys() <= layer.keys():  # a layer that names every step sets their order
        return {key: merged[key] for key in layer if key in merged}
    return merged


def _is_another_plugin(path: tuple[str, ...], key: str, entry: Layer, old: Layer) -> bool:
    """It has other options, though it has the same name. The built-in view steps share many of theirs."""
    if not path or not (path[-1] in PLUGIN_LISTS or key == "pool"):
        return False
    before = old.get("type", key)
    return entry.get("type", before) != before and (path[-1] != "steps" or ":" in str(entry["type"]))


def _place_phases(recipe: Layer) -> None:
    """Move each phase that says `before: NAME` ahead of that one."""
    phases = section(recipe, "phases")
    order = list(phases)
    for name in phases:
        if (target := section(phases, name).pop("before", None)) is not None:
            order.remove(name)
            if target not in order:
                raise DistillkitError(
                    f"phases.{name}.before: no phase is called {target!r}{did_you_mean(target, order)}"
                )
            order.insert(order.index(target), name)
    if phases:
        recipe["phases"] = {name: phases[name] for name in order}


def recipe_name(source: RecipeLike) -> str:
    """A shipped recipe's name, or a file's without its folder and suffix. A dict goes by what it extends."""
    if isinstance(source, Mapping):
        return recipe_name(source.get("extends") or "recipe")
    return Path(source).stem if Path(source).is_file() else str(source)
