"""Decoded pixels as a viewer shows them: upright, 8-bit, opaque and in sRGB."""

import io
import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
from PIL import ExifTags, Image, ImageCms

Change = Callable[[Image.Image], Image.Image]
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
HUGE_PIXELS, REDUCED_PIXELS, STRIP_PIXELS = 52_000_000, 8_000_000, 2_000_000
USUAL_WHITES = (255, 1023, 4095, 65535)
NEARLY_WHITE = 240
FEW_VALUES = 16
UNSIGNED, WHITE_IS_ZERO = 1, 0  # values of TIFF's SampleFormat and PhotometricInterpretation


def as_shown(image: Image.Image, at_least: int | None = None) -> Image.Image:
    """The given image stays as it is, and is returned itself if it needs no change."""
    changes: list[Change] = []
    if image.mode.startswith("I") or image.mode == "F":
        changes.append(_to_eight_bits(image))
    elif image.has_transparency_data:
        changes.append(partial(_flatten, backdrop=_backdrop(image)))
    if transform := _to_srgb(image):
        changes.append(transform.apply)
    shown, factor = image, reduction(image.size, at_least)
    if changes or factor > 1 or image.mode != "RGB":
        shown = _in_strips(image, changes, factor)
    if (turn := _turn(image)) is not None:
        shown = shown.transpose(turn)
    if shown is not image:
        shown.info = {}  # loading it again must not turn it again
    return shown


def reduction(size: tuple[int, int], at_least: int | None) -> int:
    """The factor by which a huge image shrinks. It leaves so many pixels that a model's input stays the same."""
    if not at_least or math.prod(size) <= HUGE_PIXELS:
        return 1
    return max(1, min(min(size) // (2 * at_least), math.isqrt(math.prod(size) // REDUCED_PIXELS)))


def reduced_size(size: tuple[int, int], factor: int) -> tuple[int, int]:
    return -(-size[0] // factor), -(-size[1] // factor)


def strip_rows(width: int, factor: int) -> int:
    """A multiple of the factor, so that the strips shrink as the whole image would."""
    return factor * max(1, STRIP_PIXELS // width // factor)


def _in_strips(image: Image.Image, changes: list[Change], factor: int) -> Image.Image:
    """Each change copies its input, so a large image goes through them a strip at a time."""

    def convert(strip: Image.Image) -> Image.Image:
        for change in changes:
            strip = change(strip)
        strip = strip if strip.mode == "RGB" else strip.convert("RGB")
        return strip.reduce(factor) if factor > 1 else strip

    rows = strip_rows(image.width, factor)
    if rows >= image.height:
        return convert(image)
    result = Image.new("RGB", reduced_size(image.size, factor))
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(convert(strip), (0, top // factor))
    return result


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Reads that one tag, and passes over EXIF that is broken. `exif_transpose` fails on any mistyped tag."""
    with suppress(Exception):
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _sample(image: Image.Image, side: int) -> Image.Image:
    return image.resize((min(image.width, side), min(image.height, side)), Image.Resampling.NEAREST)


def _backdrop(image: Image.Image) -> str:
    """White, unless that would hide most of the picture's outlines."""
    for side in (256, 2048):  # the first can miss thin lines
        sample = np.asarray(_sample(image, side).convert("RGBA"))
        solid = sample[..., 3] > sample[..., 3].max() // 2
        ink = solid & (np.minimum(np.minimum(sample[..., 0], sample[..., 1]), sample[..., 2]) < NEARLY_WHITE)
        shown, hidden = _borders(ink, ~ink), _borders(solid & ~ink, ~solid)
        if shown or hidden or max(image.size) <= side:
            break
    return "black" if hidden > 4 * shown else "white"


def _borders(first: np.ndarray, second: np.ndarray) -> int:
    """How often a pixel of one mask lies beside one of the other."""
    pairs = (first, second), (second, first), (first.T, second.T), (second.T, first.T)
    return sum(int(np.count_nonzero(one[1:] & other[:-1])) for one, other in pairs)


def _flatten(image: Image.Image, backdrop: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image.convert("RGBA")).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Change:
    """For deep grey, which Pillow hands over as it is stored."""
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    unsigned = tags.get(ExifTags.Base.SampleFormat, (UNSIGNED,))[0] == UNSIGNED
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO

    def values_of(part: Image.Image) -> np.ndarray:
        values = np.asarray(part)
        return (values.view(np.uint32) if unsigned and bits == 32 and part.mode == "I" else values).astype(np.float32)

    nominal = 1 if image.mode == "F" else 2 ** (bits if unsigned else bits - 1) - 1
    black, white = _levels(values_of(_sample(image, 1024)), nominal)

    def convert(part: Image.Image) -> Image.Image:
        values = values_of(part)
        scaled = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / (white - black))
        grey = np.rint(255 - scaled if inverted else scaled).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)

    return convert


def _levels(values: np.ndarray, nominal: int) -> tuple[float, float]:
    """The values of black and white. Where the format's own range would show nothing, the pixels give the range."""
    values = values[np.isfinite(values) & (values != 0)]
    if not values.size:
        return 0, nominal
    distinct = np.unique(values)
    if len(distinct) > FEW_VALUES:  # an extreme far from all others stands for no data, or for a burnt-out sensor
        least, most = distinct[1].item(), distinct[-2].item()
        reach = 2 * (most - least)
        values = values[(values >= np.float64(least - reach)) & (values <= np.float64(most + reach))]
    low, high = np.percentile(values, (0.5, 99.5), method="nearest").tolist()  # a few stray values do not count
    if nominal > 1 and np.count_nonzero(distinct > nominal / 16) > FEW_VALUES:  # such as stars on a dark sky
        high = max(high, distinct[-FEW_VALUES].item())
    if low < -0.25 * high and low < high:
        return low, high
    overshoot = 1.25 if nominal == 1 else 1  # filters leave floats a little out of range
    fitting = (white for white in (nominal, *USUAL_WHITES) if white / 16 < high <= white * overshoot)
    return 0, next(fitting, high if high > 0 else nominal)


def _to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    mode = "RGB" if image.has_transparency_data else image.mode
    is_colour = mode in ("RGB", "CMYK") and not image.mode.startswith("I")
    return _transform(profile, mode) if profile and isinstance(profile, bytes) and is_colour else None


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the pixels are sRGB already, or the profile is broken and a viewer would ignore it too."""
    with suppress(OSError, ValueError, ImageCms.PyCMSError):
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in ImageCms.getProfileDescription(embedded).lower():
            # Threads share the transform, which lcms allows only without its one-pixel cache.
            return ImageCms.buildTransform(
                embedded, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None
