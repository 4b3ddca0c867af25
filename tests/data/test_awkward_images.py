"""Files whose pixels are sound, but whose metadata, ending, depth or name is not the usual one."""

import io
import os
import struct
import zlib

import numpy as np
import pytest
from helpers import picture, python, save
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

from distillkit import DistillkitError, load_image
from distillkit.data import appearance, huge_png
from distillkit.data.listing import find_images

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)).resize((160, 120))
GREY = np.asarray(NOISE.convert("L"))
SHORT, ASCII, LONG = 3, 2, 4


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(data, at_least=None):
        (tmp_path / "file").write_bytes(data)
        return np.asarray(load_image(tmp_path / "file", at_least), int)

    return load


def directory(*entries):
    """A little-endian TIFF header and its first directory, from (tag, type, count, value)."""
    rows = b"".join(struct.pack("<HHII", *entry) for entry in sorted(entries))
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + rows + bytes(4)


def tiff(pixels, bits, sample_format=1, photometric=1, more=()):
    tags = {256: 160, 257: 120, 258: bits, 259: 1, 262: photometric, 277: 1, 278: 120, 339: sample_format}
    entries = [(tag, SHORT, 1, value) for tag, value in tags.items()] + [(279, LONG, 1, len(pixels)), *more]
    return directory(*entries, (273, LONG, 1, 14 + 12 * (len(entries) + 1))) + pixels


def segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


def chunk(name, body, crc=None):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", crc or zlib.crc32(name + body))


TURNED = (0x112, SHORT, 1, 6)
MISTYPED = [(0x11A, ASCII, 3, 0x3237), (0x8825, LONG, 1, 99_999), (0x8769, ASCII, 2, 0x41)]


@pytest.mark.parametrize("odd", MISTYPED)
def test_a_mistyped_tag_beside_the_orientation(load, odd):
    exif, jpeg, png = directory(TURNED, odd), encoded(NOISE, "JPEG"), encoded(NOISE, "PNG")
    assert np.array_equal(load(jpeg[:2] + segment(0xE1, b"Exif\0\0" + exif) + jpeg[2:]), np.rot90(load(jpeg), -1))
    assert np.array_equal(load(png[:33] + chunk(b"eXIf", exif) + png[33:]), np.rot90(NOISE, -1))
    assert np.array_equal(load(tiff(GREY.tobytes(), 8, more=[TURNED, odd]))[..., 0], np.rot90(GREY, -1))


@pytest.mark.parametrize(
    "broken",
    [
        segment(0xE1, b"Exif\0\0" + bytes(40)),
        segment(0xE0, b"JFIF"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE2, b"ICC_PROFILE\0\1\1not a profile"),
        segment(0xE2, b"MPF\0junk"),
        segment(0xED, b"Photoshop 3.0\08BIM\4\4"),
        segment(0xEE, b"Adobe"),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_jpeg_with_a_broken_segment(load, broken):
    jpeg = encoded(NOISE, "JPEG")
    assert np.array_equal(load(jpeg[:2] + broken + jpeg[2:]), load(jpeg))


@pytest.mark.parametrize("place", [33, -12])
def test_a_png_with_large_or_broken_metadata_keeps_its_orientation(load, place):
    png, large = encoded(NOISE, "PNG"), zlib.compress(bytes(3 * PngImagePlugin.MAX_TEXT_CHUNK))
    odd = [
        chunk(b"zTXt", b"a\0\0" + large),
        chunk(b"iCCP", b"a\0\0" + large),
        chunk(b"pHYs", b"x"),
        chunk(b"tEXt", b"a", 1),
    ]
    for one in odd:
        data = png[:place] + chunk(b"eXIf", directory(TURNED)) + one + png[place:]
        assert np.array_equal(load(data), np.rot90(NOISE, -1))


def test_a_webp_or_an_avif_with_broken_exif(load):
    webp = encoded(NOISE, "WEBP", lossless=True, exif=bytes(60))
    assert np.array_equal(load(webp), NOISE) and np.array_equal(load(webp[:-20]), NOISE)
    avif = encoded(NOISE, "AVIF", exif=directory((0x10F, ASCII, 2, 0x41)))
    assert np.array_equal(load(avif.replace(b"II*\0", bytes(4))), load(avif))


JPEG_KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize(
    "trailer", [b"", b"\xff", b"SEFH", bytes(500), np.random.default_rng(1).bytes(2000)], ids=range(5)
)
def test_a_jpeg_without_its_end_marker(load, options, trailer):
    jpeg = encoded(NOISE, "JPEG", **options)
    for at_least in (None, 16):
        assert np.array_equal(load(jpeg[:-2] + trailer, at_least), load(jpeg, at_least))


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_that_lacks_pixels_is_refused_wherever_it_was_cut(load, options):
    jpeg = encoded(NOISE, "JPEG", **options)
    markers = [place for place in range(len(jpeg) - 2) if jpeg[place] == 0xFF and jpeg[place + 1]]
    for end in [*range(3, len(jpeg) - 8, 37), len(jpeg) - 8, *markers[1:], *(place + 2 for place in markers)]:
        with pytest.raises(DistillkitError):
            load(jpeg[:end], 16)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"])
def test_other_files_that_lack_pixels_are_refused(load, kind):
    with pytest.raises(DistillkitError):
        load(encoded(NOISE, kind)[:-600])


def twelve_bits(values):
    first, second = values.reshape(-1, 2).T
    return np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 1).astype(np.uint8).tobytes()


def with_stray(value):
    values = GREY / np.float32(255)
    values[0, 0] = value
    return values.tobytes()


WIDE = GREY.astype(np.int64)
DEEP = {
    "12 bits": tiff(twelve_bits(WIDE * 4095 // 255), 12),
    "12 bits in 16": tiff((WIDE * 4095 // 255).astype("<u2").tobytes(), 16),
    "8 bits in 16": tiff(WIDE.astype("<u2").tobytes(), 16),
    "8 bits in 32": tiff(WIDE.astype("<i4").tobytes(), 32, 2),
    "signed 16": tiff((WIDE * 32767 // 255).astype("<i2").tobytes(), 16, 2),
    "unsigned 32": tiff((WIDE * 0x01010101).astype("<u4").tobytes(), 32),
    "white is zero": tiff((65535 - WIDE * 257).astype("<u2").tobytes(), 16, photometric=0),
    "floats to 255": tiff(WIDE.astype("<f4").tobytes(), 32, 3),
    "floats to 65535": tiff((WIDE * 257).astype("<f4").tobytes(), 32, 3),
    **{f"one float is {stray}": tiff(with_stray(stray), 32, 3) for stray in (np.nan, np.inf, 1.02, 1e30, -9999)},
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_grey(load, name):
    assert np.abs(load(DEEP[name])[..., 0] - GREY).ravel()[1:].max() <= 1


@pytest.mark.parametrize("change", [lambda x: x * 1e-4, lambda x: x - 0.5, lambda x: x - 2, lambda x: x * 6])
def test_floats_in_any_range_show_their_picture(load, change):
    found = load(tiff(change(GREY / 255).astype("<f4").tobytes(), 32, 3))[..., 0]
    assert np.corrcoef(found.ravel(), GREY.ravel())[0, 1] > 0.99 and found.std() > 30


@pytest.mark.parametrize("no_data", [-9999, -3.4e38, 9.97e36])
def test_rows_without_data_do_not_set_the_range(load, no_data):
    values = GREY / np.float32(255)
    values[:10] = no_data
    assert np.abs(load(tiff(values.tobytes(), 32, 3))[10:, :, 0] - GREY[10:]).max() <= 1


def test_stars_on_a_dark_sky_keep_their_brightness(load):
    sky = WIDE * 2
    sky[0, :40] = np.linspace(20_000, 65_535, 40)
    assert np.abs(load(tiff(sky.astype("<u2").tobytes(), 16))[..., 0] - sky / 257).max() <= 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tiff_or_a_png_whose_odd_tag_stops_pillows_header(load):
    for odd in ([(282, ASCII, 3, 0x3237), (283, ASCII, 3, 0x3237), (296, SHORT, 1, 3)], [(270, ASCII, 99, 10**7)]):
        assert np.array_equal(load(tiff(GREY.tobytes(), 8, more=odd))[..., 0], GREY)
    png = encoded(NOISE, "PNG")
    assert np.array_equal(load(png[:33] + chunk(b"tRNS", b"x") + png[33:]), NOISE)


def test_rare_pixel_formats_are_refused_by_name(load):
    with pytest.raises(DistillkitError, match="pixel format"):
        load(tiff(GREY.astype("<f8").tobytes(), 64, 3))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.asarray(NOISE))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 160, 120, 16, 2, 0, 0, 0))
    with pytest.raises(DistillkitError, match="16-bit colours"):
        load(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "backdrop"), [(255, 0), (0, 255), (200, 255)])
def test_art_on_transparency_is_visible(load, mode, ink, backdrop):
    art = Image.new("RGBA", (40, 40), (ink, ink, ink, 0))
    art.paste((ink, ink, ink, 255), (10, 10, 30, 20))
    found = load(encoded(art.convert(mode), "PNG"))
    assert (found[15, 15, 0], found[0, 0, 0]) == (ink, backdrop)


def test_thin_white_lines_and_white_letters_beside_a_coloured_dot(load):
    art = Image.new("RGBA", (1024, 1024))
    ImageDraw.Draw(art).rectangle((100, 100, 900, 900), outline="white")
    assert load(encoded(art, "PNG")).mean() < 1
    art = Image.new("RGBA", (200, 100))
    ImageDraw.Draw(art).text((5, 20), "LOGO", "white", font_size=50), art.paste("red", (180, 50, 190, 60))
    assert load(encoded(art, "PNG"))[0, 0, 0] == 0


def test_a_white_page_with_round_corners_stays_on_white(load):
    page = Image.new("RGBA", (100, 100), "white")
    page.paste("black", (10, 10, 40, 11)), page.paste((0, 0, 0, 0), (0, 0, 5, 5))
    assert load(encoded(page, "PNG"))[0, 0, 0] == 255


def test_a_large_image_goes_in_strips_and_a_huge_one_shrinks(load, monkeypatch):
    image = NOISE.copy()
    image.putalpha(NOISE.getchannel(0))
    data = encoded(image, "PNG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    whole = load(data)
    monkeypatch.setattr(appearance, "STRIP_PIXELS", 160 * 7)
    assert np.array_equal(load(data), whole) and np.array_equal(load(data, 16), whole)
    monkeypatch.setattr(appearance, "HUGE_PIXELS", 10_000), monkeypatch.setattr(appearance, "REDUCED_PIXELS", 2000)
    expected = Image.fromarray(whole.astype(np.uint8)).reduce(3)
    assert np.array_equal(load(encoded(image, "TIFF"), 16), expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_a_huge_png_is_never_decoded_whole(load, monkeypatch, mode):
    image = NOISE.copy()
    image.putalpha(NOISE.getchannel(0))
    data = encoded(image.convert(mode), "PNG")
    expected = Image.fromarray(load(data).astype(np.uint8)).reduce(3)
    for name, value in (("HUGE_PIXELS", 10_000), ("REDUCED_PIXELS", 2000)):
        monkeypatch.setattr(appearance, name, value)
    monkeypatch.setattr(appearance, "STRIP_PIXELS", 160 * 7), monkeypatch.setattr(huge_png, "BLOCK_BYTES", 500)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", None)
    turned = data[:-12] + chunk(b"eXIf", directory(TURNED)) + data[-12:]
    assert np.abs(load(turned, 16) - np.rot90(expected, -1)).max() <= 2
    with pytest.raises(DistillkitError, match="truncated"):
        load(data[:-600], 16)


def test_loading_twice_turns_once_and_leaves_the_given_image_alone(tmp_path):
    NOISE.save(tmp_path / "a.png", exif=directory(TURNED))
    given = Image.open(tmp_path / "a.png")
    assert load_image(load_image(given)).size == (120, 160) and given.size == (160, 120)


def test_pillows_global_limits_are_left_alone(tmp_path):
    save(NOISE, tmp_path / "a.tiff"), save(NOISE, tmp_path / "a.png")
    script = (
        "import sys, warnings, PIL.Image as I; I.MAX_IMAGE_PIXELS = 1000\n"
        "import distillkit; [distillkit.load_image(path) for path in sys.argv[1:]]\n"
        "print(I.MAX_IMAGE_PIXELS, any(rule[2] is I.DecompressionBombWarning for rule in warnings.filters))"
    )
    assert python("-c", script, *tmp_path.iterdir()).stdout.split() == ["1000", "False"]


def test_images_are_listed_by_their_content(tmp_path):
    kinds = {"a.mpo": "JPEG", "b.insp": "JPEG", "IMG_0001": "PNG", "c.j2k": "JPEG2000", "d.btf": "TIFF", "e.pnm": "PPM"}
    for name, kind in kinds.items():
        (tmp_path / name).write_bytes(encoded(picture(1), kind))
    others = {
        "a.jpg.part": encoded(NOISE, "JPEG")[:1500],
        "a.txt": b"BMW parts",
        "b.txt": b"P1 is first",
        "raw.cr2": directory(TURNED),
        "a.mp4": b"\0\0\0\x18ftypmp42",
    }
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    assert sorted(map(os.path.basename, find_images(tmp_path))) == sorted(kinds)
