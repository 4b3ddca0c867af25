"""A run folder: whose it is, and which run it holds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distillkit.errors import DistillkitError
from distillkit.files import parse_versioned, remove, write_json
from distillkit.training.checkpoint import CHECKPOINT
from distillkit.training.trainer import LOG

RUN_FORMAT = 1
MARKER, RECIPE, METRICS, REPORT, EVALUATIONS = "run.json", "recipe.yaml", "metrics.json", "report.html", "evaluations"
MODELS = ("teacher", "student", "untrained")
RESULTS = (METRICS, CHECKPOINT, LOG, REPORT, EVALUATIONS, *MODELS)


def read_identity(folder: Path, marker: str = MARKER) -> dict[str, Any]:
    if not (folder / marker).is_file():
        raise DistillkitError(f"{folder} is not a run folder: it has no {marker}")
    return parse_versioned((folder / marker).read_bytes(), RUN_FORMAT, folder / marker)["identity"]


def adopt(
    folder: Path, identity: dict[str, Any], overwrite: bool, marker: str = MARKER, results: tuple[str, ...] = RESULTS
) -> None:
    """Make a claimed folder this run's. What it holds stays if it is the same run, so that it can resume."""
    if (folder / marker).exists():
        changes = list(differences(read_identity(folder, marker), identity))
        if not changes:
            return
        if not overwrite:
            advice = "Choose another --out, or pass --overwrite to discard that run"
            if (folder / RECIPE).exists():
                advice += f". To go on with it, give {folder / RECIPE} as the recipe"
            raise DistillkitError("\n  ".join([f"{folder} holds a different run:", *changes]) + f"\n{advice}")
    # The results go first, so that a kill in between never leaves them under the new identity.
    was_ours = (folder / marker).exists()  # in anyone else's folder, a `teacher` folder is theirs
    remove(*(folder / name for name in results if was_ours or (folder / name).is_file()))
    write_json(folder / marker, {"format": RUN_FORMAT, "identity": identity})


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key}: {json.dumps(old)} -> {json.dumps(new)}"
