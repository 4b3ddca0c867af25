import os
import pickle
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import picture, save
from PIL import Image, ImageOps

from distillkit import DistillkitError, load_image
from distillkit.data.listing import find_images
from distillkit.models.spec import Preprocessing


def distance(first, second):
    assert first.size == second.size and first.mode == "RGB"
    return np.abs(np.asarray(first, int) - np.asarray(second.convert("RGB"), int)).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_exif_orientation(tmp_path, orientation, suffix):
    stored = picture(1)
    stored.getexif()[0x112] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=stored.getexif(), quality=95) if suffix != "tiff" else stored.save(
        tmp_path / "a.tiff", exif=stored.getexif()
    )
    assert distance(load_image(tmp_path / f"a.{suffix}"), ImageOps.exif_transpose(stored)) < 3


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("P", "a.gif"), ("RGB", "a.avif"), ("L", "a.bmp")])
def test_modes_and_formats(tmp_path, mode, name):
    stored = picture(2).convert(mode)
    assert distance(load_image(save(stored, tmp_path / name)), stored) < 3


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_sixteen_bit_grey_is_scaled(tmp_path, name):
    path = save(Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)), tmp_path / name)
    assert np.asarray(load_image(path))[0, :, 0].tolist() == [0, 100, 255]


def test_transparency_is_on_white(tmp_path):
    assert load_image(save(Image.new("RGBA", (2, 2), (0, 0, 0, 51)), tmp_path / "a.png")).getpixel((0, 0)) == (204,) * 3
    Image.new("P", (2, 2)).save(tmp_path / "b.png", transparency=0)
    assert load_image(tmp_path / "b.png").getpixel((0, 0)) == (255,) * 3


def test_first_frame_under_a_wrong_extension(tmp_path):
    picture(1).save(tmp_path / "a.JPG", "WEBP", save_all=True, append_images=[picture(2)], lossless=True)
    assert distance(load_image(tmp_path / "a.JPG"), picture(1)) == 0


def test_heic_needs_the_extra(tmp_path, monkeypatch):
    pillow_heif.from_pillow(picture(3)).save(tmp_path / "a.heic", quality=95)
    assert distance(load_image(tmp_path / "a.heic"), picture(3)) < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DistillkitError, match="`heic` extra"):
        load_image(tmp_path / "a.heic")


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("at_least", [None, 16])
def test_a_truncated_file_is_refused(tmp_path, name, at_least):
    path = save(picture(1, size=(300, 300)), tmp_path / name)
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(DistillkitError, match=name):
        load_image(path, at_least)


def test_the_pixel_limit_lies_above_phone_photos(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "phone.jpg")
    assert load_image(tmp_path / "phone.jpg", 448).getpixel((9, 9)) == (90, 90, 90)
    data = bytearray(save(picture(1), tmp_path / "bomb.png").read_bytes())
    data[16:24] = struct.pack(">II", 20_000, 20_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "bomb.png").write_bytes(data)
    with pytest.raises(DistillkitError, match="over 300 megapixels"):
        load_image(tmp_path / "bomb.png")


def test_listing_follows_links_and_passes_over_the_rest(tmp_path):
    root = tmp_path / "root"
    for name in ("root/Å b/1.JPG", "root/.hidden/1.jpg", "root/._1.jpg", "root/__MACOSX/1.jpg", "elsewhere/2.png"):
        save(picture(0), tmp_path / name)
    (root / "notes.txt").touch()
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "Å b" / "loop").symlink_to(root)
    (root / "alias").symlink_to(root / "Å b")
    (root / "self").symlink_to(root / "self")
    (root / "up").symlink_to(tmp_path)
    assert [os.path.relpath(path, root) for path in find_images(root)] == ["linked/2.png", "Å b/1.JPG"]


def test_decoding_a_large_jpeg_small_gives_the_same_model_input(tmp_path):
    rule = Preprocessing(size=96, mean=(0, 0, 0), std=(1, 1, 1))
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8))
    path = save(texture.resize((2400, 1800)), tmp_path / "a.jpg")
    small = load_image(path, rule.decode_size)
    assert small.size == (300, 225)
    assert np.abs(rule.pixels(small).astype(int) - rule.pixels(load_image(path))).mean() < 2


def test_bytes_load_and_their_error_crosses_between_processes(tmp_path):
    picture(1).save(tmp_path / "a.png")
    assert load_image((tmp_path / "a.png").read_bytes()).tobytes() == picture(1).tobytes()
    with pytest.raises(DistillkitError) as raised:
        load_image(b"junk")
    assert (
        str(pickle.loads(pickle.dumps(raised.value)))
        == "cannot read the image of 4 bytes: it is damaged or not an image"
    )
