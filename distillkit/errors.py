"""Errors that are meant for users: the command line prints them without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_PROBLEMS = 50


class DistillkitError(Exception):
    """Something that the user can put right; the message names the cause."""


class RecipeError(DistillkitError):
    """All the mistakes in a recipe, each starting with its dotted key."""

    def __init__(self, *problems: str) -> None:
        self.problems = problems
        count = "a mistake" if len(problems) == 1 else f"{len(problems)} mistakes"
        shown = [shortened(problem, 1000) for problem in problems[:MAX_PROBLEMS]]
        rest = ["..."] if len(problems) > MAX_PROBLEMS else []
        super().__init__("\n  ".join([f"the recipe has {count}:", *shown, *rest]))


class UnreadableImage(DistillkitError):
    def __init__(self, path: object, reason: str) -> None:
        self.path, self.reason = str(path), reason
        super().__init__(str(path), reason)  # its arguments, so that it can cross between processes

    def __str__(self) -> str:
        return f"cannot read the image {self.path}: {self.reason}"


class NewerFormat(DistillkitError):
    """Stored data that a later release wrote."""


class Interrupted(DistillkitError):
    """A signal stopped a run after its checkpoint was written."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A hint to append to a message, or nothing when no choice is close."""
    close = get_close_matches(str(word), list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def shortened(text: str, most: int = 200) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
