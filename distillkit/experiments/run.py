"""Train, evaluate and report one recipe."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from distillkit.console import log, silenced
from distillkit.errors import DistillkitError
from distillkit.experiments import folder as run_folder
from distillkit.experiments.evaluate import load_networks
from distillkit.experiments.folder import MARKER, METRICS, MODEL_FILES, MODELS, REPORT
from distillkit.experiments.scoring import Scoring
from distillkit.experiments.setup import Setup, load_recipe, open_data
from distillkit.files import PathLike
from distillkit.ledger import Ledger, claim_folder
from distillkit.models.encoder import Encoder
from distillkit.models.saved import model_files
from distillkit.recipe.layers import RecipeLike, recipe_name
from distillkit.recipe.plugins import Trusted
from distillkit.recipe.schema import Recipe
from distillkit.recipe.text import to_yaml
from distillkit.report.runs import read_log, run_report
from distillkit.results import Choice, Metrics
from distillkit.training.callbacks.base import Callback
from distillkit.training.checkpoint import CHECKPOINT, is_intact
from distillkit.training.rehearsal import rehearse, repays_rehearsal
from distillkit.training.trackers import Trackers
from distillkit.training.trainer import LOG, Trainer


def run(
    recipe: RecipeLike,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> Metrics:
    """Train, evaluate and report. The same call resumes an unfinished run, and returns a finished one.

    Args:
        recipe: A YAML file, a shipped name, or a dict. A dict may hold plugins as classes, and a torch `Dataset`.
        out: The run folder; by default runs/ and the recipe's name.
        overrides: Values by dotted key, as in `{"data.root": "photos"}`.
        overwrite: Whether a different run in that folder is discarded.
        trust_code: The files, modules or classes that a saved model in the recipe may run.

    Returns:
        What metrics.json holds.
    """
    resolved = load_recipe(recipe, overrides)
    folder = Path(out or Path("runs", recipe_name(recipe).replace("/", "-")))
    if (unreadable := own_list(resolved, folder, folder)) is not None:
        setup = Setup(resolved, trust_code, once_unreadable=unreadable)
        if run_folder.holds(folder, setup.identity()):
            return run_setup(setup, folder, overwrite)
    return run_setup(Setup(resolved, trust_code), folder, overwrite)


def own_list(recipe: Recipe, folder: Path, run: Path, marker: str = MARKER) -> dict[str, str] | None:
    """Format 1 could list and read fewer kinds of file, and its work goes on with those that it had.

    Gives `once_unreadable` if the marker in `folder` is of that format and for these images; `run` knows the files.
    """
    with suppress(DistillkitError), silenced():
        if run_folder.is_format_1(folder, marker):
            unreadable = run_folder.once_unreadable(run, recipe.data) or {}
            splits = open_data(recipe, once_unreadable=unreadable).splits
            return unreadable if run_folder.has_images(folder, splits, marker) else None
    return None


def run_setup(
    setup: Setup,
    folder: Path,
    overwrite: bool = False,
    share_teacher: bool = False,
    watchers: Sequence[Callback] = (),
    rescore: bool = False,
    choice: Choice | None = None,
) -> Metrics:
    """`rescore` brings a finished run's scores up to this release's rules. A pick's `choice` heads the report."""
    recipe, data, models, world = setup.recipe, setup.data, setup.models, setup.data.compute.world
    _refuse_own_start(recipe, folder)
    ledger = Ledger(folder)  # only the main process writes, and it takes the one that it claims
    with ExitStack() as stack, setup.running_plugins():

        def claim() -> tuple[Metrics | None, bool]:
            nonlocal ledger
            ledger = stack.enter_context(claim_folder(folder, MARKER, overwrite, run_folder.recognise_run))
            return _prepare(ledger, setup, overwrite), (folder / CHECKPOINT).exists()

        finished, resumes = world.on_main_process(claim)
        if finished and finished.get("scoring") != data.task.scoring:
            if rescore:
                networks = load_networks(folder, models.trusted, data.compute.device)
                return _score_and_report(Scoring(networks, recipe, data), finished["phases"], ledger)
            log.warning("an earlier release scored %s; `distillkit evaluate` scores it by today's rules", folder)
        trackers = stack.enter_context(Trackers(ledger))
        start_trackers = partial(trackers.start, recipe.runtime.log_to, recipe.as_plain(), only_new=bool(finished))
        if finished:
            log.info("%s is finished already", folder)
            world.on_main_process(start_trackers)
            trackers.catch_up(read_log(folder / LOG))
            trackers.write_scores(finished["retrieval"])
            return finished
        if not resumes and repays_rehearsal(recipe, len(data.splits.train)):
            rehearse(models)
        world.on_main_process(start_trackers)
        phases = Trainer(models, ledger, trackers, watchers).train(setup.teacher_key() if share_teacher else None)
        models.finish()
        world.on_main_process(partial(_save_networks, models.started, ledger))
        metrics = _score_and_report(Scoring(models.started, recipe, data), phases, ledger, choice)
        trackers.write_scores(metrics["retrieval"])
        log.info("the models, %s and %s are in %s", METRICS, REPORT, folder)
        return metrics


def _refuse_own_start(recipe: Recipe, folder: Path) -> None:
    outputs = [(folder / name).resolve() for name in (*MODELS, *MODEL_FILES, CHECKPOINT)]
    for network in filter(None, (recipe.teacher, recipe.student)):
        if network.weights and network.weights.resolve() in outputs:
            raise DistillkitError(
                f"the run would replace {network.weights}, which it starts from; choose another --out"
            )


def _prepare(ledger: Ledger, setup: Setup, overwrite: bool) -> Metrics | None:
    """Make the folder this run's, keeping what it can go on from. Returns the scores if the run is finished."""
    folder, recipe, identity = ledger.folder, setup.recipe, setup.identity()
    same, has_checkpoint = run_folder.is_same_run(ledger, identity, overwrite), (folder / CHECKPOINT).exists()
    metrics = run_folder.read_metrics(folder)
    faulty = [name for name in MODEL_FILES if ledger.is_changed(name)] if same and metrics else []
    if overwrite:
        faulty += [name for name in MODEL_FILES if name in ledger and not (folder / name).exists()]
    if same and metrics and not faulty:
        return metrics
    if same and (folder / METRICS).exists() and recipe.phases and not has_checkpoint and not overwrite:
        raise DistillkitError(
            f"{folder / (faulty[0] if faulty else METRICS)} is damaged, and there is no checkpoint to make it again. "
            "`distillkit evaluate` scores the saved models if they are whole, and --overwrite trains new ones"
        )
    roles = {*setup.models.initial, *(["untrained"] if recipe.student else [])}
    models = [name for name in MODEL_FILES if name.partition("/")[0] in roles]
    recipe_file = run_folder.recipe_name_in(ledger)
    ledger.refuse_foreign([METRICS, CHECKPOINT, LOG, REPORT, recipe_file, *models])
    if not same or (overwrite and has_checkpoint and not is_intact(folder / CHECKPOINT)):
        run_folder.discard_results(ledger)
        run_folder.write_identity(ledger, identity)
    ledger.remove([METRICS])  # it marks a finished run
    ledger.write(recipe_file, to_yaml(recipe.as_plain()))
    return None


def _save_networks(networks: dict[str, Encoder], ledger: Ledger) -> None:
    for role, encoder in networks.items():
        for name, content in model_files(encoder).items():
            ledger.write(f"{role}/{name}", content)


def _score_and_report(
    scoring: Scoring, phases: dict[str, Any], ledger: Ledger, choice: Choice | None = None
) -> Metrics:
    metrics = scoring.metrics()
    metrics["phases"] = phases
    panels, recipe = scoring.panels(), to_yaml(scoring.recipe.as_plain())

    def write() -> None:
        folder = ledger.folder
        ledger.write(REPORT, run_report(folder.resolve().name, metrics, read_log(folder / LOG), panels, recipe, choice))
        ledger.write_json(METRICS, metrics)  # last: it marks the run as finished

    scoring.data.compute.world.on_main_process(write)
    return metrics
