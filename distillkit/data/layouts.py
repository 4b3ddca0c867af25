"""Users' own layouts: class folders, a manifest, and copies with their ground truth."""

import os
import re
import unicodedata
from pathlib import Path

from distillkit.console import log
from distillkit.data.items import Item
from distillkit.data.listing import find_images, is_hidden
from distillkit.data.tables import existing_file, read_table
from distillkit.errors import DistillkitError, did_you_mean, some

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
ROLES = {"query": "query", "gallery": "gallery"}


def read_folders(root: Path, labelled: bool = True, by_content: bool = True) -> list[Item]:
    """An image's class is the path of its folder, below the split folder if there are such."""
    tops = (
        sorted(name for name in os.listdir(root) if not is_hidden(name) and os.path.isdir(root / name))
        if root.is_dir()
        else []
    )
    splits = {root / top: SPLITS[top.lower()] for top in tops if top.lower() in SPLITS}
    others = [top for top in tops if root / top not in splits]
    has_splits = len(splits) > bool(others)  # one folder called "train" among others is a class
    if not has_splits and any(path.is_dir() and not is_hidden(path.name) for top in splits for path in top.glob("*")):
        raise DistillkitError(
            f"{root} has a {next(iter(splits)).name} folder beside {some(others)}; "
            "call the split folders train, val and test, or list the images in a manifest"
        )
    if has_splits and others:
        log.warning("only the train, val and test folders of %s are used, not: %s", root, some(others))
    items = [
        Item(path, os.path.dirname(path)[len(os.path.join(folder, "")) :].replace(os.sep, "/") or None, split)
        for folder, split in (splits.items() if has_splits else [(root, None)])
        for path in find_images(folder, by_content=by_content)
    ]
    loose = [item.key for item in items if item.label is None]
    if labelled and 0 < len(loose) < len(items):
        raise DistillkitError(
            f"some images are in class folders and some are not: {some(loose)}. "
            "Move them, or set data.labelled=false to ignore the folders"
        )
    return items


def read_manifest(root: Path, labelled: bool = True) -> list[Item]:
    table = root / "manifest.csv" if root.is_dir() else root
    folder, items = str(table.parent), []
    for line, (name, label, split, role) in read_table(table, ("path",), ("label", "split", "role")):
        try:
            path = existing_file(name or "", folder)
            if path is None:
                raise DistillkitError(f"the image {name!r} does not exist")
            if label == "" and labelled:
                raise DistillkitError("the label is empty; fill it in, or set data.labelled=false")
            label = label and " ".join(unicodedata.normalize("NFC", label).split())
            split = None if split is None else _choose("split", split, SPLITS)
            items.append(Item(path, label, split, _choose("role", role, ROLES) if role else None))
        except DistillkitError as error:
            raise DistillkitError(f"{table}, line {line}: {error}") from None
    if not items:
        raise DistillkitError(f"no images in {table}")
    if labelled and items[0].label is None:
        log.warning("%s has no `label` column, so its images count as unlabelled", table)
    return items


def _choose(column: str, cell: str, choices: dict[str, str]) -> str:
    if cell.lower() not in choices:
        known = ", ".join(dict.fromkeys(choices.values()))
        raise DistillkitError(f"the {column} {cell!r} is not one of {known}{did_you_mean(cell.lower(), choices)}")
    return choices[cell.lower()]


def read_copies(root: Path, by_content: bool = True) -> list[Item]:
    """Originals are labelled with their own path, and queries with their sources'."""
    truth = root / "ground_truth.csv"
    if not truth.exists() and not (root / "queries").is_dir():
        return [Item(path, path) for path in find_images(root, by_content=by_content)]
    references = find_images(root / "references", by_content=by_content)
    train = find_images(root / "train", by_content=by_content) if (root / "train").is_dir() else references
    return [
        *(Item(path, path, "train") for path in train),
        *(Item(path, path, "test", "gallery") for path in references),
        *_read_queries(root, truth, set(references)),
    ]


def _read_queries(root: Path, truth: Path, references: set[str]) -> list[Item]:
    queries: dict[str, Item] = {}
    for line, (name, source_name, edits) in read_table(truth, ("query", "reference"), ("edits",)):
        path = existing_file(name or "", str(root / "queries"), str(root))
        source = existing_file(source_name, str(root / "references"), str(root)) if source_name else None
        if path is None:
            raise DistillkitError(f"{truth}, line {line}: the query {name!r} is not in {root / 'queries'}")
        if source_name and source not in references:
            raise DistillkitError(
                f"{truth}, line {line}: the reference {source_name!r} is not in {root / 'references'}"
            )
        query = queries.setdefault(path, Item(path, source, "test", "query"))
        if bool(query.label) != bool(source):
            raise DistillkitError(f"{truth}, line {line}: one line gives {name!r} a reference, and another gives none")
        names = re.split("[+,;|]", unicodedata.normalize("NFKC", edits or "").lower())
        kinds = (kind.strip() for kind in names if kind.strip())
        query.edits = tuple(dict.fromkeys([*query.edits, *kinds]))
        if source:
            query.set_labels([*query.labels, source])
    if not any(query.label for query in queries.values()):
        raise DistillkitError(f"{truth} names no query that has a reference")
    if unlisted := [path for path in find_images(root / "queries") if path not in queries]:
        log.warning("%d queries are not in %s and are not scored: %s", len(unlisted), truth, some(unlisted))
    return list(queries.values())
