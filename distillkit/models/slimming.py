"""Making a timm backbone cheaper without making its input smaller: fewer blocks, or larger patches."""

from math import ceil

from timm.layers import PatchEmbed, resample_patch_embed
from torch import nn

from distillkit.errors import DistillkitError
from distillkit.models.backbones import rebuild_backbone
from distillkit.models.encoder import Encoder

SHORTENED_STACKS = 2  # a convolutional network's early stages cost more accuracy than they save


def cut_short(encoder: Encoder, depth: float) -> None:
    """Keep the first `depth` of the blocks in each of the last stacks."""
    stacks = {name: module for name, module in encoder.backbone.named_modules() if _is_stack(module)}
    innermost = [name for name in stacks if not any(other.startswith(f"{name}.") for other in stacks)]
    dropped = []
    for name in innermost[-SHORTENED_STACKS:] if encoder.spec.architecture else ():
        blocks = [block for block, _ in stacks[name].named_children()]
        dropped += [f"{name}.{block}" for block in blocks[ceil(depth * len(blocks) - 1e-6) :]]
    if not dropped:
        raise DistillkitError(f"student.depth: {encoder.spec.backbone} has no block to drop at a depth of {depth}")
    for name in dropped:
        encoder.backbone.set_submodule(name, nn.Identity())
    encoder.describe(dropped_blocks=(*encoder.spec.dropped_blocks, *dropped), space="")
    encoder.pooled_dim()  # raises if a dropped block changed the width


def _is_stack(module: nn.Module) -> bool:
    """A row of blocks of one kind."""
    if not isinstance(module, nn.Sequential | nn.ModuleList) or len(module) < 2:
        return False
    return len(set(map(type, module))) == 1 and any(module[0].children())


def patch_of(encoder: Encoder) -> int | None:
    """The side of a vision transformer's patches."""
    embed = getattr(encoder.backbone, "patch_embed", None)
    takes_any_size = encoder.spec.architecture and getattr(encoder.backbone, "dynamic_img_size", False)
    return embed.patch_size[0] if takes_any_size and isinstance(embed, PatchEmbed) else None


def set_patch(encoder: Encoder, patch: int) -> None:
    """Resample the patch embedding as FlexiViT does (Beyer et al. 2023). Each token then sees more pixels."""
    if not patch_of(encoder):
        raise DistillkitError(f"student.patch: {encoder.spec.backbone} is not a vision transformer that takes any size")
    if patch == patch_of(encoder):
        return
    weights, name = encoder.backbone.state_dict(), "patch_embed.proj.weight"
    weights[name] = resample_patch_embed(weights[name].cpu().contiguous(), [patch, patch], antialias=True)
    # At this image size the grid stays, and so does the position embedding.
    shape = [patch * side for side in encoder.backbone.patch_embed.grid_size]
    encoder.describe(arguments=encoder.spec.arguments | {"patch_size": patch, "img_size": shape}, space="")
    encoder.backbone = rebuild_backbone(encoder.spec, encoder.spec.backbone)
    encoder.backbone.load_state_dict(weights)
    encoder.place(encoder.device).eval()
