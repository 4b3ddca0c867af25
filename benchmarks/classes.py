"""The multi-head step's time against the number of classes."""

from dataclasses import replace
from itertools import cycle
from statistics import median
from time import perf_counter
from unittest.mock import patch

import numpy as np

from benchmarks.harness import Settings, isolated
from distillkit.evaluation.embedder import Embedder
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.report.tables import Table
from distillkit.training.loop import PhaseLoop


def step_seconds(settings: Settings, classes: int) -> float:
    """The photos stand in for that many originals, and random features for their one-off embedding."""
    overrides = {"data.root": settings.photos, "runtime.device": settings.device, "phases.joint.steps": 6}
    setup = Setup(load_recipe("copies/small", overrides))
    dataset, rng = setup.data.splits, np.random.default_rng(0)
    dataset.train = [replace(item, label=str(number)) for number, item in zip(range(classes), cycle(dataset.train))]
    with patch.object(Embedder, "__call__") as embed:
        embed.side_effect = lambda net, items, _: rng.random(
            (len(items), net.spec.dim + sum(net.stage_channels())), np.float32
        )
        loop = PhaseLoop("joint", setup.recipe.phases["joint"], setup.models.initial, setup.data)
    return median(np.diff([(loop.terms, perf_counter())[1] for _ in loop.run()]))


def measure(settings: Settings) -> Table:
    results = {classes: isolated(step_seconds, settings, classes) for classes in (1000, 100_000, 1_000_000)}
    rows = [
        [f"{n:,}", f"{seconds:.2f}", f"{seconds / results[1000][0]:.2f}x", peak]
        for n, (seconds, peak) in results.items()
    ]
    return Table(["classes", "s a step", "against 1,000", "peak GB"], rows)
