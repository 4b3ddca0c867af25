from pathlib import Path

import click

from benchmarks import classes, commands, embedding, metrics, runs, search, training, views
from benchmarks.harness import Settings

PARTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (training, views, runs, classes, embedding, metrics, search, commands)
}


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True, help="Run these parts alone.")
@click.option("--device", default="cpu", show_default=True)
@click.option(
    "--run", type=click.Path(exists=True, resolve_path=True, path_type=Path), help="A finished run, for `commands`."
)
def main(photos: Path, only: tuple[str, ...], device: str, run: Path | None) -> None:
    """Time distillkit beside its baselines on a folder of class folders, and print the docs' tables."""
    for name in only or PARTS:
        click.echo(f"## {name}\n\n{PARTS[name].measure(Settings(photos, device, run)).markdown()}")


if __name__ == "__main__":
    main()
