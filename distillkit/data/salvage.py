"""Cutting a file that Pillow rejects down to its pixels, since the fault is often in its metadata or its ending."""

import random
import re
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

MAX_PROFILE_BYTES = 2**26
# TIFF's size, depth, compression, colour, orientation, strips, tiles, palette and JPEG tables; last, the colour profile
PIXEL_TAGS = {*range(256, 260), 262, 266, 273, 274, *range(277, 280), 284, 292, 293, 317, 320, *range(322, 326)}
PIXEL_TAGS |= {332, 338, 339, 347, *range(512, 533), 34675}
# JPEG's markers
FRAMES, PROGRESSIVE, SCAN, COMMENT = (0xC0, 0xC1, 0xC2), 0xC2, 0xDA, 0xFE
APP0, EXIF, ICC, ADOBE = 0xE0, 0xE1, 0xE2, 0xEE
MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # within a scan, the others are data
RESTART = re.compile(rb"\xff[\xd0-\xd7]")
END = b"\xff\xd9"


class Salvaged(NamedTuple):
    data: bytes
    info: dict[str, bytes]  # the metadata that decides how the pixels look, under Pillow's names
    decoy: bytes | None = None  # the same with noise where the pixels end; it decodes differently if some are missing


def salvage(data: bytes) -> Salvaged | None:
    if data.startswith(b"\xff\xd8"):
        return _jpeg(data)
    if data.startswith(b"\x89PNG"):
        return _png(data)
    if data[8:12] == b"WEBP":
        return _webp(data)
    if data[:4] in (b"II*\0", b"MM\0*"):
        return _tiff(data)
    if data[4:8] == b"ftyp":  # AVIF and HEIC keep the orientation outside their EXIF item, so it can be renamed away
        return Salvaged(re.sub(rb"(?s)(infe.{8,10}?)Exif", rb"\1free", data, count=1), {})
    return None


def _jpeg(data: bytes) -> Salvaged | None:
    """Up to the scan that completes the last coefficient, without whatever follows it."""
    kept, info, position = [data[:2]], dict[str, bytes](), 2
    progressive, missing = False, set[tuple[int, int]]()
    while found := MARKER.search(data, position):
        marker, start = found[0][1], found.end() + 2
        position = found.end() + int.from_bytes(data[found.end() : start])
        body = data[start:position]
        if position > len(data):
            return None
        if marker == EXIF and body.startswith(b"Exif"):
            info.setdefault("exif", body)
        elif marker == ICC and body.startswith(b"ICC_PROFILE"):
            info["icc_profile"] = info.get("icc_profile", b"") + body[14:]
        elif marker in FRAMES:
            progressive = marker == PROGRESSIVE
            missing = {(component, number) for component in body[6::3] for number in range(64)}
        is_metadata = APP0 <= marker <= COMMENT and not (marker in (APP0, ADOBE) and len(body) >= 12)
        if marker == SCAN:
            following = MARKER.search(data, position)
            position = following.start() if following else len(data)
            first, last, precision = body[-3:] if progressive else (0, 63, 0)
            if precision & 15 == 0:
                missing -= {(component, number) for component in body[1:-3:2] for number in range(first, last + 1)}
        if not is_metadata:
            kept.append(data[found.start() : position])
        if marker == SCAN and not missing:
            whole = b"".join(kept).rstrip(b"\xff")  # half of an end marker
            if data[position : position + 2] == END:
                return Salvaged(whole + END, info)
            # An unfinished download can end in zeros, which would decode as pixels.
            whole = whole.rstrip(b"\0") if whole.endswith(bytes(32)) else whole
            return Salvaged(whole + END, info, whole + _noise(restarts=len(RESTART.findall(kept[-1]))) + END)
    return None


def _noise(restarts: int) -> bytes:
    """Scan data, also behind the restart marker that a decoder may be waiting for."""
    noise = random.Random(0).randbytes(256).replace(b"\xff", b"\x55")
    return noise + bytes([0xFF, 0xD0 + restarts % 8]) + noise


def _png(data: bytes) -> Salvaged:
    kept, info, position = [data[:8]], {}, 8
    while position + 8 <= len(data):
        end = position + 12 + int.from_bytes(data[position : position + 4])
        name, body = data[position + 4 : position + 8], memoryview(data)[position + 8 : end - 4]
        if name in (b"IHDR", b"PLTE", b"IDAT") or (name == b"tRNS" and _is_sound_transparency(data, position, end)):
            kept.append(data[position:end])
        elif name == b"eXIf":
            info["exif"] = bytes(body)
        elif name == b"iCCP":
            with suppress(zlib.error):
                packed = bytes(body).partition(b"\0")[2][1:]
                info["icc_profile"] = zlib.decompressobj().decompress(packed, MAX_PROFILE_BYTES)
        position = end
    return Salvaged(b"".join(kept), info)


def _is_sound_transparency(data: bytes, start: int, end: int) -> bool:
    length = {0: 2, 2: 6}.get(data[25], end - start - 12)  # by the colour type in the header
    return end - start - 12 == length and zlib.crc32(data[start + 4 : end - 4]) == int.from_bytes(data[end - 4 : end])


def _tiff(data: bytes) -> Salvaged | None:
    """The first directory, with only the tags that describe the pixels."""
    order = "<" if data.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", data, 4)
        (count,) = struct.unpack_from(f"{order}H", data, start)
        entries = [data[place : place + 12] for place in range(start + 2, start + 2 + 12 * count, 12)]
        kept = [entry for entry in entries if struct.unpack_from(f"{order}H", entry)[0] in PIXEL_TAGS]
        directory = struct.pack(f"{order}H", len(kept)) + b"".join(kept) + bytes(4)
        return Salvaged(data[:start] + directory + data[start + len(directory) :], {})
    return None


def _webp(data: bytes) -> Salvaged:
    kept, info, position = [b"WEBP"], {}, 12
    while position + 8 <= len(data):
        name, length = data[position : position + 4], int.from_bytes(data[position + 4 : position + 8], "little")
        end = position + 8 + length + length % 2
        if name in (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"):
            kept.append(data[position:end])
        elif name in (b"EXIF", b"ICCP"):
            info["exif" if name == b"EXIF" else "icc_profile"] = data[position + 8 : position + 8 + length]
        position = end
    body = b"".join(kept)
    return Salvaged(b"RIFF" + len(body).to_bytes(4, "little") + body, info)
