"""The losses that recipes know by name."""

from distillkit import losses
from distillkit.losses.base import Loss
from distillkit.recipe.registry import Registry

BUILT_IN: dict[str, type[Loss]] = {
    "triplet": losses.Triplet,
    "absolute": losses.Absolute,
    "relational_ts": losses.RelationalTS,
    "relational_ss": losses.RelationalSS,
    "multi_head": losses.MultiHead,
    "classify": losses.Classify,
    "logits": losses.Logits,
    "contextual": losses.Contextual,
    "recent_contextual": losses.RecentContextual,
    "d3still": losses.D3still,
    "rkd": losses.RKD,
    "pkt": losses.PKT,
    "infonce": losses.InfoNCE,
    "pml": losses.MetricLearning,
}
LOSSES = Registry(Loss, "loss", "distillkit.losses", BUILT_IN, ("forward",), reserved=("type", "weight"))
