"""Choosing how much of a stack is restored at once, to suit the device.

Large planes are cut into tiles, and a block is one tile of one or more planes. The sizes change the time and the
memory, but the pixels only by rounding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from napari_esure.data.context import FAR_SAMPLE_PIXELS
from napari_esure.networks.devices import get_total_memory
from napari_esure.settings import Network

# The margin, in pixels, that is read around each tile so that tiles leave no seams. It covers the U-Net's receptive
# field. The steps before and after the U-Net reach further, but with hardly any effect.
HALO = 96
MIN_TILE_SIDE = 128  # pixels; if memory runs out even with such tiles, that is an error

# The peak memory for each pixel of a block, in bytes. The context is the neighbouring planes that help to restore one.
UNET_BYTES_PER_PIXEL = 600
CONTEXT_BYTES_PER_PIXEL = 1700  # for the U-Net with a context; its cache of some 140 planes takes as much again
DNCNN_BYTES_PER_PIXEL = 3750  # with or without a context

CPU_TILE_BYTES = 10**9  # a larger tile wastes less time on its halo, but each worker thread holds one
# Small planes are gathered up to this many pixels. With fewer, the worker threads wait longer for Python's lock, and
# with more, a layer's features no longer stay in the processor's cache.
CPU_BLOCK_PIXELS = 2**18
GPU_MEMORY_FRACTION = 1 / 4  # of the memory is allowed for one block, since others are being read and copied back
MAX_GPU_BLOCK_PIXELS = 2**25  # a larger block gains nothing, since the time to launch kernels no longer counts

# The cache of a context, in pixels times components, each of which takes about 12 bytes.
KEPT_VALUES = FAR_SAMPLE_PIXELS  # so that a grey movie whose farthest spans hold all its planes is read only once
LASTING_KEPT_VALUES = 2**24  # for a cache that stays while a viewer shows a result, or while training reads a stack


@dataclass(frozen=True)
class BlockSize:
    """The limits on what is restored at once.

    Attributes
    ----------
    side : int
        The longest side of a tile, in pixels.
    pixels : int
        The number of pixels up to which several planes of a tile are gathered into one block.
    kept_values : int
        The pixels times components that a reader of the context may keep, before it drops any plane.
    """

    side: int
    pixels: int
    kept_values: int = KEPT_VALUES

    @classmethod
    def for_device(cls, device: torch.device, network: Network, has_context: bool) -> BlockSize:
        """Return the size that suits a GPU's memory, or a processor's cache."""
        bytes_per_pixel = CONTEXT_BYTES_PER_PIXEL if has_context else UNET_BYTES_PER_PIXEL
        if network != "unet":
            bytes_per_pixel = DNCNN_BYTES_PER_PIXEL
        if device.type == "cpu":
            return cls(side=math.isqrt(CPU_TILE_BYTES // bytes_per_pixel), pixels=CPU_BLOCK_PIXELS)
        pixels = min(int(GPU_MEMORY_FRACTION * get_total_memory(device) / bytes_per_pixel), MAX_GPU_BLOCK_PIXELS)
        tile_pixels = pixels // 2 if has_context else pixels  # to leave room for the cached neighbouring planes
        return cls(side=max(math.isqrt(tile_pixels), MIN_TILE_SIDE), pixels=pixels)

    def shrink(self) -> BlockSize:
        """Return the size to try after memory has run out, which has a quarter of the area."""
        return BlockSize(max(self.side // 2, MIN_TILE_SIDE), self.pixels // 4, self.kept_values // 4)
