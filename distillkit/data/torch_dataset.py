"""A torch `Dataset` of (image, label) as a list of images."""

import io
import os
import threading
from bisect import bisect_right
from collections.abc import Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset
from torchvision.datasets.folder import ImageFolder, default_loader

from distillkit.console import log, progress
from distillkit.data.images import load_image
from distillkit.data.items import UNKNOWN_FILE, Item
from distillkit.data.layouts import SPLITS
from distillkit.errors import DistillkitError, UnreadableImage, shortened
from distillkit.files import file_digest, stream_digest
from distillkit.recipe.plugins import import_object

Reference = str | dict[str, str]  # one, or one for each split
LABEL_KEYS = ("label", "labels", "target")
READ_TWICE = 16
_turn = threading.RLock()  # a DataLoader never calls one Dataset from two threads, so few are safe for that


def _load(reference: str) -> Any:
    """A Dataset, a mapping of them by split, or what a function or a class of that name makes."""
    found = import_object(reference)
    return found() if isinstance(found, type) or (callable(found) and not hasattr(found, "__len__")) else found


class _Datasets:
    """The data sets that a reference gives, by name. It is pickled as the reference, and each rank loads its own."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        found = _load(reference) if isinstance(reference, str) else {k: _load(v) for k, v in reference.items()}
        self.by_name: dict[str, Any] = dict(found) if isinstance(found, Mapping) else {"dataset": found}
        for name, dataset in self.by_name.items():
            if isinstance(found, Mapping) and name not in SPLITS:
                raise DistillkitError(f"data.dataset: the splits must be train, val and test, not {name!r}")
            if (
                not isinstance(dataset, Sized)
                or not hasattr(dataset, "__getitem__")
                or isinstance(dataset, IterableDataset)
            ):
                raise DistillkitError(f"data.dataset: it needs a length and an index, which {type(dataset)} lacks")

    def __reduce__(self) -> tuple[type, tuple[Reference]]:
        return _Datasets, (self._reference,)

    def sample(self, name: str, row: int) -> tuple[Any, Any]:
        with _turn:
            sample = self.by_name[name][row]
        if isinstance(sample, Mapping) and "image" in sample:
            return sample["image"], next((sample[key] for key in LABEL_KEYS if key in sample), None)
        if isinstance(sample, tuple | list):
            return sample[0], sample[1] if len(sample) > 1 else None
        return sample, None

    def read(self, name: str, row: int) -> bytes:
        with _turn:  # a PIL image may still have to read the Dataset's file
            image = self.sample(name, row)[0]
            return image if isinstance(image, bytes) else _encoded(_as_picture(image, f"{name}[{row}]"))


def read_dataset(reference: Reference, labelled: bool) -> list[Item]:
    datasets, items = _Datasets(reference), []
    for name, dataset in datasets.by_name.items():
        with progress("reading the dataset", len(dataset)) as advance:
            for row in range(len(dataset)):
                items.append(item := _item(datasets, name, row))
                if row < READ_TWICE and item.digest and item.digest != stream_digest(item.open()):
                    raise DistillkitError(
                        f"{item.key} differs each time it is read. Remove the Dataset's random transforms: "
                        "distillkit draws its own views, so that both networks get the same"
                    )
                advance()
    if labelled and items and items[0].label is None:
        log.warning("the dataset's samples have no label, so its images count as unlabelled")
    return items


def _item(datasets: _Datasets, name: str, row: int) -> Item:
    item = Item(f"{name}[{row}]", None, SPLITS.get(name), read=partial(datasets.read, name, row))
    try:
        folder, place = _unwrapped(datasets.by_name[name], row)
        image, label = folder.samples[place] if _only_loads_files(folder) else datasets.sample(name, row)
        item.label = _as_label(label, item.key)
        if isinstance(image, str | os.PathLike):
            return Item(os.path.abspath(image), item.label, item.split)
        if isinstance(image, bytes):
            item.length = len(image)
            return item
        picture = _as_picture(image, item.key)
        item.origin = file_digest(folder.samples[place][0]) if isinstance(folder, ImageFolder) else UNKNOWN_FILE
    except (OSError, UnreadableImage):  # inspecting the item then reports it as unreadable
        return item
    data = _encoded(picture)
    item.digest, item.aspect, item.length = stream_digest(io.BytesIO(data)), picture.width / picture.height, len(data)
    return item


def _unwrapped(dataset: Any, row: int) -> tuple[Any, int]:
    if type(dataset) is Subset:
        return _unwrapped(dataset.dataset, int(dataset.indices[row]))
    if type(dataset) is ConcatDataset:
        part = bisect_right(dataset.cumulative_sizes, row)
        return _unwrapped(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    return dataset, row


def _only_loads_files(dataset: Any) -> bool:
    """Then distillkit reads them itself: on all cores, and no larger than it needs."""
    is_plain = type(dataset) is ImageFolder and dataset.loader is default_loader
    return is_plain and dataset.transform is None and dataset.target_transform is None


def _as_label(label: Any, key: str) -> str | None:
    value = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float | None):
        raise DistillkitError(f"{key}: a label must be one number or text, not {shortened(repr(label))}")
    return None if value is None else str(value)


def _as_picture(image: Any, key: str) -> Image.Image:
    if isinstance(image, Image.Image):
        return load_image(image)
    if hasattr(image, "detach"):  # a tensor has its channels first
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 and len(image) <= 4 else image
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or (image.ndim == 3 and image.shape[2] > 4):
        raise DistillkitError(
            f"{key}: an image must be a PIL image, a path, a file's bytes, a (channels, height, width) tensor or a "
            f"(height, width, channels) array, not {type(image).__name__} {getattr(image, 'shape', '')}"
        )
    if image.dtype != np.uint8:
        # Resizing can overshoot a little.
        if image.dtype.kind != "f" or not -0.2 <= image.min() <= image.max() <= 1.2:
            raise DistillkitError(
                f"{key} has {image.dtype} values from {image.min():.3g} to {image.max():.3g}. Give uint8, or floats "
                "from 0 to 1, and remove any Normalize: each model normalises its own input"
            )
        image = np.rint(image.clip(0, 1) * 255).astype(np.uint8)
    return load_image(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))


def _encoded(picture: Image.Image) -> bytes:
    """PPM is the bare pixels behind a header, so it costs one copy."""
    picture.save(file := io.BytesIO(), "PPM")
    return file.getvalue()
