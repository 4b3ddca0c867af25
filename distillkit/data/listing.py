"""Finding the image files under folders."""

import os
from collections import deque
from collections.abc import Iterable

from distillkit.console import log
from distillkit.data.images import is_image
from distillkit.errors import DistillkitError
from distillkit.files import PathLike

# A file with one of these is listed even if it is broken, so that it gets reported. Others count by their content.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".gif", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".jp2"),
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def images_under(folder: PathLike, by_content: bool = True) -> list[str]:
    """In name order. Links are followed, and each folder is read once, under its own name if it has one here."""
    if not os.path.isdir(folder):
        raise DistillkitError(f"{folder} is not a folder" if os.path.exists(folder) else f"{folder} does not exist")
    root = os.path.join(os.path.realpath(folder), "")
    found, seen, waiting, links = [], set(), [os.fspath(folder)], deque[str]()
    while waiting or links:
        current = waiting.pop() if waiting else links.popleft()
        real = os.path.join(os.path.realpath(current), "")
        if real in seen or (real != root and root.startswith(real)):
            continue
        seen.add(real)
        for entry in _entries(current, is_root=real == root):
            if is_hidden(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.append(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry):
                links.append(entry.path)
            elif _is_listed(entry, by_content):
                found.append(entry.path)
    return sorted(found)


def _entries(folder: str, is_root: bool) -> list[os.DirEntry[str]]:
    try:
        os.stat(os.path.join(folder, os.curdir))  # a folder can show its names and still deny its files
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        if is_root:
            raise DistillkitError(f"cannot read the folder {folder}: {error.strerror}") from error
        log.warning("left out the folder %s: %s", folder, error.strerror)
        return []


def _is_listed(entry: os.DirEntry[str], by_content: bool) -> bool:
    if entry.name.lower().endswith(SUFFIXES):
        return entry.is_symlink() or entry.is_file()
    return by_content and os.path.isfile(entry) and is_image(entry.path)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def find_images(sources: PathLike | Iterable[PathLike], allow_none: bool = False, by_content: bool = True) -> list[str]:
    """The given files, and the images under the given folders, each once."""
    sources, found = as_list(sources), []
    for source in sources:
        found += [source] if os.path.isfile(source) else images_under(source, by_content)
    if not found and not allow_none:
        raise DistillkitError(f"no images in {', '.join(sources)}")
    return list(dict.fromkeys(found))


def as_list(sources: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else [os.fspath(path) for path in sources]
