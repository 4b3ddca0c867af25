"""Finding the image files under folders."""

import os
from collections.abc import Iterable, Iterator

from distillkit.errors import DistillkitError
from distillkit.files import PathLike

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".gif", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".jp2"),
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def images_under(folder: PathLike) -> list[str]:
    """In name order, following links but never in a circle."""
    if not os.path.isdir(folder):
        raise DistillkitError(f"{folder} is not a folder" if os.path.exists(folder) else f"{folder} does not exist")
    return list(_walk(os.fspath(folder), ()))


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.join(os.path.realpath(folder), "")
    if any(ancestor.startswith(real) for ancestor in ancestors):  # a link to a folder that we are already inside
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, (*ancestors, real))
        elif entry.name.lower().endswith(SUFFIXES) and (entry.is_file() or entry.is_symlink()):
            yield entry.path


def find_images(sources: PathLike | Iterable[PathLike], allow_none: bool = False) -> list[str]:
    """The given files, and the images under the given folders, each once."""
    sources = as_list(sources)
    found = [path for source in sources for path in ([source] if os.path.isfile(source) else images_under(source))]
    if not found and not allow_none:
        raise DistillkitError(f"no images in {', '.join(sources)}")
    return list(dict.fromkeys(found))


def as_list(sources: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else [os.fspath(path) for path in sources]
