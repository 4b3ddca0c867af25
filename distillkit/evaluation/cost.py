"""What one image costs a model."""

from statistics import median
from timeit import repeat

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from distillkit.models.base import Model
from distillkit.models.encoder import Encoder
from distillkit.models.torch_model import TorchModel
from distillkit.models.user_module import fixed_batch

WARM_UP, TIMED = 2, 9


def gflops(encoder: Encoder) -> float:
    """A multiply and an add count as two. Attention is counted only when it runs as plain products."""
    # The counter follows gradients, and fails without them on a parameter that is a module's input.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        encoder(images := encoder.blank(min(fixed_batch(encoder.backbone) or 1, 64)))
    return counter.get_total_flops() / 1e9 / len(images)


def latency_ms(model: Model, timed: int = TIMED) -> float:
    """Of one image, from its pixels."""
    pixels = np.zeros((1, *model.spec.preprocessing.shape, 3), np.uint8)
    return 1000 * median(repeat(lambda: model.embed_pixels(pixels), number=1, repeat=WARM_UP + timed)[WARM_UP:])


def measure_cost(encoder: Encoder) -> dict[str, float]:
    return {
        "size": encoder.size,
        "parameters": sum(parameter.numel() for parameter in encoder.parameters()),
        "gflops": gflops(encoder),
        "latency_ms": latency_ms(TorchModel(encoder)),
    }
