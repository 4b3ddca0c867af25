"""An index's entries and exact vectors, in SQLite.

The database names the faiss file that belongs to it, so one transaction updates both.
"""

import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distillkit.errors import DistillkitError
from distillkit.search.layout import Description

CHUNK = 16_384
SCHEMA = """
PRAGMA page_size = 65536;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE, stamp TEXT, digest TEXT, imported INTEGER);
CREATE TABLE IF NOT EXISTS vectors (id INTEGER PRIMARY KEY, vector BLOB);
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS features (digest TEXT PRIMARY KEY, features BLOB);
CREATE INDEX IF NOT EXISTS by_digest ON entries (digest) WHERE digest IS NOT NULL;
"""


class Entry(NamedTuple):
    path: str
    stamp: str | None
    digest: str | None
    imported: bool


class Store:
    def __init__(self, folder: Path, description: Description, create: bool = False) -> None:
        self.folder, self.description, self.dim = folder, description, description.dim
        self.path = folder / description.database
        if not create and not self.path.exists():
            raise self.unfinished()
        self._turn = threading.RLock()
        with self._explaining():
            address = f"{self.path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
            self._db = sqlite3.connect(address, timeout=600, isolation_level=None, check_same_thread=False, uri=True)
            if create:
                self._db.executescript(SCHEMA)

    def damaged(self) -> DistillkitError:
        return DistillkitError(
            f"{self.path} is damaged; `distillkit index` repairs what it can, and with --overwrite starts again"
        )

    def unfinished(self) -> DistillkitError:
        return DistillkitError(f"the index {self.folder} was never finished; run `distillkit index` again")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise self.damaged() from error
            raise DistillkitError(f"cannot use {self.path}: {error}") from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._turn, self._explaining(), self._db:
            self._db.execute("BEGIN")
            yield

    def get(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
        try:
            return row and json.loads(row[0])
        except (ValueError, TypeError):
            raise self.damaged() from None

    def set(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO state VALUES (?, ?)", (name, json.dumps(value)))

    def count(self) -> int:
        return self._db.execute("SELECT count(*) FROM entries").fetchone()[0]

    def last_id(self) -> int:
        """Ids are never used twice, so it grows with every addition."""
        return self._db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()[0]

    def entries(self) -> dict[str, tuple[int, Entry]]:
        rows = self._db.execute("SELECT id, path, stamp, digest, imported FROM entries")
        try:
            return {(path := os.fsdecode(name)): (number, Entry(path, *rest)) for number, name, *rest in rows}
        except TypeError:
            raise self.damaged() from None

    def add(self, entries: Iterable[Entry], vectors: Iterable[np.ndarray]) -> None:
        first = self.last_id() + 1
        rows = ((number, os.fsencode(path), *rest) for number, (path, *rest) in enumerate(entries, first))
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", rows)
        self._db.executemany("INSERT INTO vectors VALUES (?, ?)", enumerate(self._blobs(iter(vectors)), first))

    def _blobs(self, vectors: Iterator[np.ndarray]) -> Iterator[bytes]:
        while part := list(islice(vectors, CHUNK)):
            words = np.array(part, "<f4").view("<u4")
            yield from map(np.ndarray.tobytes, np.column_stack([words, _checksums(words)]))

    def drop(self, ids: list[int]) -> None:
        for table in ("entries", "vectors"):
            self._db.executemany(f"DELETE FROM {table} WHERE id = ?", ((number,) for number in ids))

    def revise(self, entries: dict[int, Entry]) -> None:
        """Paths are unique and may have changed places, so they are all cleared first."""
        self._db.executemany("UPDATE entries SET path = NULL WHERE id = ?", ((number,) for number in entries))
        rows = ((os.fsencode(path), *rest, number) for number, (path, *rest) in entries.items())
        self._db.executemany("UPDATE entries SET path = ?, stamp = ?, digest = ?, imported = ? WHERE id = ?", rows)

    def files(self, ids: list[int]) -> list[tuple[str, str | None]]:
        """Paths and digests."""
        rows = self._look_up("entries", "path, digest", ids)
        if not all(path and b"\0" not in path for path, _ in rows):
            raise self.damaged()
        return [(os.fsdecode(path), digest) for path, digest in rows]

    def vectors(self, ids: np.ndarray | list[int]) -> np.ndarray:
        return self._matrix(vector for (vector,) in self._look_up("vectors", "vector", ids))

    def _look_up(self, table: str, columns: str, ids: np.ndarray | list[int]) -> list[Any]:
        # CROSS JOIN keeps the order of the ids.
        wanted = "(SELECT value FROM json_each(?)) AS wanted"
        query = f"SELECT {columns} FROM {wanted} CROSS JOIN {table} ON {table}.id = wanted.value"
        rows = self._db.execute(query, (json.dumps(np.asarray(ids).tolist()),)).fetchall()
        if len(rows) != len(ids):
            raise self.damaged()
        return rows

    def paths_with(self, digest: str) -> list[str]:
        return [
            os.fsdecode(path) for (path,) in self._db.execute("SELECT path FROM entries WHERE digest = ?", (digest,))
        ]

    def features(self, digest: str) -> bytes | None:
        """An index that an earlier release wrote has no table for them."""
        if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'features'").fetchone():
            return None
        row = self._db.execute("SELECT features FROM features WHERE digest = ?", (digest,)).fetchone()
        return row and row[0]

    def add_features(self, features: Iterable[tuple[str, bytes]]) -> None:
        self._db.executemany("REPLACE INTO features VALUES (?, ?)", features)

    def lacking_features(self) -> list[tuple[str, str]]:
        """A path and the digest, once for identical files."""
        lacking = "digest IS NOT NULL AND NOT EXISTS (SELECT 1 FROM features WHERE digest = entries.digest)"
        rows = self._db.execute(f"SELECT path, digest FROM entries WHERE {lacking} GROUP BY digest")
        return [(os.fsdecode(path), digest) for path, digest in rows]

    def drop_features(self, only_unused: bool) -> None:
        unused = "NOT EXISTS (SELECT 1 FROM entries WHERE digest = features.digest)"
        self._db.execute(f"DELETE FROM features WHERE {unused if only_unused else 'TRUE'}")

    def ids_after(self, last: int, count: int) -> list[int]:
        rows = self._db.execute("SELECT id FROM entries WHERE id > ? ORDER BY id LIMIT ?", (last, count))
        return [number for (number,) in rows]

    def ids(self) -> np.ndarray:
        return np.array([number for (number,) in self._db.execute("SELECT id FROM entries ORDER BY id")], np.int64)

    def chunks(self, after: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ids and vectors, a bounded number at a time."""
        cursor = self._db.execute("SELECT id, vector FROM vectors WHERE id > ?", (after,))
        while rows := cursor.fetchmany(CHUNK):
            yield np.array([number for number, _ in rows], np.int64), self._matrix(vector for _, vector in rows)

    def damaged_ids(self) -> list[int]:
        cursor, damaged = self._db.execute("SELECT id, vector FROM entries LEFT JOIN vectors USING (id)"), []
        while rows := cursor.fetchmany(CHUNK):
            if self._decode([blob for _, blob in rows]) is None:
                damaged += [number for number, blob in rows if self._decode([blob]) is None]
        return damaged

    def _matrix(self, blobs: Iterable[bytes]) -> np.ndarray:
        if (vectors := self._decode(list(blobs))) is None:
            raise self.damaged()
        return vectors

    def _decode(self, blobs: list[bytes]) -> np.ndarray | None:
        """None if any is damaged. A blob is a vector and its checksum; format 1 wrote the vector alone."""
        bare, checked = 4 * self.dim, 4 * self.dim + 4
        lengths = set(map(len, blobs)) if set(map(type, blobs)) <= {bytes} else {0}
        if lengths <= {bare}:
            return np.frombuffer(b"".join(blobs), "<f4").reshape(-1, self.dim)
        if lengths == {checked}:
            words = np.frombuffer(b"".join(blobs), "<u4").reshape(-1, self.dim + 1)
            return words[:, :-1].view("<f4") if (_checksums(words[:, :-1]) == words[:, -1]).all() else None
        if lengths == {bare, checked} and self._decode([blob for blob in blobs if len(blob) == checked]) is not None:
            return self._decode([blob[:bare] for blob in blobs])
        return None


def _checksums(words: np.ndarray) -> np.ndarray:
    """Each row's sum, inverted so that zeros fail. A hash of each row would cost as much as fetching it."""
    return ~words.sum(1, dtype="<u4")
