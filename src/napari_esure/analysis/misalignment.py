"""Detect a shift between two exposures that registration has left, and that would blur a target made of both.

For a small shift s, the difference of the exposures is about s times the scene's gradient. So s is found by regressing
the difference on the gradient. A rotation or a change of scale shows as a shift that grows across the window.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from napari_esure.analysis.sharing import MIN_COMPARED_BLOCKS
from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks

# All the values are empirical.
#
# The largest shift that is tolerated, in pixels, if it is the same all over the window.
MAX_UNIFORM_SHIFT = 0.4
# The largest that is tolerated at a window's edges, in pixels, if it grows from the middle as after a rotation.
MAX_EDGE_SHIFT = 1.0
# A shift must stand out by this many standard errors. The limit is high because the blocks overlap, which makes the
# standard error come out too small.
MIN_SHIFT_Z_SCORE = 10
SMOOTHING_SIGMA = 2  # pixels, of the Gaussian that lowers the noise of the gradients and the difference
SHIFT_BLOCK_SIDE = 24  # pixels; the scatter between blocks of this side gives the standard error
MAX_SHIFT_BLOCKS = 600  # about this many blocks are used at most, for speed


def measure_misalignment(first: Sequence[Array], second: Sequence[Array]) -> float:
    """Return the shift in pixels between matching (y, x) windows, if it is both large and significant; or else 0."""
    terms_by_window = [_compute_terms(a, b) for a, b in zip(first, second, strict=True)]
    windows_by_term = list(zip(*terms_by_window, strict=True))
    means = blocks.cut_overlapping(windows_by_term, SHIFT_BLOCK_SIDE, MAX_SHIFT_BLOCKS).mean((2, 3))
    block_count = means.shape[1]
    if block_count < MIN_COMPARED_BLOCKS:
        return 0.0
    gradient_times_difference = means[:2]
    squared_gradient = means[2:4]
    y, x = means[4:]
    # The shift is tried as constant, as growing along Y, and as growing along X.
    for profile, max_shift in ((1, MAX_UNIFORM_SHIFT), (y, MAX_EDGE_SHIFT), (x, MAX_EDGE_SHIFT)):
        products = gradient_times_difference * profile
        covariance = np.abs(products.mean(1))
        variance = (squared_gradient * profile**2).mean(1)
        is_significant = covariance > MIN_SHIFT_Z_SCORE * products.std(1) / np.sqrt(block_count)
        shift = covariance / (np.abs(variance) + 1e-300)
        if (is_significant & (shift > max_shift)).any():
            return float(np.hypot(*shift))
    return 0.0


def _compute_terms(a: Array, b: Array) -> list[Array]:
    """Return six images: gradient × difference, squared gradient, and position from -1 to 1, each along Y and X."""
    gradient_a = _compute_gradient(a)
    gradient_b = _compute_gradient(b)
    difference = ndimage.gaussian_filter(a - b, SMOOTHING_SIGMA)
    gradient_times_difference = (gradient_a + gradient_b) / 2 * difference
    # The two exposures have independent noise, so this product lacks the bias that squaring one gradient would have.
    squared_gradient = gradient_a * gradient_b
    positions = np.meshgrid(np.linspace(-1, 1, a.shape[0]), np.linspace(-1, 1, a.shape[1]), indexing="ij")
    return [*gradient_times_difference, *squared_gradient, *positions]


def _compute_gradient(window: Array) -> Array:
    """Return the smoothed derivatives along Y and X, as (2, y, x)."""
    return np.stack([ndimage.gaussian_filter(window, SMOOTHING_SIGMA, order) for order in ((1, 0), (0, 1))])
