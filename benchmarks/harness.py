"""Every measurement gets a new process and an empty cache, so that none warms up or tunes another."""

import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any


@dataclass
class Settings:
    photos: Path
    device: str
    run: Path | None

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


def isolated(work: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """The result, and the peak memory in GB."""
    with TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_peak_memory, cache, work, *arguments).result()


def _with_peak_memory(cache: str, work: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    os.environ["DISTILLKIT_CACHE"] = cache
    multiprocessing.set_start_method("fork", force=True)  # a DataLoader's default, which spawning had replaced
    result = work(*arguments)
    # Linux only; getrusage would report the parent's peak if that was higher.
    peak = f"{int(re.findall(r'VmHWM:.*?([0-9]+)', Path('/proc/self/status').read_text())[0]) / 2**20:.1f}"
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        peak += f" + {torch.cuda.max_memory_allocated() / 2**30:.1f} on the GPU"
    return result, peak


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    started = perf_counter()
    work(*arguments, **options)
    return perf_counter() - started


def shell_seconds(*arguments: object) -> float:
    return timed(
        subprocess.run, [sys.executable, "-m", "distillkit", *map(str, arguments)], check=True, capture_output=True
    )


def save_resnet18(folder: Path) -> None:
    from distillkit.models.build import build_encoder
    from distillkit.models.saved import save_encoder
    from distillkit.recipe.schema import Teacher
    from distillkit.training.run_models import give_own_space

    give_own_space(encoder := build_encoder(Teacher(backbone="resnet18.tv_in1k")))
    save_encoder(encoder, folder)
