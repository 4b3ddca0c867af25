"""From a recipe's data section to checked, split images."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from distillkit.console import log
from distillkit.data import layouts, published
from distillkit.data.demo import read_demo
from distillkit.data.inspection import inspect_items
from distillkit.data.items import Dataset, Holdout, Item, Kind, fingerprint, short_digests
from distillkit.errors import DistillkitError, some
from distillkit.files import digest
from distillkit.recipe.schema import Data

DEFAULT_VAL_FRACTION, FEW_CLASSES_VAL_FRACTION = 0.5, 0.3
MIN_CLASSES_TO_SPLIT = 4
MAX_HELD_OUT_UNLABELLED = 5000
FEW_TO_RANK = 50
PUBLISHED = ("cub", "cars196", "sop", "inshop")  # scored on their official lists, as the papers do


def list_items(data: Data, cache: Path | None = None, by_content: bool = True) -> list[Item]:
    readers: dict[str, Callable[[Path], list[Item]]] = {
        "folders": lambda root: layouts.read_folders(root, data.labelled, by_content),
        "manifest": lambda root: layouts.read_manifest(root, data.labelled),
        "copies": lambda root: layouts.read_copies(root, by_content),
        "cub": published.read_cub,
        "cars196": published.read_cars196,
        "sop": published.read_sop,
        "inshop": published.read_inshop,
        "demo": lambda _: read_demo(cache),
    }
    return readers[data.layout](data.root or Path())


def load_dataset(
    data: Data,
    cache: Path | None = None,
    workers: int | None = None,
    stop_early: bool = True,
    once_unreadable: Mapping[str, str] | None = None,
) -> Dataset:
    """`once_unreadable` asks for the list of a run of format 1: by suffix, and without the files it could not read."""
    items = list_items(data, cache, by_content=once_unreadable is None)
    reasons = once_unreadable or {}
    passed_over = {item.path: reasons[item.path] for item in items if item.path in reasons}
    wanted = [item for item in items if item.path not in passed_over]
    unreadable = inspect_items(wanted, cache, workers, stop_early) | passed_over
    items = [item for item in items if item.digest]
    if not items:
        raise DistillkitError(f"no readable images in {data.root}")
    dataset = split_items(items, data)
    dataset.unreadable = unreadable
    return dataset


def split_items(items: list[Item], data: Data) -> Dataset:
    labelled = data.labelled and items[0].label is not None
    kind: Kind = "copies" if data.layout == "copies" else "classes" if labelled else "unlabelled"
    items = _identify_originals(items) if kind == "copies" else _without_repeats(items)
    train, val, test = (
        [item for item in items if (item.split or "train") == name] for name in ("train", "val", "test")
    )
    if val and not test:
        val, test = [], val
    if not test:
        train, test = _hold_out(train, kind, data.test_fraction, ("test", data.split_seed))
    val_fraction = data.val_fraction or (DEFAULT_VAL_FRACTION if data.score_on == "val" else 0)
    sizes = Counter(item.label for item in train).values() if kind == "classes" else ()
    if data.val_fraction is None and MIN_CLASSES_TO_SPLIT <= len(sizes) < data.val_below_classes and min(sizes) > 1:
        val_fraction = val_fraction or FEW_CLASSES_VAL_FRACTION
    if val_fraction and not val and (train or data.score_on == "val"):
        train, val = _hold_out(train, kind, val_fraction, ("val", data.split_seed))
    if data.score_on == "val":
        val, test = [], val
    held_out = {item.digest for item in val + test}
    shared = [item.path for item in train if item.digest in held_out]
    if shared and kind == "copies":
        log.warning("%d training originals are also references; scores on them will not hold for new ones", len(shared))
    elif shared:
        log.warning("%d training images are also held out, and are not trained on: %s", len(shared), some(shared))
        train = [item for item in train if item.digest not in held_out]
    fingerprints = {
        "train": fingerprint(train),
        "val": fingerprint(_by_role(val, kind).items),
        "test": fingerprint(_by_role(test, kind).items),
    }
    repeated: list[str] = []
    if data.layout not in PUBLISHED:
        test, val, repeated = _each_file_once(test, val, kind)
    holdouts = _holdout(val, kind) if val else None, _holdout(test, kind)
    return Dataset(kind, train, *holdouts, {}, len(shared), repeated, fingerprints=fingerprints)


def leave_out_trained(dataset: Dataset, trained_on: Mapping[str, np.ndarray]) -> None:
    """Take the models' training images, as short digests, out of the test set. A ground truth's references stay."""
    items = dataset.test.items
    scored = short_digests(items)
    by_role = {role: np.isin(scored, digests) for role, digests in trained_on.items()}
    seen = np.any(list(by_role.values()), 0)
    if not seen.any() or (dataset.kind == "copies" and dataset.test.queries):
        return
    if (~seen).sum() < 2:
        raise DistillkitError("the models were trained on these images, so there is nothing left to score them on")
    paths = [item.path for item, is_seen in zip(items, seen) if is_seen]
    role = max(by_role, key=lambda role: by_role[role].sum())
    log.warning("%d test images were in the %s's training data, and are left out: %s", len(paths), role, some(paths))
    dataset.test = _holdout([item for item, is_seen in zip(items, seen) if not is_seen], dataset.kind)
    dataset.trained_on_left_out = len(paths)


def _each_file_once(test: list[Item], val: list[Item], kind: Kind) -> tuple[list[Item], list[Item], list[str]]:
    """A copy of a held-out file would be its best match. The test set keeps such a file, and there the gallery."""
    first: dict[tuple[str, object], Item] = {}
    for items in (test, val):
        for item in sorted(items, key=lambda item: item.role == "query"):
            # To a copy detector, a query with an original's bytes is a fair one.
            first.setdefault((item.digest, kind == "copies" and item.role), item)
    kept = set(map(id, first.values()))
    repeated = [item.path for item in test + val if id(item) not in kept]
    if repeated:
        log.warning("%d held-out files repeat another's bytes, and count once: %s", len(repeated), some(repeated))
    return [item for item in test if id(item) in kept], [item for item in val if id(item) in kept], repeated


def _without_repeats(items: list[Item]) -> list[Item]:
    """A file that is listed twice would be its own best match."""
    if len({item.path for item in items}) == len(items):
        return items
    unique: dict[tuple[str, str | None, str | None], Item] = {}
    for item in items:
        first = unique.setdefault((item.path, item.split, item.role), item)
        if first.label != item.label:
            raise DistillkitError(f"{item.path} is listed with two labels, {first.label!r} and {item.label!r}")
    return list(unique.values())


def _identify_originals(items: list[Item]) -> list[Item]:
    """Byte-identical originals become one. A query whose source is unreadable cannot be scored."""
    identity: dict[str | None, str | None] = {item.path: item.digest for item in items if item.role != "query"}
    identity[None] = None
    unique: dict[tuple[str | None, str], Item] = {}
    for item in items:
        if item.label in identity:
            item.label = identity[item.label]
            unique.setdefault((item.split, item.path if item.role == "query" else item.digest), item)
    return list(unique.values())


def _hold_out(items: list[Item], kind: Kind, fraction: float, seed: object) -> tuple[list[Item], list[Item]]:
    """Whole classes go to one side. Without classes, identical files do."""
    groups = [item.label if kind == "classes" else item.digest for item in items]
    order = sorted(set(groups), key=lambda group: digest(f"{seed}{group}".encode(errors="surrogatepass")))
    count = max(2, round(len(order) * fraction))
    if kind != "classes" and fraction < 1:
        count = min(count, MAX_HELD_OUT_UNLABELLED)
    if len(order) < count + (fraction < 1):
        what = "classes" if kind == "classes" else "different images"
        hint = "; if the folders are not classes, set data.labelled=false" if kind == "classes" else ""
        raise DistillkitError(f"{len(order)} {what} are too few to train on some and score on others{hint}")
    held = set(order[:count])
    return (
        [item for item, group in zip(items, groups) if group not in held],
        [item for item, group in zip(items, groups) if group in held],
    )


def _by_role(items: list[Item], kind: Kind) -> Holdout:
    gallery = [item for item in items if item.role != "query"]
    if kind == "copies":
        return Holdout(kind, [item for item in items if item.role == "query"], gallery)
    has_roles = any(item.role for item in items)
    holdout = Holdout(kind, [item for item in items if item.role != "gallery"] if has_roles else gallery, gallery)
    if has_roles and {item.path for item in holdout.queries} & {item.path for item in gallery}:
        raise DistillkitError("give every held-out image one role, query or gallery, or give none a role")
    return holdout


def _holdout(items: list[Item], kind: Kind) -> Holdout:
    holdout = _by_role(items, kind)
    if kind == "copies":
        return holdout
    gallery = holdout.gallery
    sizes = Counter(item.label for item in gallery)
    if not holdout.queries or len(gallery) < 2:
        raise DistillkitError("the held-out images need at least one query and two gallery images")
    if kind == "unlabelled" and len(gallery) < FEW_TO_RANK:
        log.warning("any top 10 covers much of %d held-out images, so the agreement will read high", len(gallery))
    if kind == "classes" and not any(sizes[query.label] > holdout.same_images for query in holdout.queries):
        raise DistillkitError("no held-out query has another image of its class to find; identical files count once")
    return holdout
