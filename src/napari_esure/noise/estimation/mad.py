"""The wavelet MAD estimate of sigma (Donoho and Johnstone, Biometrika 1994)."""

from collections.abc import Sequence

import numpy as np
import pywt

from napari_esure.data.array_types import Array

NORMAL_MAD = 0.6744897501960817  # the median of |x| for a standard normal x, which is its upper quartile


def sigma_mad(windows: Sequence[Array]) -> float:
    """Plane by plane, and without the coefficients that touch a NaN or a mirrored edge."""
    details = [pywt.dwt2(window, "db2")[1][2][1:-1, 1:-1].ravel() for window in windows]
    values = np.concatenate(details)
    values = np.abs(values[np.isfinite(values)])
    return float(np.median(values) / NORMAL_MAD) if values.size else 0.0
