"""Running a finished encoder in torch."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from distillkit.models.base import Model, cpu_batch
from distillkit.models.encoder import Encoder
from distillkit.models.packing import pack_convolutions
from distillkit.models.postprocessing import background_of

GPU_BATCH_PIXELS = 128 * 224 * 224


def frozen_copy(encoder: Encoder, packed: bool = False) -> Encoder:
    """A copy that cannot learn, with each BatchNorm folded into the convolution before it."""
    frozen = encoder.clone().requires_grad_(False)
    if not encoder.spec.architecture:
        return frozen
    for parent in list(frozen.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            foldable = type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d) and norm.running_var is not None
            if foldable and conv.out_channels == norm.num_features:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))  # timm's norm holds the activation
    if packed:
        pack_convolutions(frozen)
    # Being declared next to each other does not prove that one feeds the other, so compare the results.
    probe = torch.rand(encoder.blank().shape, generator=torch.Generator().manual_seed(0)).to(encoder.device)
    with torch.no_grad(), torch.autocast(encoder.device.type, enabled=False):
        expected, found = encoder(probe).raw, frozen.place(encoder.device)(probe).raw
    tolerance = 1e-4 if encoder.device.type == "cpu" else 1e-2  # cuDNN multiplies in TF32
    return frozen if (found - expected).norm() <= tolerance * expected.norm() else encoder.clone().requires_grad_(False)


def as_images(pixels: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255


def inference_batch(encoder: Encoder) -> int:
    return cpu_batch(encoder.size) if encoder.device.type == "cpu" else max(1, GPU_BATCH_PIXELS // encoder.size**2)


class TorchModel(Model):
    def __init__(self, encoder: Encoder, stages: bool = False) -> None:
        """With `stages`, each stage's mean follows the embedding in every row."""
        self.encoder, self.stages = frozen_copy(encoder, packed=encoder.device.type == "cpu"), stages
        self.spec, self.batch = encoder.spec, inference_batch(encoder)
        if stages:
            self.spec = self.spec.model_copy(update={"dim": self.spec.dim + sum(encoder.stage_channels())})
        self.background = background_of(encoder.postprocess)

    @torch.inference_mode()
    def embed_pixels(self, pixels: np.ndarray) -> np.ndarray:
        output = self.encoder(as_images(pixels, self.encoder.device), self.stages)
        return torch.cat([output.embedding, *(stage.mean((2, 3)) for stage in output.maps)], 1).cpu().numpy()
