"""Choosing the device on which the network runs (the processor, a CUDA card or Apple's MPS), and asking what it can do.

This file also shields the network from the torch modes that a calling program may have set.
"""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from napari_esure.errors import InputError

CUDA_START_SECONDS = 4.3  # the extra time that a process's first job takes on a CUDA card, as measured on an H100
MIN_BFLOAT16_CAPABILITY = 8  # the major compute capability from which CUDA cards have bfloat16
# The memory, in bytes, that is reported for torch's meta device. Its tensors have shapes and no values, and tests use
# it in place of a large card.
META_MEMORY = 80 * 10**9
# Only CUDA has an error type for running out of memory. The CPU and MPS allocators say so in their messages.
OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory")


def choose_device(name: str = "auto", cpu_seconds: float = math.inf) -> torch.device:
    """Return the device that the user named, or raise InputError if it is not available.

    Parameters
    ----------
    name : str
        "cpu", "mps", "cuda", a card such as "cuda:1", or "auto". With "auto", a GPU is chosen if there is one, unless
        the processor would finish the job before a CUDA card has started.
    cpu_seconds : float
        About how long the job would take on the processor. It matters only for "auto".
    """
    is_short = cpu_seconds < CUDA_START_SECONDS and not torch.cuda.is_initialized()
    if name == "auto" and is_short and torch.cuda.is_available():
        return torch.device("cpu")

    card_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    usable_cards = [card for card in range(card_count) if _has_kernels(card)]
    available = [f"cuda:{card}" for card in usable_cards]  # in order of preference
    if torch.backends.mps.is_available():
        available.append("mps")
    available.append("cpu")
    for device in available:
        device_type = device.partition(":")[0]
        if name in ("auto", device, device_type):
            return torch.device(device)

    message = f"The device {name!r} is not available; there is {', '.join(available)}."
    if len(usable_cards) < card_count:
        message += " This build of torch has no kernels for some cards here."
    raise InputError(message)


def _has_kernels(card: int) -> bool:
    """Return whether this build of torch can run on a CUDA card.

    Machine code ("sm_86") runs on later cards of its own major version, and PTX ("compute_86") on any later card.
    """
    architectures = re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(card)
    if not architectures:  # ROCm lists neither kind
        return True
    for kind, number in architectures:
        major, minor = divmod(int(number), 10)
        if (major, minor) <= capability and (kind == "compute" or major == capability[0]):
            return True
    return False


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Turn gradients on and autocasting off, and put new tensors on the CPU, whatever the calling thread has set.

    The default dtype is shared by all threads, so it is left alone and every tensor is given its own.
    """
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.enable_grad(), on_cpu, ExitStack() as contexts:
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                contexts.enter_context(torch.autocast(device_type, enabled=False))
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device has bfloat16 in hardware. Emulated, it is far slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return major >= MIN_BFLOAT16_CAPABILITY
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def get_total_memory(device: torch.device) -> int:
    """Return the memory of a GPU, in bytes. Any device other than CUDA and MPS is taken for the meta device."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return META_MEMORY


def use_precision(device: torch.device, is_low: bool) -> AbstractContextManager[object]:
    """Return a context in which a network's layers compute in bfloat16 if `is_low`, and otherwise as usual.

    The low precision is safe because the layers never see intensities, only their differences from a local mean.
    """
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if is_low else nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that memory ran out, on any device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES)
