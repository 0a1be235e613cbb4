"""Keep the highest peaks of a movie's noise from passing for events.

The network has learnt that a spot may show in one frame alone. But among a million pixels, noise alone makes a peak of
five standard errors, and the network would keep much of that. So before the network sees a frame, any peak that is too
high to ignore and too low to trust is lowered, or winsorised. A significant one is left as it is. The refits after the
network work on the frame as it was recorded.

Planes are tensors of (plane, component, y, x) in standard units. In code, `y` is the noisy plane. A z-score is its
difference from the nearest planes, in standard errors.
"""

import torch
from torch import Tensor

from napari_esure.inference.filters import blur, get_fraction_inside, local_maximum, ramp
from napari_esure.inference.refits import (
    BOX_SIDE_PER_BLUR,
    EVENT_FULL_Z_SCORE,
    EVENT_SIDE,
    EVENT_START_Z_SCORE,
    NearestMean,
    compare_with_nearest,
)
from napari_esure.noise.batch import BatchNoise

# The standard deviations of Gaussian filters, in pixels.
PEAK_BLUR = 1.0  # matches the small peaks of noise that the network mistakes
WIDE_BLUR = 3.0  # matches a whole cell, which can flash significantly though no small part of it does
EDGE_BLUR = 2.0  # the reach of the frame's edge, near which the network needs less evidence

MAX_Z_SCORE = 3.0  # to which a peak is lowered; at 3.5 the network still makes an event in one movie of ten
WIDE_ALLOWANCE = 1.0  # standard errors that a wide peak may lack, since noise has fewer chances to make one


def lower_chance_peaks(y: Tensor, noise: BatchNoise, nearest: NearestMean) -> Tensor:
    """Return the planes with each insignificant peak, bright or dark, moved towards the mean of the nearest planes."""
    z_scores, _, _ = compare_with_nearest(y, nearest, noise, PEAK_BLUR)
    peaks = local_maximum(z_scores.abs().amax(1, keepdim=True), EVENT_SIDE)

    peak_variance = noise.variance_of_mean(BOX_SIDE_PER_BLUR * PEAK_BLUR)
    wide_variance = noise.variance_of_mean(BOX_SIDE_PER_BLUR * WIDE_BLUR)
    wide_z_scores = blur(z_scores, WIDE_BLUR) * (peak_variance / wide_variance).sqrt()
    wide_peaks = local_maximum(wide_z_scores.abs().amax(1, keepdim=True), EVENT_SIDE)
    evidence = peaks.maximum(wide_peaks + WIDE_ALLOWANCE)
    is_chance = 1 - ramp(evidence, EVENT_START_Z_SCORE, EVENT_FULL_Z_SCORE)

    limit = MAX_Z_SCORE * get_fraction_inside(y, EDGE_BLUR).sqrt()
    excess = 1 - limit / peaks.maximum(limit)
    return torch.lerp(y, nearest.mean, is_chance * excess)
