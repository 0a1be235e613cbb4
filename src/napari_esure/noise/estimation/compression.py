"""Detecting that an image was compressed as JPEG, whatever format its pixels were saved in afterwards.

JPEG cuts the image into blocks of 8 × 8 pixels, and sets many of their fine cosine (DCT) coefficients to zero. Cropping
may have moved the blocks, so all 64 alignments are tried. In a JPEG image, one has clearly more zeros than the others.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import DCT_BLOCK_SIDE, FINE_BAND_SIZE, Bands

# A coefficient under this many grey levels counts as zero. Rounding the pixels to whole numbers gives a coefficient
# that JPEG had set to zero a standard deviation of 0.29, and this is 2.4 times that.
NEAR_ZERO = 0.7

# The following are empirical.
CROP_SIDE = 136  # pixels; only a central square of this side is examined, which bounds the time
MIN_BLOCKS_PER_ALIGNMENT = 30  # fewer give too unsteady a fraction of zeros
ORDINARY_QUANTILE = 0.7  # this quantile of the fractions of zeros stands for an alignment that is not JPEG's
MIN_EXCESS_ZEROS = 0.1  # the highest fraction of zeros must exceed that ordinary one by this much


def is_jpeg(windows: Sequence[Array]) -> bool:
    """Return whether some 2-D parts of an image show JPEG's blocks. The part with the most valid pixels is examined."""
    crop = _crop_centre(max(windows, key=lambda window: np.isfinite(window).sum()))
    rows = crop.shape[0] // DCT_BLOCK_SIDE - 1  # the blocks that fit in every alignment
    columns = crop.shape[1] // DCT_BLOCK_SIDE - 1
    if min(rows, columns) < 1:
        return False
    has_fractional_values = np.nanmax(np.abs(crop - crop.round()), initial=0) > 0
    if has_fractional_values:  # a JPEG image decodes to whole numbers
        return False

    crop = crop[: (rows + 1) * DCT_BLOCK_SIDE - 1, : (columns + 1) * DCT_BLOCK_SIDE - 1]
    every_block = sliding_window_view(crop, (DCT_BLOCK_SIDE, DCT_BLOCK_SIDE)).reshape(-1, DCT_BLOCK_SIDE**2)
    fine_band = Bands.for_noise().ranking[:FINE_BAND_SIZE]
    coefficients = every_block @ blocks.DCT_OF_BLOCKS[:, fine_band]

    def sum_by_alignment(values: Array) -> Array:
        return values.reshape(rows, DCT_BLOCK_SIDE, columns, DCT_BLOCK_SIDE).sum((0, 2))

    valid_blocks = sum_by_alignment(np.isfinite(coefficients[:, 0]))
    if valid_blocks.min() < MIN_BLOCKS_PER_ALIGNMENT:
        return False
    zeros = sum_by_alignment(np.count_nonzero(np.abs(coefficients) < NEAR_ZERO, axis=1))
    fractions = zeros / (FINE_BAND_SIZE * valid_blocks)
    return bool(fractions.max() - np.quantile(fractions, ORDINARY_QUANTILE) > MIN_EXCESS_ZEROS)


def _crop_centre(image: Array) -> Array:
    top = max(image.shape[0] - CROP_SIDE, 0) // 2
    left = max(image.shape[1] - CROP_SIDE, 0) // 2
    return image[top : top + CROP_SIDE, left : left + CROP_SIDE]
