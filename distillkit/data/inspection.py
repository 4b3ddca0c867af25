"""Reading every image once before a run: its digest, its shape, and whether it decodes."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from distillkit.console import log, progress
from distillkit.data.images import load_with_digest
from distillkit.data.items import Item
from distillkit.errors import DistillkitError, UnreadableImage, some
from distillkit.threads import map_ahead

MEMO = "images-2.sqlite"
MAX_UNREADABLE = 0.01
SETTLED_NANOSECONDS = 2 * 10**9  # a younger file could change again within its timestamps' resolution


def inspect_items(
    items: list[Item], cache: Path | None, workers: int | None = None, stop_early: bool = True
) -> dict[str, str]:
    """Fill in digests and aspects, and return the unreadable files with their reasons."""
    unreadable: dict[str, str] = {}
    stamps = [file_stamp(item.key) if cache and item.is_file else None for item in items]
    if cache:
        _recall(cache / MEMO, items, stamps)
    fresh = [(item, stamp) for item, stamp in zip(items, stamps) if not item.digest]
    try:
        with progress("checking images", len(fresh)) as advance:
            for (item, _), reason in zip(fresh, map_ahead(_inspect, (item for item, _ in fresh), workers)):
                if reason:
                    note_unreadable(item.key, reason, unreadable)
                if reason and stop_early:
                    refuse_many(unreadable, len(items))
                advance()
    finally:
        rows = [(os.fsencode(i.key), stamp, i.digest, i.aspect) for i, stamp in fresh if stamp and i.digest]
        if cache:
            with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(cache / MEMO, timeout=60)) as known, known:
                known.executemany("REPLACE INTO images VALUES (?, ?, ?, ?)", rows)
    refuse_many(unreadable, len(items))
    return unreadable


def _recall(memo: Path, items: list[Item], stamps: list[str | None]) -> None:
    """Fill in what an earlier inspection found, for the files that have not changed since."""
    try:
        memo.touch(0o600)  # it lists the user's paths
        with closing(sqlite3.connect(memo, timeout=60)) as known:
            known.execute("CREATE TABLE IF NOT EXISTS images (path BLOB PRIMARY KEY, stamp, digest, aspect)")
            query = "SELECT digest, aspect FROM images WHERE path = ? AND stamp = ?"
            for item, stamp in zip(items, stamps):
                if stamp and (found := known.execute(query, (os.fsencode(item.key), stamp)).fetchone()):
                    item.digest, item.aspect = found
    except (sqlite3.DatabaseError, OSError):
        with suppress(OSError):
            memo.unlink()


def note_unreadable(key: str, reason: str, unreadable: dict[str, str]) -> None:
    log.warning("left out %s: %s", key, reason)
    unreadable[key] = reason


def refuse_many(unreadable: dict[str, str], total: int) -> None:
    """So many bad files mean that something larger is wrong. One alone never stops a run."""
    if len(unreadable) > max(1, MAX_UNREADABLE * total):
        listed = some([f"{name} ({reason})" for name, reason in unreadable.items()])
        raise DistillkitError(f"over {MAX_UNREADABLE:.0%} of the {total} images are unreadable: {listed}")


def file_stamp(path: str) -> str | None:
    """None for a file that is missing, or too young for its stamp to be trusted."""
    with suppress(OSError):
        if is_settled(stat := os.stat(path)):
            return stamp_of(stat)
    return None


def stamp_of(stat: os.stat_result) -> str:
    """Changes with any write, also one that restores the modification time."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def is_settled(stat: os.stat_result) -> bool:
    return time.time_ns() - stat.st_ctime_ns > SETTLED_NANOSECONDS


def _inspect(item: Item) -> str | None:
    try:
        image, item.digest = load_with_digest(item, at_least=64)
    except UnreadableImage as error:
        return error.reason
    item.aspect = image.width / image.height
    return None
