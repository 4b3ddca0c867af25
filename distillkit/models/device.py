"""Choosing the device and the precision, and setting them up for speed."""

import ctypes
import platform
import re
from functools import cache

import torch

from distillkit.errors import DistillkitError
from distillkit.recipe.schema import DEVICES

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_device(name: str = "auto") -> torch.device:
    if not re.fullmatch(DEVICES, name):
        raise DistillkitError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DistillkitError(f"the device {name} is not there; torch sees {torch.cuda.device_count()} GPUs")
    if device.type == "cpu":
        _keep_freed_memory()
    elif device.index is not None:
        torch.cuda.set_device(device)
    return device


@cache
def _keep_freed_memory() -> None:
    """glibc hands large buffers back to the kernel, and every layer would then fault its output in afresh."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 28)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def uses_bf16(device: torch.device, precision: str) -> bool:
    """`auto` takes bf16 only where the hardware computes it; emulated, it is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_vnni() -> bool:
    """Without these instructions, products of full-range 8-bit numbers overflow."""
    return torch.cpu._is_vnni_supported()
