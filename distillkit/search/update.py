"""Creating an index, and bringing it up to date."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import compress
from pathlib import Path

import numpy as np

from distillkit.data.listing import as_list, find_images
from distillkit.errors import DistillkitError, NewerFormat, some
from distillkit.evaluation.own_gallery import OwnGallery
from distillkit.files import PathLike
from distillkit.ledger import Ledger, claim_folder
from distillkit.models.base import Model
from distillkit.models.loading import load_model
from distillkit.models.spec import ModelSpec
from distillkit.recipe.plugins import Trusted
from distillkit.results import IndexChanges
from distillkit.search import layout
from distillkit.search.changes import Changes
from distillkit.search.embeddings import embed_files
from distillkit.search.features import update_features
from distillkit.search.layout import INDEX_FORMAT, MARKER, Description
from distillkit.search.store import CHUNK, Entry, Store

Rows = dict[str, tuple[Entry, np.ndarray]]


def index(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    out: PathLike,
    factory: str | None = None,
    prune: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    trust_code: Trusted = (),
) -> IndexChanges:
    """Create an index, or bring it up to date.

    Args:
        model: The gallery model: a model folder, or an exported ONNX file.
        images: Files, folders, or .npz files of embeddings that the model made.
        out: The index folder.
        factory: A faiss factory string, or `auto` to choose by size. By default the index keeps its own.
        prune: Whether over a tenth of a folder's entries may be dropped.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.
        overwrite: Whether an index in that folder is replaced, not updated.
        trust_code: The files, modules or classes that the model may run.

    Returns:
        The number of entries, and counts of what changed.
    """
    folder, sources = Path(out), [os.path.abspath(source) for source in as_list(images)]
    archives = [source for source in sources if source.lower().endswith(".npz")]
    places = [source for source in sources if source not in archives]
    updates = (folder / MARKER).exists() and not overwrite
    vanished = [place for place in places if not os.path.lexists(place)] if prune and updates else []
    files = find_images([place for place in places if place not in vanished], allow_none=bool(archives) or updates)
    loaded = load_model(model, device, trust_code)
    from distillkit.search.structure import check_factory, update_structure  # faiss must load after torch

    check_factory(factory or "auto", loaded.spec.dim)
    galleries = _read_galleries(archives, loaded)
    with claim_folder(folder, MARKER, overwrite, layout.recognise_index) as ledger:
        published, structures = _old_index(ledger, Path(model), loaded.spec, overwrite), ledger.names(layout.STRUCTURES)
        anew = overwrite or not published or not (folder / published.database).exists()
        was_empty = not layout.stored_databases(ledger)
        try:
            description = layout.set_up(ledger, Path(model), loaded.spec, published, anew)
            with closing(Store(folder, description, create=True)) as store:
                with store.transaction():
                    known = store.entries()
                imported = [file for gallery, _ in galleries for file in gallery.files if file]
                changes = Changes(
                    known, files, imported, [place for place in places if not os.path.isfile(place)], prune
                )
                added, unreadable, unverified = _new_rows(changes, galleries, loaded, store)
                if not known and not added:
                    raise DistillkitError("none of the images could be read")
                if published and not anew and published.format < INDEX_FORMAT:
                    layout.publish(ledger, published := description)  # before it has rows that format 1 cannot read
                replaced = [changes.entries[path][0] for path in added if path in changes.entries]
                with store.transaction():
                    added_after, dropped = store.last_id(), changes.dropped
                    store.drop([*dropped, *replaced])
                    store.revise(changes.revised)
                    store.add((entry for entry, _ in added.values()), (row for _, row in added.values()))
                    current = update_structure(store, ledger, factory, [*dropped, *replaced], added_after)
                    entries = store.count()
            structures += [] if anew else [current]  # the old database names it already
            if description != published or not ledger.is_ours(MARKER):
                layout.publish(ledger, description)
            published, structures = description, [current]
        finally:
            _tidy(ledger, published, structures, was_empty)
        if loaded.detects_copies:
            with closing(Store(folder, description)) as store:
                update_features(store)
    return {
        "entries": entries,
        "added": len(added) - len(replaced),
        "changed": len(replaced),
        "moved": len(changes.moves),
        "dropped": len(dropped),
        "unreadable": unreadable,
        "unverified": unverified,
    }


def _read_galleries(archives: list[str], model: Model) -> list[tuple[OwnGallery, bool]]:
    """Each with whether it could be verified."""
    galleries = [OwnGallery.read(Path(archive)) for archive in archives]
    if len(galleries) > 1:
        names = Counter(file or name for gallery in galleries for name, file in zip(gallery.names, gallery.files))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise DistillkitError(f"more than one of the .npz files has a row for {some(repeated)}")
    return [(gallery, gallery.verify(model)) for gallery in galleries]


def _old_index(ledger: Ledger, model: Path, spec: ModelSpec, overwrite: bool) -> Description | None:
    """Refuses another model's index, and one that is beyond repair, unless it may be discarded."""
    folder, advice = ledger.folder, "Pass --overwrite to discard the index and start again"
    if not (folder / MARKER).exists() and not layout.stored_databases(ledger):
        return None
    try:
        old = layout.read_description(folder)
    except DistillkitError as error:
        recovered = None if isinstance(error, NewerFormat) else layout.recover_description(ledger, model, spec)
        if recovered or overwrite:
            return recovered
        raise DistillkitError(f"{error}. {advice}") from None
    if not overwrite and (folder / old.database).exists() and old.model != layout.model_identity(model):
        raise DistillkitError(
            f"{model} is not the gallery model of {folder} (space {old.space}), and only that one adds to "
            f"it; its copy is {folder / old.copy_name}. {advice}"
        )
    return old


def _tidy(ledger: Ledger, published: Description | None, structures: list[str], was_empty: bool) -> None:
    """Parts that a lost index.json named stay. A failure here must not hide the one that led here."""
    with suppress(DistillkitError):  # an interruption can come just after the switch
        published = layout.read_description(ledger.folder)
    if published or was_empty:
        with suppress(DistillkitError, OSError):
            layout.remove_unused(ledger, published, structures)


def _new_rows(
    changes: Changes, galleries: list[tuple[OwnGallery, bool]], model: Model, store: Store
) -> tuple[Rows, int, int]:
    """With the counts of unreadable files and of unverified rows."""
    rows: Rows = {}
    unverified = 0
    if not changes.to_embed:  # reading every vector would slow down each small addition
        with store.transaction():
            damaged = store.damaged_ids()
        if damaged and not changes.embed_again(damaged):
            raise store.damaged()
    for gallery, verified in galleries:
        rows |= (imported := _imported_rows(gallery, changes, store))
        unverified += 0 if verified else len(imported)
    wanted = {entry.path: entry for entry in changes.to_embed}
    paths, vectors = embed_files(model, list(wanted))
    rows |= {path: (wanted[path], vector) for path, vector in zip(paths, vectors)}
    return rows, len(wanted) - len(paths), unverified


def _imported_rows(gallery: OwnGallery, changes: Changes, store: Store) -> Rows:
    """Those that the index does not hold already."""
    paths = (changes.names.get(file, file) if file else name for name, file in zip(gallery.names, gallery.files))
    rows = {path: row for row, path in enumerate(paths)}
    present, unchanged = [path for path in rows if path in changes.entries], set[str]()
    with store.transaction():
        for start in range(0, len(present), CHUNK):
            part = present[start : start + CHUNK]
            stored = store.vectors([changes.entries[path][0] for path in part])
            unchanged.update(compress(part, (stored == gallery.vectors[[rows[path] for path in part]]).all(1)))
    return {
        path: (Entry(path, changes.stamp(path, imported=True), None, True), gallery.vectors[row])
        for path, row in rows.items()
        if path not in unchanged
    }
