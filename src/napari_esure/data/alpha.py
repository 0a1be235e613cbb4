"""Telling alpha from a fourth channel. Shapes suggest it, and programs label any fourth sample so."""

from dataclasses import replace
from itertools import islice

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import list_alpha_channels
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Stack

# The share of pixels sharply above or below all four neighbours: 0.3 in white noise, 0.02 in the sparsest
# photon counts, and next to none in a mask, however soft its edges.
MAX_EXTREMES = 0.01
# Two pixels from a smooth peak it has fallen 4 times as far as at one; from a peak of noise, as far. This is midway.
# A few windows are enough to tell, and quick to read.
SMOOTH_FALL, WINDOW_SIDE, WINDOWS = 2.5, 256, 8


def with_true_alpha(stack: Stack) -> Stack:
    """Samples whose last one has noise are channels, so that it is restored too."""
    if "C" in stack.axes:
        return stack
    for alpha in list_alpha_channels(stack):
        windows = [alpha.read(index, box)[0] for (index,), box in islice(shuffle_parts(alpha, WINDOW_SIDE), WINDOWS)]
        if np.mean([_extremes(window) for window in windows]) > MAX_EXTREMES:
            return replace(stack, axes=stack.axes.replace("S", "C"), guessed=True)
    return stack


def _extremes(image: Array) -> float:
    def around(distance: int) -> Array:
        return np.stack([np.roll(image, step, axis)[2:-2, 2:-2] for axis in (0, 1) for step in (-distance, distance)])

    near, far = (image[2:-2, 2:-2] - around(distance) for distance in (1, 2))
    is_sharp = np.abs(far.sum(0)) < SMOOTH_FALL * np.abs(near.sum(0))
    return float(np.sum(((near > 0).all(0) | (near < 0).all(0)) & is_sharp) / image.size)
