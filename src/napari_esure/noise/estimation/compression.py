"""The mark that JPEG leaves, whatever format the pixels were saved in afterwards."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import FINE, SIDE, Bands

# Rounding to whole numbers leaves a coefficient that was zero with a σ of 0.29, and so nearly always under this.
NEAR_ZERO = 0.7
# Empirical choices: the side of the part that is looked at, the blocks that it must hold, and how many more of their
# fine coefficients must be zero on one grid than on most.
PART_SIDE, MIN_BLOCKS, MIN_EXCESS = 136, 30, 0.1


def is_jpeg(windows: Sequence[Array]) -> bool:
    """JPEG sets fine DCT coefficients to zero, in blocks on a grid that cropping may have moved."""
    window = max(windows, key=lambda each: np.isfinite(each).sum())
    part = window[tuple(slice(start := max(side - PART_SIDE, 0) // 2, start + PART_SIDE) for side in window.shape)]
    rows, columns = (side // SIDE - 1 for side in part.shape)
    if min(rows, columns) < 1 or np.nanmax(np.abs(part - part.round()), initial=0) > 0:
        return False
    part = part[: (rows + 1) * SIDE - 1, : (columns + 1) * SIDE - 1]
    everywhere = sliding_window_view(part, (SIDE, SIDE))
    coefficients = everywhere.reshape(-1, SIDE**2) @ blocks.DCT_OF_BLOCKS[:, Bands.for_noise().ranking[:FINE]]
    by_grid = rows, SIDE, columns, SIDE
    counts = np.isfinite(coefficients[:, 0]).reshape(by_grid).sum((0, 2))
    if counts.min() < MIN_BLOCKS:
        return False
    zeros = np.count_nonzero(np.abs(coefficients) < NEAR_ZERO, axis=1).reshape(by_grid).sum((0, 2))
    fractions = zeros / (FINE * counts)
    return bool(fractions.max() - np.quantile(fractions, 0.7) > MIN_EXCESS)
