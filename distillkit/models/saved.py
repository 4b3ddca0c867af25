"""Model folders: model.safetensors and model.json."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from distillkit.errors import DistillkitError
from distillkit.files import replacing, write_json
from distillkit.models.backbones import load_exactly, rebuild_backbone
from distillkit.models.encoder import Encoder
from distillkit.models.spec import DESCRIPTION, WEIGHTS, ModelSpec

EXTRAS = ("background", "trained_on")


def tensors_of(encoder: Encoder) -> dict[str, Tensor]:
    extras = {name: value for name in EXTRAS if (value := getattr(encoder, name)) is not None}
    return {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in (encoder.state_dict() | extras).items()
    }


def restore_encoder(spec: ModelSpec, tensors: dict[str, Tensor], source: object) -> Encoder:
    encoder = Encoder(rebuild_backbone(spec.backbone, spec.architecture, spec.arguments, spec.code_digest), spec)
    load_exactly(encoder, {name: tensor for name, tensor in tensors.items() if name not in EXTRAS}, source)
    for name in EXTRAS:
        if name in tensors:
            setattr(encoder, name, tensors[name].clone())
    return encoder


def save_encoder(encoder: Encoder, folder: Path) -> None:
    with replacing(folder / WEIGHTS) as scratch:
        scratch.write_bytes(save(tensors_of(encoder)))
    write_json(folder / DESCRIPTION, encoder.spec.model_dump())


def load_encoder(folder: Path) -> Encoder:
    spec = ModelSpec.of_folder(folder)
    try:
        tensors = load_file(folder / WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise DistillkitError(f"{folder / WEIGHTS} is missing or damaged: {error}") from error
    return restore_encoder(spec, tensors, folder / WEIGHTS)
