"""A run folder: which files are the run's, and which run it holds."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from distillkit.errors import DistillkitError
from distillkit.experiments.identity import Identity, differences
from distillkit.files import as_bytes, file_checksum, parse_versioned
from distillkit.ledger import LEDGER, UNKNOWN_CONTENT, Ledger, claim_folder, recognise, remove_if_unused
from distillkit.models.spec import DESCRIPTION, WEIGHTS
from distillkit.recipe.schema import Data
from distillkit.recipe.text import read_mapping, to_yaml
from distillkit.results import Metrics
from distillkit.tasks.splits import Splits
from distillkit.training.checkpoint import CHECKPOINT, read_checkpoint
from distillkit.training.trackers import EVENTS, RUN_IDS
from distillkit.training.trainer import LOG

RUN_FORMAT = 3  # 2 lists images by their content, and has a ledger; 3 has callbacks' state in its checkpoint
MARKER, METRICS, REPORT, EVALUATIONS = "run.json", "metrics.json", "report.html", "evaluations"
RECIPE, SECOND_RECIPE = "recipe.yaml", "recipe.resolved.yaml"  # the second, where the first is the user's
EVALUATIONS_LEDGER = f"{LEDGER}-evaluated"  # apart, since `evaluate` takes no lock
EXPORT, CANDIDATES = "student.onnx", "candidates.json"  # what `pick` adds
MODELS = ("teacher", "student", "untrained")
MODEL_FILES = tuple(f"{role}/{name}" for role in MODELS for name in (WEIGHTS, DESCRIPTION))
RESULTS = (METRICS, CHECKPOINT, LOG, REPORT, *MODEL_FILES)

MARKER_START = rb'\{\s+"format": \d+,\s+"identity": \{'
PAGE_START = rb'<!doctype html>.{,1000}<link rel="icon" href="data:,">'
_SCORE_KEYS = rb"headline|scored_on|retrieval|cost|data|device|scoring|agreement_with"
_ENTRY = rb'  "(?:%s)": [^\n]*\n(?:  [ }][^\n]*\n)*+'  # of the top level, with the lines that belong to it
_SCORES = rb"\{\n(?:" + _ENTRY % _SCORE_KEYS + rb")+%s\}\n\Z"
_STARTS = {
    MARKER: MARKER_START,
    METRICS: _SCORES % (_ENTRY % b"phases"),
    CHECKPOINT: rb"PK.{,200}networks",
    LOG: rb'\{"phase": |\Z',
    REPORT: PAGE_START,
    f"{EVALUATIONS}/[0-9]*.json": _SCORES % (_ENTRY % b"recipe"),
    **{name: rb'\{\s+"format": \d+,\s+"backbone"' for name in MODEL_FILES if name.endswith(DESCRIPTION)},
    **{name: rb'.{8}\{.*"trained_on"' for name in MODEL_FILES if name.endswith(WEIGHTS)},
}


def recognise_run(folder: Path) -> dict[str, str]:
    """Ledger entries for a run that has none. It must show itself by its marker, or by files that only a run has."""
    found = recognise(folder, _STARTS) if (folder / MARKER).is_file() else {}
    has_begun = LOG in found and recognise(folder, {RECIPE: rb"seed: .*\n  checkpoint_seconds: "})
    if not found.keys() & {MARKER, METRICS, CHECKPOINT} and not has_begun:
        return {}
    roles: Collection[str] = MODELS
    with suppress(DistillkitError, KeyError):
        identity = read_identity(folder)
        roles = [*identity["starting weights"], *(["untrained"] if "student" in identity else [])]
        if _is_resolved_recipe(folder / RECIPE, identity):
            found[RECIPE] = file_checksum(folder / RECIPE)
    entries = dict.fromkeys((MARKER, *RESULTS), UNKNOWN_CONTENT) | found
    return {name: entries[name] for name in entries if name not in MODEL_FILES or name.partition("/")[0] in roles}


def _is_resolved_recipe(path: Path, identity: dict[str, Any]) -> bool:
    """Laid out as distillkit writes it, and with the run's settings."""
    if not path.is_file():
        return False
    recipe = read_mapping(path)
    sections = ("seed", "data", "teacher", "student", "phases")
    changes = (change for key in sections for change in differences(identity.get(key), recipe.get(key), key))
    only_places = all(change.startswith(("data.root", "teacher.weights", "student.weights")) for change in changes)
    return only_places and as_bytes(to_yaml(recipe)) == path.read_bytes()


def _read_marker(folder: Path, marker: str) -> dict[str, Any]:
    if not (folder / marker).is_file():
        raise DistillkitError(f"{folder} is not a run folder: it has no {marker}")
    stored = parse_versioned((folder / marker).read_bytes(), RUN_FORMAT, folder / marker)
    if not isinstance(stored.get("identity"), dict):
        raise DistillkitError(f"{folder / marker} is damaged, or was not written by distillkit")
    return stored


def read_identity(folder: Path, marker: str = MARKER) -> dict[str, Any]:
    return _read_marker(folder, marker)["identity"]


def holds(folder: Path, identity: Identity) -> bool:
    with suppress(DistillkitError):
        return not identity.changes_from(read_identity(folder))
    return False


def has_images(folder: Path, splits: Splits, marker: str = MARKER) -> bool:
    """Whether these are the images that the run had, split as it split them."""
    return splits.fingerprints == read_identity(folder, marker).get("images")


def is_same_run(ledger: Ledger, identity: Identity, overwrite: bool, marker: str = MARKER) -> bool:
    """False for a folder that is free for this run: it is new, or holds another one that may be discarded."""
    folder, advice = ledger.folder, "Choose another --out, or pass --overwrite to discard that run"
    if not (folder / marker).exists() and not any(name in ledger and (folder / name).exists() for name in RESULTS):
        return False
    try:
        changes = identity.changes_from(read_identity(folder, marker))
    except DistillkitError as error:
        if overwrite:
            return False
        raise DistillkitError(f"{error}\n{advice}") from None
    if changes and not overwrite:
        if recipe_file(folder).exists():
            advice += f". To go on with it, give {recipe_file(folder)} as the recipe"
        raise DistillkitError("\n  ".join([f"{folder} holds a different run:", *changes]) + f"\n{advice}")
    return not changes


def discard_results(ledger: Ledger) -> None:
    ledger.remove([*RESULTS, EXPORT, CANDIDATES, RUN_IDS, *ledger.names(EVENTS)])
    for listing in (ledger, Ledger(ledger.folder, EVALUATIONS_LEDGER)):
        listing.remove(listing.names(rf"{EVALUATIONS}/\d+\.json"))


def discard_run(folder: Path) -> None:
    """Remove a run that only distillkit uses, such as a trial. Any other folder, and any other file, stays."""
    with suppress(DistillkitError):
        with claim_folder(folder, MARKER, False, recognise_run) as ledger:
            discard_results(ledger)
            ledger.remove([RECIPE, SECOND_RECIPE, MARKER])
            ledger.record({MARKER: UNKNOWN_CONTENT})  # the next run may write beside what stays
        remove_if_unused(folder)


def write_identity(ledger: Ledger, identity: Identity, marker: str = MARKER) -> None:
    """Only once the old results are gone, so that a kill never leaves them under the new identity."""
    ledger.write_json(marker, {"format": RUN_FORMAT, "identity": identity.values})


def recipe_file(folder: Path) -> Path:
    return folder / (SECOND_RECIPE if (folder / SECOND_RECIPE).exists() else RECIPE)


def recipe_name_in(ledger: Ledger) -> str:
    """Where the resolved recipe goes. A recipe.yaml that the user wrote or edited stays, as it may be the input."""
    is_users = os.path.lexists(ledger.folder / RECIPE) and not ledger.is_ours(RECIPE)
    return SECOND_RECIPE if is_users or (ledger.folder / SECOND_RECIPE).exists() else RECIPE


def read_metrics(folder: Path) -> Metrics | None:
    """None if the file is missing or damaged."""
    with suppress(OSError, ValueError):
        metrics = json.loads((folder / METRICS).read_bytes())
        if isinstance(metrics, dict) and metrics.keys() >= {"headline", "retrieval", "cost", "data", "phases"}:
            return cast(Metrics, metrics)
    return None


def is_format_1(folder: Path, marker: str = MARKER) -> bool:
    with suppress(DistillkitError):
        return _read_marker(folder, marker)["format"] == 1
    return False


def once_unreadable(folder: Path, data: Data) -> dict[str, str] | None:
    """For a run of format 1, the files that it left out, where they lie now. None for any other folder."""
    if not is_format_1(folder):
        return None
    with suppress(DistillkitError, OSError, KeyError, TypeError):
        metrics = read_metrics(folder)
        reasons = metrics["data"]["unreadable_files"] if metrics else read_checkpoint(folder / CHECKPOINT)["unreadable"]
        root = data.root or Path()
        old_root = read_mapping(recipe_file(folder))["data"].get("root", root)
        moved = {os.path.normpath(root / os.path.relpath(path, old_root)): why for path, why in reasons.items()}
        return reasons | moved
    return {}
