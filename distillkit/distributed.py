"""The processes of one run. Without torchrun the world has one, and every collective is free."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distillkit.errors import DistillkitError

T = TypeVar("T")
TIMEOUT = timedelta(hours=24)  # the other ranks wait while the main process reads every image


def launched_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@cache
def _join(backend: str) -> Any:
    """Returns a second group for Python objects. It runs between the CPUs, so it never waits for a GPU."""
    if not dist.is_initialized():
        dist.init_process_group(backend)
        atexit.register(dist.destroy_process_group)
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


class World:
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, 0, launched_world_size()
        if self.size > 1:
            if device.type == "cuda":
                self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
                torch.cuda.set_device(self.device)
            self._object_group = _join("nccl" if device.type == "cuda" else "gloo")
            self.rank = dist.get_rank()

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> range:
        """This rank's part of `count` items. Shards differ by at most one, and nothing is padded."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_gather_object(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._object_group)
        return values

    def on_main_process(self, action: Callable[[], T]) -> T:
        """Act once; every rank gets the result, or the error."""
        result: Any = None
        if self.is_main_process:
            try:
                result = action()
            except DistillkitError as error:
                self.all_gather_object((None, str(error)))
                raise
        result, message = self.all_gather_object((result, None))[0]
        if message:
            raise DistillkitError(message)
        return result

    def all_gather_rows(self, rows: Tensor, count: int) -> Tensor:
        """All `count` rows, from each rank's shard of them. Carries no gradient."""
        if self.size == 1:
            return rows.detach()
        whole, shard = rows.new_zeros(count, *rows.shape[1:]), self.shard(count)
        whole[shard.start : shard.stop] = rows.detach()
        dist.all_reduce(whole)  # all_gather would need shards of one size
        return whole

    def broadcast(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.data, 0)

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one exchange."""
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(total.view(tensor.shape))
