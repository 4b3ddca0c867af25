"""From a recipe's data section to a list of images."""

from collections.abc import Callable
from pathlib import Path

from distillkit.data import layouts, published
from distillkit.data.demo import read_demo
from distillkit.data.items import Item
from distillkit.data.torch_dataset import read_dataset
from distillkit.recipe.schema import Data

PUBLISHED: dict[str, Callable[[Path], list[Item]]] = {
    "cub": published.read_cub,
    "cars196": published.read_cars196,
    "sop": published.read_sop,
    "inshop": published.read_inshop,
}


def list_items(data: Data, cache: Path | None = None, by_content: bool = True) -> list[Item]:
    if data.dataset:
        return read_dataset(data.dataset, data.labelled and data.layout != "copies")
    readers = PUBLISHED | {
        "folders": lambda root: layouts.read_folders(root, data.labelled, by_content),
        "manifest": lambda root: layouts.read_manifest(root, data.labelled),
        "copies": lambda root: layouts.read_copies(root, by_content),
        "demo": lambda _: read_demo(cache),
        "demo-shop": lambda _: read_demo(cache, same_classes=True),
    }
    return readers[data.layout](data.root or Path())
