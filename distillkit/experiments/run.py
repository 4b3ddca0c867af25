"""Train, evaluate and report one recipe."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from distillkit.console import log
from distillkit.errors import DistillkitError
from distillkit.experiments.folder import MARKER, METRICS, MODELS, RECIPE, REPORT, adopt
from distillkit.experiments.scoring import galleries_for, score_networks
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.files import PathLike, claim_folder, write_json, write_text
from distillkit.models.encoder import Encoder
from distillkit.models.saved import save_encoder
from distillkit.recipe.layers import recipe_name
from distillkit.recipe.text import to_yaml
from distillkit.report.runs import write_run_report
from distillkit.training.finishing import finish_student
from distillkit.training.resources import Resources
from distillkit.training.trainer import Trainer, Watcher
from distillkit.training.zoom import zoom_of


def default_folder(recipe: PathLike) -> Path:
    return Path("runs", recipe_name(recipe).replace("/", "-"))


def run(
    recipe: PathLike, out: PathLike | None = None, overrides: Mapping[str, Any] | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Returns what metrics.json holds. The same call resumes an unfinished run, and returns a finished one."""
    return run_setup(Setup.of(load_recipe(recipe, overrides)), Path(out or default_folder(recipe)), overwrite)


def run_setup(
    setup: Setup, folder: Path, overwrite: bool = False, share_teacher: bool = False, watch: Watcher | None = None
) -> dict[str, Any]:
    resources, recipe, team = setup.resources, setup.resources.recipe, setup.resources.team
    for network in filter(None, (recipe.teacher, recipe.student)):
        if network.weights and any(
            network.weights.resolve().is_relative_to(folder.resolve() / name) for name in MODELS
        ):
            raise DistillkitError(
                f"the run would replace {network.weights}, which it starts from; choose another --out"
            )
    resolved = to_yaml(recipe.as_plain())
    with ExitStack() as claims:

        def claim() -> dict[str, Any] | None:
            claims.enter_context(claim_folder(folder, MARKER, overwrite))
            adopt(folder, setup.identity(), overwrite)
            if (folder / METRICS).exists():
                return json.loads((folder / METRICS).read_bytes())
            write_text(folder / RECIPE, resolved)
            return None

        if finished := team.by_leader(claim):
            log.info("%s is finished already", folder)
            return finished
        state = Trainer(resources, setup.networks, folder, watch).train(setup.teacher_key() if share_teacher else None)
        _finish_networks(state.networks, resources)
        for role, encoder in state.networks.items():
            team.by_leader(partial(save_encoder, encoder, folder / role))
        metrics = score_networks(state.networks, resources) | {"phases": state.phases}
        page = folder.resolve().name, metrics, state.log, galleries_for(state.networks, resources), resolved
        team.by_leader(partial(write_run_report, folder / REPORT, *page))
        team.by_leader(partial(write_json, folder / METRICS, metrics))  # last: it marks the run as finished
        log.info("the models, %s and %s are in %s", METRICS, REPORT, folder)
        return metrics


def _finish_networks(networks: dict[str, Encoder], resources: Resources) -> None:
    student, teacher, settings = networks.get("student"), networks.get("teacher"), resources.recipe.student
    if not student or not settings:
        return
    finish_student(student, settings, zoom_of(networks, resources.recipe), resources)
    unproven = teacher and student.spec.space != teacher.spec.space
    if teacher and unproven and (resources.val or resources.test).lands_in_space(student, teacher):
        student.describe(space=teacher.spec.space)
