"""The value of no light, below which a deconvolution does not go."""

import math

from napari_esure.noise.model import NoiseModel

# In photons. The variance's line reaches zero below the offset, by the read noise's share. Only a dark region shows
# that, and any faint light there passes for it. So no more is believed than an sCMOS camera usually has.
MOST_READ_NOISE = 1.5


def measured_offset(noise: NoiseModel, darkest: float, is_light: bool) -> float:
    """It errs low, which is the harmless side. `darkest` is that of the denoised data."""
    offset = -math.inf
    if noise.gain and noise.intercept == 0:  # counted
        return 0.0
    if noise.gain:
        offset = min((min(noise.read_noise, MOST_READ_NOISE * noise.gain) ** 2 - noise.intercept) / noise.gain, darkest)
    return max(offset, 0.0) if is_light and darkest >= 0 else offset
