"""Queries that the verifier's constants were set on: `python -m benchmarks.hard_queries ORIGINALS OUT`.

It writes a `copies` data set from a folder of originals. Its edits are Pillow's, not those that models train on.
Beside photos, it holds text pages and screenshots that share their frames.
"""

import csv
import io
from functools import partial
from pathlib import Path

import click
import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from distillkit import load_image
from distillkit.data.listing import find_images
from distillkit.tasks.query_layouts import GRIDS, LAYOUTS, random_words

WITHOUT_SOURCE, PAGES = 0.2, 20


def colour(rng):
    return tuple(rng.integers(256, size=3).tolist())


def crop(rng, image, _):
    size = np.sqrt(rng.uniform(0.3, 0.85) * np.array([stretch := rng.uniform(0.7, 1.4), 1 / stretch])).clip(max=1)
    corner = rng.random(2) * (1 - size)
    return image.crop((*(corner * image.size), *((corner + size) * image.size)))


def recolour(rng, image, _):
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.5, 1.6))
    return image


def jpeg(rng, image, _, qualities=(8, 45)):
    image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(*qualities)))
    return Image.open(file).convert("RGB")


def text(rng, image, _):
    image, font = image.copy(), ImageFont.load_default(int(image.height * rng.uniform(0.08, 0.2)))
    for _ in range(rng.integers(1, 3)):
        place = tuple(rng.random(2) * (0.3, 0.85) * image.size)
        ImageDraw.Draw(image).text(place, random_words(rng, 3), colour(rng), font, stroke_width=1)
    return image


def captions(rng, image, _):
    image, height = image.copy(), image.height
    draw = ImageDraw.Draw(image)
    if rng.random() < 0.4:
        top = rng.uniform(0, 0.75) * height
        draw.rectangle((0, top, image.width, top + height * rng.uniform(0.15, 0.25)), colour(rng))
    for _ in range(rng.integers(1, 4)):
        place, font = rng.random(2) * (0.3, 0.85) * image.size, ImageFont.load_default(height * rng.uniform(0.08, 0.18))
        draw.text(tuple(place), random_words(rng, 3).upper(), colour(rng), font, stroke_width=2, stroke_fill="black")
    return image


def sticker(rng, image, _):
    image, size = image.copy(), rng.uniform(0.2, 0.45, 2) * image.size
    corner = rng.random(2) * (image.size - size)
    ImageDraw.Draw(image).ellipse((*corner, *(corner + size)), colour(rng))
    return image


def paste(rng, image, backdrop):
    backdrop = backdrop.copy()
    image = ImageOps.contain(image, tuple(int(side * rng.uniform(0.5, 0.85)) for side in backdrop.size))
    backdrop.paste(image, tuple((rng.random(2) * np.subtract(backdrop.size, image.size)).astype(int).tolist()))
    return backdrop


def perspective(rng, image, _):
    corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) + rng.uniform(-0.15, 0.15, (4, 2))
    matrix = cv2.getPerspectiveTransform(*np.float32([np.round(corners) * image.size, corners * image.size]))
    return Image.fromarray(cv2.warpPerspective(np.asarray(image), matrix, image.size))


def noise(rng, image, _):
    noisy = image + rng.normal(0, rng.uniform(3, 15), (image.height, image.width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def photograph(rng, image, backdrop):
    """A stand-in for a camera: a slanted, slightly bent print, with uneven light, glare, blur and noise."""
    side, corners = 640, np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])
    shape = np.divide(image.size, max(image.size)) * rng.uniform(0.55, 0.85)
    seen = ((corners - 0.5) * shape + 0.5 + rng.uniform(-0.07, 0.07, (4, 2))) * side
    back = cv2.getPerspectiveTransform(np.float32(seen), np.float32(corners * image.size))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), -1)
    bent = (grid * (1 + rng.uniform(-0.02, 0.02) * (grid**2).sum(-1, keepdims=True)) + 1) * side / 2
    scene = np.array(backdrop.resize((side, side)).filter(ImageFilter.GaussianBlur(3)))
    places = cv2.perspectiveTransform(np.float32(bent), back)
    cv2.remap(np.asarray(image), places, None, cv2.INTER_LINEAR, scene, cv2.BORDER_TRANSPARENT)
    glare = rng.uniform(0, 0.5) * np.exp(-((grid - rng.uniform(-0.6, 0.6, 2)) ** 2).sum(-1) / 0.08)
    light = (0.8 + grid @ rng.uniform(-0.2, 0.2, 2))[..., None] * rng.uniform(0.85, 1.15, 3)
    shot = (scene / 255) ** rng.uniform(0.7, 1.4) * light + glare[..., None]
    shot = cv2.GaussianBlur(shot, (0, 0), rng.uniform(0.7, 2)) + rng.normal(0, 0.02, shot.shape)
    return Image.fromarray((shot.clip(0, 1) * 255).astype(np.uint8))


EDITS = {
    "crop": crop,
    "recolour": recolour,
    "jpeg": jpeg,
    "text": text,
    "sticker": sticker,
    "paste": paste,
    "perspective": perspective,
    "noise": noise,
    "shrink": lambda rng, image, _: ImageOps.scale(image, rng.uniform(0.2, 0.5)),
    "stretch": lambda rng, image, _: image.resize((image.width, round(image.height * rng.uniform(0.6, 1.5)))),
    "flip": lambda rng, image, _: ImageOps.mirror(image),
    "grey": lambda rng, image, _: image.convert("L").convert("RGB"),
    "blur": lambda rng, image, _: image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3.5))),
    "rotate": lambda rng, image, _: image.rotate(rng.uniform(-30, 30), Image.BILINEAR, expand=rng.random() < 0.5),
    "border": lambda rng, image, _: ImageOps.expand(image, int(image.width * rng.uniform(0.05, 0.3)), colour(rng)),
}


HEAVY = {"captions": captions, "jpeg": partial(jpeg, qualities=(5, 25))} | {
    name: EDITS[name] for name in ("crop", "rotate", "recolour")
}


def text_page(rng):
    """A letter under a letterhead that all of them share."""
    page, frame = Image.new("RGB", (850, 1100), "white"), np.random.default_rng(0)
    draw, lines = ImageDraw.Draw(page), rng.integers(6, 30)
    draw.text((70, 50), random_words(frame, 3), "navy", ImageFont.load_default(54))
    for top in (120, 140, 160, 1020, 1040):
        draw.text((70, top), random_words(frame, 14), "grey", ImageFont.load_default(14))
    for line in range(lines):
        draw.text((70, 230 + 26 * line), random_words(rng, 13), "black", ImageFont.load_default(17))
    return page


def post(rng, picture):
    """A screenshot that differs from the others in its picture alone."""
    return LAYOUTS["screenshot"](np.random.default_rng(rng.integers(3)), [ImageOps.fit(picture, (400, 300))])


def queries_of(rng, picture, others, backdrop, edits):
    """Each with its edits, and how many of the others it shows."""
    for _ in range(2):
        names, image = rng.choice(list(edits), rng.integers(1, 4), replace=False), picture
        for name in names:
            image = edits[name](rng, image, backdrop)
        yield ImageOps.contain(image, (320, 320)) if max(image.size) > 320 else image, "+".join(names), 0
    name = rng.choice([*LAYOUTS, "photograph"])
    if name == "photograph":
        yield photograph(rng, picture, backdrop), name, 0
    elif name == "collage":
        more = rng.choice(list(GRIDS)) - 1
        yield LAYOUTS[name](rng, [picture, *others[:more]]), name, more
    else:
        yield LAYOUTS[name](rng, [picture, backdrop]), name, 0


@click.command()
@click.argument("originals", type=click.Path(exists=True))
@click.argument("out", type=Path)
@click.option("--seed", default=0)
@click.option("--heavy", is_flag=True, help="Fewer kinds of edit, with large captions and very rough JPEG.")
def main(originals, out, seed, heavy):
    rng, rows = np.random.default_rng(seed), [("query", "reference", "edits")]
    for name in ("references", "queries"):
        (out / name).mkdir(parents=True)
    paths = rng.permutation(find_images(originals)).tolist()
    pictures = [ImageOps.contain(load_image(path, 480), (480, 480)) for path in paths]
    absent = round(WITHOUT_SOURCE * len(pictures))
    names = ["" if number < absent else f"{number}-{Path(path).stem}.jpg" for number, path in enumerate(paths)]

    def add(image, sources, edits):
        image.save(out / "queries" / (name := f"q{len(rows):04}.jpg"), quality=85)
        rows.extend((name, source, edits) for source in [source for source in sources if source] or [""])

    for number, (name, picture) in enumerate(zip(names, pictures)):
        if name:
            picture.save(out / "references" / name, quality=95)
        near = [(number + step) % len(pictures) for step in range(1, max(GRIDS))]
        backdrop = pictures[(number + 1) % absent]
        for image, edits, more in queries_of(
            rng, picture, [pictures[n] for n in near], backdrop, HEAVY if heavy else EDITS
        ):
            add(image, [name, *(names[other] for other in near[:more])], edits)
    for number in range(2 * PAGES):
        blots = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((400, 300), Image.BICUBIC)
        for kind, page in (("text_page", text_page(rng)), ("post", post(rng, blots))):
            if name := f"{kind}-{number}.png" * (number < PAGES):
                page.save(out / "references" / name)
            add(ImageOps.scale(page, rng.uniform(0.5, 1)), [name], kind)
    with (out / "ground_truth.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
