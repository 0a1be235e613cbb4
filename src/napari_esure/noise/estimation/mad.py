"""The wavelet MAD (median absolute deviation) estimate of the standard deviation of white Gaussian noise.

The finest diagonal wavelet coefficients of an image hold mostly noise, and their median ignores the few at edges.
"""

from collections.abc import Sequence

import numpy as np
import pywt

from napari_esure.data.array_types import Array

NORMAL_MAD = 0.6744897501960817  # the median of |x| for a standard normal x, which is its upper quartile


def sigma_mad(windows: Sequence[Array]) -> float:
    """Estimate the noise's standard deviation as ``median(|d|) / NORMAL_MAD``, over the diagonal coefficients d.

    Parameters
    ----------
    windows
        2-D images, with NaN at invalid pixels. Coefficients that touch a NaN or a mirrored edge are left out.

    Returns
    -------
    float
        The standard deviation in the images' units, or 0 if no coefficient is left.

    References
    ----------
    Donoho and Johnstone, Biometrika 1994.
    """
    details = []
    for window in windows:
        _, (_, _, diagonal) = pywt.dwt2(window, "db2")
        details.append(diagonal[1:-1, 1:-1].ravel())
    values = np.concatenate(details)
    values = np.abs(values[np.isfinite(values)])
    return float(np.median(values) / NORMAL_MAD) if values.size else 0.0
