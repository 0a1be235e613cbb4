"""Tell a true alpha (transparency) channel from a channel of data that only looks like one.

An axis S holds the samples of a pixel: RGB, RGBA, or grey and alpha. Alpha is copied to the result and not denoised.
But many programs label any fourth sample as alpha, and the shape of an array may suggest it too. A true alpha is a
mask and has no noise, so noise tells the two apart.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import list_alpha_channels
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Stack

# An image is noisy if more than this fraction of its pixels lie sharply above or below all four neighbours. That
# fraction is 0.3 in white noise, 0.02 in the sparsest photon counts, and next to 0 in a mask, however soft its edges.
MAX_SHARP_EXTREMA_FRACTION = 0.01
# The fall ratio of a peak is the drop in value two pixels away, over the drop one pixel away. It is 4 for a smooth
# (parabolic) peak, and 1 for a peak of noise. A peak counts as sharp if its ratio is below the midpoint of the two.
MAX_SHARP_FALL_RATIO = 2.5

# A few small windows (squares read at random places) are enough to tell, and are quick to read.
WINDOW_SIDE = 256  # pixels
WINDOW_COUNT = 8


def with_true_alpha(stack: Stack) -> Stack:
    """Return the stack with its S axis relabelled as C if the supposed alpha is noisy, so that it is restored too."""
    if "C" in stack.axes:  # S cannot become a second axis C, so the supposed alpha stays alpha
        return stack
    for alpha in list_alpha_channels(stack):
        parts = islice(shuffle_parts(alpha, WINDOW_SIDE), WINDOW_COUNT)
        # `read` gives float64 of (component, y, x), so differences of unsigned pixels cannot wrap around.
        windows = [alpha.read(index, box)[0] for (index,), box in parts]
        if np.mean([_measure_sharp_extrema(window) for window in windows]) > MAX_SHARP_EXTREMA_FRACTION:
            return replace(stack, axes=stack.axes.replace("S", "C"), guessed=True)
    return stack


def _measure_sharp_extrema(image: Array) -> float:
    """Return the fraction of the pixels that are sharp local maxima or minima."""
    near = _subtract_neighbours(image, distance=1)
    far = _subtract_neighbours(image, distance=2)
    is_extremum = (near > 0).all(0) | (near < 0).all(0)
    is_sharp = np.abs(far.sum(0)) < MAX_SHARP_FALL_RATIO * np.abs(near.sum(0))
    return float(np.sum(is_extremum & is_sharp) / image.size)


def _subtract_neighbours(image: Array, distance: int) -> Array:
    """Return each pixel less its four neighbours at a distance of 1 or 2, as (4, y, x) without a border of 2."""
    interior = np.s_[2:-2, 2:-2]
    neighbours = [np.roll(image, step, axis)[interior] for axis in (0, 1) for step in (-distance, distance)]
    return image[interior] - np.stack(neighbours)
