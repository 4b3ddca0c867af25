"""Model folders: model.safetensors and model.json."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from distillkit.errors import DistillkitError, some
from distillkit.files import checksum, write_file
from distillkit.models.backbones import rebuild_backbone
from distillkit.models.encoder import Encoder
from distillkit.models.migration import upgrade_weights
from distillkit.models.part import is_close, make_room, rebuild_part
from distillkit.models.pooling import POOLINGS
from distillkit.models.postprocessing import POSTPROCESSORS, PostProcessor
from distillkit.models.spec import DESCRIPTION, WEIGHTS, ModelSpec
from distillkit.models.weights_file import load_exactly
from distillkit.recipe.plugins import find_trusted

CHECKSUM_KEY = "xxh3_128"  # in the safetensors metadata, of all that follows the header
TRAINED_ON, PROBE = "trained_on", "probe"


def tensors_of(encoder: Encoder) -> dict[str, Tensor]:
    extras = {TRAINED_ON: encoder.trained_on} | ({PROBE: probe(encoder)} if encoder.spec.users_parts else {})
    return {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in (encoder.state_dict() | extras).items()
    }


@torch.no_grad()
def probe(encoder: Encoder) -> Tensor:
    """The output for a fixed pattern. It shows whether a plugin still does what it did, however its file was edited."""
    on_cpu = encoder if encoder.device.type == "cpu" else encoder.clone().cpu()
    blank = on_cpu.blank()
    pattern = torch.arange(blank.numel()).square().remainder(251).view(blank.shape) / 250
    with torch.autocast("cpu", enabled=False):
        return on_cpu(pattern).raw


def restore_encoder(spec: ModelSpec, tensors: dict[str, Tensor], source: object, trusted: Sequence[str]) -> Encoder:
    if not spec.architecture:
        backbone = find_trusted(spec.backbone, trusted, source, spec.code_digest, pinned=True)
        spec = spec.model_copy(update={"backbone": backbone})
    if spec.format < 4:
        spec, tensors = upgrade_weights(spec, tensors)
    weights = {name: tensor for name, tensor in tensors.items() if name not in (TRAINED_ON, PROBE)}
    encoder = Encoder(rebuild_backbone(spec, source), rebuild_part(POOLINGS, spec.pool, trusted, source), spec)
    for place, part in enumerate(spec.postprocess):
        prefix = f"postprocess.{place}."
        own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        layer = restore_layer(rebuild_part(POSTPROCESSORS, part, trusted, source), encoder.spec.dim, own, source)
        dim = spec.dim if place == len(spec.postprocess) - 1 else None  # known, so it need not be measured
        encoder.set_postprocess([*encoder.postprocess, layer], spec.postprocess[: place + 1], dim)
    load_exactly(encoder, weights, source)
    encoder.has_random_projection, encoder.trained_on = False, tensors.get(TRAINED_ON, encoder.trained_on).clone()
    if PROBE in tensors and not is_close(probe(encoder), tensors[PROBE]):
        raise DistillkitError(
            f"{some([part.type for part in spec.users_parts])} has changed since {source} was saved, "
            "and now gives other embeddings"
        )
    if spec.distilled_at and spec.space.endswith(encoder.fingerprint()[:12]):  # these weights made the space
        encoder.describe(distilled_at=None)
    return encoder


def restore_layer(layer: PostProcessor, dim: int, weights: dict[str, Tensor], source: object) -> PostProcessor:
    layer.setup(dim)
    make_room(layer, weights)
    load_exactly(layer, weights, source)
    return layer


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
