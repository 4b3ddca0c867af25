"""The frozen teacher's outputs, computed the fastest way that is faithful, and kept for reuse."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from time import perf_counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distillkit.console import log
from distillkit.errors import first_line
from distillkit.evaluation.cost import gflops
from distillkit.evaluation.embedder import model_key
from distillkit.files import digest
from distillkit.models.device import has_vnni
from distillkit.models.encoder import Encoder, Output
from distillkit.models.torch_model import frozen_copy, inference_batch
from distillkit.models.user_module import AdaptedModule
from distillkit.training.batches import Batch, Batches

MIN_INT8_COSINE = 0.995
INT8_REPAYS_GFLOPS = {False: 3_000, True: 8_000}  # quantising takes seconds; a bf16 teacher leaves less to gain
SAMPLE_IMAGES, SAMPLE_VIEWS = 32, 2
MIN_RENDERED_IMAGES = 4  # each rendering also renders the partner of its last image


def cut_up(rows: range, most: int) -> list[range]:
    """Parts of nearly equal size, so that kernels tuned for one shape serve all."""
    count = -(-len(rows) // most)
    return [rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count)]


class FrozenTeacher:
    def __init__(self, teacher: Encoder, batches: Batches) -> None:
        self.exact, self.batches = teacher, batches
        self.compute = compute = batches.compute
        self._writer = ThreadPoolExecutor(1)
        self.at_once = inference_batch(teacher)
        views = batches.distinct * batches.sampler.batch * batches.plan.count
        # Outputs that this run reads once are kept for other runs only if they would not flush the cache.
        self.keeps = batches.distinct < batches.steps or views * teacher.spec.dim * 4 < compute.cache.capacity / 4
        if views * teacher.spec.dim * 4 > 0.9 * compute.cache.capacity and self.keeps:
            log.warning("the teacher's outputs do not fit in the cache and will be recomputed; raise runtime.cache_gb")
        wish = compute.runtime.teacher_precision
        worthwhile = wish == "int8" or (wish == "auto" and views * gflops(teacher) > INT8_REPAYS_GFLOPS[compute.bf16])
        self.tries_int8 = worthwhile and compute.device.type == "cpu"
        self.precision = "bf16" if compute.bf16 else "fp32"
        # Whether int8 passes its check follows from these, so a run that only hits the cache never quantises.
        calibration = (batches.seed, batches.plan.key, batches.data.splits.fingerprints["train"], has_vnni())
        self.key = digest("targets", model_key(teacher), self.precision, self.tries_int8 and calibration)

    @cached_property
    def _folded(self) -> Encoder:
        folded = frozen_copy(self.exact)
        if self.compute.bf16 and not isinstance(folded.backbone, AdaptedModule):  # cast once, not in every call
            for module in folded.backbone.modules():
                if type(module) in (torch.nn.Conv2d, torch.nn.Linear):
                    module.bfloat16()
        return folded

    @torch.no_grad()
    def with_stages(self, images: Tensor, stages: bool = True) -> Output:
        with self.compute.autocast():
            return self._folded(images, stages)

    def targets(self, batch: Batch) -> Output:
        """For this process's rows, (rows, views, dim)."""
        key, cache = digest(self.key, batch.key("teacher")), self.compute.cache
        if self.keeps and (found := cache.read(key)):
            self.compute.cached_seconds += found[1] * batch.first_use
            raw = torch.from_numpy(found[0]).to(self.compute.device, non_blocking=True)
        else:
            started = perf_counter()
            raw = self._embed(batch)

            def keep() -> None:
                cache.write(key, raw.cpu().numpy(), perf_counter() - started)

            if self.keeps and raw.is_cuda:
                self._writer.submit(keep)  # the copy waits for the GPU, which the step must not
            elif self.keeps:
                keep()
        return self.exact.finish(raw.unflatten(0, (len(batch.rows), -1)))

    def _embed(self, batch: Batch) -> Tensor:
        parts = cut_up(batch.rows, max(MIN_RENDERED_IMAGES, self.at_once // batch.plan.count))
        rendered = (batch.render("teacher", rows, self.exact.spec.preprocessing) for rows in parts)
        return torch.cat([self._forward(images) for views in rendered for images in views.split(self.at_once)])

    @cached_property
    def _forward(self) -> Callable[[Tensor], Tensor]:
        return (self.tries_int8 and self._quantised()) or (lambda images: self.with_stages(images, False).raw)

    def _quantised(self) -> Callable[[Tensor], Tensor] | None:
        from distillkit.models.onnx_export import trace
        from distillkit.models.onnx_model import INPUT, open_session, run_each
        from distillkit.models.quantisation import is_dynamic, to_int8

        sample = self.batches.sample(SAMPLE_IMAGES, SAMPLE_VIEWS, self.exact.spec.preprocessing)
        calibration, check = sample.chunk(2)
        try:
            graph = trace(self.exact, lambda teacher, images: teacher(images).raw, check[:2].contiguous())
            int8 = to_int8(graph, np.ascontiguousarray(calibration), reduce_range=not has_vnni())
            session = open_session(int8, torch.get_num_threads())
        except Exception as error:  # a speed-up must not stop a run that can do without it
            log.info("the teacher runs in %s, since it cannot be quantised: %s", self.precision, first_line(error))
            return None

        one_by_one = is_dynamic(graph)

        def forward(images: Tensor) -> Tensor:
            pixels = np.ascontiguousarray(images)
            return torch.from_numpy(run_each(session, pixels) if one_by_one else session.run(None, {INPUT: pixels})[0])

        with torch.no_grad():
            cosines = [
                F.cosine_similarity(forward(views), self.exact(views).raw) for views in check.split(self.at_once)
            ]
        cosine = float(torch.cat(cosines).mean())
        if cosine >= MIN_INT8_COSINE:
            self.precision = "int8"
        log.info("training targets come from the teacher in %s (int8 has cosine %.4f to fp32)", self.precision, cosine)
        return forward if self.precision == "int8" else None
