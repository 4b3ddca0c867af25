"""Search results as a table and as a contact sheet."""

from pathlib import Path
from typing import Any

from distillkit.report.tables import Table


def _verdict(result: dict[str, Any]) -> str:
    return "no source" if result["status"] == "no_source" else f"unreadable: {result['reason']}"


def matches_table(results: list[dict[str, Any]]) -> Table:
    rows = []
    for result in results:
        found = [[f"{rank}", f"{m['score']:.3f}", m["path"]] for rank, m in enumerate(result["matches"], 1)]
        for number, cells in enumerate(found or [["", "", _verdict(result)]]):
            rows.append(["" if number else result["query"], *cells])
    return Table(["query", "rank", "score", "match"], rows)


def write_contact_sheet(path: Path, results: list[dict[str, Any]]) -> None:
    from distillkit.report.page import Gallery, Strip, file_tile, write_page

    def sample(result: dict[str, Any]) -> list[Strip]:
        tiles = [file_tile(m["path"], f"{m['score']:.3f} {Path(m['path']).name}") for m in result["matches"]]
        query = Strip("query", [file_tile(result["query"], Path(result["query"]).name)])
        return [query, Strip("matches" if tiles else _verdict(result), tiles)]

    gallery = Gallery("Matches", "Each caption has the score and the file's name.", list(map(sample, results)))
    write_page(path, "Search results", galleries=[gallery])
