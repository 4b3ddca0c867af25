"""From a recipe's entry to a loss."""

import math
from importlib.metadata import entry_points

from distillkit import losses
from distillkit.errors import DistillkitError, RecipeError, did_you_mean
from distillkit.losses.base import Loss
from distillkit.recipe.plugins import import_object
from distillkit.recipe.schema import Options
from distillkit.recipe.validation import construct, parameters_of

BUILT_IN: dict[str, type[Loss]] = {
    "triplet": losses.Triplet,
    "absolute": losses.Absolute,
    "relational_ts": losses.RelationalTS,
    "relational_ss": losses.RelationalSS,
    "multi_head": losses.MultiHead,
    "classify": losses.Classify,
    "logits": losses.Logits,
    "contextual": losses.Contextual,
    "recent_contextual": losses.RecentContextual,
    "d3still": losses.D3still,
    "rkd": losses.RKD,
    "pkt": losses.PKT,
    "infonce": losses.InfoNCE,
    "pml": losses.MetricLearning,
}
RESERVED = ("type", "weight")
NEEDS = ("labels", "stages")


def loss_names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group="distillkit.losses").names - BUILT_IN.keys())]


def find_loss(name: str) -> type[Loss]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" in name:
        found = import_object(name)
    elif name in loss_names():
        found = entry_points(group="distillkit.losses")[name].load()
    else:
        raise DistillkitError("unknown loss" + (did_you_mean(name, loss_names()) or "; `distillkit losses` lists them"))
    if not (isinstance(found, type) and issubclass(found, Loss)):
        raise DistillkitError(f"{name} is not a subclass of distillkit.Loss")
    if found.forward is Loss.forward:
        raise DistillkitError(f"{name} has no forward method")
    if reserved := [option for option in RESERVED if option in parameters_of(found)]:
        raise DistillkitError(f"{name} has an option called {reserved[0]!r}, a name that recipes reserve")
    return found


def build_loss(name: str, entry: Options, key: str) -> tuple[Loss, float]:
    """The loss and its weight."""
    weight = entry.get("weight", 1.0)
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise RecipeError(f"{key}.weight: should be a number from 0 up, not {weight!r}")
    try:
        kind = find_loss(str(entry.get("type", name)))
    except DistillkitError as error:
        raise RecipeError(f"{key}: {error}") from None
    loss = construct(kind, {option: value for option, value in entry.items() if option not in RESERVED}, key)
    if isinstance(loss.needs, str):
        loss.needs = (loss.needs,)
    if unknown := [need for need in loss.needs if need not in NEEDS]:
        raise RecipeError(f"{key}: `needs` may hold {' and '.join(NEEDS)}, not {unknown[0]!r}")
    return loss, float(weight)
