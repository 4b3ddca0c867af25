"""The callbacks that recipes know by name."""

from distillkit.recipe.registry import Registry
from distillkit.training.callbacks.base import Callback
from distillkit.training.callbacks.keep_best import KeepBest
from distillkit.training.callbacks.lr_trial import LrTrial
from distillkit.training.callbacks.zoom_trial import ZoomTrial

BUILT_IN: dict[str, type[Callback]] = {"keep_best": KeepBest, "lr_trial": LrTrial, "zoom_trial": ZoomTrial}
HOOKS = ("setup", "before_step", "after_step", "finish")
CALLBACKS = Registry(Callback, "callback", "distillkit.callbacks", BUILT_IN, HOOKS)
