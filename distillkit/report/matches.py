"""Search results as a table and as a contact sheet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from distillkit.data.source import ImageSource
from distillkit.errors import some
from distillkit.files import write_file
from distillkit.report.tables import Table
from distillkit.results import Match, SearchResult
from distillkit.threads import map_ahead


def verdict(result: SearchResult) -> str:
    """For a result with no match."""
    if result["status"] == "unverified":
        return f"unverified: cannot read {result['nearest']['path']}: {result['reason']}"
    return "no source" if result["status"] == "no_source" else f"unreadable: {result['reason']}"


def caveats(results: list[SearchResult]) -> list[str]:
    """What holds for all of these results, in words."""
    stated: dict[str, Any] = {key: value for result in results for key, value in result.items()}
    notes = []
    if sizes := stated.get("size_mismatch"):
        notes.append(
            f"The query model works at {sizes['query']} px and the index was made at {sizes['index']} px. It was not "
            "distilled for that, so the matches may be poor."
        )
    if reason := stated.get("no_threshold"):
        cause = "not calibrated" if reason == "not_calibrated" else "calibrated for another query model only"
        notes.append(f"The index is {cause}, so the nearest images are listed however far they are.")
    if stated.get("stale_threshold"):
        notes.append("The index has grown since it was calibrated, so more strangers match by chance.")
    if unchecked := sorted({path for result in results for path in result.get("unverified", ())}):
        notes.append(f"There may be further sources, since these originals cannot be read: {some(unchecked)}.")
    return notes


def matches_table(results: list[SearchResult]) -> Table:
    rows, has_regions = [], any("region" in match for result in results for match in result["matches"])
    for result in results:
        found = [[f"{rank}", f"{m['score']:.3f}", m["path"], _place(m)] for rank, m in enumerate(result["matches"], 1)]
        nearest = f"; the nearest is {result['nearest']['path']}" if _shows_nearest(result) else ""
        for number, cells in enumerate(found or [["", "", verdict(result) + nearest, ""]]):
            rows.append(["" if number else result["query"] or "", *(cells if has_regions else cells[:-1])])
    return Table(["query", "rank", "score", "match", *["where in the query"] * has_regions], rows, caveats(results))


def _shows_nearest(result: SearchResult) -> bool:
    return result["status"] == "no_source" and "nearest" in result


def _place(match: Match) -> str:
    if "region" not in match:
        return ""
    across, down = (f"{min(shares) * 100:.0f}-{max(shares):.0%}" for shares in zip(*match["region"]))
    return "all of it" if across == down == "0-100%" else f"x {across}, y {down}"


def write_contact_sheet(path: Path, results: list[SearchResult]) -> None:
    from distillkit.report.page import Panel, Strip, image_tile, render_page

    # An image that many queries match is decoded once, and several are decoded at a time.
    shown = [name for result in results for name in (result["query"] or "", *(m["path"] for m in result["matches"]))]
    names = list(dict.fromkeys(shown))
    by_name = dict(zip(names, map_ahead(lambda name: image_tile(ImageSource(name), Path(name).name), names)))

    def sample(result: SearchResult) -> list[Strip]:
        scored = [(by_name[match["path"]], match["score"]) for match in result["matches"]]
        tiles = [replace(tile, caption=f"{score:.3f} {tile.caption}") for tile, score in scored]
        return [
            Strip("query", [by_name[result["query"] or ""]]),
            Strip("matches" if tiles else verdict(result), tiles),
        ]

    note = " ".join(["Each caption has the score and the file's name.", *caveats(results)])
    write_file(path, render_page("Search results", panels=[Panel("Matches", note, list(map(sample, results)))]))
