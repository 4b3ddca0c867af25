"""Queries in which an original is only a part, or of which they are only a part, as people really post them."""

import string
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

Pictures = Sequence[Image.Image]
Layout = Callable[[np.random.Generator, Pictures], Image.Image]
GRIDS = {2: [(2, 1), (1, 2)], 3: [(3, 1), (1, 3)], 4: [(2, 2)], 6: [(3, 2), (2, 3)]}  # columns and rows


def small_crop(rng: np.random.Generator, pictures: Pictures) -> Image.Image:
    picture = pictures[0]
    area, stretch = rng.uniform(0.12, 0.3), rng.uniform(0.75, 1.33)
    size = np.ceil(np.sqrt([area * stretch, area / stretch]) * picture.size)
    corner = np.floor(rng.random(2) * (picture.size - size))
    return _with_width(picture.crop((*corner, *(corner + size))), size[0] * rng.uniform(1, 2))


def inset(rng: np.random.Generator, pictures: Pictures) -> Image.Image:
    """The first picture, small, on the second."""
    backdrop = fitted(pictures[1], (640, 640))
    box = np.ceil(np.multiply(backdrop.size, rng.uniform(0.3, 0.55))).astype(int).tolist()
    picture = ImageOps.expand(fitted(pictures[0], box), int(rng.choice([0, 4])), "white")
    backdrop.paste(
        picture, tuple((rng.random(2) * np.subtract(backdrop.size, picture.size).clip(min=0)).astype(int).tolist())
    )
    return backdrop


def collage(rng: np.random.Generator, pictures: Pictures) -> Image.Image:
    columns, rows = rng.choice(GRIDS[len(pictures)]).tolist()
    width, gap = int(rng.integers(200, 340)), int(rng.choice([0, 4, 12]))
    height = round(width * rng.uniform(0.75, 1.25))
    page = Image.new("RGB", (columns * (width + gap) + gap, rows * (height + gap) + gap), _paper_and_ink(rng)[0])
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        page.paste(ImageOps.fit(picture, (width, height)), (gap + column * (width + gap), gap + row * (height + gap)))
    return page


def screenshot(rng: np.random.Generator, pictures: Pictures) -> Image.Image:
    """A post on a phone, or an article in a browser."""
    is_phone = rng.random() < 0.6
    width, height = (480, int(rng.integers(800, 1040))) if is_phone else (int(rng.integers(900, 1200)), 680)
    paper, ink = _paper_and_ink(rng)
    page = Image.new("RGB", (width, height), paper)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(int(rng.integers(13, 20)))
    draw.rectangle((0, 0, width, 56), tuple(rng.integers(256, size=3).tolist()))
    for top in range(18, height, 30):
        if rng.random() < 0.7:
            draw.text((20, top), random_words(rng, int(rng.integers(2, width // 45))), ink, font)
    room = round(width * (rng.uniform(0.7, 1) if is_phone else rng.uniform(0.3, 0.5))), round(0.7 * height)
    picture = fitted(pictures[0], room)
    left = int(rng.integers(width - picture.width + 1))
    page.paste(picture, (left, int(rng.integers(64, height - picture.height))))
    return page


def fitted(picture: Image.Image, room: Sequence[int]) -> Image.Image:
    """As large as fits. `ImageOps.contain` can leave a thin picture no pixels."""
    factor = min(room[0] / picture.width, room[1] / picture.height)
    return picture.resize([max(1, round(factor * length)) for length in picture.size])


def _with_width(picture: Image.Image, width: float) -> Image.Image:
    return picture.resize((round(width), max(1, round(picture.height * width / picture.width))))


def _paper_and_ink(rng: np.random.Generator) -> tuple[str, str]:
    return ("white", "#222") if rng.random() < 0.6 else ("#15181c", "#ddd")


def random_words(rng: np.random.Generator, count: int) -> str:
    return " ".join("".join(rng.choice(list(string.ascii_lowercase), rng.integers(2, 9))) for _ in range(count))


LAYOUTS: dict[str, Layout] = {"screenshot": screenshot, "collage": collage, "inset": inset, "small_crop": small_crop}
