"""Our pixel limit in place of Pillow's, which refuses a phone's 200 megapixels.

Pillow's is global, and since 13.1 its readers apply it themselves. The rest of the program keeps it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image

Check = Callable[[tuple[int, int]], None]
_own_check: ContextVar[Check | None] = ContextVar("own_check", default=None)
_pillows_check = Image._decompression_bomb_check


def _check(size: tuple[int, int], **options: Any) -> None:
    if own := _own_check.get():
        own(size)
    else:
        _pillows_check(size, **options)


Image._decompression_bomb_check = _check


@contextmanager
def sizes_checked_by(check: Check) -> Iterator[None]:
    """Within this thread."""
    token = _own_check.set(check)
    try:
        yield
    finally:
        _own_check.reset(token)
