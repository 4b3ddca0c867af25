"""The built-in losses, all written on the public `Loss` class. Any of them can be subclassed."""

from distillkit.losses.aml import Absolute, RelationalSS, RelationalTS
from distillkit.losses.classes import Classify, Logits
from distillkit.losses.copies import InfoNCE
from distillkit.losses.metric_learning import MetricLearning
from distillkit.losses.multi_head import MultiHead
from distillkit.losses.neighbours import Contextual, D3still, RecentContextual
from distillkit.losses.relations import PKT, RKD
from distillkit.losses.triplet import Triplet

__all__ = [
    "PKT",
    "RKD",
    "Absolute",
    "Classify",
    "Contextual",
    "D3still",
    "InfoNCE",
    "Logits",
    "MetricLearning",
    "MultiHead",
    "RecentContextual",
    "RelationalSS",
    "RelationalTS",
    "Triplet",
]
