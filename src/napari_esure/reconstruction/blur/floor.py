"""The value of no light, below which a deconvolution does not go."""

import math

import numpy as np

from napari_esure.noise.model import NoiseModel

# In photons. The variance's line reaches zero below the offset, by the read noise's share. Only a region that is almost
# dark shows that, and its faint light passes for read noise too. So no more is believed than an sCMOS camera has.
ALMOST_DARK, MOST_READ_NOISE = 8, 1.5
ERRORS = 2  # standard errors that are taken off, since too low an offset does little harm


def measured_offset(noise: NoiseModel, darkest: float, is_light: bool) -> float:
    """`darkest` is that of the denoised data."""
    if noise.gain and noise.intercept == 0:  # counted
        return 0.0
    offset = -math.inf
    if noise.gain:
        zero = -noise.intercept / noise.gain
        read_noise = min(noise.read_noise / noise.gain, MOST_READ_NOISE) * (darkest < zero + ALMOST_DARK * noise.gain)
        offset = min(zero + read_noise**2 * noise.gain - ERRORS * _error_of_zero(noise), darkest)
    return max(offset, 0.0) if is_light and darkest >= 0 else offset


def _error_of_zero(noise: NoiseModel) -> float:
    """From the scatter of the measured variances about their line, each in proportion to its size."""
    if len(noise.points) < 4:
        return noise.sigma**2 / noise.gain
    brightness, variances = np.transpose(noise.points)
    expected = np.square(noise.spread(brightness))
    design = np.stack([np.ones(len(expected)), brightness + noise.intercept / noise.gain], 1) / expected[:, None]
    scatter = np.sum(np.square((variances - noise.variance(brightness)) / expected)) / (len(expected) - 2)
    return math.sqrt(scatter) * float(np.linalg.norm(np.linalg.pinv(design)[0])) / noise.gain
