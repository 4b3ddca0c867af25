"""Which entry each file is: the same, a moved one, another name for one, or none yet. And which entries are gone."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from distillkit.data.inspection import is_settled, stamp_of
from distillkit.errors import DistillkitError
from distillkit.files import file_digest
from distillkit.search.store import Entry
from distillkit.threads import map_ahead

MAX_DROPPED = 0.1
YOUNG = " young"  # ends the stamp of a file that could still change unnoticed, so that it is read again
Known = dict[str, tuple[int, Entry]]


class Changes:
    """Works on `entries`, by path, until they stand for the files as they are. It reads no pixels."""

    def __init__(self, known: Known, files: list[str], imported: list[str], folders: list[str], prune: bool) -> None:
        """`files` are to be indexed, and `imported` ones have a row in an .npz."""
        self._known, self.entries = known, dict(known)
        self.revised: dict[int, Entry] = {}  # entries that keep their vector under a new path or stamp
        self.moves: dict[str, str] = {}  # old paths to new ones
        self._stats = {path: _stat(path) for path in (*imported, *files)}
        self.names = self._one_name_each()  # for a file that has several, the one that its entry has
        imported_names = {self.names.get(path, path) for path in imported}
        stale = [path for path in self._stats if path not in self.names and not self._is_current(path)]

        def describe(path: str) -> Entry:
            return self._describe(path, imported=path in imported_names)

        strangers = [entry for entry in map_ahead(describe, stale) if not self._restamp(entry)]
        self.to_embed = [entry for entry in self._follow_moves(strangers) if not entry.imported]
        self._drop_dead_twins()
        self._drop_deleted(folders, prune)

    @property
    def dropped(self) -> list[int]:
        if len(self.entries) == len(self._known):
            return []
        return sorted({number for number, _ in self._known.values()} - {number for number, _ in self.entries.values()})

    def stamp(self, path: str, imported: bool = False) -> str | None:
        stat = self._stats.get(path)
        return stamp_of(stat) + ("" if imported or is_settled(stat) else YOUNG) if stat else None

    def embed_again(self, numbers: list[int]) -> bool:
        """False if the file of one of these entries is not here."""
        wanted = set(numbers)
        paths = [path for path, (number, _) in self.entries.items() if number in wanted]
        self._stats |= {path: _stat(path) for path in paths}
        self.to_embed += [self._describe(path, imported=False) for path in paths]
        return all(self._stats[path] for path in paths)

    def _revise(self, number: int, entry: Entry, **changes: Any) -> tuple[int, Entry]:
        if (revised := entry._replace(**changes)) != entry:
            self.revised[number] = revised
        if revised.path != entry.path:
            self.moves[entry.path] = revised.path
        return number, revised

    def _one_name_each(self) -> dict[str, str]:
        """Links, hard links and other spellings of a path lead to one file, and that has one entry."""
        by_file = defaultdict(list)
        for path, stat in (self._stats | {path: _stat(path) for path in self._possible_aliases()}).items():
            if stat:  # some network drives number no files
                by_file[(stat.st_dev, stat.st_ino) if stat.st_ino else os.path.realpath(path)].append((path, stat))
        names: dict[str, str] = {}
        for stats in (dict(found) for found in by_file.values() if len(found) > 1):
            chosen = min(stats, key=lambda path: (os.path.realpath(path) != path, path not in self.entries))
            others = [path for path in stats if path != chosen]
            entries = [self.entries.pop(path) for path in (chosen, *others) if path in self.entries]
            if entries:
                self.entries[chosen] = self._revise(*entries[0], path=chosen)
            self._stats[chosen] = stats[chosen]
            names |= dict.fromkeys(others, chosen)
        return names

    def _possible_aliases(self) -> Iterator[str]:
        """The other entries that are worth a look at the disk. Saving a file anew changes its number, not its name."""
        numbers = {str(stat.st_ino) for stat in self._stats.values() if stat}
        names = {os.path.basename(path) for path in self._stats if path not in self.entries}
        for path, (_, entry) in self.entries.items():
            if path in self._stats or (entry.imported and not entry.stamp):
                continue
            if not entry.stamp or entry.stamp.split()[3] in numbers or path.rpartition(os.sep)[2] in names:
                yield path

    def _is_current(self, path: str) -> bool:
        stat = self._stats[path]
        return bool(stat and path in self.entries and self.entries[path][1].stamp == stamp_of(stat))

    def _describe(self, path: str, imported: bool) -> Entry:
        stamp = self.stamp(path, imported)
        with suppress(OSError):
            return Entry(path, stamp, None if imported else file_digest(path), imported)
        return Entry(path, None, None, False)

    def _restamp(self, file: Entry) -> bool:
        """A new stamp alone, as after copying or touching a file, costs a digest and no embedding."""
        number, entry = self.entries.get(file.path) or (0, None)
        if not entry or not (file.imported or (file.digest and file.digest == entry.digest)):
            return False
        if not file.imported:
            self.entries[file.path] = self._revise(number, entry, stamp=file.stamp)
        return True

    def _follow_moves(self, files: list[Entry]) -> list[Entry]:
        """Give each file the entry of its content, if that entry's path no longer holds it. Returns the others."""
        wanted = {mark for file in files for mark in _marks(file)}
        rewritten = {file.path for file in files if file.digest}
        free = defaultdict(list)
        for path, (_, entry) in self.entries.items():
            marks = wanted.intersection(_marks(entry)) if wanted and (entry.digest or entry.stamp) else ()
            if marks and (path in rewritten or _is_gone(path)):
                for mark in marks:
                    free[mark].append(path)
        arrived, others = {}, []
        for file in files:
            paths = (path for mark in _marks(file) for path in _drain(free[mark]) if path in self.entries)
            if old := next((path for path in paths if _may_be_same(self.entries[path][1], file)), None):
                number, entry = self.entries.pop(old)
                stamp = self.stamp(file.path, entry.imported)
                digest = file.digest or entry.digest
                arrived[file.path] = self._revise(number, entry, path=file.path, stamp=stamp, digest=digest)
            else:
                others.append(file)
        self.entries |= arrived
        return others

    def _drop_dead_twins(self) -> None:
        """Format 1 gave a moved file a second entry, and kept the first."""
        live = [self.entries[path][1] for path, stat in self._stats.items() if stat and path in self.entries]
        digests = {entry.digest for entry in live} - {None}
        twins = [
            entry for _, entry in self.entries.values() if entry.digest in digests and entry.path not in self._stats
        ]
        marks = {mark for entry in live for mark in _marks(entry)} if twins else set()
        for entry in twins:
            if _marks(entry)[0] in marks and _is_gone(entry.path):
                del self.entries[entry.path]

    def _drop_deleted(self, folders: list[str], prune: bool) -> None:
        for folder, renamed_to in (dict.fromkeys(folders, "") | self._former_names(folders)).items():
            inside = self._inside(folder)
            if not inside and not renamed_to and not os.path.lexists(folder):
                raise DistillkitError(f"{folder} does not exist")
            absent = (path for number, path in inside.items() if self.entries.get(path, (0,))[0] == number)
            gone = [path for path in absent if path not in self._stats and _is_gone(path) and not os.path.islink(path)]
            # A file that moved with its folder and was edited is not lost.
            lost = [path for path in gone if not renamed_to or renamed_to + path[len(folder) :] not in self._stats]
            if len(lost) > MAX_DROPPED * len(inside) and not prune:
                raise DistillkitError(
                    f"{len(lost)} of the {len(inside)} indexed images under {folder} are gone. "
                    "If they were deleted, and this is not an unmounted disk, pass --prune"
                )
            for path in gone:
                del self.entries[path]

    def _inside(self, folder: str) -> dict[int, str]:
        """The entries that were under a folder, other than imported ones."""
        prefix = os.path.join(folder, "")
        known = self._known.items()
        return {number: path for path, (number, entry) in known if path.startswith(prefix) and not entry.imported}

    def _former_names(self, folders: list[str]) -> dict[str, str]:
        """Folders that are gone, and most of whose files are now at the same places in one of these."""
        moved = Counter[tuple[str, str]]()
        for old, new in self.moves.items():
            for folder in folders:
                if new.startswith(os.path.join(folder, "")) and old.endswith(within := new[len(folder) :]):
                    moved[old.removesuffix(within), folder] += 1
        gone = [(old, new, count) for (old, new), count in moved.items() if _is_gone(old or os.sep)]
        return {old: new for old, new, count in gone if 2 * count >= len(self._inside(old))}


def _stat(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.stat(path)
    return None


def _is_gone(path: str) -> bool:
    """A file in a folder that cannot be read may well be there."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _marks(entry: Entry) -> list[str]:
    """What a file keeps when it moves, the surest sign first: its size, time and number on one disk, and its digest."""
    size, modified, _, number, *_ = entry.stamp.split() if entry.stamp else [""] * 4
    return [mark for mark in (entry.stamp and f"{size} {modified} {number}", entry.digest) if mark]


def _may_be_same(entry: Entry, file: Entry) -> bool:
    """A path is rewritten in place with its time restored, or has no digest to tell."""
    return entry.digest == file.digest if entry.digest and file.digest else entry.path != file.path


def _drain(paths: list[str]) -> Iterable[str]:
    while paths:
        yield paths.pop()
