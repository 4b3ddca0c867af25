"""Sending a run's log and scores to experiment trackers, through their own clients."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Self

from distillkit.console import log
from distillkit.errors import DistillkitError, RecipeError, first_line
from distillkit.ledger import ANY_CONTENT, Ledger
from distillkit.recipe.text import to_yaml

RUN_IDS, EVENTS_FOLDER = "trackers.json", "tensorboard"
EVENTS = rf"{EVENTS_FOLDER}/events\.out\.tfevents\.[^/]+"


class Tracker(ABC):
    run_id: str | None = None  # the tracker's own name for the run, where it can go on with one

    @abstractmethod
    def write(self, group: str, values: Mapping[str, float], step: int) -> None: ...

    @abstractmethod
    def close(self, failed: bool) -> None: ...


class TensorBoard(Tracker):
    """It starts again on a resume, so that its curves are exactly the log's."""

    def __init__(self, ledger: Ledger, recipe: dict[str, Any], run_id: str | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        ledger.remove(ledger.names(EVENTS))
        ledger.refuse_foreign([f"{EVENTS_FOLDER}/events"])
        folder = ledger.folder / EVENTS_FOLDER
        others = set(folder.glob("events.*"))
        self._writer = SummaryWriter(str(folder.absolute()), flush_secs=10)
        ledger.record({f"{EVENTS_FOLDER}/{path.name}": ANY_CONTENT for path in set(folder.glob("events.*")) - others})
        # Indented, it is shown as text and not read as Markdown.
        self._writer.add_text("recipe", "".join(f"    {line}\n" for line in to_yaml(recipe).splitlines()))

    def write(self, group: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    """A run that the program has started, as a sweep does, is used and left open."""

    def __init__(self, ledger: Ledger, recipe: dict[str, Any], run_id: str | None) -> None:
        import wandb

        self._is_ours, self._groups = wandb.run is None, set[str]()
        self._run = wandb.run or wandb.init(
            project=os.environ.get("WANDB_PROJECT", "distillkit"),
            name=os.environ.get("WANDB_NAME", str(ledger.folder)),
            id=run_id,
            resume="allow" if run_id else None,
            config=recipe,
        )
        self.run_id = self._run.id

    def write(self, group: str, values: Mapping[str, float], step: int) -> None:
        if group not in self._groups:  # its own step may never go back, and each phase's starts again
            self._groups.add(group)
            self._run.define_metric(f"{group}/*", step_metric=f"{group}/step")
        self._run.log({f"{group}/{name}": value for name, value in {**values, "step": step}.items()})

    def close(self, failed: bool) -> None:
        if self._is_ours:
            self._run.finish(int(failed))


class MLflow(Tracker):
    """Within a run that the program has started, it is a child run."""

    def __init__(self, ledger: Ledger, recipe: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        self._mlflow, start = mlflow, partial(mlflow.start_run, nested=mlflow.active_run() is not None)
        if run_id:
            with suppress(mlflow.MlflowException):  # it was deleted, or lies in another store
                self.run_id = start(run_id).info.run_id
        if not self.run_id:
            self.run_id = start(run_name=str(ledger.folder)).info.run_id
            mlflow.log_params({_mlflow_name(key): value for key, value in _flattened(recipe)})

    def write(self, group: str, values: Mapping[str, float], step: int) -> None:
        self._mlflow.log_metrics({_mlflow_name(f"{group}/{name}"): value for name, value in values.items()}, step)

    def close(self, failed: bool) -> None:
        self._mlflow.end_run("FAILED" if failed else "FINISHED")


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[-250:]


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from (
            _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [(prefix + key, value)]
        )


TRACKERS: dict[str, Callable[[Ledger, dict[str, Any], str | None], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
}


def check_installed(names: Sequence[str]) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        raise RecipeError(f"runtime.log_to: it needs an extra: pip install '.[{','.join(missing)}]' in the checkout")


class Trackers:
    """Those that a run logs to. One that cannot start stops the run; one that fails later is dropped."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._open: dict[str, Tracker] = {}
        self._sent: dict[str, int | None] = {}  # lines of the log; None where it has all that a checkpoint holds

    def start(self, names: Sequence[str], recipe: dict[str, Any], only_new: bool = False) -> None:
        ledger = self._ledger
        ledger.refuse_foreign([RUN_IDS] if names else [])
        ids = json.loads((ledger.folder / RUN_IDS).read_bytes()) if ledger.is_ours(RUN_IDS) else {}
        for name in dict.fromkeys(name for name in names if not (only_new and name in ids)):
            try:
                self._open[name] = tracker = TRACKERS[name](ledger, recipe, ids.get(name))
            except Exception as error:  # each client has its own types, for a login or a server that is missing
                raise DistillkitError(f"cannot log to {name}: {first_line(error)}") from error
            self._sent[name] = None if tracker.run_id and tracker.run_id == ids.get(name) else 0
            ledger.write_json(RUN_IDS, ids := ids | {name: tracker.run_id})

    def catch_up(self, lines: Sequence[Mapping[str, Any]]) -> None:
        for name, sent in self._sent.items():
            for line in lines[len(lines) if sent is None else sent :]:
                values = {key: value for key, value in line.items() if key not in ("phase", "step", "resumed_at")}
                self._write(name, str(line["phase"]), values, line["step"])
            self._sent[name] = len(lines)

    def write_scores(self, retrieval: Mapping[str, Any]) -> None:
        for name in self._sent:
            self._write(name, "retrieval", dict(_flattened(retrieval)), 0)

    def _write(self, name: str, group: str, values: Mapping[str, float], step: int) -> None:
        try:
            if values and name in self._open:
                self._open[name].write(group, values, step)
        except Exception as error:
            log.warning("going on without %s: %s", name, first_line(error))
            with suppress(Exception):
                self._open.pop(name).close(failed=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.close(failed=error is not None)
            except Exception as fault:
                log.warning("%s may lack the end of this run: %s", name, first_line(fault))
