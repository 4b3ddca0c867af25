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
CHARACTERS_A_VALUE = 32  # a long text counts as several values


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2: 1e-4 is a number and `no` is text
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False  # the order of phases and view steps matters
    yaml.representer.ignore_aliases = lambda _: True
    return yaml


def parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        _check_limits(text, source)
        return _unshared(_yaml().load(text))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" with value")[0]
        hint = "; write a Windows path with / or in single quotes" if "double-quoted" in str(error.context) else ""
        raise DistillkitError(f"{source}{line}: {problem}{hint}") from error
    except (YAMLError, ValueError) as error:
        raise DistillkitError(f"{source} is not valid UTF-8 YAML: {' '.join(str(error).split())}") from error


def _check_limits(text: str | bytes, source: object) -> None:
    """Measures what the aliases would expand to, before anything expands them."""
    anchors: dict[str | None, tuple[int, int]] = {}  # values, depth
    unclosed: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    for event in _yaml().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = MAX_VALUES, 0  # an alias inside itself never ends
            unclosed.append((event.anchor, 1, 0))
        elif isinstance(event, events.CollectionEndEvent | events.NodeEvent):
            if isinstance(event, events.CollectionEndEvent):
                anchor, values, inner = unclosed.pop()
                values, depth = anchors[anchor] = values, inner + 1
            elif isinstance(event, events.ScalarEvent):
                values, depth = anchors[event.anchor] = 1 + len(event.value) // CHARACTERS_A_VALUE, 0
            else:
                values, depth = anchors.get(event.anchor, (1, 0))
            parent, so_far, deepest = unclosed.pop()
            unclosed.append((parent, so_far + values, max(deepest, depth)))
        if len(unclosed) + unclosed[-1][2] > MAX_DEPTH + 1:
            raise DistillkitError(f"{source} is nested more than {MAX_DEPTH} deep")
        if unclosed[-1][1] > MAX_VALUES:
            raise DistillkitError(
                f"{source} has over {MAX_VALUES} values, or as much text, once its aliases are expanded"
            )


def _unshared(value: Any) -> Any:
    """A copy, so that an override never reaches through an alias."""
    if isinstance(value, dict):
        return {str(key): _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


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
