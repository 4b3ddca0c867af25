"""A small instance-retrieval set, made from twelve public-domain photos."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from distillkit.cache import folder_for_images
from distillkit.data.images import load_image
from distillkit.data.items import Item
from distillkit.files import replacing

PHOTOS = Path(__file__).with_name("demo_photos")
GRID, SHOTS, SIDE = 4, 6, 160
MIN_CONTRAST = 12


def read_demo(cache: Path | None, same_classes: bool = False) -> list[Item]:
    """A class is one patch of a photo, shot several times. Patches alternate between train and test.

    With `same_classes`, the test images are further shots of the training patches, as of a shop's products.
    """
    folder, items = folder_for_images(cache, "demo-1"), []
    for number, (name, photo, centre, radius) in enumerate(_patches()):
        splits = [("train", "test")[(number + number // GRID) % 2]] * SHOTS
        if same_classes:
            splits = splits + ["test"] * SHOTS if splits[0] == "train" else []
        for shot, split in enumerate(splits):
            path = folder / split / name / f"{shot}.jpg"
            if not path.exists():
                with replacing(path, durable=False) as scratch:
                    rng = np.random.default_rng([number, shot])
                    _shoot(photo, centre, radius, rng).save(scratch, "JPEG", quality=92)
            items.append(Item(str(path), name, split))
    return items


def _patches() -> Iterator[tuple[str, Image.Image, np.ndarray, float]]:
    for path in sorted(PHOTOS.glob("*.webp")):
        photo = load_image(path)
        cell = np.array(photo.size) / (GRID + 0.6)  # the margin keeps turned shots inside the photo
        for row, column in np.ndindex(GRID, GRID):
            centre, radius = cell * (column + 0.8, row + 0.8), float(cell.min()) / 2
            if np.asarray(photo.crop((*(centre - radius), *(centre + radius))).convert("L")).std() >= MIN_CONTRAST:
                yield f"{path.stem}-{row}{column}", photo, centre, radius


def _shoot(photo: Image.Image, centre: np.ndarray, radius: float, rng: np.random.Generator) -> Image.Image:
    """The patch from a slightly different place, angle and distance, in different light."""
    angle = rng.uniform(-0.35, 0.35)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]]) * rng.uniform(0.75, 1.1) + rng.uniform(-0.1, 0.1, (4, 2))
    quad = centre + radius * (corners @ turn + rng.uniform(-0.2, 0.2, 2))
    shot = photo.transform((SIDE, SIDE), Image.Transform.QUAD, tuple(quad.ravel()), Image.Resampling.BICUBIC)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        shot = enhancer(shot).enhance(rng.uniform(0.75, 1.25))
    return shot
