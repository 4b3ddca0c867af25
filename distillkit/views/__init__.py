"""Augmented views: parameters are drawn once, then rendered at any size. The built-in steps can be subclassed."""

from distillkit.views.colour import Grey, Jitter
from distillkit.views.geometry import Crop, Flip, Perspective, Rotate, Turn
from distillkit.views.overlays import Mixup, Pad, Paste, Shape, Text
from distillkit.views.quality import Blur, Jpeg, Noise, Rescale

__all__ = [
    "Blur", "Crop", "Flip", "Grey", "Jitter", "Jpeg", "Mixup", "Noise", "Pad", "Paste", "Perspective", "Rescale",
    "Rotate", "Shape", "Text", "Turn",
]  # fmt: skip
