"""An index folder: index.json, and the copy of the gallery model and the database that it names.

A new index is built under unused names, and index.json is written last. So it replaces an old one whole or not at all.
"""

import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from distillkit.errors import DistillkitError
from distillkit.files import digest, file_checksum, file_digest, parse_versioned
from distillkit.ledger import ANY_CONTENT, UNKNOWN_CONTENT, Ledger, recognise
from distillkit.models.spec import DESCRIPTION, WEIGHTS, ModelSpec

INDEX_FORMAT = 2  # 2 added the names of its parts, the gallery model's size, and checksums
MARKER = "index.json"
DATABASES, MODELS, STRUCTURES = r"entries(-\d+)?\.sqlite", r"model(-\d+)?(\.onnx)?", r"neighbours-[0-9a-f]{12}\.faiss"
PARTS = rf"{DATABASES}(-journal)?|{MODELS}(/{DESCRIPTION}|/{WEIGHTS})?|{STRUCTURES}"


class Description(BaseModel):
    format: int = INDEX_FORMAT
    model: str  # the gallery model's identity
    space: str
    dim: int
    normalize: bool
    size: int | None = None
    distilled_at: int | None = None
    copy_name: Annotated[str, Field(pattern=f"^{MODELS}$")]  # of the model's copy
    database: Annotated[str, Field(pattern=f"^{DATABASES}$")] = "entries.sqlite"


def model_identity(model: Path) -> str:
    if model.is_file():
        return file_digest(model)
    spec = ModelSpec.of_folder(model)
    # Indexes store this, so the keys that model format 3 added count only where they are used.
    unused = ("aspect", 1), ("fit", "crop")
    preprocessing = {key: value for key, value in spec.preprocessing.rule.items() if (key, value) not in unused}
    return digest(spec.space, preprocessing, file_digest(model / WEIGHTS))


def read_description(folder: Path) -> Description:
    if not (folder / MARKER).is_file():
        raise DistillkitError(
            f"{folder} is not an index: it has no {MARKER}" if folder.exists() else f"{folder} does not exist"
        )
    stored = parse_versioned((folder / MARKER).read_bytes(), INDEX_FORMAT, folder / MARKER)
    in_format_1 = {"copy_name": "model.onnx" if (folder / "model.onnx").exists() else "model"}
    try:
        return Description.model_validate(in_format_1 | stored)
    except ValidationError:
        raise DistillkitError(f"{folder / MARKER} is damaged, or was not written by distillkit") from None


def has_intact_copy(folder: Path, description: Description) -> bool:
    with suppress(DistillkitError, OSError):
        return model_identity(folder / description.copy_name) == description.model
    return False


def recognise_index(folder: Path) -> dict[str, str]:
    """Ledger entries for an index that has none. It must show itself by its description or its database."""
    if not (folder / MARKER).is_file():
        return {}
    databases = recognise(folder, {"entries*.sqlite": rb"SQLite format 3.*stamp TEXT, digest TEXT, imported"})
    try:
        description = read_description(folder)
    except DistillkitError:
        description = None
    if not description and not databases:
        return {}
    names = [path.name for path in folder.iterdir()]
    found = {name: file_checksum(folder / name) for name in names if re.fullmatch(STRUCTURES, name)}
    if not description:
        copies = [name for copy in ("model", "model.onnx") for name in _copy_files(copy) if (folder / name).is_file()]
        return (
            found
            | dict.fromkeys(copies, UNKNOWN_CONTENT)
            | dict.fromkeys(databases.keys() & {"entries.sqlite"}, ANY_CONTENT)
        )
    is_intact = has_intact_copy(folder, description)
    for name in _copy_files(description.copy_name):
        found[name] = file_checksum(folder / name) if is_intact else UNKNOWN_CONTENT
    return found | {MARKER: file_checksum(folder / MARKER)} | dict.fromkeys(_database_files(description), ANY_CONTENT)


def stored_databases(ledger: Ledger) -> list[str]:
    return [name for name in ledger.names(DATABASES) if (ledger.folder / name).exists()]


def recover_description(ledger: Ledger, model: Path, spec: ModelSpec) -> Description | None:
    """For a lost index.json: if the folder has one database and one model, which is this one, they belong together."""
    copies = {name.partition("/")[0] for name in ledger.names(rf"{MODELS}(/.*)?") if (ledger.folder / name).exists()}
    if len(databases := stored_databases(ledger)) != 1 or len(copies) != 1:
        return None
    description = _describe(model_identity(model), spec, copies.pop(), databases[0])
    return description if has_intact_copy(ledger.folder, description) else None


def _describe(identity: str, spec: ModelSpec, copy_name: str, database: str) -> Description:
    return Description(
        model=identity,
        space=spec.space,
        dim=spec.dim,
        normalize=spec.normalize,
        size=spec.preprocessing.size,
        distilled_at=spec.distilled_at,
        copy_name=copy_name,
        database=database,
    )


def set_up(ledger: Ledger, model: Path, spec: ModelSpec, old: Description | None, anew: bool) -> Description:
    """Put a sound copy of the model in the folder, and choose the database. Neither touches the old index."""
    identity = model_identity(model)
    same_model = old is not None and old.model == identity and old.copy_name.endswith(".onnx") == model.is_file()
    if old and same_model:
        copy_name = old.copy_name
    else:
        # Free in both forms, since format 1 tells its copy by which of them is there.
        copy_name = _unused(ledger.folder, "model", "", ".onnx") + (".onnx" if model.is_file() else "")
    database = old.database if old and not anew else _unused(ledger.folder, "entries", ".sqlite") + ".sqlite"
    description = _describe(identity, spec, copy_name, database)
    for name in _copy_files(copy_name):
        if not (same_model and ledger.is_ours(name)):
            with ledger.writing(name) as scratch:
                shutil.copyfile(model if model.is_file() else model / Path(name).name, scratch)
    if description.database not in ledger:
        ledger.record(dict.fromkeys(_database_files(description), ANY_CONTENT))
    return description


def publish(ledger: Ledger, description: Description) -> None:
    ledger.write_json(MARKER, description.model_dump())


def remove_unused(ledger: Ledger, description: Description | None, structures: list[str]) -> None:
    """The parts of earlier indexes, and of attempts that failed."""
    used = [*_copy_files(description.copy_name), *_database_files(description), *structures] if description else []
    for name in ledger.names(PARTS):
        if name not in used:
            with suppress(PermissionError):  # Windows keeps a file that a search has open; the next update removes it
                ledger.remove([name])


def _copy_files(copy_name: str) -> list[str]:
    return [copy_name] if copy_name.endswith(".onnx") else [f"{copy_name}/{name}" for name in (WEIGHTS, DESCRIPTION)]


def _database_files(description: Description) -> list[str]:
    return [description.database, f"{description.database}-journal"]


def _unused(folder: Path, stem: str, *suffixes: str) -> str:
    """The stem, numbered if need be, so that it is free with each of the suffixes."""
    stems = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(free for free in stems if not any(os.path.lexists(folder / (free + suffix)) for suffix in suffixes))
