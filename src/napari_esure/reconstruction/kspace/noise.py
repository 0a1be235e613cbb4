"""The noise of k-space, and how the coils share it."""

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.reconstruction.kspace.fourier import coil_images

# Empirical choices. The outer samples begin at this quantile of the radius. They are measured in this share of the
# image, chosen over boxes of this side. The covariance is pulled towards its diagonal as if by so many samples a coil.
OUTER_QUANTILE, QUIET_SHARE, QUIET_SIDE, PRIOR_SAMPLES = 0.6, 0.15, 9, 2


def noise_covariance(kspace: Array, mask: Array) -> Array:
    """Between the coils, for one component.

    Even the outermost samples hold signal, at a high SNR. But that lies at the image's edges, and the noise everywhere.
    So it is measured where the image is quiet. The inner samples say where, so that the choice favours no weak noise.
    """
    radius = np.linalg.norm(np.meshgrid(*(np.linspace(-1, 1, side) for side in mask.shape), indexing="ij"), axis=0)
    edge = np.quantile(radius[mask], OUTER_QUANTILE)
    # Both fade towards the edge between them, as a sharp one would spread the signal over the image.
    outer, inner = (radius - edge).clip(0, edge / 4) * mask, radius**2 * (edge - radius).clip(0) * mask
    if not outer.any():
        return np.zeros((len(kspace),) * 2)
    detail = ndimage.uniform_filter(np.square(np.abs(coil_images(kspace * inner))).sum(0), QUIET_SIDE, mode="wrap")
    quiet = coil_images(kspace * outer)[:, detail <= np.quantile(detail, QUIET_SHARE)]
    covariance = quiet @ quiet.conj().T / (2 * quiet.shape[1] * np.mean(outer**2))
    doubt = PRIOR_SAMPLES * len(kspace) / (PRIOR_SAMPLES * len(kspace) + QUIET_SHARE * np.count_nonzero(outer))
    return (1 - doubt) * covariance + doubt * np.diag(covariance.diagonal())


def whitening(covariance: Array) -> Array:
    """A coil that is silent, or a copy of others, gets no weight."""
    variances, directions = np.linalg.eigh(covariance)
    is_own = variances > 1e-6 * variances.max()
    return (directions[:, is_own] / np.sqrt(variances[is_own])).conj().T
