"""`duplicates` on generated crops: `python -m benchmarks.duplicates MODEL PHOTOS... --out FOLDER`."""

import statistics
import threading
import time
from pathlib import Path

import click
import numpy as np
from PIL import ImageOps

import distillkit
from benchmarks.hard_queries import EDITS
from distillkit.data.listing import find_images

COPIES = 0.05
MILD = "crop", "recolour", "jpeg", "text", "flip", "grey", "shrink"


def write_crops(photos, folder, count):
    """A photo gives up to four quarters, which do not overlap. A copy's name starts like its original's."""
    folder.mkdir(parents=True)
    rng, originals = np.random.default_rng(0), round(count * (1 - COPIES))
    copied = set(rng.choice(originals, count - originals, replace=False).tolist())
    for number in range(originals):
        quarter, place = divmod(number, len(photos))
        photo, corner = distillkit.load_image(photos[place], 480), np.array(divmod(quarter, 2), float)
        crop = ImageOps.contain(
            photo.crop((*(corner * photo.size // 2), *((corner + 1) * photo.size // 2))), (320, 320)
        )
        crop.save(folder / f"{number}.jpg", quality=90)
        if number in copied:
            EDITS[rng.choice(MILD)](rng, crop, None).save(folder / f"{number}.copy.jpg", quality=85)


@click.command()
@click.argument("model")
@click.argument("photos", nargs=-1, required=True)
@click.option("--out", type=Path, required=True, help="For the crops and their index.")
@click.option("--count", default=10_000, show_default=True)
def main(model, photos, out, count):
    if not (out / "crops").exists():
        write_crops(find_images(photos), out / "crops", count)
    distillkit.index(model, out / "crops", out / "index")
    waits, done = [], threading.Event()
    with distillkit.Index(out / "index") as index:

        def search_meanwhile():
            while not done.wait(1):
                started = time.perf_counter()
                index.search(out / "crops" / "0.jpg")
                waits.append(time.perf_counter() - started)

        (searcher := threading.Thread(target=search_meanwhile)).start()
        started = time.perf_counter()
        groups = index.duplicates()
        seconds = time.perf_counter() - started
        done.set()
        searcher.join()
    origins = [[Path(path).name.partition(".")[0] for path in group] for group in groups]
    found, mixed = sum(len(group) - len(set(group)) for group in origins), sum(len(set(group)) > 1 for group in origins)
    click.echo(f"{seconds:.0f} s: {found} of {round(count * COPIES)} copies found; {mixed} groups mix originals")
    click.echo(
        f"searches meanwhile: median {1000 * statistics.median(waits):.0f} ms, longest {1000 * max(waits):.0f} ms"
    )


if __name__ == "__main__":
    main()
