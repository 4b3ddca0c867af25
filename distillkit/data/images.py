"""The one way in which an encoded image becomes pixels."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from distillkit.data.appearance import as_shown, reduced_size, reduction
from distillkit.data.huge_png import can_stream, decode_reduced
from distillkit.data.pixel_limit import sizes_checked_by
from distillkit.data.salvage import salvage
from distillkit.data.source import ImageSource
from distillkit.errors import UnreadableImage, first_line
from distillkit.files import PathLike, stream_digest
from distillkit.threads import Allowance

MAX_PIXELS = 300_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# libtiff hands these over in the machine's byte order, and Pillow would swap them again.
NATIVE_ORDER = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".tmp")
ImageLike = PathLike | bytes | Image.Image | ImageSource

_decoding = Allowance(MAX_PIXELS)  # over all threads, so that several huge images take turns


class _Refused(Exception):
    """A file that no repair would make readable."""


class _NeedsExtra(_Refused):
    pass


def load_image(source: ImageLike, at_least: int | None = None) -> Image.Image:
    """Decode an image as a viewer shows it.

    Args:
        source: A path, the bytes of an image file, or a PIL image.
        at_least: With it, a large JPEG or a huge image comes smaller, and much faster, with both sides still that long.

    Returns:
        An upright 8-bit RGB image.

    Raises:
        DistillkitError: If it cannot be read. The message gives the cause.
    """
    if isinstance(source, Image.Image):
        with _reading(source):
            source.load()
            if not source.width or not source.height:
                raise _Refused("it has no pixels")
            return as_shown(source)
    source = as_source(source)
    with _reading(source.key), source.open() as file:
        return _decode_or_salvage(file, at_least)


def as_source(file: PathLike | bytes | ImageSource) -> ImageSource:
    if isinstance(file, bytes):
        return ImageSource(f"of {len(file)} bytes", read=file.__bytes__)
    return file if isinstance(file, ImageSource) else ImageSource(os.fspath(file))


def load_with_digest(source: ImageSource, at_least: int) -> tuple[Image.Image, str]:
    """The digest is taken last, so that it shows a write during the decoding."""
    with _reading(source.key), source.open() as file:
        image = _decode_or_salvage(file, at_least)
        file.seek(0)
        return image, stream_digest(file)


def digest_of(source: ImageSource) -> str:
    with _reading(source.key), source.open() as file:
        return stream_digest(file)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # decoders raise many types for damaged files
        raise UnreadableImage(name, _reason(error)) from error


def decoded_size(path: PathLike, at_least: int) -> tuple[int, int]:
    """What `load_image` would decode, from the file's header."""
    with open(path, "rb") as file:
        image = _open(file)
        image.draft(None, (at_least, at_least))
        return reduced_size(image.size, reduction(image.size, at_least))


def stored_size(path: str) -> tuple[int, int]:
    """From the file's header, before any turning."""
    with _reading(path), open(path, "rb") as file:
        return _open(file).size


def is_image(path: str) -> bool:
    """By the content, for a file whose name does not say so."""
    try:
        with open(path, "rb") as file:
            kind = _format_of(file)
            # Camera raw files start like a TIFF, and text can start like a BMP or a PPM.
            if kind in ("TIFF", "BMP", "PPM") or (kind and path.endswith(UNFINISHED)):
                _decode_or_salvage(file, 64)
            return kind is not None
    except _NeedsExtra:
        return True
    except Exception:
        return False


def _reason(error: Exception) -> str:
    if isinstance(error, SyntaxError):  # Pillow's word for a header that it cannot use
        rare = "pixel mode" in str(error) or "data organization" in str(error)
        return "its pixel format is not supported; save it with 8 or 16 bits a channel" if rare else "it is damaged"
    return getattr(error, "strerror", None) or first_line(error)


def _decode_or_salvage(file: IO[bytes], at_least: int | None) -> Image.Image:
    try:
        return _decode(file, at_least)
    except (_Refused, MemoryError):
        raise
    except Exception:
        file.seek(0)
        found = salvage(file.read())
        if found is None:
            raise
        # Whole pixels decode alike, whatever follows them.
        if found.decoy and not _same_pixels(found.data, found.decoy):
            raise
    return _decode(io.BytesIO(found.data), at_least, found.info)


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _Refused(f"it has over {MAX_PIXELS // 10**6} megapixels")


@sizes_checked_by(_check_size)
def _same_pixels(*files: bytes) -> bool:
    images = [_open(io.BytesIO(data)) for data in files]
    with _decoding.taken(MAX_PIXELS):
        return len({hash(images.pop().tobytes()) for _ in files}) == 1


@sizes_checked_by(_check_size)
def _decode(file: IO[bytes], at_least: int | None, info: dict[str, bytes] | None = None) -> Image.Image:
    image: Image.Image = (opened := _open(file))
    if at_least:
        image.draft(None, (at_least, at_least))
    layout = str([tile.args for tile in opened.tile[:1]])
    sixteen_bit_colour = image.format != "BMP" and re.search("RGB[AX]?;16|'RGB', 65535", layout)
    with _decoding.taken(image.width * image.height):
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            _prepare_tiff(image)
        elif can_stream(opened) and (factor := reduction(image.size, at_least)) > 1:
            image = decode_reduced(opened, file, factor)
        image.load()
        if info:
            image = image.copy()  # it has not yet looked for EXIF and found none
            image.info.update(info.items())
        # Pillow keeps only the high byte, so a 12-bit camera's colours would come out black.
        if sixteen_bit_colour and _is_nearly_black(image):
            raise _Refused("its 16-bit colours use under a sixteenth of their range; scale them up")
        shown = as_shown(image, at_least)
        if shown is not image:
            image.close()
        return shown


def _is_nearly_black(image: Image.Image) -> bool:
    counts = np.reshape(image.histogram(), (-1, 256))
    is_silhouette = image.mode == "RGBA" and counts[3, 16:].any() and counts[3, :255].any()
    is_bright = counts[:3, 16:255].any() or counts[:3, 255].sum() > 0.001 * counts[:3].sum()  # more than hot pixels
    return not is_bright and not is_silhouette


def _prepare_tiff(image: TiffImagePlugin.TiffImageFile) -> None:
    """Loading would parse all of the metadata, and apply Pillow's pixel limit where it allocates the image itself."""
    with suppress(Exception):
        exif = image.getexif()
        for tag in set(exif) - {ExifTags.Base.Orientation}:
            del exif[tag]
    image.info.pop("xmp", None)
    tags, tile = image.tag_v2, image.tile[0]
    if image.use_load_libtiff and isinstance(tile.args, tuple) and tile.args[0] in NATIVE_ORDER:
        image.tile = [tile._replace(args=(NATIVE_ORDER[tile.args[0]], *tile.args[1:]))]
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if is_planar and not image.use_load_libtiff and tags[ExifTags.Base.BitsPerSample][0] > 8:
        raise _Refused("its pixel format, 16-bit colour in separate planes, is not supported")
    stored_size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    image.im = Image.new(image.mode, stored_size).im


@sizes_checked_by(_check_size)
def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    """`Image.open`, with our pixel limit in place of Pillow's global one."""
    kind = _format_of(file)
    if kind is None:
        raise _Refused("it is damaged or not an image")
    image = Image.OPEN[kind][0](file, "")
    _check_size(image.size)
    return image


def _format_of(file: IO[bytes]) -> str | None:
    file.seek(0)
    start = file.read(64)
    file.seek(0)
    if start[4:8] == b"ftyp" and start[8:12] in HEIC_BRANDS and b"avif" not in start and b"avis" not in start:
        try:
            from pillow_heif import register_heif_opener
        except ImportError:
            raise _NeedsExtra("HEIC needs the `heic` extra: pip install '.[heic]' in the checkout") from None
        register_heif_opener()
        return "HEIF"
    Image.preinit()
    for kind in FORMATS:
        if kind not in Image.OPEN:
            Image.init()
        accepts = Image.OPEN[kind][1]
        if accepts and accepts(start[:16]):
            return kind
    return None
