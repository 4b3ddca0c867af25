"""Backbones from timm or from a user's function, and their weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from pydantic import ValidationError
from timm.data import resolve_model_data_config
from torch import nn

from distillkit.errors import DistillkitError, did_you_mean, first_line, some
from distillkit.models.spec import Preprocessing
from distillkit.recipe.plugins import import_object, source_digest

# Transformers accept other image sizes only when told to, and each family has its own word for it.
ANY_SIZE: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)
HUB_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")


def is_function(backbone: str) -> bool:
    return ":" in backbone and not backbone.startswith(HUB_PREFIXES)


def check_backbone(backbone: str) -> None:
    """Refuse an unknown name without loading any weights."""
    if is_function(backbone):
        import_object(backbone)
    elif not backbone.startswith(HUB_PREFIXES):
        architecture, _, tag = backbone.partition(".")
        if not timm.is_model(architecture):
            raise DistillkitError(
                f"timm has no backbone {architecture!r}{did_you_mean(architecture, timm.list_models())}"
            )
        tagged = timm.list_pretrained(f"{architecture}.*")
        if tag and backbone not in tagged:
            raise DistillkitError(f"timm has no weights {backbone!r}{did_you_mean(backbone, tagged)}")


def create_backbone(backbone: str, pretrained: bool) -> tuple[nn.Module, Preprocessing, dict[str, Any]]:
    """The module, its own preprocessing, and the spec entries with which `rebuild_backbone` makes it again."""
    if is_function(backbone):
        module, preprocessing = _call_function(backbone)
        return module, preprocessing, {"code_digest": source_digest(import_object(backbone))}
    try:
        architecture, arguments = _architecture(backbone)
        module = _create_timm(backbone, pretrained, {})
    except Exception as error:  # the hub client, the network and timm each raise their own types
        raise DistillkitError(
            f"cannot get the weights of {backbone}: {first_line(error)}. "
            "Without a connection, give a local file as `weights`"
        ) from error
    config = resolve_model_data_config(module)
    preprocessing = Preprocessing(
        size=config["input_size"][-1],
        crop_fraction=None if config["crop_mode"] == "squash" else min(1, config["crop_pct"]),
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )
    return module, preprocessing, {"architecture": architecture, "arguments": arguments}


def _architecture(backbone: str) -> tuple[str, dict[str, Any]]:
    source, name = timm.models.parse_model_name(backbone)
    if source is None:
        return backbone, {}
    read = timm.models.load_model_config_from_hf if source == "hf-hub" else timm.models._hub.load_model_config_from_path
    _, architecture, arguments = read(name)
    return architecture, arguments


def _create_timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    arguments = arguments | {"num_classes": 0}
    for sizing in ANY_SIZE:
        with suppress(TypeError):
            return timm.create_model(name, pretrained=pretrained, **arguments | sizing)
    return timm.create_model(name, pretrained=pretrained, **arguments)


def _call_function(reference: str) -> tuple[nn.Module, Preprocessing]:
    made = import_object(reference)()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise DistillkitError(f'{reference} must return (module, {{"size": ..., "mean": ..., "std": ...}})')
    try:
        return made[0], Preprocessing.model_validate(made[1])
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
        raise DistillkitError(f"the preprocessing that {reference} returns is wrong: {faults}") from None


def rebuild_backbone(backbone: str, architecture: str | None, arguments: dict[str, Any], code: str | None) -> nn.Module:
    if architecture:
        return _create_timm(architecture, False, arguments)
    if source_digest(import_object(backbone)) != code:
        raise DistillkitError(f"{backbone} has changed since this model was saved, so its embeddings could differ")
    return _call_function(backbone)[0]


def load_weights_file(module: nn.Module, path: Path) -> None:
    """Every key must match, but for the classifier that an encoder does without."""
    try:
        weights = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise DistillkitError(f"{path} is neither safetensors nor a torch file of plain tensors") from error
    classifier = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    load_exactly(module, {key: value for key, value in weights.items() if not key.startswith(heads)}, path)


def load_exactly(module: nn.Module, weights: dict[str, torch.Tensor], source: object) -> None:
    own = module.state_dict()
    faults = {
        "missing": [key for key in own if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [key for key in own if key in weights and weights[key].shape != own[key].shape],
    }
    if any(faults.values()):
        listed = "; ".join(f"{kind}: {some(keys, 3)}" for kind, keys in faults.items() if keys)
        raise DistillkitError(f"the keys in {source} do not match the network ({listed})")
    module.load_state_dict(own | weights)
