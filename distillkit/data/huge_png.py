"""Shrinking a huge PNG while it is decoded. Whole, its pixels would take over a gigabyte."""

import zlib
from collections.abc import Iterator
from typing import IO, Any

from PIL import Image, ImageFile

from distillkit.data.appearance import reduced_size, strip_rows

BLOCK_BYTES = 2**16


def can_stream(image: ImageFile.ImageFile) -> bool:
    """8-bit colour, stored row after row."""
    is_plain_png = image.format == "PNG" and not image.info.get("interlace") and not getattr(image, "is_animated", 0)
    return is_plain_png and image.mode in ("RGB", "RGBA", "LA") and image.tile[0].args == image.mode


def decode_reduced(image: ImageFile.ImageFile, file: IO[bytes], factor: int) -> Image.Image:
    """`image` is the opened header of `file`."""
    (width, height), info = image.size, dict(image.info)
    row_bytes, at_once = 1 + width * len(image.mode), strip_rows(width, factor)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    reduced = Image.new(mode, reduced_size(image.size, factor))
    blocks, inflater, above = _image_data(file, info), zlib.decompressobj(), bytes(row_bytes)
    for top in range(0, height, at_once):
        # A row is stored as its difference from the one above, so each strip starts with that row, unfiltered.
        rows, filtered = 1 + min(at_once, height - top), bytearray(above)
        while missing := rows * row_bytes - len(filtered):
            block = inflater.unconsumed_tail or next(blocks, b"")
            filtered += (inflated := inflater.decompress(block, missing))
            if not block and not inflated:
                raise OSError("image file is truncated")
        strip = Image.frombytes(image.mode, (width, rows), zlib.compress(filtered, 0), "zip", image.mode)
        above = b"\0" + strip.crop((0, rows - 1, width, rows)).tobytes()
        strip.info = image.info
        reduced.paste(strip.convert(mode).reduce(factor, (0, 1, width, rows)), (0, top // factor))
    list(blocks)  # the orientation may come last
    reduced.info = {key: value for key, value in info.items() if key != "transparency"}
    return reduced


def _image_data(file: IO[bytes], info: dict[Any, Any]) -> Iterator[bytes]:
    """The compressed pixels, a block at a time. EXIF that it passes goes into `info`."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, name = int.from_bytes(header[:4]), header[4:]
        end = file.tell() + length
        if name == b"eXIf":
            info["exif"] = file.read(length)
        while name == b"IDAT" and (block := file.read(min(BLOCK_BYTES, end - file.tell()))):
            yield block
        file.seek(end + 4)
