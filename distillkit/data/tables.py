"""CSV files as people and spreadsheets save them."""

import csv
import os
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from distillkit.console import log
from distillkit.errors import DistillkitError, some

HEADER_WITHIN_LINES = 30


def read_table(
    path: Path, required: tuple[str, ...], optional: tuple[str, ...]
) -> Iterator[tuple[int, list[str | None]]]:
    """Each row's line number and its cells as text, in the order asked for; None for an absent column."""
    if not path.is_file():
        raise DistillkitError(f"{path} does not exist")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            skipped, delimiter, header = _find_header(path, list(islice(file, HEADER_WITHIN_LINES)), required, optional)
            columns = [header.index(name) if name in header else None for name in required + optional]
            file.seek(0)
            rows = csv.reader(islice(file, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
            for row in rows:
                cells = [cell.strip() for cell in row]
                if not any(cells) or (cells[0].lower() == header[0] and _names(cells) == header):
                    continue
                if any(cells[len(header) :]):
                    raise DistillkitError(
                        f"{path}, line {skipped + rows.line_num}: more cells than the header has; "
                        f"put quotes around a value that holds {delimiter!r}"
                    )
                cells += [""] * (len(header) - len(cells))
                yield skipped + rows.line_num, [None if column is None else cells[column] for column in columns]
    except UnicodeDecodeError:
        raise DistillkitError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    except csv.Error as error:
        raise DistillkitError(f"{path} is not valid CSV: {error}") from error


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _find_header(
    path: Path, lines: list[str], required: tuple[str, ...], optional: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if set(required) <= set(header):
                if repeated := [name for name in required + optional if header.count(name) > 1]:
                    raise DistillkitError(f"{path}, line {number}: the column {repeated[0]!r} appears twice")
                for name in (name for name in optional if name not in header):
                    if close := get_close_matches(name, header, n=1, cutoff=0.8):
                        raise DistillkitError(f"{path}, line {number}: rename the column {close[0]!r} to {name!r}")
                absent = [name for name in optional if name not in header]
                if absent and (unused := [name for name in header if name and name not in required + optional]):
                    log.warning("%s has no column %s; these are not read: %s", path, " or ".join(absent), some(unused))
                return number, delimiter, header
    raise DistillkitError(f"{path} has no header line that names the columns {' and '.join(required)}")


def existing_file(cell: str, *folders: str) -> str | None:
    """The file that a cell names, relative to the first folder that has it. macOS spells accents its own way."""
    name = cell.replace("\\", "/")
    for folder in folders:
        for spelling in (
            (name,) if name.isascii() else (name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD")))
        ):
            if os.path.isfile(path := os.path.normpath(os.path.join(folder, spelling))):
                return path
    return None
