"""Measure the noise of MRI k-space and its covariance between the receive coils, and whiten it.

No separate noise scan is needed: the noise is measured on the high frequencies of the data themselves.
"""

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.reconstruction.kspace.fourier import to_coil_images

# The values are empirical. Measuring on more of the data gives less scatter, but takes in more signal.
#
# The noise is measured on the outer samples, whose distance from the centre is above this quantile.
OUTER_QUANTILE = 0.6
TAPER_FRACTION = 0.25  # of that distance, over which the outer samples fade in
QUIET_FRACTION = 0.15  # of the image's pixels; the noise is measured on those with the least detail
DETAIL_BOX_SIDE = 9  # pixels, over which the detail is averaged to find the quiet ones
# The covariance is shrunk towards its diagonal, as if this many more samples for each coil had shown no correlation.
SHRINKAGE_SAMPLES = 2

MIN_VARIANCE_FRACTION = 1e-6  # of the largest eigenvalue; a combination of coils with less has no noise of its own


def estimate_noise_covariance(kspace: Array, mask: Array) -> Array:
    """Estimate the covariance of the noise between the coils.

    At a high SNR even the outermost samples hold signal. But in the image that signal lies at sharp edges, whereas the
    noise is everywhere. So the image of the outer samples is measured where it is quiet. The quiet pixels are found
    from the inner samples, whose noise is independent, so the choice does not favour pixels whose noise happens to be
    weak.

    Parameters
    ----------
    kspace : ndarray
        Centred k-space, as (coil, ...).
    mask : ndarray of bool
        Where it was sampled. It has no axis of coils.

    Returns
    -------
    ndarray
        (coil, coil), with the variance of the real or the imaginary part on its diagonal. It is 0 if there are no
        outer samples.
    """
    coil_count = len(kspace)
    coordinates = [np.linspace(-1, 1, side) for side in mask.shape]
    radius = np.linalg.norm(np.meshgrid(*coordinates, indexing="ij"), axis=0)
    boundary = np.quantile(radius[mask], OUTER_QUANTILE)
    # Both filters fade towards the boundary, since a sharp one would spread the signal over the image.
    outer_filter = (radius - boundary).clip(0, boundary * TAPER_FRACTION) * mask
    # The factor radius² makes this a band-pass filter, whose image shows edges and not brightness.
    inner_filter = radius**2 * (boundary - radius).clip(0) * mask
    if not outer_filter.any():
        return np.zeros((coil_count, coil_count))

    detail = np.square(np.abs(to_coil_images(kspace * inner_filter))).sum(axis=0)
    detail = ndimage.uniform_filter(detail, DETAIL_BOX_SIDE, mode="wrap")
    is_quiet = detail <= np.quantile(detail, QUIET_FRACTION)
    noise = to_coil_images(kspace * outer_filter)[:, is_quiet]
    # A complex value has twice the variance of its real part.
    covariance = noise @ noise.conj().T / (2 * noise.shape[1] * np.mean(outer_filter**2))

    prior_count = SHRINKAGE_SAMPLES * coil_count
    shrinkage = prior_count / (prior_count + QUIET_FRACTION * np.count_nonzero(outer_filter))
    return (1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal())


def whitening_matrix(covariance: Array) -> Array:
    """Return the matrix that mixes the coils into virtual ones, whose noise is independent and has a σ of 1.

    A coil that is silent, or a copy of others, gives no virtual coil, so there may be fewer rows than columns.
    """
    variances, directions = np.linalg.eigh(covariance)
    has_noise = variances > MIN_VARIANCE_FRACTION * variances.max()
    return (directions[:, has_noise] / np.sqrt(variances[has_noise])).conj().T
