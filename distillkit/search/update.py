"""Creating an index, and bringing it up to date."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from distillkit.data.inspection import file_stamp
from distillkit.data.listing import as_list, find_images
from distillkit.errors import DistillkitError, some
from distillkit.evaluation.own_gallery import OwnGallery
from distillkit.files import PathLike, claim_folder, file_digest, remove
from distillkit.models.base import Model
from distillkit.models.loading import load_model
from distillkit.search.embeddings import embed_files
from distillkit.search.store import CHUNK, DATABASE, MARKER, Entry, Store, model_identity, read_description, start_index
from distillkit.threads import map_ahead

MAX_DROPPED = 0.1
Known = dict[str, tuple[int, Entry]]


@dataclass
class _Changes:
    added: dict[str, tuple[Entry, np.ndarray]] = field(default_factory=dict)
    restamped: dict[int, str | None] = field(default_factory=dict)
    unreadable: int = 0
    unverified: int = 0


def index(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    out: PathLike,
    factory: str | None = None,
    prune: bool = False,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """`images` are files, folders, or .npz files of embeddings that the model made. Returns what changed."""
    folder, sources = Path(out), [os.path.abspath(source) for source in as_list(images)]
    archives = [source for source in sources if source.lower().endswith(".npz")]
    places = [source for source in sources if source not in archives]
    files = find_images(places, allow_none=bool(archives) or ((folder / DATABASE).exists() and not overwrite))
    loaded = load_model(model, device)
    from distillkit.search.structure import check_factory, update_structure  # faiss must load after torch

    check_factory(factory or "auto", loaded.spec.dim)
    galleries = [OwnGallery.read(Path(archive)) for archive in archives]
    if len(galleries) > 1:
        names = Counter(file or name for gallery in galleries for name, file in zip(gallery.names, gallery.files))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise DistillkitError(f"more than one of the .npz files has a row for {some(repeated)}")
    verified = [gallery.verify(loaded) for gallery in galleries]
    with claim_folder(folder, MARKER, overwrite):
        if overwrite or not _holds_index(folder, Path(model)):
            start_index(folder, Path(model), loaded.spec)
        with closing(Store(folder, create=True)) as store:
            with store.transaction():
                known, changes = store.entries(), _Changes()
                deleted = _deleted(known, files, [place for place in places if os.path.isdir(place)], prune)
                for gallery, is_verified in zip(galleries, verified):
                    _import(gallery, is_verified, known, store, changes)
            _embed_changed([path for path in files if path not in changes.added], known, loaded, changes)
            if not known and not changes.added:
                raise DistillkitError("none of the images could be read")
            replaced = [known[path][0] for path in changes.added if path in known]
            with store.transaction():
                added_after = store.last_id()
                store.drop(dropped := sorted({*deleted, *replaced}))
                store.restamp(changes.restamped)
                store.add((entry for entry, _ in changes.added.values()), (row for _, row in changes.added.values()))
                current = update_structure(store, factory, dropped, added_after)
                entries = store.count()
        remove(*(path for path in folder.glob("neighbours-*.faiss") if path.name != current))
    return {
        "entries": entries,
        "added": len(changes.added) - len(replaced),
        "changed": len(replaced),
        "dropped": len(dropped) - len(replaced),
        "unreadable": changes.unreadable,
        "unverified": changes.unverified,
    }


def _holds_index(folder: Path, model: Path) -> bool:
    """Refuses another model's index."""
    if not (folder / MARKER).exists():
        return False
    description = read_description(folder)
    if (folder / DATABASE).exists() and description["model"] != model_identity(model):
        raise DistillkitError(
            f"{model} is not the gallery model of {folder} (space {description['space']}), and only that one adds to "
            "it; its copy is in the index. Pass --overwrite to discard the index and start again"
        )
    return (folder / DATABASE).exists()


def _deleted(known: Known, files: list[str], folders: list[str], prune: bool) -> list[int]:
    present, deleted = set(files), []
    for folder in folders:
        prefix = os.path.join(folder, "")
        inside = [
            (number, path) for path, (number, entry) in known.items() if path.startswith(prefix) and not entry.imported
        ]
        gone = [number for number, path in inside if path not in present and not os.path.lexists(path)]
        if len(gone) > MAX_DROPPED * len(inside) and not prune:
            raise DistillkitError(
                f"{len(gone)} of the {len(inside)} indexed images under {folder} are gone. "
                "If they were deleted, and this is not an unmounted disk, pass --prune"
            )
        deleted += gone
    return deleted


def _import(gallery: OwnGallery, verified: bool, known: Known, store: Store, changes: _Changes) -> None:
    rows = {file or name: row for row, (name, file) in enumerate(zip(gallery.names, gallery.files))}
    ids, unchanged = [known[path][0] for path in rows if path in known], set[str]()
    for start in range(0, len(ids), CHUNK):
        paths, stored = store.look_up(ids[start : start + CHUNK])
        unchanged.update(compress(paths, (stored == gallery.vectors[[rows[path] for path in paths]]).all(1)))
    for name, file, vector in zip(gallery.names, gallery.files, gallery.vectors):
        path = file or name
        if path not in unchanged:
            changes.added[path] = Entry(path, file and file_stamp(file, settled=False), None, True), vector
            changes.unverified += not verified


def _embed_changed(files: list[str], known: Known, model: Model, changes: _Changes) -> None:
    """A new stamp alone, as after copying or touching a file, costs a digest and no embedding."""

    def is_current(path: str) -> bool:
        entry = known[path][1] if path in known else None
        return bool(entry and entry.stamp and entry.stamp == file_stamp(path, settled=not entry.imported))

    wanted = {}
    for entry in map_ahead(_describe, (path for path in files if not is_current(path))):
        if entry.path in known and entry.digest and entry.digest == known[entry.path][1].digest:
            changes.restamped[known[entry.path][0]] = entry.stamp
        else:
            wanted[entry.path] = entry
    paths, vectors = embed_files(model, list(wanted))
    changes.added |= {path: (wanted[path], vector) for path, vector in zip(paths, vectors)}
    changes.unreadable = len(wanted) - len(paths)


def _describe(path: str) -> Entry:
    with suppress(OSError):
        return Entry(path, file_stamp(path), file_digest(path), False)
    return Entry(path, None, None, False)
