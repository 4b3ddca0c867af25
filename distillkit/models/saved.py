"""Model folders: model.safetensors and model.json."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from distillkit.errors import DistillkitError
from distillkit.files import checksum, write_file
from distillkit.models.backbones import rebuild_backbone
from distillkit.models.encoder import Encoder
from distillkit.models.spec import DESCRIPTION, WEIGHTS, ModelSpec
from distillkit.models.weights_file import load_exactly
from distillkit.recipe.plugins import find_trusted

EXTRAS = ("background", "trained_on")
CHECKSUM_KEY = "xxh3_128"  # in the safetensors metadata, of all that follows the header


def tensors_of(encoder: Encoder) -> dict[str, Tensor]:
    extras = {name: value for name in EXTRAS if (value := getattr(encoder, name)) is not None}
    return {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in (encoder.state_dict() | extras).items()
    }


def restore_encoder(spec: ModelSpec, tensors: dict[str, Tensor], source: object, trusted: Sequence[str]) -> Encoder:
    if not spec.architecture:
        spec = spec.model_copy(update={"backbone": find_trusted(spec.backbone, spec.code_digest, trusted, source)})
    encoder = Encoder(rebuild_backbone(spec, source), spec)
    load_exactly(encoder, {name: tensor for name, tensor in tensors.items() if name not in EXTRAS}, source)
    for name in EXTRAS:
        if name in tensors:
            setattr(encoder, name, tensors[name].clone())
    if spec.distilled_at and spec.space.endswith(encoder.fingerprint()[:12]):  # these weights made the space
        encoder.describe(distilled_at=None)
    return encoder


def model_files(encoder: Encoder) -> dict[str, bytes | str]:
    tensors = tensors_of(encoder)
    metadata = {CHECKSUM_KEY: checksum(_split(save(tensors))[1])}
    return {WEIGHTS: save(tensors, metadata), DESCRIPTION: encoder.spec.to_json()}


def save_encoder(encoder: Encoder, folder: Path) -> None:
    for name, content in model_files(encoder).items():
        write_file(folder / name, content)


def load_encoder(folder: Path, trusted: Sequence[str] = ()) -> Encoder:
    spec, path = ModelSpec.of_folder(folder), folder / WEIGHTS
    try:
        tensors = load(data := path.read_bytes())
    except (SafetensorError, OSError) as error:
        raise DistillkitError(f"{path} is missing or damaged: {error}") from error
    header, values = _split(data)
    expected = (json.loads(bytes(header)).get("__metadata__") or {}).get(CHECKSUM_KEY)
    if expected and expected != checksum(values):
        raise DistillkitError(f"{path} is damaged: its checksum does not match")
    return restore_encoder(spec, tensors, folder, trusted)


def _split(data: bytes) -> tuple[memoryview, memoryview]:
    """A safetensors file's JSON header and its values."""
    end = 8 + int.from_bytes(data[:8], "little")
    return memoryview(data)[8:end], memoryview(data)[end:]
