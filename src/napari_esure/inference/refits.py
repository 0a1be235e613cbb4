"""Fitting amplitudes to a plane again. The least squared error shrinks what is faint or brief, but users measure it.

Each refit is a local regression of the plane's own residual on a template, so it can only bring the result nearer to
the plane. The templates are an event of one frame, an onset, and (in `flux.py`) the noise's variance.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import may_have, to_device
from napari_esure.data.context import NEAREST
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.resizing import average_pool, upsample
from napari_esure.noise.batch import BatchNoise

# Widths are the σ of a Gaussian, in pixels. The figures are empirical unless a reason is given.
SPOT_WIDTH = 1.5  # of the filter with which events and onsets are sought
SPOT_SIDE = 5.3  # pixels, of the box that averages over as large an area
MIN_BINNED_WIDTH = 3.0  # a blur that is as wide is made on planes that are binned by 2, in an eighth of the time
BINNING_VARIANCE = 1.0  # square pixels: 1/4 from the binning, and 3/4 from the interpolation back

EVENT_Z_SCORES = (5.5, 6.5)  # between them an event comes to count; noise reaches 6 a few times in a billion pixels
MIN_NEAREST_PLANES = 3  # that it takes to tell an event from a changing scene
STEADY_VARIANCE = 2.0  # times the noise's; where the nearest planes vary more, an event must stand out from that
EVENT_REACH = 7  # pixels, the side of the square around its peak
RIM_Z_SCORE = 4.0  # under it, an event's template fades out
EVENT_DETAIL_WIDTH = 0.9  # by which the template is smoothed
EVENT_FIT_WIDTH = 3.0

EARLIER_SLOTS = slice(NEAREST, NEAREST + 3, 2)  # the spans of 4 to 19 planes before, over which an onset rises
BRIGHT_WIDTH = 0.5  # a structure is bright by as much as its mean over this exceeds that over the next
BACKGROUND_WIDTH = 8.0
MIN_STRUCTURE = 0.02  # σ; a fainter one is not trusted
ONSET_FIT_WIDTH = 4.0
STRUCTURE_Z_SCORES = (2.5, 4.5)  # between them, a structure in the distant planes comes to count
HALF_FITTED = 0.1  # an onset's χ² at which the fit counts half; with less, more is kept, and more noise gets in


def fit_amplitude(
    residual: Tensor,
    template: Tensor,
    weights: Tensor | float,
    window: Callable[[Tensor], Tensor],
    ridge: Tensor | float,
) -> Tensor:
    """Return the multiple of a template that best explains the residual around each pixel.

    This is weighted ridge regression, ``Σ w t r / (Σ w t² + ridge)``, with the sums that `window` takes.
    """
    weighted = weights * template
    fit, energy = window(torch.cat([weighted * residual, weighted * template])).chunk(2)
    return fit / (energy + ridge)


def refit_events(y: Tensor, restored: Tensor, noise: BatchNoise, neighbours: Neighbours) -> Tensor:
    """Return the result, with the amplitude fitted again wherever the plane alone shows something."""
    mean, count = _mean_of(neighbours, slice(NEAREST), y)
    inside = _fraction_inside(y, SPOT_WIDTH)
    own, others = _blur(torch.stack([y, mean]), SPOT_WIDTH) / inside
    # Stabilising the smoothed planes allows for the long tail of a few photons.
    noise = noise.scale_variance(noise.variance_of_mean(SPOT_SIDE) / inside)
    contrast = (noise.stabilise(own) - noise.stabilise(others)).square() / (1 + 1 / count.clamp(min=1))
    contrast = contrast.where(count.round() >= MIN_NEAREST_PLANES, 0)
    lowest, highest = EVENT_Z_SCORES
    if not may_have(contrast > lowest**2):
        return restored

    # The second largest, since a molecule that blinks may be on in one of those planes too.
    deviations = (neighbours.planes[:, :NEAREST] - mean[:, None]) * neighbours.counts[:, :NEAREST]
    scatter = _second_largest(_blur(deviations, SPOT_WIDTH).square())
    scores = contrast / (scatter / noise.std(others).square() / STEADY_VARIANCE).clamp(min=1)
    found = ((scores.amax(1, keepdim=True).sqrt() - lowest) / (highest - lowest)).clamp(0, 1)
    template = (contrast / RIM_Z_SCORE**2).clamp(max=1) * _blur(y - mean, EVENT_DETAIL_WIDTH)
    amplitude = fit_amplitude(y - restored, template, 1.0, partial(_blur, width=EVENT_FIT_WIDTH), 1e-12)
    return restored + _local_maximum(found, EVENT_REACH) * amplitude * template


def refit_onsets(y: Tensor, restored: Tensor, noise: BatchNoise, neighbours: Neighbours) -> Tensor:
    """Return the result, with the amplitude fitted again where bright structures have just lit up.

    That counts by how well they explain the change, which they do not if they have only moved.
    """
    window = partial(_blur, width=ONSET_FIT_WIDTH)
    earlier, _ = _mean_of(neighbours, EARLIER_SLOTS, restored)
    rise = _blur(restored - earlier, SPOT_WIDTH)
    bright = (_local_mean(restored, BRIGHT_WIDTH) - _local_mean(restored, BACKGROUND_WIDTH)).clamp(min=0)
    variance = noise.std(restored).square()
    shared, of_bright, of_rise = window(torch.stack([rise * bright, bright**2, rise**2]))
    growth = shared.clamp(min=0) / (of_bright + MIN_STRUCTURE**2 * variance)
    explained = growth * shared / (of_rise + 1e-9)
    template = explained * growth * bright

    independent_pixels = 4 * math.pi * ONSET_FIT_WIDTH**2 / (noise.variance_of_mean(SPOT_SIDE) * SPOT_SIDE**2)
    lone_photons = noise.skewness(restored).square()  # which pass for an onset more often than Gaussian noise does
    ridge = HALF_FITTED * (1 + lone_photons)
    amplitude = fit_amplitude(y - restored, template, independent_pixels / variance, window, ridge)
    return restored + _shows_in_other_planes(restored, noise, neighbours) * amplitude * template


def _shows_in_other_planes(restored: Tensor, noise: BatchNoise, neighbours: Neighbours) -> Tensor:
    """Return how surely the distant planes hold a structure, from 0 to 1.

    An onset's template holds the plane's own noise, so without this a chance peak would confirm itself.
    """
    mean, count = _mean_of(neighbours, slice(NEAREST, None), restored)
    background = _local_mean(mean, BACKGROUND_WIDTH)
    variance = noise.std(background).square() * noise.variance_of_mean(SPOT_SIDE) / _fraction_inside(mean, SPOT_WIDTH)
    z_score = (_local_mean(mean, SPOT_WIDTH) - background) * (count / variance).sqrt()
    lowest, highest = STRUCTURE_Z_SCORES
    return ((z_score - lowest) / (highest - lowest)).clamp(0, 1)


def _mean_of(neighbours: Neighbours, slots: slice, default: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of some spans, or a default where they hold no plane; and the number of their planes."""
    total = torch.zeros_like(default)
    count = torch.zeros_like(default[:, :1])
    for planes, counts in zip(
        neighbours.planes[:, slots].unbind(1), neighbours.counts[:, slots].unbind(1), strict=True
    ):
        total.addcmul_(planes, counts)
        count += counts
    return (total + (1 - count).clamp(min=0) * default) / count.clamp(min=1), count


def _second_largest(planes: Tensor) -> Tensor:
    """Return it along the second axis. This is many times as quick as `topk`."""
    largest = second = torch.zeros_like(planes[:, 0])
    for plane in planes.unbind(1):
        second = second.maximum(largest.minimum(plane))
        largest = largest.maximum(plane)
    return second


def _local_maximum(planes: Tensor, side: int) -> Tensor:
    """Return that of the square around each pixel, for values of at least 0. It is far quicker than `max_pool2d`."""
    for axis in (-1, -2):
        first, *others = _shifted(planes, axis, side // 2)
        planes = first
        for other in others:
            planes = planes.maximum(other)
    return planes


def _local_mean(planes: Tensor, width: float) -> Tensor:
    return _blur(planes, width) / _fraction_inside(planes, width)


def _fraction_inside(planes: Tensor, width: float) -> Tensor:
    """Return how much of a Gaussian around each pixel lies within the plane."""
    height, length = planes.shape[-2:]
    fraction: Tensor = to_device(_blur_ones(height, length, width), planes.device)
    return fraction


@lru_cache(8)
def _blur_ones(height: int, length: int, width: float) -> Array:
    return _blur(torch.ones(1, 1, height, length, dtype=torch.float32, device="cpu"), width).numpy()


def _blur(planes: Tensor, width: float) -> Tensor:
    """Blur planes whose sides are even by a Gaussian.

    It is a sum of shifted planes, which is many times as quick as a convolution of one channel.
    """
    if width >= MIN_BINNED_WIDTH:
        binned = _blur_fully(average_pool(planes, 2, 2), math.sqrt(width**2 - BINNING_VARIANCE) / 2)
        return upsample(binned, 2)
    return _blur_fully(planes, width)


def _blur_fully(planes: Tensor, width: float) -> Tensor:
    first_weight, *weights = _gaussian(width).tolist()
    for axis in (-1, -2):
        first, *others = _shifted(planes, axis, len(weights) // 2)
        planes = first_weight * first
        for weight, other in zip(weights, others, strict=True):
            planes.add_(other, alpha=weight)
    return planes


def _gaussian(width: float) -> Array:
    radius = round(3 * width)
    kernel = np.exp(-((np.arange(-radius, radius + 1) / width) ** 2) / 2)
    return np.asarray(kernel / kernel.sum())


def _shifted(planes: Tensor, axis: int, radius: int) -> tuple[Tensor, ...]:
    """Return the planes at every shift up to `radius` along one of their axes, with zeros beyond the edges."""
    margins = (radius, radius) if axis == -1 else (0, 0, radius, radius)
    return functional.pad(planes, margins).unfold(axis, 2 * radius + 1, 1).unbind(-1)
