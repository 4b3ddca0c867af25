"""The one way in which an image file becomes pixels."""

import io
import warnings
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from distillkit.errors import UnreadableImage, first_line
from distillkit.files import PathLike

MAX_PIXELS = 300_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
ImageLike = PathLike | Image.Image

# Pillow's own limit refuses a 200-megapixel phone photo.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS refuses the same images


def load_image(source: ImageLike, at_least: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image, as a viewer shows it.

    With `at_least`, a large JPEG is decoded smaller, and much faster, with both sides still that long.
    """
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source)
        with _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            return _as_shown(image)
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(source, f"it has over {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(source, "it is damaged or not an image") from error
    except Exception as error:  # decoders raise many types for damaged files
        raise UnreadableImage(source, getattr(error, "strerror", None) or first_line(error)) from error


def decoded_size(path: PathLike, at_least: int) -> tuple[int, int]:
    """What `load_image` would decode, from the file's header."""
    with _open(path) as image:
        image.draft(None, (at_least, at_least))
        return image.size


def _open(path: PathLike) -> Image.Image:
    try:
        return Image.open(path, formats=FORMATS)
    except UnidentifiedImageError:
        with open(path, "rb") as file:
            if file.read(12)[8:] not in HEIC_BRANDS:
                raise
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise UnreadableImage(path, "HEIC needs the `heic` extra: pip install '.[heic]' in the checkout") from None
    register_heif_opener()
    return Image.open(path, formats=["HEIF"])


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    grey = np.rint(values.clip(0, white) * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


@cache
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the pixels are sRGB already, or the profile is broken and a viewer would ignore it too."""
    with suppress(OSError, ImageCms.PyCMSError):
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in ImageCms.getProfileDescription(embedded).lower():
            # Threads share the transform, which lcms allows only without its one-pixel cache.
            return ImageCms.buildTransform(
                embedded, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None
