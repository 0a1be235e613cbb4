"""The variance of the sum of a region's pixels, from the noise's variance at each pixel and its correlations.

That variance is the sum of the covariances of all pairs of the region's pixels. Two pixels i and j of a plane, with the
variances v and the correlation r(i − j), are taken to have the covariance r(i − j) (vᵢ + vⱼ) / 2. So the sum is

    Σᵢ vᵢ Σⱼ r(i − j),

in which the inner sum, a pixel's *weight*, depends only on the region's shape, and serves every frame of a movie.
Stripes add σ² n² for each row or column that has n of the pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from napari_esure.analysis.neighbours import MAX_NOISE_CORRELATION, MIN_PATTERN_STRIDE, compare_at_strides
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.context import Neighbourhood
from napari_esure.noise.autocorrelation import Lags


def sum_correlations(sheet: Array, lags: Lags) -> Array:
    """Return each labelled pixel's weight: the sum of its correlations with its region's pixels, itself included."""
    table = np.array(lags, np.float32)
    radius = len(table) // 2
    height, width = sheet.shape
    # With zeros after each row, a lag is one step in the flattened sheet, and never leads into another row's pixels.
    padded = np.pad(sheet, ((0, 0), (0, radius)))
    flat = padded.ravel()
    weights = np.ones(flat.shape, np.float32)
    for (row, column), correlation in np.ndenumerate(table):
        step = (row - radius) * padded.shape[1] + column - radius
        if step > 0 and correlation != 0 and abs(column - radius) < width:  # the opposite lag has the same pairs
            shared = (flat[step:] == flat[:-step]) * correlation
            weights[step:] += shared
            weights[:-step] += shared
    return weights.reshape(height, -1)[:, :width]


class LineCounts(NamedTuple):
    """How many pixels some regions have in each line, which is a row or a column.

    Each array has an entry for every region and line that meet.
    """

    labels: Array
    lines: Array
    counts: Array

    @classmethod
    def from_pixels(cls, labels: Array, members: Array, lines: Array) -> "LineCounts":
        """Count some pixels, given for each its line and the position of its label in `labels`."""
        table = _tabulate(members, lines, np.ones(len(lines)), len(labels)).tocoo()
        return cls(labels[table.row], table.col, table.data)


def count_pairs_in_lines(parts: Sequence[LineCounts], labels: Array) -> Array:
    """Return for each of the sorted `labels` how many ordered pairs of its pixels share a line, over several tiles."""
    part_labels, lines, counts = map(np.concatenate, zip(*parts, strict=True))
    table = _tabulate(np.searchsorted(labels, part_labels), lines, counts, len(labels))
    return np.asarray(table.power(2).sum(axis=1))


def _tabulate(members: Array, lines: Array, counts: Array, region_count: int) -> sparse.csr_array:
    """Add the counts up in a table of (region, line)."""
    shape = (region_count, lines.max(initial=0) + 1)
    return sparse.csr_array((counts, (members, lines)), shape)


def measure_plane_correlations(channel: Channel, axis: int) -> list[float]:
    """Measure the correlation of the noise between planes that are 1, 2, ... apart along an axis of the grid.

    The list ends where the noise is independent, so it is empty for most stacks. An interpolated stack has entries.
    """
    comparisons = compare_at_strides(channel, Neighbourhood(axis))
    if not comparisons:
        return []
    longest = max(comparisons)
    measured = [comparison.noise_correlation for comparison in comparisons.values()]
    # What even distant planes share is the specimen's fine detail, or a fixed pattern.
    still = max(measured[-1], 0) if longest >= MIN_PATTERN_STRIDE else 0
    correlations = []
    for value in np.interp(range(1, longest + 1), list(comparisons), measured):
        if value - still <= MAX_NOISE_CORRELATION * (1 - still):
            break
        correlations.append(float((value - still) / (1 - still)))
    return correlations
