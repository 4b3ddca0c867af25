"""Exact retrieval metrics at the sizes of the published test sets."""

import numpy as np

from benchmarks.harness import Settings, isolated, timed
from distillkit import retrieval_metrics
from distillkit.report.tables import Table


def clustered(count: int, classes: int, spread: float, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors around class centres, with a falling spectrum as real embeddings have, and their labels."""
    spectrum = (np.arange(1, 513) ** -0.3).astype(np.float32)
    centres, rng = np.random.default_rng(0).standard_normal((classes, 512), np.float32), np.random.default_rng(seed + 1)
    labels, vectors = rng.integers(classes, size=count), rng.standard_normal((count, 512), np.float32)
    for start in range(0, count, 50_000):
        part = vectors[start : start + 50_000]
        part[:] = (spread * part + centres[labels[start : start + 50_000]]) * spectrum
        part /= np.linalg.norm(part, axis=1, keepdims=True)
    return vectors, labels


def seconds(way: str, count: int, classes: int) -> float:
    vectors, labels = clustered(count, classes, spread=2)
    if way == "distillkit":
        return timed(retrieval_metrics, vectors, labels)
    if way == "the bare matrix product":
        block = np.empty((1024, count), np.float32)
        parts = np.split(vectors, range(1024, count, 1024))
        return timed(lambda: [np.matmul(part, vectors.T, out=block[: len(part)]) for part in parts])
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

    calculator = AccuracyCalculator(("mean_average_precision", "mean_average_precision_at_r", "precision_at_1"))
    return timed(calculator.get_accuracy, vectors, labels)


def measure(_: Settings) -> Table:
    rows = []
    for count, classes, baseline in (
        (60_502, 11_316, "the bare matrix product"),
        (5924, 100, "pytorch-metric-learning"),
    ):
        results = {way: isolated(seconds, way, count, classes) for way in (baseline, "distillkit")}
        rows += [
            [f"{count:,} x 512, {classes:,} classes", way, f"{s:.2f}", f"{s / results[baseline][0]:.2f}x", peak]
            for way, (s, peak) in results.items()
        ]
    return Table(["embeddings", "with", "seconds", "time against the first", "peak GB"], rows)
