"""The processes of one run. Without torchrun, a team of one for which every exchange is free."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from distillkit.errors import DistillkitError

T = TypeVar("T")
PATIENCE = timedelta(hours=24)  # the others wait while the leader reads every image


class Team:
    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size = device, 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import PartialState

            state = PartialState(cpu=device.type == "cpu")
            self.rank, self.size = state.process_index, state.num_processes
            self.device = device if device.type == "cpu" else state.device
            # Small agreements travel between the hosts' processors, so that they never wait for a GPU.
            self._hosts: Any = dist.new_group(backend="gloo", timeout=PATIENCE)

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def part(self, count: int) -> range:
        """This process's share of `count` items; shares differ by at most one and nothing is padded."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def share(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def by_leader(self, action: Callable[[], T]) -> T:
        """Act once; every process gets the result, or the error."""
        result: Any = None
        if self.leads:
            try:
                result = action()
            except DistillkitError as error:
                self.share((None, str(error)))
                raise
        result, message = self.share((result, None))[0]
        if message:
            raise DistillkitError(message)
        return result

    def join(self, rows: Tensor, count: int) -> Tensor:
        """All `count` rows, from each process's `part` of them. Carries no gradient."""
        if self.size == 1:
            return rows.detach()
        whole, part = rows.new_zeros(count, *rows.shape[1:]), self.part(count)
        whole[part.start : part.stop] = rows.detach()
        dist.all_reduce(whole)
        return whole

    def copy_from_leader(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.data, 0)

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(total.view(tensor.shape))
