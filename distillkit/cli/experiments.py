"""Commands that take recipes."""

import inspect
import sys
from typing import Any

import click

import distillkit
from distillkit.cli import options
from distillkit.results import Metrics


def _show(metrics: Metrics) -> None:
    from distillkit.console import IS_MAIN_PROCESS
    from distillkit.report.tables import edits_table, run_table

    for table in filter(None, (edits_table(metrics), run_table(metrics)) if IS_MAIN_PROCESS else ()):
        table.print()


@click.command()
@click.argument("recipe")
@options.overrides
@click.option("--out", metavar="DIR", help="The run folder.  [default: runs/RECIPE]")
@options.overwrite
@options.trust_code
def run(recipe: str, **settings: Any) -> None:
    """Train, evaluate and report; the same command resumes.

    RECIPE is a YAML file or a shipped name. Overrides are dotted keys, as in data.root=photos.
    """
    _show(distillkit.run(recipe, **settings))


@click.command()
@click.argument("recipe")
@options.overrides
@options.trust_code
def check(recipe: str, **settings: Any) -> None:
    """Validate a recipe, its plugins and its data, and try a step of each phase."""
    from distillkit.recipe.text import to_yaml

    click.echo(to_yaml(distillkit.check(recipe, **settings)), nl=False)


@click.command()
@click.argument("name", required=False)
def recipes(name: str | None) -> None:
    """List the shipped recipes, or print one to copy."""
    from distillkit.recipe.layers import find_recipe, shipped_recipes

    if name:
        click.echo(find_recipe(name).read_text(encoding="utf-8"), nl=False)
        return
    for known, path in shipped_recipes().items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        click.echo(f"{known:23} {summary}")


@click.command()
def losses() -> None:
    """List the losses and their options."""
    from distillkit.losses.registry import LOSSES
    from distillkit.recipe.validation import parameters_of

    for name in LOSSES.names():
        loss = LOSSES.find(name)
        settings = [key if p.default is p.empty else f"{key}={p.default}" for key, p in parameters_of(loss).items()]
        summary = inspect.cleandoc(loss.__doc__ or "").partition("\n")[0]
        click.echo(f"{name}({', '.join(settings)})\n    {summary}")


@click.command()
@click.argument("run_dir")
@options.overrides
@options.trust_code
def evaluate(run_dir: str, **settings: Any) -> None:
    """Score a run's saved models, also on other data, into evaluations/."""
    _show(distillkit.evaluate(run_dir, **settings))


@click.command()
@click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True)
@options.set_overrides
@click.option("--seeds", type=click.IntRange(1), help="Runs of each row.  [default: the suite's, or 3]")
@click.option("--split", type=click.Choice(["test", "val"]), help="What to score on.  [default: test]")
@click.option("--devices", metavar="LIST", help="Run rows side by side, as in cuda:0,cuda:1.")
@click.option("--out", metavar="DIR", required=True)
@options.overwrite
@options.trust_code
def compare(recipes: tuple[str, ...], devices: str | None, **settings: Any) -> None:
    """Compare recipes, or the rows of one suite file, on the same splits and seeds.

    The first row is the baseline. The same command resumes.
    """
    from distillkit.report.comparison import comparison_table

    summary = distillkit.compare(recipes, devices=devices.split(",") if devices else (), **settings)
    comparison_table(summary).print()
    if any(row["errors"] for row in summary["rows"]):
        sys.exit(1)


@click.command()
@click.argument("recipe")
@options.overrides
@click.option("--trials", type=click.IntRange(1), help="In all, earlier ones included.  [default: the recipe's]")
@click.option("--out", metavar="DIR", required=True)
@options.overwrite
@options.trust_code
def tune(recipe: str, **settings: Any) -> None:
    """Search the recipe's tune.ranges on held-out training data, and write DIR/best.yaml."""
    from distillkit.recipe.text import to_yaml

    click.echo(to_yaml(distillkit.tune(recipe, **settings)), nl=False)


@click.command()
@click.argument("recipe")
@options.overrides
@click.option("--budget", required=True, metavar="COST", help="Of one query, as in 1.2gflops or 3ms.")
@click.option("--minutes", type=float, help="For the whole command.  [default: no limit]")
@click.option("--out", metavar="DIR", required=True)
@options.overwrite
@options.trust_code
def pick(recipe: str, **settings: Any) -> None:
    """Find the best teacher and student for a budget, then train and export them.

    It chooses on validation data, among the candidates under the recipe's pick key. The same command resumes.
    """
    from distillkit.report.candidates import candidates_table, export_in_words

    picked = distillkit.pick(recipe, **settings)
    candidates_table(picked).print()
    click.echo()
    _show(picked["metrics"])
    click.echo(export_in_words(picked))


COMMANDS = run, check, recipes, losses, evaluate, compare, tune, pick
