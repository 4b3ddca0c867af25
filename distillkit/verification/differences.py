"""Where two aligned images differ."""

import cv2
import numpy as np

from distillkit.verification.tiles import gradients

WINDOW, NOISE, DIFFERENT = 3, 12, 0.4


def differences(first: np.ndarray, second: np.ndarray, pixel: float) -> np.ndarray:
    """A mask for two grey images. `pixel` is how many times the coarser one was enlarged."""
    fields = [gradients(image, max(1, pixel)) for image in (first, second)]
    lengths = [cv2.magnitude(*cv2.split(field)) for field in fields]
    contrasts = [np.average(length, weights=np.minimum(*lengths) + 1e-6) + 0.5 for length in lengths]
    ours, theirs = (field * np.sqrt(contrasts[0] * contrasts[1]) / own for field, own in zip(fields, contrasts))

    def nearby(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values.sum(-1), (0, 0), WINDOW)

    return nearby((ours - theirs) ** 2) > DIFFERENT * (nearby(ours**2 + theirs**2) + NOISE)
