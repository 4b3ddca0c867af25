"""Every place where a recipe names a plugin."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from distillkit.losses.registry import LOSSES
from distillkit.models.pooling import POOLINGS
from distillkit.models.postprocessing import POSTPROCESSORS
from distillkit.recipe.layers import Layer, section
from distillkit.recipe.registry import Registry
from distillkit.recipe.schema import Options
from distillkit.recipe.values import Keys
from distillkit.training.callbacks.registry import CALLBACKS
from distillkit.views.registry import VIEW_STEPS


class PluginEntry(NamedTuple):
    keys: Keys
    registry: Registry[Any]
    options: Options

    @property
    def type(self) -> str:
        return str(self.options.get("type", self.keys[-1]))

    def find(self) -> Any:
        return self.registry.find(self.type)


def plugin_entries(recipe: Layer, nested: bool = True) -> Iterator[PluginEntry]:
    """Those that are well formed; the schema reports the others. `nested` adds the view steps within others."""

    def listed(registry: Registry[Any], *keys: str) -> Iterator[PluginEntry]:
        node = recipe
        for key in keys:
            node = section(node, key)
        for name in (name for name in node if isinstance(node[name], dict)):
            yield PluginEntry((*keys, name), registry, node[name])
            if nested and registry is VIEW_STEPS and node[name].get("type", name) == "some_of":
                yield from listed(registry, *keys, name, "steps")

    for role in ("teacher", "student"):
        pool = section(recipe, role).get("pool")
        if isinstance(pool, str) or (isinstance(pool, dict) and "type" in pool):
            yield PluginEntry((role, "pool"), POOLINGS, {"type": pool} if isinstance(pool, str) else pool)
    yield from listed(POSTPROCESSORS, "student", "postprocess")
    for phase in section(recipe, "phases"):
        yield from listed(VIEW_STEPS, "phases", phase, "views", "steps")
        yield from listed(LOSSES, "phases", phase, "losses")
        yield from listed(CALLBACKS, "phases", phase, "callbacks")
