"""What `search` answers, and how fast: `python -m benchmarks.copy_search MODEL COPIES... --index INDEX`."""

import json
import statistics
import time
from collections import Counter
from pathlib import Path

import click

import distillkit
from distillkit.data.layouts import read_copies
from distillkit.data.listing import find_images

LAYOUTS = "screenshot", "collage", "inset", "photograph"


def missed_from_top_10(index, queries):
    """By the whole query's embedding, as "missed/sources". Layouts count apart, since regions find their sources."""
    found, missed, sources = index.search_embeddings(index.model.embed(queries), 10), Counter(), Counter()
    for query, matches in zip(queries, found):
        kind = "layouts" if any(name in "".join(query.edits) for name in LAYOUTS) else "others"
        missed[kind] += len(set(query.labels) - {match["path"] for match in matches})
        sources[kind] += len(query.labels)
    return {kind: f"{missed[kind]}/{sources[kind]}" for kind in sources}


def verified(index, queries, sources):
    seconds, listed, wrong = [], 0, []
    for query in queries:
        started = time.perf_counter()
        [result] = index.search(query.key)
        seconds.append(time.perf_counter() - started)
        found = {match["path"]: round(match["score"], 2) for match in result["matches"]}
        listed += len(found.keys() & set(query.labels))
        if others := {path: score for path, score in found.items() if path not in query.labels}:
            wrong.append({query.key: others})
    strangers = [time for time, query in zip(seconds, queries) if not query.labels]
    return {
        "sources_listed": listed / sources,
        "wrongly_matched": len(wrong) / len(queries),
        "median_ms": 1000 * statistics.median(seconds),
        "mean_ms": 1000 * statistics.fmean(seconds),
        "median_ms_without_source": 1000 * statistics.median(strangers) if strangers else None,
        "wrong": wrong,
    }


@click.command()
@click.argument("model")
@click.argument("sets", metavar="COPIES...", nargs=-1, required=True, type=Path)
@click.option("--index", "folder", required=True, help="Made, or brought up to date.")
@click.option("--distractors", multiple=True, help="More images to index, but for those named like an original.")
@click.option("--no-verify", is_flag=True, help="Only count what the shortlist misses.")
def main(model, sets, folder, distractors, no_verify):
    """Each of COPIES has the `copies` layout, with queries and their ground truth."""
    for root in sets:
        items = read_copies(root.resolve())
        names = {Path(item.key).name for item in items}
        others = [path for place in distractors for path in find_images(place) if Path(path).name not in names]
        references = [Path(item.key).resolve() for item in items if item.role == "gallery"]
        entries = distillkit.index(model, [*references, *others], folder)["entries"]
        queries = [item for item in items if item.role == "query"]
        for query in queries:  # an index knows a linked file by one of its names
            query.set_labels(str(Path(label).resolve()) for label in query.labels)
        sources = sum(len(query.labels) for query in queries)
        with distillkit.Index(folder) as index:
            figures = {"entries": entries, "sources": sources, "missed_from_top_10": missed_from_top_10(index, queries)}
            click.echo(
                json.dumps({"set": root.name} | figures | ({} if no_verify else verified(index, queries, sources)))
            )


if __name__ == "__main__":
    main()
