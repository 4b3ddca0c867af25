"""What a query may cost, and the sizes at which a network costs no more."""

import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from distillkit.errors import DistillkitError
from distillkit.evaluation.cost import gflops, latency_ms
from distillkit.experiments.export import TIMED_CALLS, int8_file
from distillkit.models.encoder import Encoder
from distillkit.models.onnx_export import to_onnx, with_checksum
from distillkit.models.onnx_model import OnnxModel
from distillkit.models.slimming import patch_of

UNITS = {"gflops": ("GFLOPs", 1), "gflop": ("GFLOPs", 1), "mflops": ("GFLOPs", 1e-3), "ms": ("ms", 1)}
SMALLEST, SIZE_STEP, USUAL_STRIDE, LARGE_MAP = 32, 16, 32, 4
FIRST_GFLOPS_PER_MS = 0.2  # only decides where a backbone is first timed
TIMING_MARGIN = 0.95  # timings vary, and training can make another layer sensitive to int8
Pixels = Callable[[Encoder], np.ndarray]  # training images, as this model takes them


class Budget:
    def __init__(self, text: str) -> None:
        parts = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", str(text).lower())
        if not parts or parts[2] not in UNITS or not float(parts[1]):
            raise DistillkitError(
                f"the budget must be a number above 0 and a unit, as in 1.2gflops or 3ms, not {text!r}"
            )
        self.unit, scale = UNITS[parts[2]]
        self.limit, self.is_time = float(parts[1]) * scale, self.unit == "ms"
        self._gflops_per_ms: dict[str, float] = {}  # by backbone
        self.export_seconds = 0.0  # of the last one

    def __str__(self) -> str:
        return f"{self.limit:g} {self.unit}"

    def sizes(self, student: Encoder, largest: int, pixels: Pixels) -> list[int]:
        """The largest that fits, and the next that a stride divides: a small map suffers from a cut-off row.

        Times are estimated here, from one export of each backbone. `confirm` measures them.
        """
        most = self.limit
        if self.is_time:
            if student.spec.backbone not in self._gflops_per_ms:
                student.resize(_largest_within(student, largest, most * FIRST_GFLOPS_PER_MS) or student.size)
                self._time(student, pixels)
            most *= TIMING_MARGIN * self._gflops_per_ms[student.spec.backbone]
        if not (size := _largest_within(student, largest, most)):
            raise DistillkitError(f"it exceeds {self} at every size")
        even = size - size % USUAL_STRIDE
        return [size] if patch_of(student) or even == size or even >= LARGE_MAP * USUAL_STRIDE else [size, even]

    def confirm(self, student: Encoder, pixels: Pixels, may_shrink: bool) -> float:
        """The time of its exported file, after the student has shrunk until that fits."""
        while (measured := self._time(student, pixels)) > TIMING_MARGIN * self.limit:
            most = gflops(student) * TIMING_MARGIN * self.limit / measured
            if not may_shrink or not (size := _largest_within(student, student.size - 1, most)):
                raise DistillkitError(f"its export takes {measured:.2g} ms at {student.size} px")
            student.resize(size)
        return measured

    def _time(self, student: Encoder, pixels: Pixels) -> float:
        started, graph = perf_counter(), to_onnx(student)
        with TemporaryDirectory() as folder:
            files = with_checksum(graph.SerializeToString()), int8_file(graph, pixels(student))[0]
            times = []
            for content in files:
                (path := Path(folder, "student.onnx")).write_bytes(content)
                times.append(latency_ms(OnnxModel(path), TIMED_CALLS))
        self._gflops_per_ms[student.spec.backbone] = gflops(student) / min(times)
        self.export_seconds = perf_counter() - started
        return min(times)


def _largest_within(student: Encoder, largest: int, most_gflops: float) -> int | None:
    step = patch_of(student) or SIZE_STEP
    area_cost = gflops(student) / student.size**2
    # Cost grows about with the area, so the search starts a little above where that would reach the limit.
    start = min(largest, round(1.3 * (most_gflops / area_cost) ** 0.5) + step)
    for size in range(start - start % step, SMALLEST - 1, -step):
        try:
            (resized := student.variant(student.spec)).resize(size)
        except DistillkitError:  # some networks take only certain sizes
            continue
        if gflops(resized) <= most_gflops:
            return size
    return None
