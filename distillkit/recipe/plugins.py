"""Finding users' code by `file.py:Name` or `package.module:Name`, and objects that Python programs give."""

import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from distillkit.errors import DistillkitError, did_you_mean
from distillkit.files import PathLike, digest, file_digest

Trusted = PathLike | type | Iterable[PathLike | type]  # the files, modules or classes that stored data may run

# What this process was given in place of a name. A data set can be large, so the table does not keep it alive.
_given: WeakValueDictionary[str, Any] = WeakValueDictionary()
_given_lists: dict[str, Any] = {}  # which cannot be held weakly
_numbers = count(1)


def reference_to(thing: Any) -> str:
    """`module:Name` where importing that gives it. Otherwise it is numbered, and holds in this process only."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    reference = f"{named.__module__}:{named.__name__}"
    table: Any = _given if type(thing).__weakrefoffset__ else _given_lists
    if getattr(sys.modules.get(named.__module__), named.__name__, None) is not thing:
        earlier = (known for known, other in table.items() if other is thing and "#" in known)
        reference = next(earlier, None) or f"{reference}#{next(_numbers)}"
    table[reference] = thing
    return reference


def without_folder(reference: str) -> str:
    return re.sub(r"(?s)\A.*[/\\](?=[^/\\]+\.py:\w+\Z)", "", reference)


def import_object(reference: str) -> Any:
    """Errors raised by the user's own code pass through with their traceback."""
    place, _, name = reference.rpartition(":")
    if "#" in name:
        if (thing := _given.get(reference, _given_lists.get(reference))) is None:
            raise DistillkitError(f"{reference} is an object that was given from Python; give it again")
        return thing
    module = _import(place)
    if not hasattr(module, name):
        raise DistillkitError(f"{place} has no {name!r}{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def trusted_places(trust_code: Trusted) -> tuple[str, ...]:
    """Absolute paths and module names."""
    given = list([trust_code] if isinstance(trust_code, str | os.PathLike | type) else trust_code)
    for cls in filter(callable, given):
        reference_to(cls)  # what was given is trusted
    names = (str(place) for place in given if not callable(place))
    places = tuple(os.path.abspath(place) if place.endswith(".py") else place for place in names)
    for place in places:
        if place.endswith(".py") and not os.path.isfile(place):
            raise DistillkitError(f"{place} does not exist")
    return places


def find_trusted(
    reference: str, trusted: Sequence[str], source: object, code_digest: str | None = None, pinned: bool = False
) -> str:
    """The reference, in code that the user named or gave, of the function or class that stored data names.

    The stored place is never imported. It only picks among the user's, so the code may have moved.
    `pinned` code must be as it was.
    """
    stored, _, name = reference.rpartition(":")
    name = name.partition("#")[0]
    places = [stored if _is_file_of(stored, place) else place for place in trusted]
    file_name = stored.replace("\\", "/").rpartition("/")[2]
    named = [place for place in places if os.path.basename(place) == file_name]
    given = [known for known, thing in reversed(list(_given.items())) if getattr(thing, "__name__", None) == name]
    offered = (f"{place}:{name}" for place in named or places if hasattr(_import(place), name))
    for candidate in chain([reference] if reference in given else [], offered, given):
        thing = import_object(candidate)
        # A notebook has no file to have a digest.
        is_same = source_digest(thing) == code_digest if code_digest else _is_defined_in(thing, candidate)
        if callable(thing) and (is_same or not pinned):
            return candidate
    if named:
        raise DistillkitError(f"{named[0]} has changed since {source} was saved, so its embeddings could differ")
    hint = stored if os.path.exists(stored) else file_name
    raise DistillkitError(
        f"{source} needs the code {reference}, and stored data runs no code by itself. "
        f"If you trust that code, pass --trust-code {hint} (in Python, trust_code=)"
    )


def _is_defined_in(thing: object, reference: str) -> bool:
    return reference in _given or inspect.getmodule(thing) is _import(reference.rpartition(":")[0])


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
