"""The command line. Each command imports its work when it runs, so that --help starts at once."""

import logging
import sys
from traceback import walk_tb
from typing import Any

import click

from distillkit import __version__
from distillkit.cli import experiments, models
from distillkit.errors import DistillkitError, Interrupted

INTERRUPTED = 130


class _Commands(click.Group):
    """Users' mistakes end in one message. Anything else, such as a fault in a plugin, keeps its traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        from distillkit.console import printable, show_messages

        show_messages(logging.INFO)
        try:
            return super().invoke(ctx)
        except (DistillkitError, OSError) as error:
            if isinstance(error, OSError) and not _is_environment(error):
                raise
            click.echo("error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
            sys.exit(INTERRUPTED if isinstance(error, Interrupted) else 1)


def _is_environment(error: OSError) -> bool:
    """A full disk or a forbidden folder, unless a plugin met it. click handles a closed pipe itself."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return not isinstance(error, BrokenPipeError) and not any(name.startswith("distillkit_plugin") for name in modules)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Distil a large image-retrieval model into a cheap query model, prove it, and ship it.

    Start with: distillkit run quickstart
    """


for command in (*experiments.COMMANDS, *models.COMMANDS):
    main.add_command(command)
