"""Local filters of planes, which are the last two axes of a tensor.

They sum or compare shifted copies of the planes, which for one channel is many times as quick as torch's own filters.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import to_device
from napari_esure.networks.resizing import average_pool, upsample

# Gaussian filtering.
KERNEL_TRUNCATION = 3  # standard deviations, beyond which the kernel is cut off
MIN_BINNED_BLUR = 3.0  # a filter this wide is applied to planes that are binned by 2, in an eighth of the time
BINNING_VARIANCE = 1.0  # the blur that this adds, in square pixels: 1/4 from binning, and 3/4 from interpolating back
CACHED_EDGE_MAPS = 8  # results of `_blur_ones` that are kept, since the same few sizes of plane and filters recur


def ramp(values: Tensor, start: float, end: float) -> Tensor:
    """Return 0 up to `start`, 1 from `end` on, and a straight line between."""
    return ((values - start) / (end - start)).clamp(0, 1)


def local_maximum(planes: Tensor, side: int) -> Tensor:
    """Return the maximum of the square around each pixel, for values of at least 0. It is quicker than `max_pool2d`."""
    for axis in (-1, -2):
        planes, *others = _list_shifts(planes, axis, side // 2)
        for other in others:
            planes = planes.maximum(other)
    return planes


def local_mean(planes: Tensor, sigma: float) -> Tensor:
    """Return the Gaussian-weighted mean around each pixel, which unlike `blur` does not darken the edges."""
    return blur(planes, sigma) / get_fraction_inside(planes, sigma)


def get_fraction_inside(planes: Tensor, sigma: float) -> Tensor:
    """Return how much of a Gaussian around each pixel lies within the plane."""
    height, width = planes.shape[-2:]
    return to_device(_blur_ones(height, width, sigma), planes.device)


@lru_cache(CACHED_EDGE_MAPS)
def _blur_ones(height: int, width: int, sigma: float) -> Array:
    return blur(torch.ones(1, 1, height, width, dtype=torch.float32, device="cpu"), sigma).numpy()


def blur(planes: Tensor, sigma: float) -> Tensor:
    """Filter planes whose sides are even with a Gaussian of `sigma` pixels. Beyond the edges there are zeros."""
    if sigma >= MIN_BINNED_BLUR:
        binned_sigma = math.sqrt(sigma**2 - BINNING_VARIANCE) / 2
        return upsample(_blur_directly(average_pool(planes, side=2, step=2), binned_sigma), factor=2)
    return _blur_directly(planes, sigma)


def _blur_directly(planes: Tensor, sigma: float) -> Tensor:
    """Filter by summing shifted planes, which is many times as quick as a convolution of one channel."""
    weights = _make_gaussian_kernel(sigma).tolist()
    for axis in (-1, -2):
        shifted = _list_shifts(planes, axis, radius=len(weights) // 2)
        planes = weights[0] * shifted[0]
        for weight, other in zip(weights[1:], shifted[1:], strict=True):
            planes.add_(other, alpha=weight)
    return planes


def _make_gaussian_kernel(sigma: float) -> Array:
    radius = round(KERNEL_TRUNCATION * sigma)
    kernel = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2) / 2)
    return np.asarray(kernel / kernel.sum())


def _list_shifts(planes: Tensor, axis: int, radius: int) -> tuple[Tensor, ...]:
    """Return the planes at every shift up to `radius` along one of their axes, with zeros beyond the edges."""
    margins = (radius, radius) if axis == -1 else (0, 0, radius, radius)
    return functional.pad(planes, margins).unfold(axis, 2 * radius + 1, 1).unbind(-1)
