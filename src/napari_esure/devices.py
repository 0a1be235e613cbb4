"""Choosing where the network runs."""

from __future__ import annotations

import torch

from napari_esure.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    available = [f"cuda:{number}" for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name == "auto":
        name = available[0].partition(":")[0]
    if name not in available and f"{name}:0" not in available:
        raise InputError(f"The device {name!r} is not available; there is {', '.join(available)}.")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware; emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error type for it; the CPU and MPS allocators say so in their message."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)
