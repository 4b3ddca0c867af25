"""The published retrieval benchmarks, in the formats in which they are distributed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distillkit.data.items import Item
from distillkit.errors import DistillkitError, first_line, some


def _find(root: Path, *names: str) -> Path | None:
    """The first of these files in the root, or in the folder that the archive unpacked to."""
    for pattern in (*names, *(f"*/{name}" for name in names)):
        for path in sorted(root.glob(pattern)):
            return path
    return None


def _locate(root: Path, *names: str) -> Path:
    if path := _find(root, *names):
        return path
    raise DistillkitError(f"{root} has no {' or '.join(names)}" if root.exists() else f"{root} does not exist")


def _rows(path: Path, width: int, skip: int = 0) -> Iterator[list[str]]:
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines()[skip:], skip + 1):
        if cells := line.split():
            if len(cells) != width:
                raise DistillkitError(f"{path}, line {number}: expected {width} values, found {len(cells)}")
            yield cells


def _by_class(path: Path, label: int, last_train_class: int) -> Item:
    return Item(str(path), str(label), "train" if label <= last_train_class else "test")


def read_cub(root: Path) -> list[Item]:
    listing = _locate(root, "images.txt")
    labels = {image: int(label) for image, label in _rows(_locate(listing.parent, "image_class_labels.txt"), 2)}
    names = {row[0]: row[1] for row in _rows(listing, 2)}
    if unlabelled := sorted(names.keys() - labels.keys()):
        raise DistillkitError(f"image_class_labels.txt in {listing.parent} lacks the images {some(unlabelled)}")
    return [_by_class(listing.parent / "images" / name, labels[image], 100) for image, name in names.items()]


def read_cars196(root: Path) -> list[Item]:
    """Either form. The one whose images are there counts, since people keep the other's annotations beside it."""
    has_whole_set = _find(root, "car_ims") and _find(root, "cars_annos.mat")
    whole_form = ("cars_annos.mat",) if has_whole_set or not _find(root, "cars_train") else ()
    found = _locate(root, *whole_form, "cars_train_annos.mat", "devkit/cars_train_annos.mat")
    if found.name == "cars_annos.mat":
        return [_by_class(found.parent / str(row["relative_im_path"]), int(row["class"]), 98) for row in _mat(found)]
    test = _locate(root, "cars_test_annos_withlabels.mat", "devkit/cars_test_annos_withlabels.mat")
    items = []
    for annotations, name in ((found, "cars_train"), (test, "cars_test")):
        folder = _locate(root, f"{name}/{name}", name)
        items += [_by_class(folder / str(row["fname"]), int(row["class"]), 98) for row in _mat(annotations)]
    return items


def _mat(path: Path) -> Any:
    from scipy.io import loadmat

    try:
        rows = loadmat(path, squeeze_me=True)["annotations"].reshape(-1)
    except Exception as error:  # a failed download is often a web page under this name
        raise DistillkitError(f"{path} is not Cars196's annotation file: {first_line(error)}") from error
    if "class" not in (rows.dtype.names or ()):
        raise DistillkitError(f"{path} has no classes; the test annotations must be those with labels")
    return rows


def read_sop(root: Path) -> list[Item]:
    listings = {split: _locate(root, f"Ebay_{split}.txt") for split in ("train", "test")}
    return [
        Item(str(listing.parent / name), label, split)
        for split, listing in listings.items()
        for _, label, _, name in _rows(listing, 4, skip=1)
    ]


def read_inshop(root: Path) -> list[Item]:
    listing = _locate(root, "list_eval_partition.txt", "Eval/list_eval_partition.txt")
    folder = _locate(root, "Img/img", "img").parent
    return [
        Item(str(folder / name), label, "train") if use == "train" else Item(str(folder / name), label, "test", use)
        for name, label, use in _rows(listing, 3, skip=2)
    ]
