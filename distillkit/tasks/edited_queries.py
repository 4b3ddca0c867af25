"""Seeded edited queries, for copy data that is only a folder of originals."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from distillkit import __version__
from distillkit.console import progress
from distillkit.data.decoded import load_item
from distillkit.data.items import Holdout, Item
from distillkit.files import digest, file_digest, replacing, seed_from
from distillkit.models.spec import Preprocessing
from distillkit.tasks.query_layouts import GRIDS, LAYOUTS, fitted
from distillkit.threads import map_ahead
from distillkit.views.plan import ViewPlan
from distillkit.views.render import as_picture, load_source, render

EDITS: dict[str, Any] = {
    "some_of": {
        "n": [1, 3],
        "steps": {
            "crop": {"area": [0.3, 0.9], "ratio": [0.5, 2]},
            "flip": {"p": 1},
            **{name: {} for name in ("rotate", "perspective", "jitter", "grey", "text", "shape", "pad", "paste")},
            **{name: {} for name in ("blur", "rescale", "noise", "jpeg")},
        },
    }
}
WHOLE_IMAGE = Preprocessing(size=320, crop_fraction=None, mean=(0, 0, 0), std=(1, 1, 1))
WITHOUT_SOURCE = 0.2
MOST_EACH = 4  # few originals give several queries each
LAYOUT_EVERY = 3  # the other queries are edits
LAYOUT_SOURCE_SIZE = 480


def with_edited_queries(
    holdout: Holdout, split_seed: int, count: int, folder: Path, workers: int | None = None
) -> Holdout:
    """A fifth of the originals leave the gallery. Their queries have no source, and they are the backgrounds."""
    originals = sorted(holdout.gallery, key=lambda item: digest(split_seed, item.digest))
    absent = originals[: max(1, round(WITHOUT_SOURCE * len(originals)))]
    maker = _QueryMaker(originals, absent, split_seed, folder)
    count = min(count, MOST_EACH * len(originals))
    queries = []
    with progress("editing queries", count) as advance:
        for query in map_ahead(lambda number: maker.make(number, count), range(count), workers):
            queries.append(query)
            advance()
    return Holdout(queries, originals[len(absent) :])


class _QueryMaker:
    def __init__(self, originals: list[Item], absent: list[Item], split_seed: int, folder: Path) -> None:
        self.originals, self.absent, self.split_seed, self.folder = originals, absent, split_seed, folder
        self.plan, self.absent_labels = ViewPlan(EDITS, 1), {item.label for item in absent}

    def make(self, number: int, count: int) -> Item:
        place = number * len(self.originals) // count
        original, backdrop = self.originals[place], self.absent[(place + 1) % len(self.absent)]
        seed = seed_from(self.split_seed, original.digest, number)
        if number % LAYOUT_EVERY == LAYOUT_EVERY - 1:
            return self._laid_out(list(LAYOUTS)[number // LAYOUT_EVERY % len(LAYOUTS)], place, backdrop, seed)
        views = self.plan.draw(seed, [original, backdrop])
        edits = tuple(name.removeprefix("some_of.") for name in views if views[name]["on"][0, 0])
        shown = [original, backdrop] if "paste" in edits else [original]

        def draw() -> Image.Image:
            sources = {row: load_source(item, WHOLE_IMAGE.size // 2) for row, item in enumerate(shown)}
            return as_picture(
                render(self.plan, views, sources, range(1), len(shown), WHOLE_IMAGE)[0, 0], original.aspect
            )

        return self._saved(draw, shown, edits, seed)

    def _laid_out(self, name: str, place: int, backdrop: Item, seed: int) -> Item:
        rng, shown = np.random.default_rng(seed), [self.originals[place]]
        if name == "collage":
            cells = rng.choice(list(GRIDS))
            shown = [self.originals[(place + step) % len(self.originals)] for step in range(cells)]
        elif name == "inset":
            shown.append(backdrop)

        def draw() -> Image.Image:
            pictures = (load_item(item, LAYOUT_SOURCE_SIZE) for item in shown)
            return LAYOUTS[name](rng, [fitted(one, (LAYOUT_SOURCE_SIZE,) * 2) for one in pictures])

        return self._saved(draw, shown, (name,), seed)

    def _saved(self, draw: Callable[[], Image.Image], shown: list[Item], edits: tuple[str, ...], seed: int) -> Item:
        path = self.folder / f"{digest(seed, [item.digest for item in shown], edits, EDITS, __version__)}.jpg"
        if not path.exists():
            with replacing(path, durable=False, private=True) as scratch:
                draw().save(scratch, "JPEG", quality=95)
        query = Item(str(path), None, "test", "query", edits, file_digest(path))
        query.set_labels(item.label for item in shown if item.label and item.label not in self.absent_labels)
        return query
