"""Views a second, with decoding, augmentation and the teacher's share counted."""

from time import perf_counter
from typing import Any

from benchmarks import plain
from benchmarks.harness import Settings, isolated
from distillkit.experiments.setup import Setup, load_recipe
from distillkit.report.tables import Table
from distillkit.training.loop import PhaseLoop

# The backbone, the teacher's and the student's size, and the steps of the plain loop and of ours.
JOBS = [("resnet50.tv_in1k", 448, 224, 2, 24), ("resnet18.tv_in1k", 224, 80, 10, 120)]


def ours(settings: Settings, recipe: str, overrides: dict[str, Any]) -> tuple[float, float]:
    """Over the whole phase from a cold cache, quantising and the losses' set-up included; and the set-up's seconds."""
    setup = Setup(load_recipe(recipe, overrides | {"data.root": settings.photos, "runtime.device": settings.device}))
    del setup.data.splits.train[256 if "copies" not in recipe and not settings.on_gpu else 500 :]
    setup.models.start(["student"], aligns=False)
    name, phase = list(setup.recipe.phases.items())[-1]
    started = perf_counter()
    loop = PhaseLoop(name, phase, setup.models.started, setup.data)
    steps = loop.run()
    next(steps)
    first_step = perf_counter() - started
    list(steps)
    return loop.views / (perf_counter() - started), first_step


def measure(settings: Settings) -> Table:
    table = Table(["job", "loop", "views/s", "speed-up", "first step, s", "peak GB"], [])
    batch, longer = (32, 10) if settings.on_gpu else (4, 1)

    def add(job: str, baselines: dict[str, tuple], variants: dict[str, tuple]) -> None:
        speeds = []
        for name, call in (baselines | variants).items():
            result, peak = isolated(call[0], settings, *call[1:])
            speed, first_step = (result[0], f"{result[1]:.1f}") if name in variants else (result, "")
            speeds.append(speed)
            table.rows.append([job, name, f"{speed:.1f}", f"{speed / speeds[0]:.1f}x", first_step, peak])

    for backbone, large, small, plain_steps, steps in JOBS:
        job = {"teacher": {"backbone": backbone, "size": large}, "student.size": small, "phases.teacher": None}
        job |= {"phases.distill.batch": batch, "phases.distill.steps": steps * longer}
        arguments = plain.aml, plain_steps * longer**2, batch, backbone, large, small
        variants = {"distillkit": {}, "distillkit, reuse 8": {"phases.distill.reuse": 8}}
        if not settings.on_gpu and large == 448:
            variants |= {
                f"{name}, fp32 student": extra | {"runtime.precision": "fp32"} for name, extra in variants.items()
            }
        add(
            f"{backbone.partition('.')[0]} {large} -> {small}",
            {"plain": (*arguments, False), "plain, bf16 and channels-last": (*arguments, True)},
            {name: (ours, "aml/small", job | extra) for name, extra in variants.items()},
        )
    joint = {"batch": 4 * batch, "views": {"count": 2}, "steps": 50 * longer, "optimizer": "adamw", "freeze_stages": []}
    add(
        "multi-head resnet50 and resnet18, 128",
        {"plain": (plain.multi_head, 6 * longer**2, 4 * batch)},
        {"distillkit": (ours, "copies/small", {"phases.joint": joint})},
    )
    return table
