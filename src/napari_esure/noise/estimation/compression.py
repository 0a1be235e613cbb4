"""The mark that JPEG leaves, whatever format the pixels were saved in afterwards."""

from collections.abc import Sequence

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import FINE, SIDE, Bands

# Rounding to whole numbers leaves a coefficient that was zero with a σ of 0.29, and so nearly always under this.
NEAR_ZERO = 0.7
# Empirical choices: the side of the part that is looked at, the blocks that it must hold, and how many more of their
# fine coefficients must be zero on one grid than on most.
PART_SIDE, FEWEST_BLOCKS, LEAST_EXCESS = 136, 30, 0.1


def is_jpeg(windows: Sequence[Array]) -> bool:
    """JPEG sets fine DCT coefficients to zero, in blocks on a grid that cropping may have moved."""
    window = max(windows, key=lambda each: np.isfinite(each).sum())
    part = window[tuple(slice(start := max(side - PART_SIDE, 0) // 2, start + PART_SIDE) for side in window.shape)]
    rows, columns = (side // SIDE - 1 for side in part.shape)
    if min(rows, columns) < 1 or np.nanmax(np.abs(part - part.round()), initial=0) > 0:
        return False
    shares, fine = [], Bands.of().ranking[:FINE]
    for y, x in np.ndindex(SIDE, SIDE):
        cut = blocks.tiled(part[y : y + rows * SIDE, x : x + columns * SIDE])
        if len(cut := cut[np.isfinite(cut.sum((1, 2)))]) < FEWEST_BLOCKS:
            return False
        shares.append(np.mean(blocks.squared_dct(cut)[:, fine] < NEAR_ZERO**2))
    return bool(max(shares) - np.quantile(shares, 0.7) > LEAST_EXCESS)
