"""Search results as a table and as a contact sheet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from distillkit.data.source import ImageSource
from distillkit.files import write_file
from distillkit.report.tables import Table
from distillkit.results import SearchResult
from distillkit.threads import map_ahead


def _verdict(result: SearchResult) -> str:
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
    return notes


def matches_table(results: list[SearchResult]) -> Table:
    rows = []
    for result in results:
        found = [[f"{rank}", f"{m['score']:.3f}", m["path"]] for rank, m in enumerate(result["matches"], 1)]
        for number, cells in enumerate(found or [["", "", _verdict(result)]]):
            rows.append(["" if number else result["query"] or "", *cells])
    return Table(["query", "rank", "score", "match"], rows, caveats(results))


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
            Strip("matches" if tiles else _verdict(result), tiles),
        ]

    note = " ".join(["Each caption has the score and the file's name.", *caveats(results)])
    write_file(path, render_page("Search results", panels=[Panel("Matches", note, list(map(sample, results)))]))
