"""Spreading work over this process's cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Allowance:
    """An amount, such as of memory, that threads take from and wait for."""

    def __init__(self, total: int) -> None:
        self._left = total
        self._returned = threading.Condition()

    @contextmanager
    def taken(self, amount: int) -> Iterator[None]:
        with self._returned:
            self._returned.wait_for(lambda: self._left >= amount)
            self._left -= amount
        try:
            yield
        finally:
            with self._returned:
                self._left += amount
                self._returned.notify_all()


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(work: Callable[[T], R], items: Iterable[T], workers: int | None = None, ahead: int = 64) -> Iterator[R]:
    """An ordered, bounded `map` on threads. Decoding releases the interpreter lock, so it needs no processes."""
    if workers == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers or min(16, cpu_count()))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
