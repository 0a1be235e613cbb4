"""Restoring the amplitude of brief events and of onsets in a movie, after the network has denoised a frame.

A denoiser that minimises the squared error shrinks what is faint or brief, but users measure just that. So a template
of the feature is fitted to the residual, which is the noisy plane less the result, and the fit is added back. That is a
local regression, so it can only bring the result nearer to the plane. An event shows in one frame alone, and an onset
is a structure that has just lit up. `flux.py` makes a third such refit.

Planes are tensors of (plane, component, y, x), scaled so that the noise's standard deviation σ is 1 at the mean
brightness. A component is a colour, or a real or imaginary part. In code, `y` is the noisy plane.

`Neighbours` has a fixed list of slots, which alternate between before and after the plane. The first
`NEAREST_SLOT_COUNT` slots hold the nearest planes one by one. The others hold means over spans, which are runs of more
distant planes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from napari_esure.data.arrays import may_have_any
from napari_esure.data.context import NEAREST_SLOT_COUNT
from napari_esure.inference.filters import blur, get_fraction_inside, local_maximum, local_mean, ramp
from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise

# A constant named ..._BLUR is the standard deviation of a Gaussian filter, in pixels. The values are empirical unless
# a reason is given.
SPOT_BLUR = 1.5  # events and onsets are sought under this filter, which matches a small spot
BOX_SIDE_PER_BLUR = 2 * math.sqrt(math.pi)  # a box of this side averages noise as much as a Gaussian filter does
SPOT_BOX_SIDE = BOX_SIDE_PER_BLUR * SPOT_BLUR

# Events of one frame.
# An event's weight rises from 0 to 1 between these two z-scores. Noise alone reaches their midpoint, 6, a few times in
# a billion pixels.
EVENT_START_Z_SCORE = 5.5
EVENT_FULL_Z_SCORE = 6.5
MIN_NEAREST_PLANES = 3  # it takes this many to tell an event from a changing scene
# In units of the noise's variance. Where the nearest planes vary more, an event must stand out from that variation.
MAX_STEADY_VARIANCE = 2.0
EVENT_SIDE = 7  # pixels; the side of the square around an event's peak that is refitted
EVENT_RIM_Z_SCORE = 4.0  # where a pixel stands out less, the event's template fades out
EVENT_TEMPLATE_BLUR = 0.9  # takes some noise out of the template, and keeps its shape
EVENT_FIT_BLUR = 3.0  # the window over which an event's amplitude is fitted
EVENT_RIDGE = 1e-12  # only keeps a template of zeros from dividing by zero

# Onsets.
# The rise is measured against these two slots, which hold the spans of 4 to 7 and of 8 to 19 planes earlier.
EARLIER_SLOTS = slice(NEAREST_SLOT_COUNT, NEAREST_SLOT_COUNT + 3, 2)
STRUCTURE_BLUR = 0.5  # a structure's brightness is the image under this filter, less the background
BACKGROUND_BLUR = 8.0  # the background is the image under this filter
MIN_STRUCTURE_BRIGHTNESS = 0.02  # in units of σ; the growth of a fainter structure is not trusted
ONSET_FIT_BLUR = 4.0  # the window over which an onset's amplitude is fitted
ONSET_RIDGE = 0.1  # the template's χ² at which the fit counts half; a lower one keeps more onsets, and more noise
RISE_EPSILON = 1e-9  # keeps a region without any change from dividing by zero
# A structure must show in the distant planes too. Its weight rises from 0 to 1 between these two z-scores there.
STRUCTURE_START_Z_SCORE = 2.5
STRUCTURE_FULL_Z_SCORE = 4.5


class NearestMean(NamedTuple):
    """The mean of the planes that are nearest to a plane, against which events and chance peaks are judged.

    Attributes
    ----------
    mean : tensor of (plane, component, y, x)
        The mean, or the plane itself where there is no other.
    precision : tensor of (plane, 1, y, x)
        The inverse of the standard error of the plane less that mean, in units of the noise's σ. It is 0 where there
        are too few planes to tell an event by.
    """

    mean: Tensor
    precision: Tensor


def average_nearest(y: Tensor, neighbours: Neighbours) -> NearestMean:
    """Return the mean of the planes that are nearest to the noisy planes `y`."""
    mean, count = average_spans(neighbours, slice(NEAREST_SLOT_COUNT), default=y)
    precision = (1 + 1 / count.clamp(min=1)).rsqrt()
    return NearestMean(mean, precision.where(count.round() >= MIN_NEAREST_PLANES, 0))


def fit_amplitude(
    residual: Tensor,
    template: Tensor,
    weights: Tensor | float,
    window: Callable[[Tensor], Tensor],
    ridge: Tensor | float,
) -> Tensor:
    """Return the multiple of a template that best explains the residual around each pixel.

    This is weighted ridge regression, ``Σ w t r / (Σ w t² + ridge)``.

    Parameters
    ----------
    residual, template, weights
        The r, t and w of the formula, which broadcast to (plane, component, y, x).
    window : callable
        A function that takes such planes, and returns their sum Σ around each pixel.
    ridge : tensor or float
        The penalty that shrinks the amplitude towards 0 where the template is weak.
    """
    weighted = weights * template
    projection, energy = window(torch.cat([weighted * residual, weighted * template])).chunk(2)
    return projection / (energy + ridge)


def compare_with_nearest(
    y: Tensor, nearest: NearestMean, noise: BatchNoise, sigma: float
) -> tuple[Tensor, Tensor, BatchNoise]:
    """Compare planes with the mean of the nearest ones, under a Gaussian filter of `sigma` pixels.

    Returns
    -------
    z_scores : tensor like `y`
        The difference in standard errors. It is 0 where there are too few planes to tell an event by.
    smooth_mean : tensor like `y`
        The filtered mean of the nearest planes.
    smooth_noise : BatchNoise
        The noise of one filtered plane.
    """
    inside = get_fraction_inside(y, sigma)
    smooth = blur(torch.stack([y, nearest.mean]), sigma).div_(inside)
    noise = noise.scale_variance(noise.variance_of_mean(BOX_SIDE_PER_BLUR * sigma) / inside)
    # The variance-stabilising transform allows for the long tail that the noise of a few photons has.
    own, others = noise.stabilise(smooth)
    return (own - others).mul_(nearest.precision), smooth[1], noise


def refit_events(
    y: Tensor, restored: Tensor, noise: BatchNoise, neighbours: Neighbours, nearest: NearestMean
) -> Tensor:
    """Return the result, with the amplitude fitted again wherever the noisy plane `y` alone shows something."""
    signed_z_scores, others, noise = compare_with_nearest(y, nearest, noise, SPOT_BLUR)
    squared_z_scores = signed_z_scores.square()
    if not may_have_any(squared_z_scores > EVENT_START_Z_SCORE**2):  # a short cut, which is never taken on a GPU
        return restored

    # How much the nearest planes vary among themselves. The largest deviation is passed over, since a molecule that
    # blinks may be on in one of those planes too.
    nearest_counts = neighbours.counts[:, :NEAREST_SLOT_COUNT]
    deviations = (neighbours.planes[:, :NEAREST_SLOT_COUNT] - nearest.mean[:, None]) * nearest_counts
    variation = _find_second_largest(blur(deviations, SPOT_BLUR).square())
    unsteadiness = (variation / noise.std(others).square() / MAX_STEADY_VARIANCE).clamp(min=1)
    z_scores = (squared_z_scores / unsteadiness).amax(1, keepdim=True).sqrt()
    confidence = ramp(z_scores, EVENT_START_Z_SCORE, EVENT_FULL_Z_SCORE)

    template = (squared_z_scores / EVENT_RIM_Z_SCORE**2).clamp(max=1) * blur(y - nearest.mean, EVENT_TEMPLATE_BLUR)
    window = partial(blur, sigma=EVENT_FIT_BLUR)
    amplitude = fit_amplitude(y - restored, template, weights=1.0, window=window, ridge=EVENT_RIDGE)
    return restored + local_maximum(confidence, EVENT_SIDE) * amplitude * template


def refit_onsets(y: Tensor, restored: Tensor, noise: BatchNoise, neighbours: Neighbours) -> Tensor:
    """Return the result, with the amplitude fitted again to the noisy plane `y` where structures have just lit up.

    The rise is the result less the mean of some earlier planes. It is regressed locally on the bright structures, and
    the fitted part is the template. The template is weighted by the fraction of the rise that the fit explains, which
    is small if the structures have only moved.
    """
    window = partial(blur, sigma=ONSET_FIT_BLUR)
    earlier, _ = average_spans(neighbours, EARLIER_SLOTS, default=restored)
    rise = blur(restored - earlier, SPOT_BLUR)
    structure = (local_mean(restored, STRUCTURE_BLUR) - local_mean(restored, BACKGROUND_BLUR)).clamp(min=0)
    variance = noise.std(restored).square()

    # A local regression of the rise on the structure gives the slope `growth`, and the R² `explained`.
    product, structure_energy, rise_energy = window(torch.stack([rise * structure, structure**2, rise**2]))
    growth = product.clamp(min=0) / (structure_energy + MIN_STRUCTURE_BRIGHTNESS**2 * variance)
    explained = growth * product / (rise_energy + RISE_EPSILON)
    template = explained * growth * structure

    window_pixels = 4 * math.pi * ONSET_FIT_BLUR**2  # the area over which a Gaussian window averages
    independent_pixels = window_pixels / (noise.variance_of_mean(SPOT_BOX_SIDE) * SPOT_BOX_SIDE**2)
    # Lone photons, whose noise is skewed, pass for an onset more often than Gaussian noise does.
    ridge = ONSET_RIDGE * (1 + noise.skewness(restored).square())
    amplitude = fit_amplitude(y - restored, template, independent_pixels / variance, window, ridge)
    return restored + _confirm_in_distant_planes(restored, noise, neighbours) * amplitude * template


def _confirm_in_distant_planes(restored: Tensor, noise: BatchNoise, neighbours: Neighbours) -> Tensor:
    """Return how surely the distant planes hold a structure at each pixel, from 0 to 1.

    An onset's template holds the plane's own noise, so without this a chance peak would confirm itself.
    """
    mean, count = average_spans(neighbours, slice(NEAREST_SLOT_COUNT, None), default=restored)
    background = local_mean(mean, BACKGROUND_BLUR)
    inside = get_fraction_inside(mean, SPOT_BLUR)
    variance = noise.std(background).square() * noise.variance_of_mean(SPOT_BOX_SIDE) / inside
    z_scores = (local_mean(mean, SPOT_BLUR) - background) * (count / variance).sqrt()
    return ramp(z_scores, STRUCTURE_START_Z_SCORE, STRUCTURE_FULL_Z_SCORE)


def average_spans(neighbours: Neighbours, slots: slice, default: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of some spans, or a default where they hold no plane; and the number of their planes."""
    total = torch.zeros_like(default)
    total_count = torch.zeros_like(default[:, :1])
    means = neighbours.planes[:, slots].unbind(1)
    counts = neighbours.counts[:, slots].unbind(1)
    for mean, count in zip(means, counts, strict=True):
        total.addcmul_(mean, count)
        total_count += count
    # A count can be a fraction after registration. Where it is under 1, the default makes up the rest of one plane.
    return (total + (1 - total_count).clamp(min=0) * default) / total_count.clamp(min=1), total_count


def _find_second_largest(planes: Tensor) -> Tensor:
    """Return the second largest along axis 1, of values that are at least 0. It is many times as quick as `topk`."""
    largest = second = torch.zeros_like(planes[:, 0])
    for plane in planes.unbind(1):
        second = second.maximum(largest.minimum(plane))
        largest = largest.maximum(plane)
    return second
