"""A size-capped store of recomputable arrays, keyed by content and shared between runs."""

import io
import os
import re
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from distillkit.console import log
from distillkit.errors import DistillkitError
from distillkit.files import SCRATCH, replacing

ENTRY = re.compile(r"[0-9a-f]{32}\.npz")


def cache_root(gigabytes: float) -> Path | None:
    """None if the cache is off, or cannot be written."""
    if not gigabytes:
        return None
    return _if_writable(Path(os.environ.get("DISTILLKIT_CACHE") or user_cache_path("distillkit")).absolute())


@cache
def _if_writable(folder: Path) -> Path | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.info("going on without a cache: cannot write %s (%s); DISTILLKIT_CACHE moves it", folder, error.strerror)
        return None
    return folder


@cache
def _until_exit() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="distillkit-")


def folder_for_images(root: Path | None, name: str) -> Path:
    """For images that distillkit makes. Without a cache, they last as long as the process."""
    return (root or Path(_until_exit().name)) / name


class Cache:
    """Each entry is a zip file, so its checksums expose damage. The least recently used go first.

    Entries can hold a user's photos, so only their owner may read them.
    """

    def __init__(self, gigabytes: float) -> None:
        self.root = cache_root(gigabytes)
        self.capacity = int(gigabytes * 1e9) if self.root else 0
        self._room = 0  # bytes that may be added before the folder is measured again
        self._turn = threading.Lock()

    def fetch(self, key: str, compute: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
        """The array, and the seconds that a hit saved (0 when it had to be computed)."""
        if found := self.read(key):
            return found
        started = time.perf_counter()
        array = compute()
        self.write(key, array, time.perf_counter() - started)
        return array, 0.0

    def lock(self, key: str) -> AbstractContextManager[object]:
        """For work so long that a second process should wait for it, not repeat it."""
        return FileLock(self.root / "locks" / key) if self.root else nullcontext()

    def read(self, key: str) -> tuple[np.ndarray, float] | None:
        if not self.root:
            return None
        path = self.root / "arrays" / f"{key}.npz"
        try:
            with zipfile.ZipFile(path) as entry:
                array, seconds = (np.load(io.BytesIO(entry.read(f"{name}.npy"))) for name in ("array", "seconds"))
            os.utime(path)
        except Exception:  # absent, evicted meanwhile, or damaged in any way
            return None
        return array, float(seconds)

    def write(self, key: str, array: np.ndarray, seconds: float) -> None:
        if not self.root or array.nbytes > self.capacity:
            return
        path = self.root / "arrays" / f"{key}.npz"
        with suppress(DistillkitError, OSError):  # a full cache disk costs time, never the run
            with replacing(path, durable=False, private=True) as scratch, scratch.open("wb") as file:
                np.savez(file, array=array, seconds=seconds)
            with self._turn:
                self._room -= path.stat().st_size
                if self._room < 0:
                    self._evict(path.parent)

    def _evict(self, folder: Path) -> None:
        entries = []
        for entry in os.scandir(folder):
            if not (ENTRY.fullmatch(entry.name) or SCRATCH.fullmatch(entry.name)):
                continue  # the cache may have been pointed at a folder of the user's
            with suppress(FileNotFoundError):  # another writer has just renamed or evicted it
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= 0.9 * self.capacity:
                break
            Path(path).unlink(missing_ok=True)
            total -= size
        self._room = self.capacity - total
