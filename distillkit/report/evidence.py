"""Pages that show what verification found, for someone who was not there."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from distillkit import __version__
from distillkit.console import printable
from distillkit.data.images import load_image
from distillkit.errors import UnreadableImage
from distillkit.files import write_file
from distillkit.report.matches import caveats, verdict
from distillkit.report.page import picture_uri, render
from distillkit.results import Duplicate, DuplicateGroup, Match, SearchResult
from distillkit.tasks.query_layouts import fitted
from distillkit.threads import map_ahead
from distillkit.verification.differences import differences
from distillkit.verification.picture import DECODE_SIZE, Picture, warped
from distillkit.verification.regions import placing

SHOWN, SMALL = 360, 200
MARK = (255, 0, 170)
EDGE = np.ones((15, 15), np.uint8)  # along the region's outline, the surroundings always differ


@dataclass
class File:
    name: str
    details: list[str]
    picture: Picture | None = None


@dataclass
class Exhibit:
    """A row of pictures by their captions, and the file that it is about."""

    title: str
    file: File
    pictures: dict[str, str]


@dataclass
class Case:
    title: str
    file: File | None = None
    exhibits: list[Exhibit] = field(default_factory=list)


def write_evidence(path: Path, results: list[SearchResult], facts: Mapping[str, str]) -> None:
    notes = [
        "A score runs from 0 to 1, and a match has at least 0.5. It says how exactly the pixels agree, and is not a "
        "probability. A match shows that two files share a picture, not which of them came first.",
        "Pink marks where the two differ in more than brightness and contrast.",
        *caveats(results),
    ]
    _write(path, "Sources of images", facts, notes, list(map_ahead(_case, results)))


def write_duplicates(path: Path, groups: list[DuplicateGroup], facts: Mapping[str, str]) -> None:
    notes = [
        "Nothing was deleted. A file's score is that of its closest link within the group.",
        "The file to keep is a suggestion: not a crop or a screenshot of another, then the most pixels, then the most "
        "bytes. Look before you delete.",
    ]
    cases = [
        Case(
            f"Group {number}: {len(group['files'])} files",
            None,
            list(map_ahead(partial(_member, group), group["files"])),
        )
        for number, group in enumerate(groups, 1)
    ]
    _write(path, f"Duplicates: {len(groups)} groups", facts, notes, cases, compact=True)


def _write(
    path: Path, title: str, facts: Mapping[str, str], notes: list[str], cases: list[Case], compact: bool = False
) -> None:
    made = {"Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", "Program": f"distillkit {__version__}"}
    write_file(
        path, render("evidence.html", title=title, facts=made | dict(facts), notes=notes, cases=cases, compact=compact)
    )


def _read(path: str) -> File:
    name = printable(os.path.abspath(path))
    try:
        image = load_image(content := Path(path).read_bytes(), DECODE_SIZE)
    except OSError as error:
        return File(name, [f"Cannot be read: {error.strerror}"])
    except UnreadableImage as error:
        return File(name, [f"Cannot be read: {error.reason}"])
    return File(name, [f"SHA-256 {hashlib.sha256(content).hexdigest()}"], Picture(image))


def _shown(file: File, caption: str, corners: list[list[float]] | None = None, side: int = SHOWN) -> dict[str, str]:
    if not file.picture:
        return {}
    image = fitted(file.picture.image, (side, side))
    if corners:
        outline = (np.array(corners).clip(0, 1) * np.subtract(image.size, 3) + 1).tolist()
        ImageDraw.Draw(image).line([*map(tuple, outline), tuple(outline[0])], MARK, 3, "curve")
    return {caption: picture_uri(image, side)}


def _case(result: SearchResult) -> Case:
    query, count = _read(result["query"] or ""), len(result["matches"])
    title = f"{count} verified {'source' if count == 1 else 'sources'}" if count else verdict(result)
    case = Case(f"{printable(Path(query.name).name)}: {printable(title)}", query)
    case.exhibits = [_exhibit(query, match) for match in result["matches"]]
    if nearest := result.get("nearest"):
        other = _read(nearest["path"])
        title = (
            "Could not be checked" if result["status"] == "unverified" else "The nearest image; no copy of it was found"
        )
        case.exhibits.append(Exhibit(title, other, _shown(query, "query") | _shown(other, "indexed image")))
    for file in (query, *(exhibit.file for exhibit in case.exhibits)):
        file.picture = None  # a thousand cases would fill the memory
    return case


def _exhibit(query: File, match: Match) -> Exhibit:
    source = _read(match["path"])
    pictures = _shown(query, "query, with the copy outlined", match["region"])
    if query.picture and source.picture:
        with suppress(cv2.error, np.linalg.LinAlgError):  # a region may be too thin to draw
            pictures |= _side_by_side(query.picture, source.picture, match)
    pictures |= _shown(source, "source, with the copied part outlined", match["source_region"])
    is_identical = query.picture and query.details == source.details
    return Exhibit(
        f"Score {match['score']:.3f}" + (": the files are identical" if is_identical else ""), source, pictures
    )


def _side_by_side(query: Picture, source: Picture, match: Match) -> dict[str, str]:
    """The region's box in the query, the source drawn into that box, and the two compared."""
    region, source_region = np.array([match["region"], match["source_region"]], np.float32)
    box = np.concatenate([region.min(0), region.max(0)])
    ours = fitted(query.crop(box), (SHOWN, SHOWN))
    to_source = cv2.getPerspectiveTransform(region, source_region) @ placing(box)
    side = min(max(source.image.size), 2 * SHOWN)
    theirs = warped(np.asarray(fitted(source.image, (side, side))), to_source, ours.size)
    inside = np.zeros(theirs.shape[:2], np.uint8)
    cv2.fillConvexPoly(inside, np.round((region - box[:2]) / (box[2:] - box[:2]) * ours.size).astype(np.int32), 1)
    marked = np.array(ImageOps.grayscale(ours).point(lambda level: 96 + level * 5 // 8).convert("RGB"))
    coarser = min(query.side * np.sqrt(cv2.contourArea(region)), source.side * np.sqrt(cv2.contourArea(source_region)))
    first, second = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (np.asarray(ours), theirs))
    marked[differences(first, second, pixel=1.5 * SHOWN / max(coarser, 1)) & (cv2.erode(inside, EDGE) > 0)] = MARK
    theirs[inside == 0] = 244
    shown = {
        "the copy": ours,
        "source, aligned to it": Image.fromarray(theirs),
        "what differs": Image.fromarray(marked),
    }
    return {caption: picture_uri(image, SHOWN) for caption, image in shown.items()}


def _member(group: DuplicateGroup, duplicate: Duplicate) -> Exhibit:
    file = _read(duplicate["path"])
    file.details.insert(0, f"{duplicate['pixels'] / 1e6:.2g} megapixels, {duplicate['bytes']:,} bytes")
    title = f"{'Keep this one. ' if duplicate['path'] == group['keep'] else ''}Score {duplicate['score']:.3f}"
    return Exhibit(title, File(file.name, file.details), _shown(file, "", side=SMALL))
