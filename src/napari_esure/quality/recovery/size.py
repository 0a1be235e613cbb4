"""Measure the size of an image's finest detail, as the standard deviation of the Gaussian spot that is as sharp.

The image is filtered at two scales, each time by a Gaussian and then n times by the Laplacian, which leaves only its
fine detail. For spots of standard deviation σ under a Gaussian of standard deviation s, the energy of that detail is in
proportion to ``1 / (σ² + s²) ** (2 n + 1)``. So the ratio of the two energies gives σ, whatever the spots' number and
brightness.
"""

import math
from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array

# The standard deviations of the two filters, in pixels. They lie around the size of a well-sampled spot.
FINE_SCALE = 0.8
COARSE_SCALE = 1.5
LAPLACIANS = 2  # the n of the formula; with only one, large bright shapes outweigh the finest detail
ENERGY_EXPONENT = 2 * LAPLACIANS + 1

# The range of a spot's standard deviation, in pixels.
MIN_SPOT_SIGMA = 0.7  # a narrower spot is undersampled, and hard to tell from a hot pixel
MAX_SPOT_SIGMA = 2.5  # an image that shows nothing finer may still hide faint puncta of this size
# The same along Z, in planes.
MIN_AXIAL_SIGMA = 0.3  # which is a spot in one plane
MAX_AXIAL_SIGMA = 2.0  # a spot of the optics' own size is no longer than this, even in a finely sampled stack


def measure_spot_sigma(planes: Iterable[Array]) -> float:
    """Return the size of the finest detail in some restored planes of (component, y, x), in pixels."""
    fine_energy = 0.0
    coarse_energy = 0.0
    for plane in planes:
        fine = _extract_detail(plane, FINE_SCALE)
        coarse = _extract_detail(plane, COARSE_SCALE)
        is_valid = np.isfinite(coarse)
        fine_energy += np.sum(fine[is_valid] ** 2)
        coarse_energy += np.sum(coarse[is_valid] ** 2)
    if not fine_energy > coarse_energy > 0:
        return MAX_SPOT_SIGMA
    ratio = (fine_energy / coarse_energy) ** (1 / ENERGY_EXPONENT)  # which is (σ² + coarse²) / (σ² + fine²)
    variance = (COARSE_SCALE**2 - ratio * FINE_SCALE**2) / (ratio - 1)
    return math.sqrt(np.clip(variance, MIN_SPOT_SIGMA**2, MAX_SPOT_SIGMA**2))


def measure_axial_sigma(plane: Array, adjacent: Array) -> float:
    """Return how far the fine detail of a volume reaches along Z, in planes, from two adjacent restored planes.

    Gaussian spots of standard deviation σ correlate by ``exp(-1 / (4 σ²))`` between them.
    """
    details = np.stack([_extract_detail(each, COARSE_SCALE).ravel() for each in (plane, adjacent)])
    first, second = details[:, np.isfinite(details).all(axis=0)]
    covariance = first @ second
    variance = (first @ first + second @ second) / 2
    if covariance <= 0:
        return MIN_AXIAL_SIGMA
    decay = np.clip(math.log(variance / covariance), 1 / (2 * MAX_AXIAL_SIGMA) ** 2, 1 / (2 * MIN_AXIAL_SIGMA) ** 2)
    return 1 / (2 * math.sqrt(decay))


def _extract_detail(plane: Array, scale: float) -> Array:
    """Return the fine detail of a plane of (component, y, x). It is NaN near the edges, and near invalid pixels."""
    detail = ndimage.gaussian_filter(plane, scale, mode="constant", cval=np.nan, axes=(1, 2))
    for _ in range(LAPLACIANS):
        detail = np.stack([ndimage.laplace(component) for component in detail])
    return np.asarray(detail)
