"""Output folders. Each keeps a ledger of the files that distillkit wrote there, and only those are ever deleted."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from distillkit.console import log
from distillkit.errors import DistillkitError, some
from distillkit.files import SCRATCH, as_bytes, checksum, file_checksum, replacing

LEDGER, LOCK = ".distillkit-files", ".lock"
ANY_CONTENT = "*"  # for a database, which changes in place
UNKNOWN_CONTENT = "-"  # the name is ours, but nothing proves that of the file


class Ledger:
    """Lines of a checksum and a name. Each is added before its file appears, so a kill orphans no file."""

    def __init__(self, folder: Path, name: str = LEDGER) -> None:
        self.folder, self._file = folder, folder / name
        self._checksums: dict[str, set[str]] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in self._file.read_text(encoding="utf-8", errors="replace").splitlines():
                content, _, name = line.partition(" ")
                self._checksums.setdefault(name, set()).add(content)

    def __contains__(self, name: str) -> bool:
        return name in self._checksums

    def names(self, pattern: str) -> list[str]:
        """The listed names that match a regular expression."""
        return [name for name in self._checksums if re.fullmatch(pattern, name)]

    def is_ours(self, name: str) -> bool:
        """Whether the file is there as distillkit wrote it."""
        known, path = self._checksums.get(name), self.folder / name
        if not known or not path.is_file() or self._obstacle(name):
            return False
        return ANY_CONTENT in known or file_checksum(path) in known

    def is_changed(self, name: str) -> bool:
        """Whether a file that distillkit wrote has been edited or damaged since."""
        return name in self and (self.folder / name).is_file() and not self.is_ours(name)

    def _obstacle(self, name: str) -> Path | None:
        """A link or a file where a folder should be, or a folder where the file should be."""
        for parent in (self.folder / parent for parent in PurePosixPath(name).parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                return parent
        return self.folder / name if (self.folder / name).is_dir() else None

    def refuse_foreign(self, names: Iterable[str]) -> None:
        """Before any work: none of the names that a command will write may be someone else's."""
        taken = [
            self._obstacle(name) or self.folder / name
            for name in names
            if self._obstacle(name) or (name not in self and os.path.lexists(self.folder / name))
        ]
        if taken:
            raise DistillkitError(
                f"distillkit did not write {some(list(dict.fromkeys(taken)))}, and needs the name for its own output. "
                "It replaces only its own files: move that, or choose another --out"
            )

    def record(self, contents: Mapping[str, str], durable: bool = True) -> None:
        with self._file.open("a", encoding="utf-8") as file:
            file.write("".join(f"\n{content} {name}" for name, content in contents.items()))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        for name, content in contents.items():
            self._checksums.setdefault(name, set()).add(content)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """As `files.replacing`."""
        with replacing(self.folder / name) as scratch:
            yield scratch
            path, content = self.folder / name, file_checksum(scratch)
            is_same = path.is_file() and name in self and file_checksum(path) in (content, *self._checksums[name])
            if os.path.lexists(path) and not is_same:
                self._set_aside(name)
            self.record({name: content})

    def write(self, name: str, content: str | bytes) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(as_bytes(content))

    def write_json(self, name: str, value: object) -> None:
        self.write(name, json.dumps(value, indent=2) + "\n")

    def append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a+b") as file:
            file.seek(0)
            self.record({name: checksum(file.read(), as_bytes(text))}, durable=False)
            file.write(as_bytes(text))

    def remove(self, names: Iterable[str]) -> None:
        """Delete those that are as distillkit wrote them, and set aside the ones that changed."""
        listed = [name for name in names if name in self and not self._obstacle(name)]
        for name in listed:
            if self.is_ours(name):
                (self.folder / name).unlink()
            elif (self.folder / name).is_file():
                self._set_aside(name)
            del self._checksums[name]
            if "/" in name:
                with suppress(OSError):  # it holds something else
                    (self.folder / name).parent.rmdir()
        if listed:
            lines = [f"\n{content} {name}" for name in self._checksums if name for content in self._checksums[name]]
            with replacing(self._file) as scratch:
                scratch.write_text("".join(lines), encoding="utf-8")

    def _set_aside(self, name: str) -> None:
        path = self.folder / name
        free = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
        kept = path.rename(next(other for other in free if not os.path.lexists(other)))
        log.warning("%s is not as distillkit wrote it, so it is kept as %s", path, kept.name)


Recogniser = Callable[[Path], dict[str, str]]


def recognise(folder: Path, signatures: Mapping[str, bytes]) -> dict[str, str]:
    """Ledger entries for a folder that has none: the files under each glob whose start matches its pattern."""
    found = {}
    for glob, signature in signatures.items():
        for path in filter(Path.is_file, folder.glob(glob)):
            with path.open("rb") as file:
                if re.match(signature, file.read(2**20), re.DOTALL):
                    found[path.relative_to(folder).as_posix()] = file_checksum(path)
    return found


@contextmanager
def claim_folder(folder: Path, marker: str, overwrite: bool, recogniser: Recogniser | None = None) -> Iterator[Ledger]:
    """Be the only writer of a folder that is new, empty or ours; with `overwrite`, also of one that holds other files.

    `marker` is the file that says what the folder is. `recogniser` gives the entries of a folder with no ledger,
    which an earlier release wrote, or which was copied without its hidden files.
    """
    if folder.exists() and not folder.is_dir():
        raise DistillkitError(f"{folder} is a file; name a folder to write")
    ledger = Ledger(folder)
    recognised = recogniser(folder) if recogniser and marker not in ledger else {}
    if marker not in ledger and not recognised:
        ledger.refuse_foreign([marker])
        if not overwrite and any(not _is_bookkeeping(path.name) for path in folder.glob("*")):
            raise DistillkitError(
                f"{folder} is not empty and holds no {marker}; choose another folder, "
                "or pass --overwrite to write beside what is there"
            )
    if (folder / LOCK).exists() and (folder / LOCK).stat().st_size:  # locking would empty it
        ledger.refuse_foreign([LOCK])
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DistillkitError(f"another process is writing to {folder}") from None
    try:
        ledger = Ledger(folder)  # the last writer may have added to it meanwhile
        if marker not in ledger:
            ledger.record({marker: UNKNOWN_CONTENT} | recognised)
        for path in (*folder.glob(".*"), *folder.glob("*/.*")):
            if SCRATCH.fullmatch(path.name):
                path.unlink(missing_ok=True)
        yield ledger
    finally:
        lock.release()


def remove_if_unused(folder: Path) -> None:
    paths = list(folder.iterdir())
    if all(_is_bookkeeping(path.name) for path in paths):
        for path in paths:
            path.unlink()
        folder.rmdir()


def _is_bookkeeping(name: str) -> bool:
    return name == LOCK or name.startswith(LEDGER) or bool(SCRATCH.fullmatch(name))
