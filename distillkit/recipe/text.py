"""YAML text to plain values and back, within limits that no real recipe reaches."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from distillkit.errors import DistillkitError

MAX_BYTES = 256_000
MAX_DEPTH = 32
MAX_VALUES = 100_000


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2: 1e-4 is a number and `no` is text
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False  # the order of phases and view steps matters
    yaml.representer.ignore_aliases = lambda _: True
    return yaml


def parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        depth = 0
        for event in _yaml().parse(text):
            depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise DistillkitError(f"{source} is nested more than {MAX_DEPTH} deep")
        return _expand(_yaml().load(text), source)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" with value")[0]
        hint = "; write a Windows path with / or in single quotes" if "double-quoted" in str(error.context) else ""
        raise DistillkitError(f"{source}{line}: {problem}{hint}") from error
    except (YAMLError, ValueError) as error:
        raise DistillkitError(f"{source} is not valid UTF-8 YAML: {' '.join(str(error).split())}") from error


def _expand(document: Any, source: object) -> Any:
    """A copy without shared parts, so that an override never reaches through an alias."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise DistillkitError(f"the aliases in {source} expand past {MAX_VALUES} values or {MAX_DEPTH} levels")
        if isinstance(value, dict):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list) else value

    return copy(document, 0)


def read_mapping(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise DistillkitError(f"{path} is over {MAX_BYTES // 1000} kB, too large for a recipe")
    document = parse_yaml(text, path)
    if not isinstance(document, dict):
        raise DistillkitError(f"{path} must hold `key: value` lines")
    return document


def to_yaml(value: object) -> str:
    text = io.StringIO()
    _yaml().dump(value, text)
    return text.getvalue()
