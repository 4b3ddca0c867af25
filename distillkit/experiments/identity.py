"""Whether two runs are the same run."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

LOADED_CODE = "plugin code as loaded"
PLUGIN_FILE = re.compile(r"(?s).*[/\\]([^/\\]+\.py:\w+)")


def changes_between(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Files count by their content, not their place."""
    pythons = {identity.get(LOADED_CODE, {}).get("python") for identity in (old, new)}
    ignored = () if len(pythons) == 1 else (LOADED_CODE,)  # bytecode compares within one version only
    return list(differences(_comparable(old, ignored), _comparable(new, ignored)))


def _comparable(identity: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    kept = without_places({key: value for key, value in identity.items() if key not in ignored})
    student = kept.get("student")
    if isinstance(student, dict) and not student.get("whiten"):  # format 1 stored these even so, to no effect
        kept["student"] = student | {"whiten_stages": [], "whiten_pool": None}
    return kept


def without_places(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: without_places(item, name) for name, item in value.items()}
    if key in ("type", "backbone") and isinstance(value, str) and (found := PLUGIN_FILE.fullmatch(value)):
        return found[1]
    if key == "backbone" and isinstance(value, str) and value.startswith("local-dir:"):
        return f"local-dir:{os.path.basename(value.partition(':')[2])}"
    return os.path.basename(value) if key == "gallery_embeddings" and value else value


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"
