"""Pictures for a report: training views, and queries with their matches."""

import numpy as np

from distillkit.data.items import Item
from distillkit.errors import UnreadableImage
from distillkit.models.spec import Preprocessing
from distillkit.report.page import STRIP_TILES, Panel, Strip, Tile, image_tile, picture_uri
from distillkit.tasks.base import Embedded, Task
from distillkit.views.plan import ViewPlan
from distillkit.views.render import as_picture, load_source, render

TYPICAL, WORST = 4, 4


def views_panel(plan: ViewPlan, coupled: bool, train: list[Item], sizes: dict[str, Preprocessing]) -> Panel:
    plan, items = plan.with_count(STRIP_TILES), [train[len(train) * part // 4] for part in range(4)]
    note = "Both networks get the same draw." if coupled else "Each network gets a draw of its own."
    for role in (role for role in sizes if sizes[role].zoom != 1):
        note += f" The {role} sees its middle, at a zoom of {sizes[role].zoom:.3g}."
    panel = Panel("Training views", note, [])
    try:
        sources = {row: load_source(item, max(p.size for p in sizes.values())) for row, item in enumerate(items)}
    except UnreadableImage:
        return panel
    for row in (0, 2):  # the images between are their partners
        panel.samples.append([])
        for number, (role, preprocessing) in enumerate(sizes.items()):
            drawn = plan.draw(0 if coupled else number, items)
            pixels = render(plan, drawn, sources, range(row, row + 1), len(items), preprocessing)[0]
            tiles = [Tile(picture_uri(as_picture(view)), f"{preprocessing.size} px", mark="pixels") for view in pixels]
            panel.samples[-1].append(Strip(role, tiles))
    return panel


def query_panels(settings: dict[str, Embedded], judged: str, task: Task) -> list[Panel]:
    """Evenly spaced queries, and those that the judged setting does worst on."""
    quality = task.score_each(settings[judged])
    scored = np.flatnonzero(~np.isnan(quality))
    typical = np.unique(scored[np.linspace(0, len(scored) - 1, TYPICAL + 2).astype(int)[1:-1]])
    worst = scored[np.argsort(quality[scored], kind="stable")[:WORST]]
    note = f"A match with ✓ is {task.right_match}; one with ✗ is not."
    return [
        Panel(title, note, [_sample(settings, int(row), task) for row in rows])
        for title, rows in (("Sample queries", typical), (f"Worst failures: {judged}", worst))
    ]


def _sample(settings: dict[str, Embedded], row: int, task: Task) -> list[Strip]:
    first = next(iter(settings.values()))
    query, gallery = first.query_items[row], first.gallery_items
    right = task.right_matches(first, row)
    strips = [Strip("query", [image_tile(query, task.caption(query))])]
    if task.answer_caption:
        strips[0].tiles += [image_tile(gallery[place], task.answer_caption) for place in right]
    for name, embedded in settings.items():
        marks = {place: "right" if place in right else "wrong" for place in embedded.neighbours_of(row, STRIP_TILES)}
        tiles = [image_tile(gallery[place], task.caption(gallery[place]), mark) for place, mark in marks.items()]
        strips.append(Strip(name, tiles))
    return strips
