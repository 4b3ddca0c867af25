"""Progress and warnings, on stderr."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("distillkit")
IS_MAIN_PROCESS = os.environ.get("RANK", "0") == "0"  # of the processes that torchrun starts, one speaks
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not IS_MAIN_PROCESS)
LINE_SECONDS = 20


@contextmanager
def progress(title: str, total: int, done: int = 0, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note)`. A terminal gets a bar; a log file gets a line now and then."""
    if not shown:
        yield lambda *_: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=not stderr.is_terminal)
    task = bar.add_task(title, total=total, completed=done, note="")
    last_line = time.monotonic()

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal last_line
        bar.update(task, advance=count, note=note)
        if bar.disable and time.monotonic() - last_line > LINE_SECONDS:
            last_line, state = time.monotonic(), bar.tasks[0]
            log.info("%s %d/%d %s, %.0f s left", title, state.completed, total, note, state.time_remaining or 0)

    with bar:
        yield advance


@contextmanager
def silenced() -> Iterator[None]:
    """For a trial whose warnings would mislead, or come again."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def printable(text: str) -> str:
    """File names can hold terminal commands, line breaks and undecodable bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        stderr.print(prefix + "\n".join(map(printable, self.format(record).split("\n"))), soft_wrap=True)


def show_messages(level: int) -> None:
    """For processes that are distillkit's own; a program that imports it sets up logging itself."""
    log.handlers = [_Messages()]
    log.setLevel(level)
    log.propagate = False
