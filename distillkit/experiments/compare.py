"""Running several recipes on the same splits and seeds."""

import multiprocessing
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from distillkit.console import log, show_messages
from distillkit.errors import DistillkitError, Interrupted, first_line
from distillkit.experiments.evaluate import load_networks
from distillkit.experiments.folder import PAGE_START, holds, recognise_run
from distillkit.experiments.identity import differences
from distillkit.experiments.run import own_list, run_setup
from distillkit.experiments.scoring import Scoring
from distillkit.experiments.setup import Setup, open_data, refuse_torchrun, trusted_by
from distillkit.experiments.validation import resolve_recipe
from distillkit.files import PathLike
from distillkit.ledger import UNKNOWN_CONTENT, claim_folder, recognise
from distillkit.recipe.layers import RecipeLike, override_layer
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.recipe.schema import Recipe, Runtime
from distillkit.recipe.suite import read_rows
from distillkit.recipe.validation import validate
from distillkit.report.comparison import FILES, RowResults, comparison_files, summarise
from distillkit.report.page import Panel
from distillkit.results import Comparison, Metrics
from distillkit.threads import cpu_count
from distillkit.training.trainer import LOG

MARKER = "comparison.json"
STARTS = {"results.json": rb'\{\s+"metric": .{,100}"winner": ', "report.html": PAGE_START}
Outcome = tuple[Path, Metrics] | str  # the run's folder and metrics, or why it failed


@dataclass
class Job:
    """One row with one seed."""

    name: str
    recipe: Recipe
    folder: Path
    overwrite: bool
    trusted: tuple[str, ...]
    once_unreadable: dict[str, str] | None


def compare(
    recipes: RecipeLike | Sequence[RecipeLike],
    out: PathLike,
    overrides: Mapping[str, Any] | None = None,
    seeds: int | None = None,
    split: str | None = None,
    devices: Sequence[str] = (),
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> Comparison:
    """Run recipes on the same splits and seeds, and write tables and a report. The same call resumes.

    Args:
        recipes: Recipes, as files, shipped names or dicts; or one suite. The first row is the baseline.
        out: The comparison's folder.
        overrides: Values by dotted key, for every row.
        seeds: Runs of each row; by default the suite's, or 3.
        split: `test` or `val`, to score on.
        devices: Run rows side by side on these, each in a process of its own.
        overwrite: Whether it may write into a folder that holds other files, and train damaged runs again.
        trust_code: The files, modules or classes that saved models in the recipes may run.

    Returns:
        What results.json holds. A row that failed has `errors`.
    """
    refuse_torchrun("compare")
    folder, rows, trusted = Path(out), read_rows(recipes), trusted_places(trust_code)
    for device in devices:
        validate(Runtime, {"device": device})
    shared = [override_layer(overrides or {}), override_layer({"data.score_on": split} if split else {})]
    results, resolved = {name: RowResults() for name in rows.layers}, {}
    for name, layers in rows.layers.items():
        try:
            resolved[name] = resolve_recipe([*layers, *shared])
        except Exception as error:
            results[name].errors[0] = _failure(name, error)
    if not resolved:
        raise DistillkitError("no row has a valid recipe")
    first = _check_same_data(resolved)
    if devices and (given := re.search(r"[\w.]+:\w+(?=#\d)", str([recipe.as_plain() for recipe in resolved.values()]))):
        raise DistillkitError(f"`devices` starts new processes, which cannot get {given[0]}; name it as file.py:NAME")
    lists = (own_list(first, run, run) for run in sorted(folder.glob(f"runs/*/seed{first.seed}-*")))
    unreadable = next((found for found in lists if found is not None), None)
    jobs = [
        Job(name, recipe.model_copy(update={"seed": first.seed + seed}), folder, overwrite, trusted, unreadable)
        for seed in range(seeds or rows.seeds)
        for name, recipe in resolved.items()
    ]
    with claim_folder(folder, MARKER, overwrite, _recognise) as ledger:
        ledger.refuse_foreign(FILES)
        ledger.write_json(MARKER, {"format": 1})
        for job, outcome in zip(jobs, _side_by_side(jobs, devices) if devices else map(_run_job, jobs)):
            row, seed = results[job.name], job.recipe.seed
            if isinstance(outcome, str):
                row.errors[seed] = outcome
            else:
                row.folders[seed], row.metrics[seed] = outcome
        summary = summarise(results, rows.setting)
        firsts = {name: next(iter(row.folders.values())) for name, row in results.items() if row.folders}
        best = max((row for row in summary["rows"] if "mean" in row), key=lambda row: row["mean"], default=None)
        shown = next((job for job in jobs if best and job.name == best["name"]), None)
        panels = _panels(shown, firsts[shown.name]) if shown else []
        logs = {name: run / LOG for name, run in firsts.items()}
        for name, text in comparison_files(folder.resolve().name, summary, logs, panels).items():
            ledger.write(name, text)
    return summary


def _recognise(folder: Path) -> dict[str, str]:
    """Ledger entries for a comparison that has none. Its marker says too little, so its runs must show it."""
    found = recognise(folder, STARTS) if (folder / MARKER).is_file() else None
    if found is None or not ("results.json" in found or any(map(recognise_run, folder.glob("runs/*/seed*")))):
        return {}
    # People edit the tables, and nothing proves that they did not.
    marker = recognise(folder, {MARKER: rb'\{\n  "format": 1\n\}\n\Z'})
    return dict.fromkeys((MARKER, *FILES), UNKNOWN_CONTENT) | marker | found


def _check_same_data(recipes: dict[str, Recipe]) -> Recipe:
    def scored(recipe: Recipe) -> dict[str, Any]:
        return recipe.data.model_dump(mode="json", exclude={"val_below_classes", "watch"})  # they move no scored image

    (first_name, first), *others = recipes.items()
    for name, recipe in others:
        if changes := list(differences(scored(first), scored(recipe), "data")):
            hint = ". Give them all the same Dataset object" if recipe.data.dataset else ""
            raise DistillkitError(
                f"rows must share their data, but from {first_name} to {name}: {'; '.join(changes)}{hint}"
            )
    return first


def _failure(name: str, error: Exception) -> str:
    is_users = isinstance(error, DistillkitError)
    log.warning("%s failed: %s", name, error, exc_info=not is_users)
    return str(error) if is_users else f"{type(error).__name__}: {first_line(error)}"


def _run_job(job: Job) -> Outcome:
    name, recipe = job.name, job.recipe
    log.info("%s, seed %d", name, recipe.seed)
    try:
        setup = Setup(recipe, job.trusted, once_unreadable=job.once_unreadable)
        row = job.folder / "runs" / re.sub(r"[^\w=-]+", "-", name)[:60]
        # Found by content: a changed row runs again beside the old one, and an unchanged one resumes.
        new = row / f"seed{recipe.seed}-{(identity := setup.identity()).key()[:10]}"
        run = next((old for old in sorted(row.glob(f"seed{recipe.seed}-*")) if holds(old, identity)), new)
        return run, run_setup(setup, run, job.overwrite, share_teacher=True, rescore=True)
    except Interrupted:
        raise
    except Exception as error:
        return _failure(name, error)


def _start_worker(threads: int, level: int) -> None:
    torch.set_num_threads(threads)
    show_messages(level)


def _side_by_side(jobs: list[Job], devices: Sequence[str]) -> list[Outcome]:
    """Each job gets a process of its own on the next free device, so that a crash costs one run."""
    free: SimpleQueue[str] = SimpleQueue()
    for device in devices:
        free.put(device)
    settings = max(1, cpu_count() // len(devices)), log.getEffectiveLevel()

    def work(job: Job) -> Outcome:
        recipe, device = job.recipe, free.get()
        recipe = recipe.model_copy(update={"runtime": recipe.runtime.model_copy(update={"device": device})})
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, settings) as process:
                return process.submit(_run_job, replace(job, recipe=recipe)).result()
        except BrokenProcessPool:
            return "its process died, perhaps out of memory"
        finally:
            free.put(device)

    with ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(work, jobs))


def _panels(job: Job, run: Path) -> list[Panel]:
    data = open_data(job.recipe, once_unreadable=job.once_unreadable)
    networks = load_networks(run, trusted_by(job.recipe, job.trusted), data.compute.device)
    panels = Scoring(networks, job.recipe, data).panels()
    return [replace(panel, note=f"From the row {job.name}. {panel.note}") for panel in panels]
