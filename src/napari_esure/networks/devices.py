"""Choosing where the network runs."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from napari_esure.errors import InputError

CUDA_START_SECONDS = 4.3  # on an H100, a first denoising took that much longer than the second
META_MEMORY = 80 * 10**9  # bytes; torch's meta device, which has shapes and no values, stands in for a large card


def choose_device(name: str = "auto", cpu_seconds: float = math.inf) -> torch.device:
    """Return the device of this name.

    "auto" is a GPU, unless the job takes so few `cpu_seconds` that it would end before a CUDA card has started.
    """
    is_short = cpu_seconds < CUDA_START_SECONDS and not torch.cuda.is_initialized()
    if name == "auto" and is_short and torch.cuda.is_available():
        return torch.device("cpu")
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    available = [f"cuda:{number}" for number in cards if _has_kernels(number)]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    chosen = next((device for device in available if name in ("auto", device, device.partition(":")[0])), None)
    if chosen is None:
        note = " This build of torch has no kernels for some cards here." * (not all(map(_has_kernels, cards)))
        raise InputError(f"The device {name!r} is not available; there is {', '.join(available)}.{note}")
    return torch.device(chosen)


def _has_kernels(card: int) -> bool:
    """Machine code runs on later cards of its own major version, and PTX on any later card. ROCm lists neither."""
    built = [
        (kind, divmod(int(number), 10))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    own = torch.cuda.get_device_capability(card)
    return not built or any(version <= own and (kind == "compute" or version[0] == own[0]) for kind, version in built)


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Whatever the calling thread has set: gradients on, no autocasting, and new tensors on the CPU.

    The default type is shared by all threads, so it is left alone and every tensor is given its own.
    """
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.enable_grad(), on_cpu, ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def has_bfloat16(device: torch.device) -> bool:
    """In hardware; emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def total_memory(device: torch.device) -> int:
    """Return the bytes that a GPU has."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return META_MEMORY


def use_precision(device: torch.device, is_low: bool) -> AbstractContextManager[object]:
    """For a network's layers. Intensities never pass through them, only their differences from a local mean."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if is_low else nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error type for it; the CPU and MPS allocators say so in their message."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)
