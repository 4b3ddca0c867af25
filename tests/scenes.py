"""Images that are copies of the demo photos, and images that only look so."""

import io

import cv2
import numpy as np
from helpers import photo
from PIL import Image, ImageDraw, ImageFont, ImageOps

SQUARE = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])


def as_jpeg(image, quality=60):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert("RGB")


def words(seed, count):
    rng = np.random.default_rng(seed)
    return " ".join("".join(map(chr, rng.integers(97, 123, rng.integers(2, 9)))) for _ in range(count))


def write(image, place, text, size, colour="black"):
    ImageDraw.Draw(image).text(place, text, colour, ImageFont.load_default(size))
    return image


def letter(seed, lines=8):
    page = write(Image.new("RGB", (700, 900), "white"), (50, 40), "Northern Water Board", 48, "navy")
    for number, top in enumerate((110, 130, 150, 820, 840)):
        write(page, (50, top), words(number, 12), 14)
    for line in range(lines):
        write(page, (50, 220 + 26 * line), words([seed, line], 11), 17)
    return page


def screenshot(picture):
    """The picture lies at x 10-90% and y 20-50%."""
    page = Image.new("RGB", (450, 900), "white")
    page.paste("teal", (0, 0, 450, 60))
    for number, top in enumerate((20, 90, 120, *range(480, 880, 34))):
        write(page, (20, top), words(number, 7), 18)
    page.paste(picture.resize((360, 270)), (45, 180))
    return page


def chat(seed, wallpaper, bubbles=7):
    page, rng = photo(wallpaper).resize((540, 960)), np.random.default_rng(seed)
    for top in range(110, 110 * (bubbles + 1), 110):
        left = int(rng.choice([15, 215]))
        ImageDraw.Draw(page).rounded_rectangle((left, top, left + 310, top + 70), 10, "white")
        for line in (10, 36):
            write(page, (left + 10, top + line), words([seed, top, line], 5), 18)
    return page


def desktop(content, wallpaper):
    return pasted(content, photo(wallpaper).resize((1280, 720)), (340, 120, 940, 600))


def collage(*names):
    page = Image.new("RGB", (720, 240 * (len(names) // 3)))
    for number, name in enumerate(names):
        page.paste(ImageOps.fit(photo(name), (240, 240)), (240 * (number % 3), 240 * (number // 3)))
    return page


def pasted(picture, backdrop, box):
    backdrop.paste(picture.resize((box[2] - box[0], box[3] - box[1])), box[:2])
    return backdrop


def slanted(picture, corners, backdrop):
    matrix = cv2.getPerspectiveTransform(
        SQUARE * np.float32(picture.size), np.float32(corners * np.array(backdrop.size))
    )
    scene = np.array(backdrop)
    cv2.warpPerspective(np.asarray(picture), matrix, backdrop.size, scene, borderMode=cv2.BORDER_TRANSPARENT)
    return Image.fromarray(scene)


def bent(image, pixels):
    """As depth or a lens moves the parts of a scene."""
    rows, columns = np.indices(image.size[::-1], np.float32)
    across = columns + pixels * np.sin(9 * rows / image.height + 5 * columns / image.width)
    down = rows + pixels * np.cos(8 * columns / image.width)
    return Image.fromarray(cv2.remap(np.asarray(image), across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))


def two_shots(name):
    """From two places, so with parallax, and each shows a little that the other does not."""
    scene = photo(name)
    other = bent(slanted(scene, SQUARE + np.array([[0, -0.03], [0.02, 0], [0.03, 0.04], [-0.02, 0]]), scene.copy()), 3)
    width, height = scene.size
    return scene.crop((0, 0, width - 50, height - 40)), other.crop((40, 30, width, height))
