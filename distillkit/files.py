"""Atomic writes, guarded output paths, format versions and content digests."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from distillkit.errors import DistillkitError

PathLike = str | os.PathLike[str]
LOCK = ".lock"
PARTIAL = ".partial"


@contextmanager
def replacing(target: Path, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the target's place only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid4().hex}{PARTIAL}")
    try:
        if private:
            scratch.touch(0o600)
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        raise DistillkitError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def parse_versioned(text: str | bytes, newest: int, source: object) -> dict[str, Any]:
    """Parse a stored JSON description, refusing one that a later release wrote."""
    try:
        stored: dict[str, Any] = json.loads(text)
        version = int(stored["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise DistillkitError(f"{source} is damaged, or was not written by distillkit") from error
    if version > newest:
        raise DistillkitError(
            f"{source} has format version {version}, and this distillkit reads up to {newest}; upgrade distillkit"
        )
    return stored


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise DistillkitError(f"{path} is a folder; name a file to write")
    if path.exists() and not overwrite:
        raise DistillkitError(f"{path} exists; choose another name or pass --overwrite")


@contextmanager
def claim_folder(folder: Path, marker: str, overwrite: bool) -> Iterator[None]:
    """Be the only writer of a folder that is new, empty, or ours (it holds the marker file)."""
    if folder.exists() and not folder.is_dir():
        raise DistillkitError(f"{folder} is a file; name a folder to write")
    foreign = any(path.name != LOCK and path.suffix != PARTIAL for path in folder.glob("*"))
    if foreign and not overwrite and not (folder / marker).exists():
        raise DistillkitError(f"{folder} is not empty and holds no {marker}; choose another folder or pass --overwrite")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DistillkitError(f"another process is writing to {folder}") from None
    try:
        remove(*folder.glob(f".*{PARTIAL}"))
        yield
    finally:
        lock.release()


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def digest(*parts: object) -> str:
    """A content key for bytes and JSON-like values."""
    combined = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, default=str).encode()
        combined.update(hashlib.sha256(data).digest())
    return combined.hexdigest()[:32]


def file_digest(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def seed_from(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)
