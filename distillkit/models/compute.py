"""Where and how a run computes."""

import torch

from distillkit.cache import Cache
from distillkit.distributed import World
from distillkit.models.device import choose_device, uses_bf16
from distillkit.recipe.schema import Runtime


class Compute:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.world = runtime, World(choose_device(runtime.device))
        self.device = self.world.device
        self.bf16 = uses_bf16(self.device, runtime.precision)
        self.cache = Cache(runtime.cache_gb)
        self.cached_seconds = 0.0  # what the work that was found in the cache had cost

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)
