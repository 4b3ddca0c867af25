"""Arguments that several commands share."""

from typing import Any

import click


def _parse(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    from distillkit.recipe.layers import parse_overrides

    return parse_overrides(pairs)


overrides = click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1, callback=_parse)
set_overrides = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, callback=_parse, help="An override for every row."
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what distillkit wrote there before.")
overwrite_file = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
trust_code = click.option(
    "--trust-code", metavar="FILE", multiple=True, help="Let a stored model run this Python file or module."
)
images = click.argument("images", nargs=-1, required=True)
verify = click.option(
    "--verify/--no-verify", default=None, help="List only proven copies.  [default: yes with a copy detector]"
)
device = click.option("--device", default="auto", show_default=True, help="cpu, cuda or cuda:N.")
