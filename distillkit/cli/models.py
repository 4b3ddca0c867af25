"""Commands that use a trained model."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import distillkit
from distillkit.cli import options

HTML = ".html", ".htm"


def _report(facts: Mapping[str, Any]) -> None:
    from distillkit.console import printable

    for name, value in facts.items():
        click.echo(printable(f"{name}: {value:.5g}" if isinstance(value, float) else f"{name}: {value}"))


def _provenance(index: str, opened: "distillkit.Index") -> dict[str, str]:
    from distillkit.console import printable

    spec = opened.model.spec
    model = f"{spec.backbone} at {spec.preprocessing.size} px, space {spec.space}, digest {opened.model_digest}"
    return {"Index": printable(os.path.abspath(index)), "Model": printable(model)}


@click.command()
@click.argument("model")
@options.images
@click.option("--out", metavar="FILE.npz", required=True)
@options.device
@options.overwrite_file
@options.trust_code
def embed(model: str, images: tuple[str, ...], **settings: Any) -> None:
    """Write the arrays `embeddings` and `paths` for files and folders."""
    _report(distillkit.embed(model, images, **settings))


@click.command()
@click.argument("model")
@options.images
@click.option("--out", metavar="INDEX", required=True)
@click.option("--factory", metavar="TEXT", help="A faiss factory string, or auto to choose by size.")
@click.option("--prune", is_flag=True, help="Allow dropping over a tenth of a folder's entries.")
@options.device
@options.overwrite
@options.trust_code
def index(model: str, images: tuple[str, ...], **settings: Any) -> None:
    """Create an index, or bring it up to date.

    IMAGES are files, folders, or .npz files of embeddings that MODEL made.
    """
    _report(distillkit.index(model, images, **settings))


@click.command()
@click.argument("index")
@options.images
@click.option("--model", metavar="MODEL", help="The query model.  [default: the index's own]")
@click.option("-k", type=click.IntRange(1), help="Matches for each query.  [default: all that are verified, or 5]")
@options.verify
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line for each query.")
@click.option("--html", metavar="FILE", type=Path, help="Also write a page that shows the matches.")
@options.device
@options.overwrite_file
@options.trust_code
def search(
    index: str,
    images: tuple[str, ...],
    model: str | None,
    k: int | None,
    verify: bool | None,
    as_json: bool,
    html: Path,
    device: str,
    overwrite: bool,
    trust_code: tuple[str, ...],
) -> None:
    """Find the sources of images with a copy detector, or the nearest indexed images with another model."""
    from distillkit.files import check_output_file
    from distillkit.report.matches import matches_table, write_contact_sheet

    if html:
        check_output_file(html, HTML, overwrite)
    with distillkit.Index(index, model, device, trust_code) as opened:
        results = opened.search(images, k, verify)
    if as_json:
        click.echo("\n".join(map(json.dumps, results)))
    else:
        matches_table(results).print()
    if html and (opened.model.detects_copies if verify is None else verify):
        from distillkit.report.evidence import write_evidence

        write_evidence(html, results, _provenance(index, opened))
    elif html:
        write_contact_sheet(html, results)
    if all(result["status"] == "unreadable" for result in results):
        sys.exit(1)


@click.command()
@click.argument("index")
@options.images
@click.option("--model", metavar="MODEL", help="The query model.  [default: the index's own]")
@click.option("--false-match-rate", "rate", default=0.01, show_default=True, help="Of queries with no source.")
@options.device
@options.trust_code
def calibrate(index: str, images: tuple[str, ...], rate: float, **settings: Any) -> None:
    """Set the score below which a search without verification answers "no source".

    IMAGES are like your queries, and have no source in the index.
    """
    with distillkit.Index(index, **settings) as opened:
        _report(opened.calibrate(images, rate))


@click.command()
@click.argument("index")
@click.option("--threshold", type=float, help="Link images whose embeddings score above this.")
@options.verify
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list for each group.")
@click.option("--html", metavar="FILE", type=Path, help="Also write a page that shows the groups.")
@options.overwrite_file
@options.trust_code
def duplicates(
    index: str,
    threshold: float | None,
    verify: bool | None,
    as_json: bool,
    html: Path | None,
    overwrite: bool,
    trust_code: tuple[str, ...],
) -> None:
    """List the groups of duplicates within an index. It deletes nothing."""
    from distillkit.console import printable
    from distillkit.files import check_output_file

    if html:
        check_output_file(html, HTML, overwrite)
    with distillkit.Index(index, trust_code=trust_code) as opened:
        groups = opened.duplicate_groups(threshold, verify)
    for group in groups:
        paths = [file["path"] for file in group["files"]]
        click.echo(json.dumps(paths) if as_json else "\n".join(map(printable, paths)) + "\n")
    if html:
        from distillkit.report.evidence import write_duplicates

        write_duplicates(html, groups, _provenance(index, opened))
    click.echo(f"{len(groups)} groups", err=True)


@click.command()
@click.argument("model")
@click.option("--out", metavar="FILE.onnx", required=True)
@click.option("--int8", is_flag=True, help="Quantise, and report what that does to the score.")
@click.option("--images", multiple=True, help="Images to calibrate and check on.  [default: the run's own]")
@options.overwrite_file
@options.trust_code
def export(model: str, **settings: Any) -> None:
    """Write a model as ONNX, checked against torch."""
    _report(distillkit.export(model, **settings))


COMMANDS = embed, index, search, calibrate, duplicates, export
