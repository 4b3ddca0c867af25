"""A phase's batches: which images and views each step gets, decoded ahead of the step."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distillkit.data.items import Dataset, Item
from distillkit.data.sampling import ClassSampler, ImageSampler
from distillkit.errors import UnreadableImage
from distillkit.files import digest, seed_from
from distillkit.models.spec import Preprocessing
from distillkit.recipe.schema import Phase
from distillkit.threads import map_ahead
from distillkit.training.resources import Resources
from distillkit.views.plan import Draws, ViewPlan
from distillkit.views.render import load_source, render, rows_needed

DEFAULT_PER_CLASS = 4
DECODED_BYTES = 2**30  # a batch's other images are decoded again when their piece comes up
BATCHES_AHEAD = 2


@dataclass
class Batch:
    """The whole batch's plain data, and the pixels of this process's `rows`."""

    ids: np.ndarray
    items: list[Item]
    views: dict[str, Draws]  # for the teacher and the student: one and the same, if coupled
    rows: range
    plan: ViewPlan
    source_size: int
    decode: Callable[[Item], Tensor]
    device: torch.device
    first_use: bool
    sources: dict[int, Tensor] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    zoom: float = 1  # the student's

    def render(self, role: str, rows: range, preprocessing: Preprocessing) -> Tensor:
        """(rows * views, 3, size, size)."""
        missing = [row for row in rows_needed(self.plan, rows, len(self.ids)) if row not in self.sources]
        decoded = map_ahead(lambda row: self.decode(self.items[row]).to(self.device), missing)
        sources = self.sources | dict(zip(missing, decoded)) if missing else self.sources
        zoom = self.zoom if role == "student" else 1
        return render(self.plan, self.views[role], sources, rows, len(self.ids), preprocessing, zoom).flatten(0, 1)

    def key(self, role: str) -> str:
        """Names the content of this process's views: files, partners, steps and drawn parameters."""
        needed = rows_needed(self.plan, self.rows, len(self.ids))
        drawn = (values[needed].tobytes() for params in self.views[role].values() for values in params.values())
        files = [self.items[row].digest for row in needed]
        return digest(files, len(self.rows), self.source_size, self.plan.settings, self.plan.count, *drawn)


def step_count(phase: Phase, images: int) -> int:
    return phase.steps or (phase.epochs or 1) * max(1, min(images, phase.epoch_images or images) // phase.batch)


def choose_sampler(phase: Phase, dataset: Dataset, needs_labels: bool, seed: int) -> ClassSampler | ImageSampler:
    per_class = phase.per_class or (DEFAULT_PER_CLASS if needs_labels and dataset.kind == "classes" else 1)
    if per_class > 1 and dataset.labels is not None:
        return ClassSampler(dataset.labels, phase.batch, per_class, phase.min_class_images, seed)
    return ImageSampler(len(dataset.train), phase.batch, seed)


class Batches:
    def __init__(self, phase: Phase, resources: Resources, seed: int, needs_labels: bool, source_size: int) -> None:
        self.resources, self.seed, self.source_size = resources, seed, source_size
        self.plan, self.coupled = ViewPlan(phase.views.steps, phase.views.count), phase.views.coupled
        self.sampler = choose_sampler(phase, resources.dataset, needs_labels, seed)
        self.steps = step_count(phase, len(resources.dataset.train))
        self.distinct = -(-self.steps // phase.reuse)
        self._lap_order = lru_cache(2)(
            lambda lap: np.random.default_rng(seed_from(seed, lap)).permutation(self.distinct)
        )
        self._stream = torch.cuda.Stream(resources.device) if resources.device.type == "cuda" else None

    def position(self, step: int) -> int:
        """Which distinct batch a step gets. Reuse goes through them again, in a new order each time."""
        lap, place = divmod(step, self.distinct)
        return int(self._lap_order(lap)[place]) if lap else place

    def from_step(self, first: int) -> Iterator[Batch | None]:
        """None stands for a batch with too few readable images to give each process one."""
        workers = 0 if self.resources.runtime.workers == 0 else 1
        steps = range(first, self.steps)
        for step, batch in zip(steps, map_ahead(self.load, steps, workers, BATCHES_AHEAD)):
            left_out: set[str] = set()
            while failed := self.resources.embedder.leave_out(batch.failures if batch else {}):
                left_out |= failed
                batch = self.load(step, left_out)
            yield batch

    def load(self, step: int, left_out: Collection[str] = ()) -> Batch | None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)  # a new thread starts on the first GPU
        position, train, world = self.position(step), self.resources.dataset.train, self.resources.world
        ids = np.array([image for image in self.sampler(position) if train[image].path not in left_out])
        if len(ids) < world.size:
            return None
        items, rows = [train[image] for image in ids], world.shard(len(ids))
        teacher = self.plan.draw(seed_from(self.seed, position), items)
        student = teacher if self.coupled else self.plan.draw(seed_from(self.seed, position, "student"), items)
        views = {"teacher": teacher, "student": student}
        first_use = step < self.distinct
        batch = Batch(ids, items, views, rows, self.plan, self.source_size, self._source, world.device, first_use)
        needed, room = rows_needed(self.plan, rows, len(ids)), DECODED_BYTES
        decoded = map_ahead(self._decode, [items[row] for row in needed], self.resources.runtime.workers)
        for row, source in zip(needed, decoded):
            if isinstance(source, UnreadableImage):
                batch.failures[items[row].path] = source.reason
            elif (room := room - source.nbytes) >= 0:
                batch.sources[row] = self._upload(source)
        if self._stream:
            self._stream.synchronize()  # on the loading thread, so training does not wait
        return batch

    def sample(
        self, images: int, views: int, preprocessing: Preprocessing, position: int = 0, zoom: float = 1
    ) -> Tensor:
        """Views like the phase's, of images from all over the training set; the same on every process."""
        train, plan = self.resources.dataset.train, ViewPlan(self.plan.settings, views)
        items = [train[image] for image in ImageSampler(len(train), images, self.seed)(position)]
        decoded = [(item, source) for item in items if isinstance(source := self._decode(item), Tensor)]
        drawn = plan.draw(self.seed + position, [item for item, _ in decoded])
        sources = dict(enumerate(source for _, source in decoded))
        return render(plan, drawn, sources, range(len(sources)), len(sources), preprocessing, zoom).flatten(0, 1)

    def _source(self, item: Item) -> Tensor:
        return load_source(item, self.source_size, self.resources.decoder.load_reduced)

    def _decode(self, item: Item) -> Tensor | UnreadableImage:
        try:
            source = self._source(item)
        except UnreadableImage as error:
            return error
        return source.pin_memory() if self._stream else source

    def _upload(self, source: Tensor) -> Tensor:
        if self._stream:
            with torch.cuda.stream(self._stream):
                source = source.to(self.resources.device, non_blocking=True)
            source.record_stream(torch.cuda.default_stream(self.resources.device))
        return source
