"""The gradient of a whole batch, computed in micro-batches that fit in memory, on any number of ranks.

Per-image losses use gradient accumulation. Losses that compare images use GradCache (Gao et al. 2021): a first pass
gathers every output, the losses give the outputs' gradients, and a second pass pushes these through each micro-batch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from distillkit.console import log
from distillkit.errors import DistillkitError, first_line
from distillkit.losses.base import Step
from distillkit.models.compute import Compute
from distillkit.models.encoder import Encoder, Output
from distillkit.training.batches import Batch
from distillkit.training.memory import plan_micro_batches
from distillkit.training.objective import Objective
from distillkit.training.targets import FrozenTeacher, cut_up

T = TypeVar("T")
Outputs = dict[str, Output]


class Gradients:
    def __init__(
        self,
        learners: dict[str, Encoder],
        teacher: FrozenTeacher | None,
        objective: Objective,
        compute: Compute,
        views: int,
        compiled: bool,
    ) -> None:
        self.learners, self.teacher, self.objective, self.compute = learners, teacher, objective, compute
        self.stages = objective.needs("stages")
        self.micro_batch, self.images_in_memory = plan_micro_batches(list(learners.values()), views, compute)
        self.calls: dict[str, Any] = {role: torch.compile(net) if compiled else net for role, net in learners.items()}
        modules = (*learners.values(), objective.modules)
        self.parameters: list[Tensor] = [
            parameter for module in modules for parameter in module.parameters() if parameter.requires_grad
        ]
        self._targets: Output | None = None
        self._graphs: dict[range, Outputs] = {}  # first-pass outputs that still have their graph

    def set_for(self, batch: Batch, index: int) -> tuple[dict[str, Tensor], Step | None]:
        """Set every parameter's `grad`. Returns the loss terms, and the detached batch if `after_step` wants it."""
        objective, whole, everything = self.objective, None, range(len(batch.ids))
        terms: dict[str, Tensor] = {}
        if self.teacher and not self.stages:
            teacher = self.teacher
            self._targets = self._retrying(lambda: teacher.targets(batch))
        self._reset({})
        if objective.whole_batch:
            whole = self._gather(self._retrying(lambda: self._first_pass(batch)), batch)
            whole |= {role: whole[role].apply(torch.Tensor.requires_grad_) for role in self.learners}
            total, terms = objective.evaluate(objective.whole_batch, self._step(whole, batch, everything, index))
            if total.requires_grad:
                total.backward()
            terms["loss"] = total.detach()
        # Every rank has all of these losses' own gradients, and the ranks' gradients are summed.
        earlier = {p: p.grad / self.compute.world.size for p in self.parameters if p.grad is not None}
        sums, parts = self._retrying(lambda: self._second_pass(batch, index, whole, earlier))
        self._all_reduce(sums)
        terms |= {name: terms.get(name, 0) + value for name, value in sums.items()}
        if not objective.stateful:
            return terms, None
        outputs = {role: output.apply(Tensor.detach) for role, output in (whole or self._gather(parts, batch)).items()}
        return terms, self._step(outputs, batch, everything, index)

    def _first_pass(self, batch: Batch) -> list[Outputs]:
        keep, parts = len(batch.rows) <= self.images_in_memory, []
        for rows in cut_up(batch.rows, self.micro_batch):
            with torch.set_grad_enabled(keep):
                outputs = self._forward(batch, rows)
            if keep:
                self._graphs[rows] = outputs
            parts.append(self._for_whole_batch(outputs))
        return parts

    def _second_pass(
        self, batch: Batch, index: int, whole: Outputs | None, earlier: dict[Tensor, Tensor]
    ) -> tuple[dict[str, Tensor], list[Outputs]]:
        self._reset(earlier)
        sums: dict[str, Tensor] = {}
        parts = []
        for rows in cut_up(batch.rows, self.micro_batch):
            outputs = self._graphs.pop(rows, None) or self._forward(batch, rows)
            roots: list[tuple[Tensor, Tensor | None]] = []
            if whole:  # each of this micro-batch's outputs, with its rows of the cached gradient
                roots += [
                    (tensor, leaf.grad[rows.start : rows.stop])
                    for role in self.learners
                    for tensor, leaf in zip(outputs[role].tensors, whole[role].tensors)
                    if leaf.grad is not None
                ]
            elif self.objective.stateful:
                parts.append(self._for_whole_batch(outputs))
            if self.objective.per_image:
                share = len(rows) / len(batch.ids)
                total, terms = self.objective.evaluate(
                    self.objective.per_image, self._step(outputs, batch, rows, index)
                )
                roots += [(total * share, None)] if total.requires_grad else []
                for name, term in (terms | {"loss": total.detach()}).items():
                    sums[name] = sums.get(name, 0) + term * share
            if roots:
                tensors, gradients = zip(*roots)
                torch.autograd.backward(tensors, gradients)
        return sums, parts

    def _forward(self, batch: Batch, rows: range) -> Outputs:
        rendered: dict[object, Tensor] = {}

        def images(role: str, network: Encoder) -> Tensor:
            preprocessing = network.spec.preprocessing
            alike = id(batch.draws[role]), preprocessing.size, *preprocessing.framing.values()
            if alike not in rendered:
                rendered[alike] = batch.render(role, rows, preprocessing)
            return rendered[alike]

        outputs = {}
        for role, network in self.learners.items():
            views = images(role, network)
            with self.compute.autocast():
                outputs[role] = self.calls[role](views, self.stages)
        if self.teacher and self.stages:
            outputs["teacher"] = self.teacher.with_stages(images("teacher", self.teacher.exact))
        outputs = {
            role: out.apply(lambda tensor: tensor.unflatten(0, (len(rows), -1))) for role, out in outputs.items()
        }
        if self._targets:
            first = rows.start - batch.rows.start
            outputs["teacher"] = self._targets.apply(lambda tensor: tensor[first : first + len(rows)])
        return outputs

    def _for_whole_batch(self, outputs: Outputs) -> Outputs:
        """Feature maps are large, so they outlive their micro-batch only for a loss that reads them."""
        maps = self.objective.needs("stages", self.objective.whole_batch + self.objective.stateful)
        return {role: (out if maps else replace(out, maps=())).apply(Tensor.detach) for role, out in outputs.items()}

    def _gather(self, parts: list[Outputs], batch: Batch) -> Outputs:
        own = {role: Output.concatenate([part[role] for part in parts]) for role in parts[0]}
        gather = partial(self.compute.world.all_gather_rows, count=len(batch.ids))
        return {role: output.apply(gather) for role, output in own.items()}

    def _step(self, outputs: Outputs, batch: Batch, rows: range, index: int) -> Step:
        part = slice(rows.start, rows.stop)

        def on_device(values: Any) -> Tensor:
            return torch.from_numpy(values[part]).to(self.compute.device, non_blocking=True)

        drawn = batch.draws["student" if "student" in self.learners else "teacher"]
        views = {name: {key: on_device(values) for key, values in params.items()} for name, params in drawn.items()}
        batch_labels = None if batch.labels is None else torch.from_numpy(batch.labels)
        return Step(outputs, tuple(self.learners), index, on_device(batch.ids), views, part, batch_labels)

    def _reset(self, gradients: dict[Tensor, Tensor]) -> None:
        for parameter in self.parameters:
            parameter.grad = gradients[parameter].clone() if parameter in gradients else None

    def _all_reduce(self, sums: dict[str, Tensor]) -> None:
        """Sum the gradients and the terms over the ranks."""
        world = self.compute.world
        if world.size == 1:
            return
        # Ranks may differ in what has a gradient. Each tells: None, the gradient if it is sparse, or else True.
        found = [
            p.grad if p.grad is None else p.grad.coalesce().cpu() if p.grad.is_sparse else True for p in self.parameters
        ]
        names = sorted({name for theirs in world.all_gather_object(list(sums)) for name in theirs})
        sums |= {name: torch.zeros((), device=world.device) for name in names if name not in sums}
        dense = []
        for parameter, everyone in zip(self.parameters, zip(*world.all_gather_object(found))):
            if sparse := [gradient for gradient in everyone if isinstance(gradient, Tensor)]:
                parameter.grad = sum(sparse[1:], sparse[0]).to(parameter.device)
            elif any(everyone):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dense.append(parameter.grad)
        world.all_reduce([*dense, *(sums[name] for name in names)])

    def _retrying(self, work: Callable[[], T]) -> T:
        """Shrinks the micro-batches if memory runs out, and drops a compiler that fails. `work` must stay local."""
        while True:
            try:
                return work()
            except BackendCompilerFailed as error:
                if self.compute.runtime.compile is True:
                    raise
                log.warning("going on without torch.compile: %s", first_line(error))
                self.calls = dict(self.learners)
                self._graphs.clear()
                continue
            except torch.OutOfMemoryError:
                if (
                    self.micro_batch == 1
                    and not self.images_in_memory
                    and (not self.teacher or self.teacher.at_once == 1)
                ):
                    raise DistillkitError("out of memory on a single image; lower views.count or the sizes") from None
            self._graphs.clear()
            self.micro_batch, self.images_in_memory = max(1, self.micro_batch // 2), 0
            if self.teacher:
                self.teacher.at_once = max(1, self.teacher.at_once // 2)
            torch.cuda.empty_cache()
            log.warning("out of memory; going on with %d images at a time", self.micro_batch)
