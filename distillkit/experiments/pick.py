"""Finding the best query model for a budget, and training it."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from distillkit.console import log
from distillkit.errors import DistillkitError
from distillkit.experiments import folder as run_folder
from distillkit.experiments.evaluate import load_networks
from distillkit.experiments.export import RunScore, write_checked
from distillkit.experiments.folder import CANDIDATES, EXPORT
from distillkit.experiments.identity import Identity, defaults_of
from distillkit.experiments.picking import clock as estimates
from distillkit.experiments.picking.budget import Budget
from distillkit.experiments.picking.clock import Clock, Deadline
from distillkit.experiments.picking.contest import Contest, ranking
from distillkit.experiments.picking.progress import FOLDER, MARKER, Progress, discard_progress
from distillkit.experiments.picking.recipes import Recipes
from distillkit.experiments.run import run_setup
from distillkit.experiments.scoring import Scoring
from distillkit.experiments.setup import Setup, refuse_torchrun
from distillkit.files import PathLike
from distillkit.ledger import Ledger, claim_folder
from distillkit.recipe.layers import RecipeLike, override_layer, recipe_layers
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.report.candidates import choice_in_words
from distillkit.results import Candidate, Choice, Picked
from distillkit.tasks.splits import Splits

CANDIDATES_FORMAT = 1
FEWEST_STEPS = 20


def pick(
    recipe: RecipeLike,
    out: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    budget: str,
    minutes: float | None = None,
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> Picked:
    """Choose among the recipe's `pick` candidates on validation data, then train and export the winner.

    The same call resumes.

    Args:
        recipe: A YAML file, a shipped name, or a dict.
        out: The winner's run folder, which also gets student.onnx and candidates.json.
        overrides: Values by dotted key, as in `{"data.root": "photos"}`.
        budget: What a query may cost, as in `"1.2gflops"` or `"3ms"`. Time is that of the export, on this machine.
        minutes: How long the call may take. Without it, the winner trains for all of the recipe's steps.
        overwrite: Whether a different run in that folder is discarded.
        trust_code: The files, modules or classes that a saved model in the recipe may run.

    Returns:
        What candidates.json holds, and the winner's `metrics`.
    """
    refuse_torchrun("pick")
    if minutes is not None and not 0 < minutes < math.inf:
        raise DistillkitError(f"minutes must be a number above 0, not {minutes}")
    clock, limit, folder, trusted = Clock(minutes), Budget(budget), Path(out), trusted_places(trust_code)
    recipes = Recipes([*recipe_layers(recipe), override_layer(overrides or {})])
    with claim_folder(folder, run_folder.MARKER, overwrite, run_folder.recognise_run) as ledger:
        ledger.refuse_foreign([EXPORT, CANDIDATES, *run_folder.RESULTS])
        has_winner = Progress.load(Ledger(folder / FOLDER)).winner is not None
        if (folder / run_folder.MARKER).exists() and not has_winner and not overwrite:
            raise DistillkitError(f"{folder} holds a run. Choose another --out, or pass --overwrite to discard it")
    with claim_folder(folder / FOLDER, MARKER, overwrite) as ledger:
        if not run_folder.is_same_run(ledger, identity := _identity(recipes, limit, trusted), overwrite, MARKER):
            discard_progress(ledger)
            run_folder.write_identity(ledger, identity, MARKER)
        progress = Progress.load(ledger)
        if progress.winner is None:
            contest = Contest(recipes, limit, clock, progress, trusted)
            contest.screen_all()
            contest.try_promising()
            _choose(contest)
            with claim_folder(folder, run_folder.MARKER, overwrite) as run:
                run.remove([EXPORT, CANDIDATES, run_folder.METRICS])  # an earlier pick may have had the same winner
            progress.save()
        return _finish(recipes, limit, clock, progress, overwrite, trusted)


def _identity(recipes: Recipes, budget: Budget, trusted: Sequence[str]) -> Identity:
    base = recipes.base
    teacher_alone = Setup(base.model_copy(update={"student": None, "phases": {}}), trusted, data=recipes.data)
    settings = base.model_dump(mode="json", include={"student", "phases", "pick"}, exclude_none=True)
    return Identity(teacher_alone.identity().values | settings | {"budget": str(budget)}, defaults_of(base))


def _choose(contest: Contest) -> None:
    """The best candidate that can be trained in the time that is left, and its steps."""
    progress, recipes, splits, needed = contest.progress, contest.recipes, contest.recipes.data.splits, list[float]()
    for candidate in ranking(progress.candidates):
        if needed and contest.clock.left() < estimates.EXPORT_SECONDS + 2 * estimates.LOADING_SECONDS:
            break  # measuring another takes time too
        if not contest.measure(candidate):
            continue
        entries, pace = (candidate["teacher"], candidate["student"]), candidate["seconds_an_image"]
        recipe, steps = recipes.in_full(*entries), recipes.steps(*entries)
        fixed = estimates.starting_seconds(pace, recipe, splits) + _closing_seconds(candidate, splits)
        training = estimates.training_seconds(pace, recipe, steps)
        fewest = min(1, FEWEST_STEPS / max(steps.values()))
        if (share := (contest.clock.left() - fixed) / training) >= fewest:
            progress.winner = progress.candidates.index(candidate)
            progress.steps = estimates.scaled(steps, share) if share < 1 else {}
            return
        needed.append(fixed + fewest * training)
    if needed:
        progress.save()
        raise DistillkitError(
            f"no time is left to train a candidate; the quickest needs {math.ceil(min(needed) / 60) + 1} minutes. "
            "The same command with more --minutes goes on from here"
        )
    reasons = [entry["reason"] for entry in progress.skipped] + [one["outcome"] for one in progress.candidates]
    discard_progress(progress.ledger)  # the cause may pass, as a failed download does
    raise DistillkitError(f"no candidate is left within {contest.budget}: {'; '.join(dict.fromkeys(reasons))}")


def _closing_seconds(candidate: Candidate, splits: Splits) -> float:
    exporting = estimates.EXPORT_SECONDS + 2 * candidate.get("export_seconds", 0)  # with more images than then
    return estimates.scoring_seconds(candidate["seconds_an_image"], splits) + exporting


def _finish(
    recipes: Recipes, budget: Budget, clock: Clock, progress: Progress, overwrite: bool, trusted: Sequence[str]
) -> Picked:
    assert progress.winner is not None
    folder, winner = progress.ledger.folder.parent, progress.candidates[progress.winner]
    choice: Choice = {
        "format": CANDIDATES_FORMAT,
        "budget": {"limit": budget.limit, "unit": budget.unit},
        "metric": recipes.data.task.headline,
        "winner": winner,
        "shortened_to": progress.steps,
        "candidates": ranking(progress.candidates),
        "skipped": progress.skipped,
    }
    log.info("%s", choice_in_words(choice))
    setup = Setup(recipes.in_full(winner["teacher"], winner["student"], progress.steps), trusted, data=recipes.data)
    deadline = Deadline(clock.left() - _closing_seconds(winner, setup.data.splits), setup.recipe.teacher_phases)
    metrics = run_setup(setup, folder, overwrite, share_teacher=True, watchers=[deadline], choice=choice)
    with claim_folder(folder, run_folder.MARKER, overwrite) as ledger:
        if not (ledger.is_ours(EXPORT) and ledger.is_ours(CANDIDATES)):
            ledger.write_json(CANDIDATES, choice | {"export": _export(setup, ledger, budget)})
    picked = json.loads((folder / CANDIDATES).read_bytes())
    return cast(Picked, picked | {"metrics": metrics})


def _export(setup: Setup, ledger: Ledger, budget: Budget) -> dict[str, Any]:
    """In fp32, unless the budget is a time and int8 is faster."""
    networks = load_networks(ledger.folder, setup.models.trusted, setup.data.compute.device)
    student, train = networks["student"].clone().cpu(), setup.data.splits.train
    run = RunScore("student", Scoring(networks, setup.recipe, setup.data))
    with ledger.writing(EXPORT) as scratch:
        facts = write_checked(student, scratch, train, budget.is_time, run)
        if budget.is_time and facts["latency_ms"] > facts["fp32_latency_ms"]:
            facts = write_checked(student, scratch, train, False, run)
    return facts
