"""An encoded image, wherever it is kept."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO


@dataclass(slots=True)
class ImageSource:
    """A key that names the image in messages and results, and a way to open its bytes."""

    key: str
    read: Callable[[], bytes] | None = field(default=None, kw_only=True)  # without it, the key is a file's path
    length: int = field(default=0, kw_only=True)  # of what `read` gives, where that is known

    @property
    def is_file(self) -> bool:
        return self.read is None

    def open(self) -> BinaryIO:
        return io.BytesIO(self.read()) if self.read else open(self.key, "rb")
