"""Pictures for a report: training views, and queries with their matches."""

from pathlib import Path

import numpy as np

from distillkit.data.items import Item
from distillkit.errors import UnreadableImage
from distillkit.evaluation.protocols import Embedded, agreement
from distillkit.evaluation.retrieval import per_query_metrics
from distillkit.models.spec import Preprocessing
from distillkit.recipe.schema import ViewSettings
from distillkit.report.page import STRIP_TILES, Panel, Strip, Tile, file_tile, picture_uri
from distillkit.views.plan import ViewPlan
from distillkit.views.render import as_picture, load_source, render

TYPICAL, WORST = 4, 4


def views_panel(views: ViewSettings, train: list[Item], sizes: dict[str, Preprocessing], zoom: float) -> Panel:
    plan, items = ViewPlan(views.steps, STRIP_TILES), [train[len(train) * part // 4] for part in range(4)]
    note = "Both networks get the same draw." if views.coupled else "Each network gets a draw of its own."
    note += f" The student sees its middle, at a zoom of {zoom:.3g}." if zoom != 1 else ""
    panel = Panel("Training views", note, [])
    try:
        sources = {row: load_source(item, max(p.size for p in sizes.values())) for row, item in enumerate(items)}
    except UnreadableImage:
        return panel
    for row in (0, 2):  # the images between are their partners
        panel.samples.append([])
        for number, (role, preprocessing) in enumerate(sizes.items()):
            drawn = plan.draw(0 if views.coupled else number, items)
            own_zoom = zoom if role == "student" else 1
            pixels = render(plan, drawn, sources, range(row, row + 1), len(items), preprocessing, own_zoom)[0]
            tiles = [Tile(picture_uri(as_picture(view)), f"{preprocessing.size} px", mark="pixels") for view in pixels]
            panel.samples[-1].append(Strip(role, tiles))
    return panel


def query_panels(settings: dict[str, Embedded], judged: str, kind: str) -> list[Panel]:
    """Evenly spaced queries, and those that the judged setting does worst on."""
    quality = _quality(settings[judged], settings.get("teacher"), kind)
    scored = np.flatnonzero(~np.isnan(quality))
    typical = np.unique(scored[np.linspace(0, len(scored) - 1, TYPICAL + 2).astype(int)[1:-1]])
    worst = scored[np.argsort(quality[scored], kind="stable")[:WORST]]
    rule = (
        "in the teacher's top 10" if kind == "unlabelled" else "the source" if kind == "copies" else "of the same class"
    )
    note = f"A match with ✓ is {rule}; one with ✗ is not."
    return [
        Panel(title, note, [_sample(settings, int(row), kind) for row in rows])
        for title, rows in (("Sample queries", typical), (f"Worst failures: {judged}", worst))
    ]


def _quality(embedded: Embedded, teacher: Embedded | None, kind: str) -> np.ndarray:
    if teacher and kind == "unlabelled":
        return agreement(embedded, teacher)
    queries, labels, gallery, gallery_labels, same_images = embedded.with_labels()
    labels = [label or "" for label in labels]
    return per_query_metrics(queries, labels, gallery, gallery_labels, same_images)[:, 0]


def _sample(settings: dict[str, Embedded], row: int, kind: str) -> list[Strip]:
    def caption(item: Item) -> str:
        return item.label if kind == "classes" and item.label else Path(item.path).name

    first = next(iter(settings.values()))
    query = first.query_items[row]
    strips = [Strip("query", [file_tile(query.path, caption(query))])]
    if kind == "unlabelled":
        right = set(settings["teacher"].neighbours_of(row, 10))
    else:
        right = {place for place, item in enumerate(first.gallery_items) if item.label == query.label}
    if kind == "copies":
        strips[0].tiles += [file_tile(first.gallery_items[place].path, "its source") for place in right]
    for name, embedded in settings.items():
        matches = [
            (embedded.gallery_items[place], place in right) for place in embedded.neighbours_of(row, STRIP_TILES)
        ]
        strips.append(
            Strip(name, [file_tile(item.path, caption(item), "right" if ok else "wrong") for item, ok in matches])
        )
    return strips
