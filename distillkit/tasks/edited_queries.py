"""Seeded edited queries, for copy data that is only a folder of originals."""

from pathlib import Path
from typing import Any

from distillkit import __version__
from distillkit.console import progress
from distillkit.data.items import Holdout, Item
from distillkit.files import digest, file_digest, replacing, seed_from
from distillkit.models.spec import Preprocessing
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
QUERIES = 1000  # few originals give several queries each


def with_edited_queries(holdout: Holdout, split_seed: int, folder: Path, workers: int | None = None) -> Holdout:
    """A fifth of the originals leave the gallery. Their edits have no source, and they are the paste backgrounds."""
    originals = sorted(holdout.gallery, key=lambda item: digest(split_seed, item.digest))
    absent = originals[: max(1, round(WITHOUT_SOURCE * len(originals)))]
    plan, queries = ViewPlan(EDITS, min(4, -(-QUERIES // len(originals)))), []

    def edit(number: int) -> list[Item]:
        original, backdrop = originals[number], absent[(number + 1) % len(absent)]
        return _edit(original, backdrop, number >= len(absent), plan, seed_from(split_seed, original.digest), folder)

    with progress("editing queries", len(originals)) as advance:
        for edited in map_ahead(edit, range(len(originals)), workers):
            queries += edited
            advance()
    return Holdout(queries, originals[len(absent) :])


def _edit(original: Item, backdrop: Item, has_source: bool, plan: ViewPlan, seed: int, folder: Path) -> list[Item]:
    views = plan.draw(seed, [original, backdrop])
    key = digest(seed, backdrop.digest, EDITS, plan.count, __version__)
    paths = [folder / f"{key}-{view}.jpg" for view in range(plan.count)]
    if not all(path.exists() for path in paths):
        pasted = views["some_of.paste"]["on"][0].any()
        shown = [original, backdrop] if pasted else [original]
        sources = {row: load_source(item, WHOLE_IMAGE.size // 2) for row, item in enumerate(shown)}
        for path, pixels in zip(paths, render(plan, views, sources, range(1), len(shown), WHOLE_IMAGE)[0]):
            with replacing(path, durable=False, private=True) as scratch:
                as_picture(pixels, original.aspect).save(scratch, "JPEG", quality=95)
    source, queries = original.label if has_source else None, []
    for view, path in enumerate(paths):
        edits = tuple(name.removeprefix("some_of.") for name in views if views[name]["on"][0, view])
        queries.append(Item(str(path), source, "test", "query", edits, file_digest(path), original.aspect))
    return queries
