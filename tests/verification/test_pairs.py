"""One query against one reference."""

import numpy as np
import pytest
from helpers import photo, picture
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scenes import SQUARE, as_jpeg, bent, chat, desktop, letter, pasted, screenshot, slanted, two_shots, words, write

from distillkit.verification.features import Features
from distillkit.verification.pairs import verify
from distillkit.verification.picture import Picture

TWO = "coffee", "chelsea"
SLANT = np.array([[0.2, 0.15], [0.85, 0.25], [0.8, 0.8], [0.15, 0.9]])


def compare(query, reference):
    pictures = Picture(query), Picture(reference)
    stored = Features.from_bytes(Features.of(pictures[1]).to_bytes())
    return verify(Features.of(pictures[0]), stored, lambda: pictures)


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def middle(image, share):
    return image.crop([round(length * (0.5 + side * share / 2)) for side in (-1, 1) for length in image.size])


EDITS = {
    "mirrored": (ImageOps.mirror, SQUARE),
    "on its side": (lambda image: image.rotate(90, expand=True), SQUARE),
    "grey, dim and rough": (lambda im: as_jpeg(ImageEnhance.Brightness(im.convert("L")).enhance(0.5), 15), SQUARE),
    "blurred": (lambda image: image.filter(ImageFilter.GaussianBlur(4)), SQUARE),
    "captioned": (lambda image: write(image, (20, 60), "SOLD OUT", 90, "yellow"), SQUARE),
    "a thumbnail": (lambda image: image.resize((64, 64 * image.height // image.width)), SQUARE),
    "a sixth of it": (lambda image: middle(image, 0.4), SQUARE),
    "in a screenshot": (screenshot, box(0.1, 0.2, 0.9, 0.5)),
    "a pasted crop": (
        lambda im: pasted(middle(im, 0.6), photo("ihc"), (128, 64, 384, 256)),
        box(0.25, 0.125, 0.75, 0.5),
    ),
    "in perspective": (lambda image: slanted(image, SLANT, Image.new("RGB", (500, 400))), SLANT),
    "photographed": (lambda image: bent(slanted(image, SLANT, photo("retina")), 2), SLANT),
}


@pytest.mark.parametrize("name", ["astronaut", "coffee"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_is_proven_and_located_and_proves_no_other_source(name, edit):
    change, region = EDITS[edit]
    proof = compare(query := change(photo(name)), photo(name))
    assert proof.holds
    np.testing.assert_allclose(proof.region, region, atol=0.05)
    assert not compare(query, photo("chelsea")).holds


def test_the_region_is_also_given_in_the_source():
    source = photo("astronaut")
    proof = compare(ImageOps.mirror(source.crop((128, 0, 384, 256))), source)
    np.testing.assert_allclose(proof.region_in_reference, box(0.75, 0, 0.25, 0.5), atol=0.01)


def test_a_query_may_be_the_original_of_an_indexed_crop():
    proof = compare(photo("astronaut"), middle(photo("astronaut"), 0.5))
    assert proof.holds
    np.testing.assert_allclose(proof.region, box(0.25, 0.25, 0.75, 0.75), atol=0.01)


@pytest.mark.parametrize("name", ["astronaut", "coffee", "gravel"])
def test_two_shots_of_a_scene_align_but_do_not_match(name):
    proof = compare(*two_shots(name))
    assert proof.score > 0 and not proof.holds


@pytest.mark.parametrize("lines", [(8, 8), (3, 20), (22, 22), (0, 12)])
def test_letters_share_only_their_letterhead(lines):
    first, second = letter(1, lines[0]), letter(2, lines[1])
    assert not compare(first, second).holds and not compare(second, first).holds
    assert compare(as_jpeg(ImageOps.scale(second, 0.7)), second).holds


def test_a_stamp_does_not_make_a_letter_another():
    assert compare(write(letter(1, 20), (300, 700), "PAID", 80, "red"), letter(1, 20)).holds


def test_screenshots_match_by_their_picture_and_not_by_their_frame():
    ours = screenshot(photo("coffee"))
    assert compare(as_jpeg(ours), ours).holds
    for other in (photo("chelsea"), picture(1), Image.new("RGB", (1, 1), "skyblue")):
        assert not compare(screenshot(other), ours).holds and not compare(ours, screenshot(other)).holds


@pytest.mark.parametrize("wallpaper", ["ihc", "rocket", "grass"])
def test_a_wallpaper_is_a_frame_too(wallpaper):
    pairs = [[chat(seed, wallpaper) for seed in (1, 2)]]
    pairs += [[desktop(content, wallpaper) for content in two] for two in (map(letter, (1, 2)), map(photo, TWO))]
    for first, second in pairs:
        assert not compare(first, second).holds and compare(as_jpeg(first), first).holds


def test_two_captions_beside_one_photo_are_copies_of_it():
    first, second = (write(ImageOps.expand(photo("coffee"), 60, "white"), (60, 8), words(n, 5), 40) for n in (1, 2))
    assert compare(first, second).holds


@pytest.mark.parametrize("where", [(20, 20, 140, 140), (0, 360, 512, 512)], ids=["logo", "banner"])
def test_a_shared_overlay_is_not_a_source(where):
    first, second = (pasted(photo("coffee"), photo(name), where) for name in ("astronaut", "ihc"))
    assert not compare(first, second).holds


def test_plain_images_match_by_their_colours():
    red = Image.new("RGB", (300, 200), (200, 30, 30))
    assert compare(as_jpeg(red.resize((150, 100)), 90), red).holds
    assert not compare(Image.new("RGB", (300, 200), (30, 120, 30)), red).holds  # the same grey
    assert not compare(write(red.copy(), (9, 9), "no", 12), write(red.copy(), (200, 150), "yes", 12)).holds


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (1, 3000), (3000, 1), (5000, 12), (20, 20)])
def test_any_shape_matches_itself_and_nothing_else(size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    assert compare(image, image).holds
    assert not compare(image, photo("coffee")).holds and not compare(photo("coffee"), image).holds


def test_damaged_features_are_not_used():
    stored = Features.of(Picture(photo("gravel"))).to_bytes()
    assert len(stored) < 16_300 and Features.from_bytes(stored)
    assert not any(map(Features.from_bytes, (None, "text", b"", stored[:-1], b"\1" + stored[1:])))
