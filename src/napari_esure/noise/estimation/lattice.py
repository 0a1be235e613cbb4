"""Cancelling a specimen that repeats, such as a crystal or an array of traps, so that the noise under it shows.

A dense lattice leaves no flat place in which to measure the noise. But where two of its cells are alike, their
difference holds noise alone, as that of two exposures does.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import LONGEST_LAG

MAX_SHIFT = 24  # pixels, along each axis; a lattice of a longer period has flat places of its own
MIN_SIDE = 2 * MAX_SHIFT  # pixels; a narrower image would overlap itself too little
# The correlation that the finest detail must have with its shifted self. Noise alone gives a small image up to 0.1.
MIN_REPETITION = 0.3


def cancel_lattice(images: Sequence[Array]) -> list[Array] | None:
    """Return each 2-D image less its copy some periods away, or None if the first image does not repeat.

    The differences are scaled to the noise of one image. They have the images' shapes, with NaN where there is no copy.
    """
    shift = _find_repeating_shift(images[0])
    if shift is None:
        return None
    differences = []
    for image in images:
        padded = np.pad(image, MAX_SHIFT, constant_values=np.nan)
        height, width = image.shape
        top, left = MAX_SHIFT + shift
        shifted = padded[top : top + height, left : left + width]
        differences.append((image - shifted) / math.sqrt(2))
    return differences


def _find_repeating_shift(image: Array) -> Array | None:
    """Return the shift along Y and X at which the finest detail best repeats itself, or None if it does not.

    The shift is longer than any correlation of the noise, which must not cancel. It is even, so that a pixel is
    compared with one of the same colour in a camera's mosaic.
    """
    if min(image.shape) < MIN_SIDE:
        return None
    detail = np.nan_to_num(np.diff(np.diff(image, axis=0), axis=1))
    shape = [fft.next_fast_len(side + MAX_SHIFT, real=True) for side in detail.shape]  # so that nothing wraps around
    covariance = fft.irfft2(np.abs(fft.rfft2(detail, shape)) ** 2, shape)

    steps = range(-MAX_SHIFT, MAX_SHIFT + 1, 2)
    shifts = np.array([(y, x) for y in steps for x in steps if max(abs(y), abs(x)) > LONGEST_LAG])
    repetitions = covariance[*shifts.T]
    if not repetitions.max() > MIN_REPETITION * covariance[0, 0]:
        return None
    return np.asarray(shifts[repetitions.argmax()])
