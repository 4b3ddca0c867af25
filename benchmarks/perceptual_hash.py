"""The copy-detection scores of perceptual hashes: `python -m benchmarks.perceptual_hash COPIES`."""

from pathlib import Path

import click
import imagehash
import numpy as np
import pdqhash

from distillkit import load_image
from distillkit.evaluation.copies import MATCHES
from distillkit.evaluation.ranking import Ranking
from distillkit.recipe.schema import Data
from distillkit.tasks.copies import score_ranking
from distillkit.tasks.splits import load_splits


def phash(image):
    return [imagehash.phash(image).hash.ravel()]


def pdq(image):
    """With its hashes for the seven mirrored and turned versions, which cost it nothing more."""
    return pdqhash.compute_dihedral(np.asarray(image))[0]


@click.command()
@click.argument("copies", type=click.Path(exists=True, path_type=Path))
def main(copies: Path) -> None:
    """COPIES has the `copies` layout, with queries and their ground truth."""
    test = load_splits(Data(layout="copies", root=copies.absolute())).test
    for hashes_of in (phash, pdq):
        # As vectors of +1 and -1, whose inner product is exact and falls with the Hamming distance.
        queries, gallery = (
            np.array([hashes_of(load_image(item)) for item in items], np.float32) * 2 - 1
            for items in (test.queries, test.gallery)
        )
        scores = (queries @ gallery[:, 0].T).max(1)
        ids = np.argsort(-scores, axis=1, kind="stable")[:, :MATCHES]
        metrics = score_ranking(Ranking(np.take_along_axis(scores, ids, 1), ids), test.queries, test.gallery)
        click.echo(f"{hashes_of.__name__}: top-1 {metrics['top1']:.1%}, micro-AP {metrics['micro_ap']:.1%}")


if __name__ == "__main__":
    main()
