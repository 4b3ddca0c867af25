"""Backbones from timm or from a user's function, and their weights."""

from contextlib import suppress
from typing import Any

import timm
from huggingface_hub import errors as hub_errors
from timm.data import resolve_model_data_config
from torch import nn

from distillkit.errors import DistillkitError, did_you_mean, first_line
from distillkit.models.spec import ModelSpec, Preprocessing
from distillkit.models.user_module import call_function
from distillkit.recipe.plugins import import_object, source_digest

# Transformers accept other image sizes only when told to, and each family has its own word for it.
ANY_SIZE: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)
FITS = {"center": "crop", "squash": "squash", "border": "pad"}  # by timm's crop_mode
LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")  # with these, timm reads files or the network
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
        module, preprocessing = call_function(backbone)
        return module, preprocessing, {"code_digest": source_digest(import_object(backbone))}
    try:
        architecture, arguments = _architecture(backbone)
        module = _create_timm(backbone, pretrained, {})
    except Exception as error:  # the hub client, the network and timm each raise their own types
        raise DistillkitError(f"cannot get the weights of {backbone}: {_why_not(error)}") from error
    return module, _preprocessing(module), {"architecture": architecture, "arguments": arguments}


def _why_not(error: Exception) -> str:
    if isinstance(error, KeyError) and error.args == ("architecture",):
        return (
            "it is not a timm model. Give timm's name for it, or load it with its own library in a function, "
            'as "Your own teacher" in docs/search.md does for a transformers model'
        )
    if isinstance(refusal := error.__cause__, hub_errors.HfHubHTTPError):  # the client blames this on the connection
        return f"the hub answered {first_line(refusal)} Check the name, and that you have access to it"
    is_offline = isinstance(error, hub_errors.LocalEntryNotFoundError | ConnectionError | TimeoutError)
    advice = ". Without a connection, give a local file as `weights`" if is_offline else ""
    return first_line(error) + advice


def _preprocessing(module: nn.Module) -> Preprocessing:
    config = resolve_model_data_config(module)
    _, height, width = config["input_size"]
    fit = FITS.get(config["crop_mode"], "crop")
    whole = fit == "squash" and config["crop_pct"] == 1
    return Preprocessing.model_validate(
        {key: config[key] for key in ("interpolation", "mean", "std")}
        | {"size": width, "aspect": height / width}
        | ({"crop_fraction": None} if whole else {"crop_fraction": config["crop_pct"], "fit": fit})
    )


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


def rebuild_backbone(spec: ModelSpec, source: object) -> nn.Module:
    """From stored data. A function must have come through `find_trusted`."""
    if not spec.architecture:
        return call_function(spec.backbone)[0]
    if ":" in spec.architecture or not timm.is_model(spec.architecture):
        raise DistillkitError(f"{source} needs the architecture {spec.architecture}, which this timm does not have")
    arguments = {key: value for key, value in spec.arguments.items() if not key.startswith(LOADING_ARGUMENTS)}
    module = _create_timm(spec.architecture, False, arguments)
    for name in spec.dropped_blocks:
        if name not in dict(module.named_modules()):
            raise DistillkitError(f"{source} drops the block {name}, which this timm's {spec.architecture} lacks")
        module.set_submodule(name, nn.Identity())
    return module
