"""One offline HTML file of tables, plots and strips of pictures."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from distillkit.data.images import load_image
from distillkit.data.source import ImageSource
from distillkit.errors import UnreadableImage
from distillkit.report.tables import Table

THUMBNAIL = 128
STRIP_TILES = 5


@dataclass
class Tile:
    uri: str
    caption: str
    name: str = ""
    mark: str = ""  # right, wrong, or pixels for a picture to show unsmoothed


@dataclass
class Strip:
    title: str
    tiles: list[Tile]


@dataclass
class Panel:
    title: str
    note: str
    samples: list[list[Strip]]


def data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def picture_uri(picture: Image.Image, side: int = THUMBNAIL) -> str:
    picture.thumbnail((side, side))
    picture.save(file := io.BytesIO(), "JPEG", quality=80)
    return data_uri("jpeg", file.getvalue())


def image_tile(source: ImageSource, caption: str, mark: str = "") -> Tile:
    try:
        picture = load_image(source, THUMBNAIL)
    except UnreadableImage:
        picture, caption = Image.new("RGB", (1, 1), "lightgrey"), f"(no image) {caption}"
    return Tile(picture_uri(picture), caption, Path(source.key).name, mark)


def render_page(
    title: str,
    tables: Sequence[Table] = (),
    plots: Mapping[str, Sequence[str]] | None = None,
    panels: Sequence[Panel] = (),
    recipe: str = "",
) -> str:
    return render("page.html", title=title, tables=tables, plots=plots or {}, panels=panels, recipe=recipe)


def render(template: str, **values: object) -> str:
    templates = Environment(loader=PackageLoader("distillkit.report"), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(values)
