"""A digest of users' code as this process has loaded it.

A notebook has no file to hash, a script can define a class twice, and a module can be edited after its import.
"""

import dis
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from distillkit.files import digest

# Digests compare only where this is equal: bytecode differs between Pythons, and the rules below have a number.
SCHEME = f"{sys.version_info.major}.{sys.version_info.minor}/2"
LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
CHANGING_METHODS = ("append", "extend", "add", "update", "setdefault", "pop", "clear")
PLAIN = (bool, int, float, complex, str, bytes, type(None))
WRAPPED = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords")  # by decorators and partials

_before_running: dict[str, str] = {}


def loaded_digest(*things: object) -> str | None:
    """Of these classes and functions, and of all of the user's that they name. None if there is none of the user's.

    Comments and line numbers do not count. It is made from bytecode, so it holds for one version of Python.
    """
    seen: set[int] = set()
    parts = [part for thing in things if _is_users(thing) for part in _describe(thing, seen, False)]
    return _before_running.get(found := digest(parts), found) if parts else None


@contextmanager
def running(things: Iterable[object]) -> Iterator[None]:
    """What code changes by itself within this block, such as a count of its calls, is no edit."""
    before = [(thing, loaded_digest(thing)) for thing in things]
    try:
        yield
    finally:
        for thing, earlier in before:
            if earlier and (now := loaded_digest(thing)):
                _before_running[now] = earlier


def passed_through_users_code(error: BaseException) -> bool:
    """Such an error keeps its traceback."""
    return any(_is_users_module(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__))


def _is_users(thing: object) -> bool:
    return _is_users_module(getattr(thing, "__module__", None))


def _is_users_module(name: str | None) -> bool:
    if not name or name.partition(".")[0] in ("distillkit", "torch", *sys.builtin_module_names):
        return False
    file = str(getattr(sys.modules.get(name), "__file__", ""))
    return name == "__main__" or not (file.startswith(LIBRARY_FOLDERS) or "-packages" in file)


def _describe(thing: Any, seen: set[int], values: bool) -> Iterator[object]:
    """`values` says whether data counts. A file's digest covers a module's, but not a notebook's or a closure's."""
    if isinstance(thing, PLAIN):
        if values:
            yield repr(thing)
    elif isinstance(thing, type | FunctionType):
        yield thing.__qualname__
        if _is_users(thing) and id(thing) not in seen:
            seen.add(id(thing))
            parts = _class_parts(thing) if isinstance(thing, type) else _function_parts(thing)
            for part in parts:
                yield from _describe(part, seen, thing.__module__ == "__main__" or "<locals>" in thing.__qualname__)
    elif isinstance(thing, CodeType):
        yield thing.co_code.hex(), thing.co_names
        for constant in thing.co_consts:
            yield from _describe(constant, seen, True)
    elif isinstance(thing, tuple | set | frozenset):
        for item in thing if isinstance(thing, tuple) else sorted(thing, key=repr):
            yield from _describe(item, seen, values)
    elif isinstance(thing, list | dict):
        if values and id(thing) not in seen:
            seen.add(id(thing))
            yield from _describe(tuple(thing.items() if isinstance(thing, dict) else thing), seen, values)
    elif not isinstance(thing, ModuleType) and id(thing) not in seen:
        seen.add(id(thing))
        yield from _describe(tuple(getattr(thing, name, None) for name in WRAPPED), seen, values and callable(thing))
        if values:
            yield from _describe_object(thing, seen)


def _describe_object(thing: Any, seen: set[int]) -> Iterator[object]:
    """A library's other objects, such as a logger, change as they are used, so only their kind counts."""
    yield type(thing).__qualname__, str(getattr(thing, "__name__", ""))
    if hasattr(thing, "shape") and hasattr(thing, "tolist"):  # an array or a tensor
        yield digest(thing.reshape(-1)[:100_000].tolist())
    elif isinstance(thing, Enum) or type(thing).__name__ == "dtype":
        yield str(thing)
    elif hasattr(thing, "named_children"):  # a torch module, by its settings and not its weights
        settings = tuple(item for item in vars(thing).items() if not item[0].startswith(("_", "training")))
        yield from _describe((type(thing), settings, tuple(thing.children())), seen, True)
    elif callable(thing) and not _is_users(type(thing)):  # such as a torchvision transform
        settings = tuple(item for item in getattr(thing, "__dict__", {}).items() if not item[0].startswith("_"))
        yield from _describe(settings, seen, True)
    elif _is_users(type(thing)) or isinstance(thing, Namespace | SimpleNamespace):
        yield from _describe((type(thing), getattr(thing, "__dict__", None)), seen, True)


def _class_parts(cls: type) -> list[object]:
    members = vars(cls).items()
    return [cls.__bases__, *(item for item in members if not item[0].startswith("__") or callable(item[1]))]


def _function_parts(function: FunctionType) -> list[object]:
    code = function.__code__
    scope = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents
    read, changed = {}, set()
    for instruction, following in pairwise(_instructions(code)):
        name = instruction.argval
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            changed.add(name)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and name in scope:
            read[name] = scope[name]
            if isinstance(read[name], ModuleType) and _is_users_module(read[name].__name__):
                read[f"{name}.{following.argval}"] = getattr(read[name], str(following.argval), None)
            if following.argval in CHANGING_METHODS:
                changed.add(name)
    # What a function writes to, such as a list of its losses, is a record and no setting.
    settings = [value for name, value in read.items() if name not in changed]
    return [
        code,
        function.__defaults__,
        tuple((function.__kwdefaults__ or {}).items()),
        getattr(function, "__wrapped__", None),
        *settings,
    ]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
