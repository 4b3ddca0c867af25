"""From a recipe's entry to a plugin. Every kind is found and checked here."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from distillkit.errors import DistillkitError, RecipeError, did_you_mean
from distillkit.recipe.plugins import import_object
from distillkit.recipe.schema import Options
from distillkit.recipe.validation import Problems, construct, parameters_of

T = TypeVar("T")


@dataclass
class Registry(Generic[T]):
    base: type
    noun: str
    group: str  # of entry points
    built_in: Mapping[str, type[T]]
    methods: tuple[str, ...]  # a plugin writes at least one of them
    reserved: tuple[str, ...] = ("type",)  # keys of an entry that are not the constructor's options

    def names(self) -> list[str]:
        return [*self.built_in, *sorted(entry_points(group=self.group).names - self.built_in.keys())]

    def find(self, name: str) -> type[T]:
        """A built-in name, an entry point, `file.py:Class` or `package.module:Class`."""
        if name in self.built_in:
            return self.built_in[name]
        if ":" in name:
            found = import_object(name)
        elif name in (names := self.names()):
            found = entry_points(group=self.group)[name].load()
        else:
            raise DistillkitError(
                f"unknown {self.noun}" + (did_you_mean(name, names) or f"; known: {', '.join(names)}")
            )
        self.check(found, name)
        return found

    def check(self, found: Any, name: str) -> None:
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise DistillkitError(f"{name} is not a subclass of distillkit.{self.base.__name__}")
        if all(getattr(found, method) is getattr(self.base, method) for method in self.methods):
            raise DistillkitError(f"{name} has no {' or '.join(self.methods)} method")
        if reserved := [option for option in self.reserved if option in parameters_of(found)]:
            raise DistillkitError(f"{name} has an option called {reserved[0]!r}, a name that recipes reserve")

    def options_of(self, entry: Options) -> Options:
        return {option: value for option, value in entry.items() if option not in self.reserved}

    def construct(self, cls: type[T], options: Options, key: str) -> T:
        return construct(cls, options, key)

    def build(self, name: str, entry: Options, key: str) -> T:
        try:
            cls = self.find(str(entry.get("type", name)))
        except DistillkitError as error:
            raise RecipeError(f"{key}: {error}") from None
        plugin = self.construct(cls, self.options_of(entry), key)
        if hasattr(plugin, "named_modules") and (not hasattr(plugin, "_modules") or cls.__hash__ is None):
            raise RecipeError(
                f"{key}: {cls.__name__} is a torch module, so it must call super().__init__(), and a dataclass needs "
                "eq=False too"
            )
        return plugin

    def build_all(self, entries: Mapping[str, Options], key: str) -> dict[str, T]:
        """Reports the mistakes of all the entries together."""
        problems = Problems()
        built: dict[str, Any] = {
            name: problems.attempt(self.build, name, entry, f"{key}.{name}") for name, entry in entries.items()
        }
        problems.raise_any()
        return built
