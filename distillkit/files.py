"""Atomic writes, guarded output paths, format versions, content digests and checksums."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import xxhash

from distillkit.errors import DistillkitError, NewerFormat

PathLike = str | os.PathLike[str]
SCRATCH = re.compile(r"\.[0-9a-f]{32}\.partial")


@contextmanager
def replacing(target: Path, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the target's place only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid4().hex}.partial")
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


def as_bytes(content: str | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.encode(errors="backslashreplace")


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(as_bytes(content))


def parse_versioned(text: str | bytes, newest: int, source: object) -> dict[str, Any]:
    """Parse a stored JSON description, refusing one that a later release wrote."""
    try:
        stored: dict[str, Any] = json.loads(text)
        version = int(stored["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise DistillkitError(f"{source} is damaged, or was not written by distillkit") from error
    if version > newest:
        raise NewerFormat(
            f"{source} has format version {version}, and this distillkit reads up to {newest}; upgrade distillkit"
        )
    return stored


def check_output_file(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    """A suffix that promises another format is refused, which also keeps a slip from replacing a photo."""
    if path.is_dir():
        raise DistillkitError(f"{path} is a folder; name a file to write")
    if path.suffix and path.suffix.lower() not in suffixes:
        raise DistillkitError(
            f"this command writes {suffixes[0]} files, not {path.suffix}; name it {path.with_suffix(suffixes[0])}"
        )
    if os.path.lexists(path) and not overwrite:
        raise DistillkitError(f"{path} exists; choose another name or pass --overwrite")


def digest(*parts: object) -> str:
    """A content key for bytes and JSON-like values."""
    combined = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, default=str).encode()
        combined.update(hashlib.sha256(data).digest())
    return combined.hexdigest()[:32]


def stream_digest(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def file_digest(path: PathLike) -> str:
    with open(path, "rb") as file:
        return stream_digest(file)


def checksum(*parts: bytes | memoryview) -> str:
    """Exposes damage, several times as fast as a digest."""
    combined = xxhash.xxh3_128()
    for part in parts:
        combined.update(part)
    return combined.hexdigest()


def file_checksum(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def seed_from(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)
