"""Decide whether a result can be stored as float32, or needs float64.

Results are float32 by default. That is too coarse for small noise on a huge offset, and too narrow for extreme values.
"""

from itertools import islice

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.sampling import shuffle_parts

FLOAT32 = np.finfo(np.float32)
# In units of the noise's standard deviation σ. It is a tenth of the error that the best restorations leave.
MAX_ROUNDING_ERROR = 0.01

# Only a sample of about a million pixels is looked at.
WINDOW_SIDE = 256  # pixels
WINDOW_COUNT = 16
# The sample's median must stay this factor away from both ends of float32's range, to allow for the unseen pixels. The
# factor is a judgement: a larger one stores more results as float64.
RANGE_HEADROOM = 1e3


def needs_double(channel: Channel, sigma: float) -> bool:
    """Return whether the result for a channel must be stored in double precision.

    `sigma` is the standard deviation of its noise in the data's units, or 0 if the channel has no noise and is only
    copied.
    """
    stack = channel.stack
    input_dtype = stack.extras.get("dtype", stack.dtype)
    if np.can_cast(input_dtype, np.complex64):  # single precision holds the input itself
        return False
    if _is_changed_by_float32(stack.extras.get("nodata", 0)):  # the mark for missing pixels must stay exact
        return True
    magnitudes = _sample_magnitudes(channel)
    if magnitudes.size == 0:
        return False

    typical = np.median(magnitudes)
    smallest = float(FLOAT32.tiny)
    largest = float(FLOAT32.max)
    is_in_range = smallest * RANGE_HEADROOM < typical < largest / RANGE_HEADROOM and magnitudes.max() <= largest
    if not is_in_range:
        return True

    tolerance = MAX_ROUNDING_ERROR * sigma
    if not tolerance:  # the channel is only copied: floats may be rounded, but integers should stay distinct
        tolerance = np.inf if stack.dtype.kind in "fc" else 1
    rounding_error = typical * float(FLOAT32.eps) / 2
    # With a nonlinear encoding, such as decibels, σ is not in the stored units, so the two cannot be compared.
    return channel.encoding.is_linear and rounding_error > tolerance


def _is_changed_by_float32(value: float) -> bool:
    with np.errstate(over="ignore"):
        return abs(float(np.float32(value)) - value) > 0  # false for NaN, unlike a test with !=


def _sample_magnitudes(channel: Channel) -> Array:
    """Return the absolute stored values of a sample of the pixels, without those that are 0 or not finite."""
    magnitudes = []
    for (index,), box in islice(shuffle_parts(channel, WINDOW_SIDE), WINDOW_COUNT):
        window = channel.stack.values(channel.key(index, box))
        magnitudes.append(np.abs(window[np.isfinite(window) & (window != 0)]))
    return np.concatenate(magnitudes)
