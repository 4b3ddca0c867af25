"""Users' losses and teachers, as the tests' recipes name them."""

import os
import signal

import torch
from torch import nn

from distillkit import Loss
from distillkit.losses import Absolute


class Queue(Loss):
    """Has parameters, a growing memory queue and random draws, and compares images."""

    def __init__(self, length: int = 20) -> None:
        super().__init__()
        self.length = length

    def setup(self, context):
        self.head = nn.Linear(context.student.dim, context.teacher.dim)
        self.register_buffer("queue", torch.zeros(1, context.teacher.dim))

    def forward(self, step):
        student, teacher = self.head(step.student.embedding).flatten(0, 1), step.teacher.embedding.flatten(0, 1)
        logits = student @ torch.cat([teacher, self.queue]).T
        targets = torch.arange(len(logits), device=logits.device)
        return {"match": nn.functional.cross_entropy(logits + 0.01 * torch.randn_like(logits), targets)}

    def after_step(self, step):
        self.queue = torch.cat([step.teacher.embedding[:, 0], self.queue])[: self.length]


class Sharper(Absolute):
    def __init__(self, factor: float = 2.0, **options) -> None:
        super().__init__(**options)
        self.factor = factor

    def forward(self, step):
        return self.factor * super().forward(step)


class Undeclared(Loss):
    def __init__(self, sign: float = 1) -> None:
        super().__init__()
        self.sign = sign

    def forward(self, step):
        return (1 - self.sign * (step.student.embedding * step.teacher.embedding).sum(-1)).mean()


class Stages(Loss):
    needs = ("stages",)

    def forward(self, step):
        return step.learner.stages[1].mean((1, 3, 4)).var(0).sum()


class Trouble(Loss):
    """Adds nothing, until the step named in the environment; so the recipe can stay the same."""

    per_image = True
    reads_teacher = False

    def forward(self, step):
        zero = step.learner.raw.sum() * 0
        kind, _, index = os.environ.get("TROUBLE", "").partition("@")
        if index != str(step.index):
            return zero
        if kind == "memory" and len(step.image_ids) > 2:
            raise torch.OutOfMemoryError
        if kind.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[kind])
        if kind.startswith("/"):
            with open(kind, "wb") as file:
                file.write(b"no longer an image")
        if kind == "bug":
            raise KeyError("a bug in the plugin")
        return zero + float("nan") if kind == "nan" else zero


class NotScalar(Loss):
    def forward(self, step):
        return step.student.embedding.sum(-1)


def own_teacher():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 11 * 11, 12))
    return module, {"size": 48, "mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25), "crop_fraction": 1.0}


def _as(change):
    module, preprocessing = own_teacher()
    return change(module.eval()), preprocessing


class _Wrapped(nn.Module):
    def __init__(self, layers, call):
        super().__init__()
        self.layers, self.call = layers, call

    def forward(self, images):
        return self.call(self.layers, images)


def scripted():
    return _as(torch.jit.script)


def traced():
    return _as(lambda module: torch.jit.freeze(torch.jit.trace(module, torch.zeros(1, 3, 48, 48))))


def exported():
    return _as(lambda module: torch.export.export(module, (torch.zeros(2, 3, 48, 48),)))


def exported_module():
    batch = ({0: torch.export.Dim("batch")},)
    return _as(lambda module: torch.export.export(module, (torch.zeros(2, 3, 48, 48),), dynamic_shapes=batch).module())


def bounded():
    batch = ({0: torch.export.Dim("batch", max=4)},)
    return _as(lambda module: torch.export.export(module, (torch.zeros(2, 3, 48, 48),), dynamic_shapes=batch))


def frozen_half():
    return _as(lambda module: torch.jit.freeze(torch.jit.script(module.half())))


def half():
    return _as(nn.Module.half)


def insists_on_half():
    return _as(lambda module: _Wrapped(module.half(), lambda layers, x: layers[1:](layers[0](x).half())))


def views():
    return _as(lambda module: _Wrapped(module, lambda layers, x: layers[3](layers[:2](x).view(len(x), -1))))


class TenthNearest(Loss):
    def forward(self, step):
        rows = step.student.embedding[:, 0]
        return (rows @ rows.T).topk(10).values[:, -1].mean()
