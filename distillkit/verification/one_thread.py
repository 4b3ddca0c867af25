"""OpenCV's threads gain nothing on small images, and after each call they spin on cores that the network needs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

_turn = threading.Lock()
_to_restore: list[int] = []  # an entry for each block that is running; the first has the program's own setting


@contextmanager
def opencv_on_one_thread() -> Iterator[None]:
    """The setting is the whole process's, so the last block to end restores it."""
    with _turn:
        _to_restore.append(cv2.getNumThreads())
        if len(_to_restore) == 1:
            cv2.setNumThreads(1)
    try:
        yield
    finally:
        with _turn:
            threads = _to_restore.pop()
            if not _to_restore:
                cv2.setNumThreads(threads)
