"""The copy-detection scores of a perceptual hash: `python -m benchmarks.perceptual_hash COPIES`."""

from pathlib import Path

import click
import imagehash
import numpy as np

from distillkit import load_image
from distillkit.evaluation.ranking import ArrayGallery
from distillkit.recipe.schema import Data
from distillkit.tasks.base import Embedded
from distillkit.tasks.copies import Copies
from distillkit.tasks.splits import load_splits


@click.command()
@click.argument("copies", type=click.Path(exists=True, path_type=Path))
def main(copies: Path) -> None:
    """COPIES has the `copies` layout, with queries and their ground truth."""
    test = load_splits(Data(layout="copies", root=copies.absolute())).test
    # As vectors of +1 and -1, whose inner product is exact and falls with the Hamming distance.
    queries, gallery = (
        np.array([imagehash.phash(load_image(item)).hash.ravel() for item in items], np.float32) * 2 - 1
        for items in (test.queries, test.gallery)
    )
    click.echo(Copies().score(Embedded(test.queries, test.gallery, queries, ArrayGallery(gallery))))


if __name__ == "__main__":
    main()
