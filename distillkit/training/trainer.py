"""Taking a run through its phases: starting the networks, logging, checkpoints and resuming."""

import io
import json
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import torch

from distillkit.console import log, progress
from distillkit.data.items import short_digests
from distillkit.errors import Interrupted
from distillkit.ledger import Ledger
from distillkit.models.encoder import Encoder
from distillkit.training.checkpoint import CHECKPOINT, RunState, deferred_signals
from distillkit.training.loop import PhaseLoop
from distillkit.training.objective import Objective
from distillkit.training.resources import Resources
from distillkit.training.starting import start_networks
from distillkit.training.zoom import ZoomTrial, zoom_of

LOG = "log.jsonl"
Watcher = Callable[[PhaseLoop], None]


class Trainer:
    def __init__(self, resources: Resources, fresh: dict[str, Encoder], ledger: Ledger, watch: Watcher | None) -> None:
        self.resources, self.recipe, self.world = resources, resources.recipe, resources.world
        self.fresh, self.ledger, self.watch = fresh, ledger, watch
        self.state = RunState()
        self._signals: list[str] = []
        self._saved_at = perf_counter()

    def train(self, teacher_key: str | None = None) -> RunState:
        """With `teacher_key`, the leading teacher-only phases are shared through the cache."""
        checkpoint = self.ledger.folder / CHECKPOINT
        if resumed := checkpoint.exists():
            self.state = RunState.load(checkpoint, self.resources.device, self.resources.trusted)
            dataset = self.resources.dataset
            listed = {item.path for item in dataset.items}  # the data may have moved since
            dataset.unreadable |= {path: reason for path, reason in self.state.unreadable.items() if path in listed}
        self.state.unreadable = self.resources.dataset.unreadable
        if resumed:
            self._note_resume()
        self._rewrite_log()
        if teacher_key and "student" not in self.state.networks:
            self._share_teacher(teacher_key)
        for name in self.recipe.phases:
            self._train_phase(name)
        start_networks(self.state.networks, self.fresh, self.resources, student=True, aligned=False)
        return self.state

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

        with self.resources.cache.lock(key):
            stored, saved_seconds = self.resources.cache.fetch(key, train)
        if saved_seconds:
            self.state = RunState.load(io.BytesIO(stored.data), self.resources.device, self.resources.trusted)
            self.state.unreadable = self.resources.dataset.unreadable
            for phase in self.state.phases.values():
                phase.update(seconds=0.0, cached_seconds=phase["seconds"] + phase["cached_seconds"])
            self._rewrite_log()

    def _train_phase(self, name: str) -> None:
        state, phase, embedder = self.state, self.recipe.phases[name], self.resources.embedder
        if name in state.phases:
            return
        earlier = state.current["clock"] if state.current else {"seconds": 0.0, "cached_seconds": 0.0}
        started, saved_before = perf_counter() - earlier["seconds"], embedder.saved_seconds - earlier["cached_seconds"]

        def clock() -> dict[str, float]:
            return {"seconds": perf_counter() - started, "cached_seconds": embedder.saved_seconds - saved_before}

        aligns = Objective(phase.losses, name).aligns
        start_networks(state.networks, self.fresh, self.resources, "student" in phase.learn, aligns)
        loop = PhaseLoop(name, state.networks, self.resources, state.current["loop"] if state.current else None)
        log.info("phase %s: %d steps of %d images x %d views", name, loop.steps, phase.batch, phase.views.count)
        with deferred_signals() as self._signals, progress(name, loop.steps, loop.step) as advance:
            note = ""
            for _ in loop.run(self._zoom_trial(loop)):
                if loop.step in (1, loop.steps) or loop.step % self.resources.runtime.log_every == 0:
                    terms, seconds = loop.read_terms(), clock()["seconds"]
                    self._log({"phase": name, "step": loop.step, **terms, "seconds": round(seconds, 3)})
                    note = f"loss {terms.get('loss', 0):.4g}, {loop.views / seconds:.0f} views/s"
                advance(1, note)
                if self.watch:
                    self.watch(loop)
                due = perf_counter() - self._saved_at >= self.resources.runtime.checkpoint_seconds
                if any(self.world.all_gather_object(due or bool(self._signals))) and loop.step < loop.steps:
                    loop.read_terms()
                    state.current = {"loop": loop.state(), "clock": clock()}
                    self._checkpoint()
            state.current, state.phases[name] = None, self._conclude(loop) | clock()
            self._checkpoint()

    def _zoom_trial(self, loop: PhaseLoop) -> Callable[[int], None] | None:
        """For the first phase that aligns the student."""
        wanted = self.recipe.student and self.recipe.student.zoom == "auto" and loop.objective.aligns
        if not wanted or any("zoom" in phase for phase in self.state.phases.values()):
            return None
        return ZoomTrial(loop.networks, loop.steps, self.resources).before_step

    def _conclude(self, loop: PhaseLoop) -> dict[str, Any]:
        """Training puts a network in a new space, unless a loss pulled it into the teacher's."""
        trained_on = torch.from_numpy(short_digests(self.resources.dataset.train))
        for network in loop.learners.values():
            network.enter_own_space()
            network.background = None
            network.trained_on = torch.cat([network.trained_on, trained_on]).unique()
        statistics: dict[str, Any] = {"steps": loop.steps, "views": loop.views}
        if loop.objective.aligns:
            loop.learners["student"].enter_space_of(loop.networks["teacher"])
            if self.recipe.student and self.recipe.student.zoom:
                statistics["zoom"] = round(zoom_of(loop.networks, self.recipe), 3)
        if loop.best:
            statistics |= {"kept_step": loop.best["step"], "validation": loop.best["score"]}
        return statistics

    def _checkpoint(self) -> None:
        self.world.on_main_process(lambda: self.state.save(self.ledger))
        self._saved_at = perf_counter()
        if received := [name for names in self.world.all_gather_object(self._signals) for name in names]:
            raise Interrupted(f"stopped by {received[0]} after writing a checkpoint; the same command resumes")

    def _log(self, line: dict[str, Any]) -> None:
        self.state.log.append(line)
        if self.world.is_main_process:
            self.ledger.append(LOG, json.dumps(line) + "\n")

    def _rewrite_log(self) -> None:
        """Drops the lines of steps that were lost after the checkpoint."""
        self.world.on_main_process(
            lambda: self.ledger.write(LOG, "".join(json.dumps(x) + "\n" for x in self.state.log))
        )
