"""How much is restored at once. The sizes change the time and the memory, but not the pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from napari_esure.networks.devices import total_memory
from napari_esure.settings import Network

HALO = 96  # pixels: all that the U-Net sees around one; the steps before and after it add only what it hardly sees
MIN_SIDE = 128  # pixels; if memory runs out even with such tiles, that is an error

# Bytes for each pixel of a block, at the peak of the network's layers or of the context's.
UNET_BYTES = 600
CONTEXT_BYTES = 1700  # a tile with a context also keeps some 140 planes, which take as much again
DNCNN_BYTES = 3750

CPU_TILE_BYTES = 10**9  # a large tile wastes less on its halo; each lane of threads holds one
CPU_BLOCK_PIXELS = 2**17  # small planes are gathered up to this, which keeps a layer's features in the cache
GPU_MEMORY_FRACTION = 1 / 4  # for one block, since others are being read and copied back meanwhile
MAX_GPU_BLOCK_PIXELS = 2**25  # a judgement: the time to launch its kernels no longer counts


@dataclass(frozen=True)
class BlockSize:
    """The longest `side` of a tile, and the `pixels` up to which planes of one are gathered into a block."""

    side: int
    pixels: int

    @classmethod
    def for_device(cls, device: torch.device, network: Network, has_context: bool) -> BlockSize:
        """Return the size that suits a device's memory, or a processor's cache."""
        bytes_a_pixel = CONTEXT_BYTES if has_context else UNET_BYTES
        if network != "unet":
            bytes_a_pixel = DNCNN_BYTES
        if device.type == "cpu":
            return cls(math.isqrt(CPU_TILE_BYTES // bytes_a_pixel), CPU_BLOCK_PIXELS)
        pixels = min(int(GPU_MEMORY_FRACTION * total_memory(device) / bytes_a_pixel), MAX_GPU_BLOCK_PIXELS)
        return cls(max(math.isqrt(pixels // 2 if has_context else pixels), MIN_SIDE), pixels)

    def shrink(self) -> BlockSize:
        """Return the size to try after memory has run out."""
        return BlockSize(max(self.side // 2, MIN_SIDE), self.pixels // 4)
