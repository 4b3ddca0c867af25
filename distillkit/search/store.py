"""An index folder: index.json, a copy of the gallery model, the entries in SQLite, and a faiss file.

The database names the faiss file that belongs to it, so one transaction replaces the whole index.
"""

import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distillkit.errors import DistillkitError
from distillkit.files import digest, file_digest, parse_versioned, remove, replacing, write_json
from distillkit.models.spec import DESCRIPTION, WEIGHTS, ModelSpec

INDEX_FORMAT = 1
MARKER, DATABASE, MODEL_FOLDER, MODEL_FILE = "index.json", "entries.sqlite", "model", "model.onnx"
CHUNK = 16_384
SCHEMA = """
PRAGMA page_size = 65536;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE, stamp TEXT, digest TEXT, imported INTEGER);
CREATE TABLE IF NOT EXISTS vectors (id INTEGER PRIMARY KEY, vector BLOB);
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value TEXT);
"""


class Entry(NamedTuple):
    path: str
    stamp: str | None
    digest: str | None
    imported: bool


def model_identity(model: Path) -> str:
    if model.is_file():
        return file_digest(model)
    spec = ModelSpec.of_folder(model)
    return digest(spec.space, spec.preprocessing.model_dump(), file_digest(model / WEIGHTS))


def read_description(folder: Path) -> dict[str, Any]:
    if not (folder / MARKER).is_file():
        raise DistillkitError(
            f"{folder} is not an index: it has no {MARKER}" if folder.exists() else f"{folder} does not exist"
        )
    return parse_versioned((folder / MARKER).read_bytes(), INDEX_FORMAT, folder / MARKER)


def start_index(folder: Path, model: Path, spec: ModelSpec) -> None:
    """Empty the folder of an earlier index, and give it this gallery model."""
    remove(*folder.glob(f"{DATABASE}*"))
    description = {"model": model_identity(model), "space": spec.space, "dim": spec.dim, "normalize": spec.normalize}
    write_json(folder / MARKER, {"format": INDEX_FORMAT, **description})
    copies = {folder / MODEL_FOLDER / name: model / name for name in (WEIGHTS, DESCRIPTION)}
    for target, source in ({folder / MODEL_FILE: model} if model.is_file() else copies).items():
        with replacing(target) as scratch:
            shutil.copyfile(source, scratch)
    remove(*(copies if model.is_file() else [folder / MODEL_FILE]))


class Store:
    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder, self.description = folder, read_description(folder)
        self.dim: int = self.description["dim"]
        self.model = folder / (MODEL_FILE if (folder / MODEL_FILE).exists() else MODEL_FOLDER)
        if not create and not (folder / DATABASE).exists():
            raise self.unfinished()
        self._db = sqlite3.connect(folder / DATABASE, timeout=600, isolation_level=None, check_same_thread=False)
        self._turn = threading.RLock()
        if create:
            with self._explaining():
                self._db.executescript(SCHEMA)

    def unfinished(self) -> DistillkitError:
        return DistillkitError(f"the index {self.folder} was never finished; run `distillkit index` again")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise DistillkitError(f"cannot use {self.folder / DATABASE}: {error}") from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._turn, self._explaining(), self._db:
            self._db.execute("BEGIN")
            yield

    def get(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def set(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO state VALUES (?, ?)", (name, json.dumps(value)))

    def count(self) -> int:
        return self._db.execute("SELECT count(*) FROM entries").fetchone()[0]

    def last_id(self) -> int:
        """Ids are never used twice, so it grows with every addition."""
        return self._db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence").fetchone()[0]

    def entries(self) -> dict[str, tuple[int, Entry]]:
        rows = self._db.execute("SELECT id, path, stamp, digest, imported FROM entries")
        return {(path := os.fsdecode(name)): (number, Entry(path, *rest)) for number, name, *rest in rows}

    def add(self, entries: Iterable[Entry], vectors: Iterable[np.ndarray]) -> None:
        first = self.last_id() + 1
        rows = ((number, os.fsencode(path), *rest) for number, (path, *rest) in enumerate(entries, first))
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", rows)
        blobs = (vector.astype("<f4", copy=False).tobytes() for vector in vectors)
        self._db.executemany("INSERT INTO vectors VALUES (?, ?)", enumerate(blobs, first))

    def drop(self, ids: list[int]) -> None:
        for table in ("entries", "vectors"):
            self._db.executemany(f"DELETE FROM {table} WHERE id = ?", ((number,) for number in ids))

    def restamp(self, stamps: dict[int, str | None]) -> None:
        self._db.executemany("UPDATE entries SET stamp = ? WHERE id = ?", ((s, number) for number, s in stamps.items()))

    def look_up(self, ids: np.ndarray | list[int]) -> tuple[list[str], np.ndarray]:
        # CROSS JOIN keeps the order of the ids.
        query = (
            "SELECT entries.path, vector FROM json_each(?) AS wanted "
            "CROSS JOIN entries ON entries.id = wanted.value CROSS JOIN vectors ON vectors.id = wanted.value"
        )
        rows = self._db.execute(query, (json.dumps(np.asarray(ids).tolist()),)).fetchall()
        return [os.fsdecode(path) for path, _ in rows], self._matrix(vector for _, vector in rows)

    def ids(self) -> np.ndarray:
        return np.array([number for (number,) in self._db.execute("SELECT id FROM entries ORDER BY id")], np.int64)

    def chunks(self, after: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Ids and vectors, a bounded number at a time."""
        cursor = self._db.execute("SELECT id, vector FROM vectors WHERE id > ?", (after,))
        while rows := cursor.fetchmany(CHUNK):
            yield np.array([number for number, _ in rows], np.int64), self._matrix(vector for _, vector in rows)

    def _matrix(self, blobs: Iterable[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(blobs), "<f4").reshape(-1, self.dim)
