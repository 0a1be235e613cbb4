"""Sums over the pixels of regions. Those of tiles add up to a plane's, and those of planes to a volume's."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array


class Sums(NamedTuple):
    """The sums over each region's valid pixels, as arrays with an entry for each label.

    Attributes
    ----------
    labels
        The labels, in rising order.
    pixels, invalid, saturated
        How many pixels are valid, how many are not, and how many of the valid ones are saturated.
    raw, restored
        The sums of the pixels as they were recorded, and of the result.
    faults
        The part of `raw` that is due to the detector's faults.
    expected
        What `raw` less `faults` would be on average, if the result were the truth.
    variance, expected_variance
        The variance of `raw`, for the brightness that was recorded and for that which is expected.
    """

    labels: Array
    pixels: Array
    invalid: Array
    saturated: Array
    raw: Array
    restored: Array
    faults: Array
    expected: Array
    variance: Array
    expected_variance: Array

    def add_variance(self, variance: Array) -> "Sums":
        """Return the sums with more of both variances."""
        return self._replace(variance=self.variance + variance, expected_variance=self.expected_variance + variance)


def add_sums(parts: Sequence[Sums]) -> Sums:
    """Add up the sums of one or more parts of a stack, which need not have the same regions."""
    if len(parts) == 1:
        return parts[0]
    all_labels, *quantities = map(np.concatenate, zip(*parts, strict=True))
    labels, members = np.unique(all_labels, return_inverse=True)
    return Sums(labels, *(np.bincount(members, values) for values in quantities))


class VolumeSums:
    """The sums over successive planes, whose noise has these `correlations` at distances of 1, 2, ... planes.

    Attributes
    ----------
    total : Sums or None
        The sums so far, or None if no plane has had a region.
    """

    def __init__(self, correlations: Sequence[float]) -> None:
        self.total: Sums | None = None
        self._correlations = correlations
        self._recent: deque[Sums | None] = deque(maxlen=len(correlations))  # the nearest plane first

    def add_plane(self, plane: Sums | None) -> None:
        """Add the sums of the next plane, or None if it has no region."""
        if plane is not None:
            with_covariance = plane.add_variance(2 * self._find_covariance(plane))
            self.total = with_covariance if self.total is None else add_sums([self.total, with_covariance])
        self._recent.appendleft(plane)

    def _find_covariance(self, plane: Sums) -> Array:
        """Return the covariance of each region's sum in a plane with its sums in the planes before.

        The smaller of two sections through a region is taken to lie over the larger, as it does in a cell or a nucleus.
        """
        covariance = np.zeros(len(plane.labels))
        for correlation, earlier in zip(self._correlations, self._recent, strict=False):
            if earlier is not None:
                _, here, there = np.intersect1d(plane.labels, earlier.labels, assume_unique=True, return_indices=True)
                covariance[here] += correlation * np.minimum(plane.variance[here], earlier.variance[there])
        return covariance
