"""Pydantic's findings as messages with dotted keys, for the schema and for constructor options."""

import inspect
import json
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from distillkit.errors import DistillkitError, RecipeError, did_you_mean, shortened

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)


def validate(schema: type[M], value: Any) -> M:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise RecipeError(*_explain(error, schema, "")) from None


def _explain(error: ValidationError, schema: type[BaseModel], prefix: str) -> list[str]:
    messages: dict[str, str] = {}
    for found in error.errors():
        path, siblings = _locate(schema, found["loc"])
        given = found["input"]
        if found["type"] == "extra_forbidden":
            text = "unknown key" + (did_you_mean(path[-1], siblings) or f"; known: {', '.join(siblings) or 'none'}")
        elif found["type"] == "missing":
            text = "missing"
        elif found["type"] == "value_error":
            text = str(found["ctx"]["error"])
        elif given is None and found["type"] in ("dict_type", "model_type"):
            text = "null removes an inherited entry, but none has this name; write {} for default options"
        else:
            expected = found["msg"].removeprefix("Input ").partition(" or instance of")[0]
            choices = found.get("ctx", {}).get("expected", "").split("'")[1::2]
            text = f"{expected}, not {shortened(repr(given))}{did_you_mean(given, choices)}"
        key = ".".join([prefix, *path] if prefix else path)
        messages[key] = f"{messages[key]}; or {text}" if key in messages else text
    return [f"{key}: {text}" if key else text for key, text in messages.items()]


def _locate(schema: Any, location: tuple[int | str, ...]) -> tuple[list[str], list[str]]:
    """The keys that the user wrote (pydantic adds union members' names), and the keys allowed beside the last."""
    path: list[str] = []
    siblings: list[str] = []
    for part in location:
        schema = next((kind for kind in (schema, *get_args(schema)) if _has_keys(kind)), None)
        if schema is None:
            break
        path.append(str(part))
        if get_origin(schema) is dict:
            schema = get_args(schema)[1]
        else:
            fields = {field.alias or name: field.annotation for name, field in schema.model_fields.items()}
            siblings, schema = list(fields), fields.get(str(part))
    return path, siblings


def _has_keys(kind: Any) -> bool:
    return get_origin(kind) is dict or (not get_origin(kind) and isinstance(kind, type) and issubclass(kind, BaseModel))


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """A constructor's options, with those of its parents where it passes **options on."""
    found: dict[str, inspect.Parameter] = {}
    found_own = False
    for owner in cls.__mro__:
        constructor = vars(owner).get("__init__")
        if constructor is None:
            continue
        if owner is object or owner.__module__.startswith("torch."):
            break
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        try:
            hints = get_type_hints(constructor, include_extras=True)
        except NameError:  # annotations that exist only for type checkers
            hints = {}
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                if found_own and parameter.default is parameter.empty:  # the subclass may be what supplies it
                    parameter = parameter.replace(default=None)
                found.setdefault(parameter.name, parameter.replace(annotation=hints.get(parameter.name, Any)))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
        found_own = True
    return found


@cache
def _options_schema(cls: type) -> type[BaseModel]:
    # Aliases let an option have any name, also one that pydantic reserves.
    fields: dict[str, Any] = {
        f"option_{name}": (option.annotation, Field(... if option.default is option.empty else None, alias=name))
        for name, option in parameters_of(cls).items()
    }
    config = ConfigDict(extra="forbid", strict=True, arbitrary_types_allowed=True)
    return create_model(cls.__name__, __config__=config, **fields)


def check_options(cls: Any, options: dict[str, Any], key: str) -> dict[str, Any]:
    schema = _options_schema(cls)
    try:
        # Through JSON, so that strict checking lets a list stand for a tuple.
        checked = schema.model_validate_json(json.dumps(options, default=str))
    except ValidationError as error:
        raise RecipeError(*_explain(error, schema, key)) from None
    return {name: getattr(checked, f"option_{name}") for name in options}


def construct(cls: Callable[..., T], options: dict[str, Any], key: str) -> T:
    """Build a plugin from recipe options, checked against its signature."""
    checked = check_options(cls, options, key)
    try:
        return cls(**checked)
    except RecipeError as error:
        raise RecipeError(*(f"{key}.{problem}" for problem in error.problems)) from None
    except DistillkitError as error:
        raise RecipeError(f"{key}: {error}") from None


class Problems:
    """Collects recipe mistakes, so that they can be reported together."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def attempt(self, action: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return action(*arguments)
        except RecipeError as error:
            self.found += error.problems
            return None

    def raise_any(self) -> None:
        if self.found:
            raise RecipeError(*dict.fromkeys(self.found))
