"""Taking a run through its phases, with its log, its checkpoints and resuming."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from distillkit.console import log, progress
from distillkit.errors import DistillkitError, Interrupted
from distillkit.ledger import Ledger
from distillkit.recipe.schema import Options, Recipe
from distillkit.training.callbacks.base import Callback
from distillkit.training.callbacks.logging import Logging
from distillkit.training.callbacks.registry import CALLBACKS
from distillkit.training.checkpoint import CHECKPOINT, RunState, deferred_signals
from distillkit.training.loop import PhaseLoop
from distillkit.training.objective import Objective
from distillkit.training.run_models import RunModels
from distillkit.training.trackers import Trackers

LOG = "log.jsonl"


def callback_entries(recipe: Recipe, name: str) -> dict[str, Options]:
    """With the three that have keys of their own. The first phase that aligns the student chooses its zoom."""
    phase, entries = recipe.phases[name], dict[str, Options]()
    if phase.validations:
        entries["keep_best"] = {"validations": phase.validations, "by": phase.validate_by}
    if phase.lr == "auto":
        entries["lr_trial"] = {}
    if recipe.student and recipe.student.zoom == "auto":
        aligning = (known for known, other in recipe.phases.items() if Objective(other.losses, known).aligns)
        if name == next(aligning, None):
            entries["zoom_trial"] = {}
    return entries | phase.callbacks


class Trainer:
    """`watchers` are further callbacks, for every phase. They have no state."""

    def __init__(self, models: RunModels, ledger: Ledger, trackers: Trackers, watchers: Sequence[Callback]) -> None:
        self.models, self.recipe, self.data, self.compute = models, models.recipe, models.data, models.data.compute
        self.ledger, self.trackers, self.watchers, self.world = ledger, trackers, watchers, self.compute.world
        self.state = RunState(models.started, unreadable=self.data.splits.unreadable)
        self._signals: list[str] = []
        self._saved_at = perf_counter()

    def train(self, teacher_key: str | None = None) -> dict[str, Any]:
        """Returns each phase's statistics. With `teacher_key`, the leading teacher phases are shared in the cache."""
        if (checkpoint := self.ledger.folder / CHECKPOINT).exists():
            splits, unreadable = self.data.splits, self._load(checkpoint)
            listed = {item.key for item in splits.items}  # the data may have moved since
            splits.unreadable |= {key: reason for key, reason in unreadable.items() if key in listed}
            self._note_resume()
        self._rewrite_log()
        if teacher_key and "student" not in self.models.started:
            self._share_teacher(teacher_key)
        for name in self.recipe.phases:
            self._train_phase(name)
        return self.state.phases

    def _load(self, source: Path | io.BytesIO) -> dict[str, str]:
        """Returns the images that were unreadable when it was written."""
        zoomed = bool(self.recipe.student and self.recipe.student.zoom)
        self.state = RunState.load(source, self.compute.device, self.models.trusted, zoomed)
        self.models.started = self.state.networks
        stored, self.state.unreadable = self.state.unreadable, self.data.splits.unreadable
        return stored

    def _note_resume(self) -> None:
        phase = next((name for name in self.recipe.phases if name not in self.state.phases), None)
        step = self.state.current["loop"]["step"] if self.state.current else 0
        if phase is None and self.state.phases:  # only the evaluation is left
            phase = list(self.state.phases)[-1]
            step = self.state.phases[phase]["steps"]
        log.info("resuming the phase %s at step %d", phase, step)
        self.state.log.append({"phase": phase, "step": step, "resumed_at": step})

    def _share_teacher(self, key: str) -> None:
        def train() -> np.ndarray:
            for name in self.recipe.teacher_phases:
                self._train_phase(name)
            self.state.write(file := io.BytesIO())
            return np.frombuffer(file.getbuffer(), np.uint8)

        with self.compute.cache.lock(key):
            stored, saved_seconds = self.compute.cache.fetch(key, train)
        if saved_seconds:
            self._load(io.BytesIO(stored.data))
            for phase in self.state.phases.values():
                phase.update(seconds=0.0, cached_seconds=phase["seconds"] + phase["cached_seconds"])
            self._rewrite_log()

    def _train_phase(self, name: str) -> None:
        state, phase, compute = self.state, self.recipe.phases[name], self.compute
        if name in state.phases:
            return
        earlier = state.current["clock"] if state.current else {"seconds": 0.0, "cached_seconds": 0.0}
        started, cached = perf_counter() - earlier["seconds"], compute.cached_seconds - earlier["cached_seconds"]

        def clock() -> dict[str, float]:
            return {"seconds": perf_counter() - started, "cached_seconds": compute.cached_seconds - cached}

        aligns, saved = Objective(phase.losses, name).aligns, state.current["loop"] if state.current else None
        self.models.start(phase.learn, aligns)
        frozen = self.models.frozen_fingerprints(phase.learn) if phase.callbacks else None
        callbacks = CALLBACKS.build_all(callback_entries(self.recipe, name), f"phases.{name}.callbacks")
        loop = PhaseLoop(name, phase, self.models.started, self.data, self.recipe.seed, callbacks, saved, started)
        log.info("phase %s: %d steps of %d images x %d views", name, loop.steps, phase.batch, phase.views.count)
        with deferred_signals() as self._signals, progress(name, loop.steps, loop.step, stays=True) as advance:
            for _ in loop.run([Logging(self._log, advance), *self.watchers]):
                if loop.step == 1:
                    self._check_frozen(frozen, loop)
                due = perf_counter() - self._saved_at >= compute.runtime.checkpoint_seconds
                ranks = self.world.all_gather_object((loop.is_finished, due or bool(self._signals)))
                if any(finished for finished, _ in ranks):  # a callback may have stopped one rank only
                    loop.stop()
                elif any(saves for _, saves in ranks):
                    self._check_frozen(frozen, loop)
                    state.current = {"loop": loop.state(), "clock": clock()}
                    self._checkpoint()
            self._check_frozen(frozen, loop)
            counts = {"steps": loop.step, "views": loop.views} | self.models.end_phase(phase.learn, aligns)
            state.current, state.phases[name] = None, loop.statistics | counts | clock()
            self._checkpoint()

    def _check_frozen(self, before: dict[str, str] | None, loop: PhaseLoop) -> None:
        """Training uses a copy of a frozen teacher and its stored outputs, so a change would reach only the scores."""
        if before and before != self.models.frozen_fingerprints(loop.learners):
            raise DistillkitError(
                f"a callback changed a network that the phase {loop.name} does not train, which is not supported"
            )

    def _checkpoint(self) -> None:
        self.world.on_main_process(lambda: self.state.save(self.ledger))
        self._saved_at = perf_counter()
        if received := [name for names in self.world.all_gather_object(self._signals) for name in names]:
            raise Interrupted(f"stopped by {received[0]} after writing a checkpoint; the same command resumes")

    def _log(self, line: dict[str, Any]) -> None:
        self.state.log.append(line)
        if self.world.is_main_process:
            self.ledger.append(LOG, json.dumps(line) + "\n")
            self.trackers.catch_up(self.state.log)

    def _rewrite_log(self) -> None:
        """Drops the lines of steps that were lost after the checkpoint."""
        text = "".join(json.dumps(line) + "\n" for line in self.state.log)
        self.world.on_main_process(lambda: self.ledger.write(LOG, text))
        self.trackers.catch_up(self.state.log)
