"""How many images go through the learners at once."""

import torch
from torch import Tensor

from distillkit.models.compute import Compute
from distillkit.models.encoder import Encoder

CPU_MICRO_BATCH_PIXELS = 16 * 224 * 224  # fewer views repay the pass over the weights less; more fall out of the cache
CPU_ACTIVATION_BYTES = 3 * 2**30
GPU_SHARE_OF_FREE = 0.5
GPU_MICRO_BATCH_PIXELS = 1024 * 224 * 224  # a card is saturated by then, and cuDNN indexes with 32 bits


def plan_micro_batches(learners: list[Encoder], views: int, compute: Compute) -> tuple[int, int]:
    """The images in a micro-batch, and the images whose graphs fit in memory together."""
    if given := compute.runtime.piece:
        return given, given
    budget, pixels = float(CPU_ACTIVATION_BYTES), CPU_MICRO_BATCH_PIXELS
    if compute.device.type == "cuda":
        torch.cuda.empty_cache()
        budget, pixels = GPU_SHARE_OF_FREE * torch.cuda.mem_get_info(compute.device)[0], GPU_MICRO_BATCH_PIXELS
    in_memory = int(budget / views / sum(_bytes_per_view(learner, compute) for learner in learners))
    return max(1, min(in_memory, pixels // max(learner.size for learner in learners) ** 2 // views)), in_memory


def _bytes_per_view(learner: Encoder, compute: Compute) -> int:
    """What autograd keeps for one more view; the difference leaves out the weights."""

    def kept(count: int) -> int:
        tensors: list[Tensor] = []  # detached, or the graph and this list would keep each other alive
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: tensors.append(saved.detach()), lambda x: x)
        with hooks, compute.autocast():
            learner(learner.blank(count))
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())

    return max(1, kept(2) - kept(1))
