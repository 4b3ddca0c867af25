"""Finding users' code by `file.py:Name` or `package.module:Name`."""

import ast
import importlib
import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from distillkit.errors import DistillkitError, did_you_mean
from distillkit.files import PathLike, digest, file_digest

Trusted = PathLike | Iterable[PathLike]  # the files or modules that the user lets stored data run


def import_object(reference: str) -> Any:
    """Errors raised by the user's own code pass through with their traceback."""
    place, _, name = reference.rpartition(":")
    module = _import(place)
    if not hasattr(module, name):
        raise DistillkitError(f"{place} has no {name!r}{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def trusted_places(trust_code: Trusted) -> tuple[str, ...]:
    """Absolute paths and module names."""
    given = [trust_code] if isinstance(trust_code, str | os.PathLike) else trust_code
    places = tuple(os.path.abspath(place) if str(place).endswith(".py") else str(place) for place in given)
    for place in places:
        if place.endswith(".py") and not os.path.isfile(place):
            raise DistillkitError(f"{place} does not exist")
    return places


def find_trusted(reference: str, code_digest: str | None, trusted: Sequence[str], source: object) -> str:
    """The reference, in code that the user named, of the function that stored data names.

    The stored place is never imported. It only picks among the user's, so the code may have moved.
    """
    stored, _, name = reference.rpartition(":")
    places = [stored if _is_file_of(stored, place) else place for place in trusted]
    file_name = stored.replace("\\", "/").rpartition("/")[2]
    named = [place for place in places if os.path.basename(place) == file_name]
    for place in named or places:
        module = _import(place)
        function = getattr(module, name, None)
        # A notebook has no file to have a digest.
        is_same = source_digest(function) == code_digest if code_digest else inspect.getmodule(function) is module
        if callable(function) and is_same:
            return f"{place}:{name}"
    if named:
        raise DistillkitError(f"{named[0]} has changed since {source} was saved, so its embeddings could differ")
    hint = stored if os.path.exists(stored) else file_name
    raise DistillkitError(
        f"{source} needs the code {reference}, and stored data runs no code by itself. "
        f"If you trust that code, pass --trust-code {hint} (in Python, trust_code=)"
    )


def _is_file_of(module: str, place: str) -> bool:
    """Whether importing this module would run this file, found without importing anything."""
    relative = Path(*module.split("."))
    if not place.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        return False
    for folder in sys.path:
        for file in (Path(folder, relative, "__init__.py"), Path(folder, f"{relative}.py")):
            if file.is_file():
                return file.samefile(place)
    return False


def _import(place: str) -> ModuleType:
    return _import_file(Path(place)) if place.endswith(".py") else _import_module(place)


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise DistillkitError(f"{name!r} is neither a .py file nor a module name")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise DistillkitError(f"no module {name!r} is installed") from None
        raise


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise DistillkitError(f"{path} does not exist")
    source = path.read_bytes()
    name = f"distillkit_plugin_{digest(path, source)}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        sys.path.append(str(path.parent))  # for the files beside it
        try:
            # Compiled afresh: cached bytecode misses an edit that keeps the file's size and second.
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def source_digest(thing: Any) -> str | None:
    """Identifies the files that define a user's function, or a class and its parents. None for built-ins."""
    modules = [inspect.getmodule(part) for part in getattr(thing, "__mro__", [thing])]
    paths = [
        module.__file__
        for module in modules
        if module and module.__name__.partition(".")[0] not in ("distillkit", "torch") and hasattr(module, "__file__")
    ]
    sources = _with_helpers([Path(path) for path in paths if path and Path(path).is_file()])
    return digest([file_digest(path) for path in sources]) if sources else None


def _with_helpers(sources: list[Path]) -> list[Path]:
    """Add the modules and packages beside these files that they import."""
    for path in sources:  # grows as it goes
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                for name in [module] if module else [alias.name for alias in node.names]:
                    place = path.parent / name.partition(".")[0]
                    if place.name != "distillkit" and path.parent.name not in ("site-packages", "dist-packages"):
                        found = [place.with_suffix(".py"), *sorted(place.rglob("*.py"))]
                        sources += [helper for helper in found if helper.is_file() and helper not in sources]
    return sources
