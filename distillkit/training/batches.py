"""A phase's batches: which images and views each step gets, decoded ahead of the step."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from distillkit.data.items import Item
from distillkit.data.sampling import ClassSampler, ImageSampler
from distillkit.errors import UnreadableImage
from distillkit.files import digest, seed_from
from distillkit.models.encoder import Encoder
from distillkit.models.spec import Preprocessing
from distillkit.recipe.schema import Phase, ViewSettings
from distillkit.tasks.run_data import RunData
from distillkit.tasks.splits import Splits
from distillkit.threads import map_ahead
from distillkit.views.plan import Draws, ViewPlan
from distillkit.views.render import load_source, render, rows_needed

DECODED_BYTES = 2**30  # a batch's other images are decoded again when their micro-batch comes up
BATCHES_AHEAD = 2


@dataclass
class Batch:
    """The whole batch's plain data, and the pixels of this process's `rows`."""

    ids: np.ndarray
    items: list[Item]
    labels: np.ndarray | None
    draws: dict[str, Draws]  # for the teacher and the student: one and the same, if coupled
    rows: range
    plan: ViewPlan
    source_size: int
    decode: Callable[[Item], Tensor]
    device: torch.device
    first_use: bool
    sources: dict[int, Tensor] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def render(self, role: str, rows: range, preprocessing: Preprocessing) -> Tensor:
        """(rows * views, 3, size, size)."""
        missing = [row for row in rows_needed(self.plan, rows, len(self.ids)) if row not in self.sources]
        decoded = map_ahead(lambda row: self.decode(self.items[row]).to(self.device), missing)
        sources = self.sources | dict(zip(missing, decoded)) if missing else self.sources
        return render(self.plan, self.draws[role], sources, rows, len(self.ids), preprocessing).flatten(0, 1)

    def key(self, role: str) -> str:
        """Names the content of this process's views: files, partners, steps and drawn parameters."""
        needed = rows_needed(self.plan, self.rows, len(self.ids))
        drawn = (values[needed].tobytes() for params in self.draws[role].values() for values in params.values())
        files = [self.items[row].digest for row in needed]
        return digest(files, len(self.rows), self.source_size, self.plan.key, self.plan.count, *drawn)


def step_count(phase: Phase, images: int) -> int:
    return phase.steps or (phase.epochs or 1) * max(1, min(images, phase.epoch_images or images) // phase.batch)


def choose_sampler(phase: Phase, splits: Splits, needs_labels: bool, seed: int) -> ClassSampler | ImageSampler:
    per_class = phase.per_class or (splits.task.per_class if needs_labels else 1)
    if per_class > 1 and splits.labels is not None:
        return ClassSampler(splits.labels, phase.batch, per_class, phase.min_class_images, seed)
    return ImageSampler(len(splits.train), phase.batch, seed)


def plan_for(views: ViewSettings, networks: Iterable[Encoder]) -> ViewPlan:
    """Pixels are those of the network that sees the most detail."""
    rules = (network.spec.preprocessing for network in networks)
    return ViewPlan(views.steps, views.count, max(round(max(rule.shape) * rule.zoom) for rule in rules))


class Batches:
    def __init__(
        self, phase: Phase, plan: ViewPlan, data: RunData, seed: int, needs_labels: bool, source_size: int
    ) -> None:
        self.data, self.compute, self.seed, self.source_size = data, data.compute, seed, source_size
        self.plan, self.coupled = plan, phase.views.coupled
        self.sampler = choose_sampler(phase, data.splits, needs_labels, seed)
        self.steps = step_count(phase, len(data.splits.train))
        self.distinct = -(-self.steps // phase.reuse)
        self._lap_order = lru_cache(2)(
            lambda lap: np.random.default_rng(seed_from(seed, lap)).permutation(self.distinct)
        )
        self._stream = torch.cuda.Stream(self.compute.device) if self.compute.device.type == "cuda" else None

    def position(self, step: int) -> int:
        """Which distinct batch a step gets. Reuse goes through them again, in a new order each time."""
        lap, place = divmod(step, self.distinct)
        return int(self._lap_order(lap)[place]) if lap else place

    def from_step(self, first: int) -> Iterator[Batch | None]:
        """None stands for a batch with too few readable images to give each process one."""
        workers = 0 if self.compute.runtime.workers == 0 else 1
        steps = range(first, self.steps)
        for step, batch in zip(steps, map_ahead(self.load, steps, workers, BATCHES_AHEAD)):
            left_out: set[str] = set()
            while failed := self.data.embedder.leave_out(batch.failures if batch else {}):
                left_out |= failed
                batch = self.load(step, left_out)
            yield batch

    def load(self, step: int, left_out: Collection[str] = ()) -> Batch | None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)  # a new thread starts on the first GPU
        position, splits, world = self.position(step), self.data.splits, self.compute.world
        ids = np.array([image for image in self.sampler(position) if splits.train[image].key not in left_out])
        if len(ids) < world.size:
            return None
        items, rows = [splits.train[image] for image in ids], world.shard(len(ids))
        teacher = self.plan.draw(seed_from(self.seed, position), items)
        student = teacher if self.coupled else self.plan.draw(seed_from(self.seed, position, "student"), items)
        draws, labels = {"teacher": teacher, "student": student}, None if splits.labels is None else splits.labels[ids]
        first_use = step < self.distinct
        batch = Batch(
            ids, items, labels, draws, rows, self.plan, self.source_size, self._source, world.device, first_use
        )
        needed, room = rows_needed(self.plan, rows, len(ids)), DECODED_BYTES
        decoded = map_ahead(self._decode, [items[row] for row in needed], self.compute.runtime.workers)
        for row, source in zip(needed, decoded):
            if isinstance(source, UnreadableImage):
                batch.failures[items[row].key] = source.reason
            elif (room := room - source.nbytes) >= 0:
                batch.sources[row] = self._upload(source)
        if self._stream:
            self._stream.synchronize()  # on the loading thread, so training does not wait
        return batch

    def sample(
        self, images: int, views: int, preprocessing: Preprocessing, position: int = 0, plan: ViewPlan | None = None
    ) -> Tensor:
        """Views like the phase's, or the plan's, of images from all over the training set; the same on every rank."""
        train, plan = self.data.splits.train, (plan or self.plan).with_count(views)
        items = [train[image] for image in ImageSampler(len(train), images, self.seed)(position)]
        decoded = [(item, source) for item in items if isinstance(source := self._decode(item), Tensor)]
        drawn = plan.draw(self.seed + position, [item for item, _ in decoded])
        sources = dict(enumerate(source for _, source in decoded))
        return render(plan, drawn, sources, range(len(sources)), len(sources), preprocessing).flatten(0, 1)

    def _source(self, item: Item) -> Tensor:
        return load_source(item, self.source_size, self.data.embedder.decoder.load_reduced)

    def _decode(self, item: Item) -> Tensor | UnreadableImage:
        try:
            source = self._source(item)
        except UnreadableImage as error:
            return error
        return source.pin_memory() if self._stream else source

    def _upload(self, source: Tensor) -> Tensor:
        if self._stream:
            with torch.cuda.stream(self._stream):
                source = source.to(self.compute.device, non_blocking=True)
            source.record_stream(torch.cuda.default_stream(self.compute.device))
        return source
