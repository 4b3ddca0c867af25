"""Progress and warnings, on stderr."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("distillkit")
IS_MAIN_PROCESS = os.environ.get("RANK", "0") == "0"  # of the processes that torchrun starts, one speaks
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=not IS_MAIN_PROCESS)
LINE_SECONDS, NOTEBOOK_SECONDS = 20, 0.5


@contextmanager
def progress(
    title: str, total: int, done: int = 0, shown: bool = True, stays: bool = False
) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note)`. A terminal or a notebook gets a bar; a log file gets a line now and then.

    A notebook keeps a bar that `stays`, and shows the others only while they take long.
    """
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
    in_terminal = stderr.is_terminal and not stderr.is_jupyter
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=not in_terminal)
    task = bar.add_task(title, total=total, completed=done, note="")
    shown_at, cell = time.monotonic(), _NotebookOutput() if stderr.is_jupyter else None

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal shown_at
        bar.update(task, advance=count, note=note)
        if not in_terminal and time.monotonic() - shown_at > (NOTEBOOK_SECONDS if cell else LINE_SECONDS):
            shown_at, state = time.monotonic(), bar.tasks[0]
            if cell:
                cell.show(bar)
            else:
                log.info("%s %d/%d %s, %.0f s left", title, state.completed, total, note, state.time_remaining or 0)

    try:
        with nullcontext() if bar.disable else bar:
            yield advance
    finally:
        if cell and (stays or cell.handle):
            cell.show(bar if stays else None)


class _NotebookOutput:
    """Redrawn in place. rich's own live display would need ipywidgets."""

    handle: Any = None

    def show(self, bar: Progress | None) -> None:
        from IPython.display import HTML, display

        content = bar.make_tasks_table(bar.tasks) if bar else HTML("")
        if self.handle:
            self.handle.update(content)
        else:
            self.handle = display(content, display_id=True)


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
