"""Searching a recipe's ranges with Optuna, on data that training and testing never see."""

import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from distillkit.console import log
from distillkit.errors import DistillkitError, Interrupted, RecipeError, some
from distillkit.experiments import folder as run_folder
from distillkit.experiments.identity import Identity
from distillkit.experiments.run import own_list, run_setup
from distillkit.experiments.scoring import count_seen
from distillkit.experiments.setup import Setup, refuse_torchrun
from distillkit.experiments.validation import resolve_recipe
from distillkit.files import PathLike, seed_from
from distillkit.ledger import ANY_CONTENT, UNKNOWN_CONTENT, Ledger, claim_folder, recognise
from distillkit.recipe.layers import Layer, RecipeLike, override_layer, recipe_layers
from distillkit.recipe.plugins import Trusted, trusted_places
from distillkit.recipe.schema import Range, Recipe, Tune
from distillkit.recipe.text import to_yaml
from distillkit.report.tables import judged_score
from distillkit.results import Tuned
from distillkit.training.callbacks.base import Callback
from distillkit.training.checkpoint import CHECKPOINT
from distillkit.training.loop import PhaseLoop

MARKER, STUDY, BEST, TRIALS = "tuning.json", "study.sqlite", "best.yaml", "trials"
ON_VALIDATION: Layer = {"data": {"score_on": "val"}}
LOOKS = 3


def tune(
    recipe: RecipeLike,
    out: PathLike,
    overrides: Mapping[str, Any] | None = None,
    trials: int | None = None,
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> Tuned:
    """Search the recipe's `tune.ranges` on validation data, and write best.yaml. The same call resumes, or adds trials.

    Args:
        recipe: A YAML file, a shipped name, or a dict.
        out: The search's folder.
        overrides: Values by dotted key, as in `{"data.root": "photos"}`.
        trials: In all, earlier ones included; by default the recipe's.
        overwrite: Whether a different search in that folder is discarded.
        trust_code: The files, modules or classes that a saved model in the recipe may run.

    Returns:
        The best trial's settings and score, and the path of its recipe.
    """
    refuse_torchrun("tune")
    folder, layers = Path(out), [*recipe_layers(recipe), override_layer(overrides or {})]
    base = resolve_recipe([*layers, ON_VALIDATION])
    if not (plan := base.tune):
        raise RecipeError(
            "tune.ranges: missing; give some, as in tune: {ranges: {phases.distill.lr: {low: 1e-5, high: 1e-3}}}"
        )
    plan = _applicable(plan, base)
    if on_data := [key for key in plan.ranges if key.partition(".")[0] in ("data", "seed")]:
        raise RecipeError(f"tune.ranges.{on_data[0]}: trials must share their data and seed")
    _recipe_at(layers, plan, {key: span.example for key, span in plan.ranges.items()})
    unreadable = own_list(base, folder, folder / TRIALS / "0", MARKER)
    set_up = partial(Setup, trust_code=trusted_places(trust_code), once_unreadable=unreadable)
    setup = set_up(base)
    if not setup.data.task.has_labels and (changing := _changing_the_teacher(plan, base)):
        raise RecipeError(
            f"tune.ranges.{changing[0]}: without labels a trial is scored against its teacher, so trials must share it"
        )
    if count_seen(setup.models.initial, setup.data.splits.test):
        raise DistillkitError("a saved model was trained on the validation images; give tune data that it has not seen")
    with claim_folder(folder, MARKER, overwrite, _recognise) as ledger:
        if not _is_same_study(ledger, _identity(setup, plan), overwrite):
            if unreadable is not None:  # a new study takes today's list
                setup = (set_up := partial(set_up, once_unreadable=None))(base)
            _start_study(ledger, _identity(setup, plan))
        study = _open_study(folder)
        while len(study.get_trials(False, (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL))) < (
            trials or plan.trials
        ):
            _run_trial(study, layers, plan, base.seed, folder, set_up)
        if not study.get_trials(False, (TrialState.COMPLETE,)):
            raise DistillkitError(f"every trial failed; the last: {study.trials[-1].user_attrs['error']}")
        best = _recipe_at(layers, plan, study.best_params).as_plain()
        ledger.write(BEST, to_yaml({key: value for key, value in best.items() if key != "tune"}))
    return {
        "settings": _settings(plan, study.best_params),
        "validation_score": study.best_value,
        "recipe": str(folder / BEST),
    }


def _identity(setup: Setup, plan: Tune) -> Identity:
    identity = setup.identity()
    return replace(identity, values=identity.values | {"tune": plan.model_dump(exclude={"trials"})})


def _recognise(folder: Path) -> dict[str, str]:
    """Ledger entries for a study that has none. People edit best.yaml, so nothing proves that file."""
    found = recognise(folder, {MARKER: run_folder.MARKER_START, STUDY: rb"SQLite format 3.*distillkit"})
    if not found or not (folder / MARKER).is_file():
        return {}
    return {BEST: UNKNOWN_CONTENT} | found | {STUDY: ANY_CONTENT if STUDY in found else UNKNOWN_CONTENT}


def _is_same_study(ledger: Ledger, identity: Identity, overwrite: bool) -> bool:
    same = run_folder.is_same_run(ledger, identity, overwrite, MARKER)
    ledger.refuse_foreign([STUDY, BEST])
    if not same:
        return False
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(ledger.folder / STUDY)) as database:
        if database.execute("PRAGMA quick_check").fetchone() == ("ok",):
            return True
    if not overwrite:
        raise DistillkitError(f"{ledger.folder / STUDY} is damaged; pass --overwrite to start the search again")
    return False


def _start_study(ledger: Ledger, identity: Identity) -> None:
    if (ledger.folder / MARKER).exists() or STUDY in ledger:
        for trial in ledger.folder.glob(f"{TRIALS}/[0-9]*"):
            run_folder.discard_run(trial)
    ledger.remove([STUDY, BEST])
    ledger.record({STUDY: ANY_CONTENT})
    run_folder.write_identity(ledger, identity, MARKER)


def _changing_the_teacher(plan: Tune, recipe: Recipe) -> list[str]:
    phases = [f"phases.{name}." for name, phase in recipe.phases.items() if "teacher" in phase.learn]
    joint = len(phases) > len(recipe.teacher_phases)  # the teacher then depends on all that came before
    return [key for key in plan.ranges if joint or key.startswith(("teacher.", *phases))]


def _applicable(plan: Tune, recipe: Recipe) -> Tune:
    """An inherited range must not bring back a loss, a view step or a phase that the recipe removed."""

    def has_parent(key: str) -> bool:
        node: Any = recipe.as_plain()
        for part in key.split(".")[:-1]:
            node = node.get(part) if isinstance(node, dict) else None
        return node is not None

    ranges = {key: span for key, span in plan.ranges.items() if has_parent(key)}
    if absent := [key for key in plan.ranges if key not in ranges]:
        log.warning("not tuned, since the recipe has no such part: %s", some(absent))
    if not ranges:
        raise RecipeError("tune.ranges: none of them applies to this recipe")
    return Tune(trials=plan.trials, ranges=ranges, sum_to_one=[key for key in plan.sum_to_one if key in ranges])


def _settings(plan: Tune, drawn: dict[str, Any]) -> dict[str, Any]:
    total = sum(drawn[key] for key in plan.sum_to_one)
    return drawn | {key: drawn[key] / total for key in plan.sum_to_one}


def _recipe_at(layers: list[Layer], plan: Tune, drawn: dict[str, Any]) -> Recipe:
    return resolve_recipe([*layers, override_layer(_settings(plan, drawn))])


def _suggest(trial: optuna.Trial, key: str, span: Range) -> Any:
    if span.choices:
        return trial.suggest_categorical(key, span.choices)
    assert span.low is not None and span.high is not None
    if span.integer:
        return trial.suggest_int(key, int(span.low), int(span.high), log=span.log)
    return trial.suggest_float(key, span.low, span.high, log=span.log)


def _open_study(folder: Path) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Opened by our own function: SQLAlchemy's releases disagree on how a path is written in a URL.
    opener = {"creator": lambda: sqlite3.connect(folder / STUDY, check_same_thread=False)}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=opener)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
    return optuna.create_study(
        storage=storage, study_name="distillkit", direction="maximize", pruner=pruner, load_if_exists=True
    )


class Pruning(Callback):
    """Scores the last phase after each third, and stops a trial that is below the median."""

    def __init__(self, trial: optuna.Trial, phases: list[str]) -> None:
        self.trial, self.phases = trial, phases

    def after_step(self, loop: PhaseLoop) -> None:
        if loop.name not in self.phases or loop.is_finished or not loop.ends_part(LOOKS):
            return
        look, trial = loop.step * LOOKS // loop.steps, self.trial
        if look not in trial.study.trials[trial.number].intermediate_values:  # a resumed trial may have told it
            trial.report(loop.score("test") or 0, look)  # a trial's test images are the validation images
            if trial.should_prune():
                raise optuna.TrialPruned


def _run_trial(
    study: optuna.Study, layers: list[Layer], plan: Tune, seed: int, folder: Path, set_up: Callable[[Recipe], Setup]
) -> None:
    # Seeded by the trial's number, so that a resumed study does not draw its first trials again.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=seed_from(seed, len(study.trials)) % 2**32)
    unfinished = study.get_trials(False, (TrialState.RUNNING,))
    trial = optuna.Trial(study, unfinished[0]._trial_id) if unfinished else study.ask()
    drawn = {key: _suggest(trial, key, span) for key, span in plan.ranges.items()}
    run = folder / TRIALS / str(trial.number)
    try:
        setup = set_up(_recipe_at([*layers, ON_VALIDATION], plan, drawn))
        metrics = run_setup(setup, run, share_teacher=True, watchers=[Pruning(trial, list(setup.recipe.phases)[-1:])])
        score = judged_score(metrics)
        study.tell(trial, score)
        log.info("trial %d scored %.4f with %s", trial.number, score, _settings(plan, drawn))
    except optuna.TrialPruned:
        study.tell(trial, state=TrialState.PRUNED)
        log.info("trial %d was pruned", trial.number)
    except Interrupted:
        raise
    except DistillkitError as error:
        trial.set_user_attr("error", str(error))
        study.tell(trial, state=TrialState.FAIL)
        log.warning("trial %d failed: %s", trial.number, error)
    Ledger(run).remove([CHECKPOINT, *run_folder.MODEL_FILES])
