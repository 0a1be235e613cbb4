"""The value of no light, below which a deconvolution does not go."""

import math
from dataclasses import replace

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.reconstruction.problem import Problem

# In photons. The variance's line reaches zero below the offset, by the read noise's share. Only a region that is almost
# dark shows that, and its faint light passes for read noise too. So no more is believed than an sCMOS camera has.
ALMOST_DARK, MAX_READ_NOISE = 8, 1.5
ERRORS = 2  # standard errors that are taken off, since too low an offset does little harm
# Empirical choices. So much of the denoised data may lie below the darkest level. If the second share of a tile is
# within one σ of its darkest pixel, that is an empty background.
DARKEST_SHARE, BACKGROUND_SHARE = 0.001, 0.4


def darkest_of(denoised: Array, noise: NoiseModel) -> float:
    return min([float(np.quantile(denoised, DARKEST_SHARE)), *(brightness for brightness, _ in noise.points)])


def is_pure_poisson(noise: NoiseModel) -> bool:
    """Return whether the variance is in proportion to the values, which shows that no light has the value 0."""
    return isinstance(noise, PoissonGaussian) and noise.intercept == 0


def measured_offset(noise: NoiseModel, denoised: Array, is_light: bool) -> float:
    darkest, offset = darkest_of(denoised, noise), -math.inf
    if isinstance(noise, PoissonGaussian) and noise.gain:
        if is_pure_poisson(noise):
            return 0.0
        zero = -noise.intercept / noise.gain
        read_noise = min(noise.read_noise / noise.gain, MAX_READ_NOISE) * (darkest < zero + ALMOST_DARK * noise.gain)
        offset = min(zero + read_noise**2 * noise.gain - ERRORS * _error_of_zero(noise), darkest)
    return max(offset, 0.0) if is_light and darkest >= 0 else offset


def above_background(problem: Problem) -> Problem:
    """Whether an empty background is the camera's or a glow, nothing is darker, and a lower floor would leave rings."""
    if problem.floor == -math.inf or not problem.known.any():
        return problem
    values = problem.target[problem.known > 0]
    darkest = float(values.min())
    is_empty = (values < darkest + max(1 + problem.gain * darkest, 0) ** 0.5).sum() > BACKGROUND_SHARE * len(values)
    return replace(problem, floor=max(problem.floor, darkest)) if is_empty else problem


def _error_of_zero(noise: PoissonGaussian) -> float:
    """From the scatter of the measured variances about their line, each in proportion to its size."""
    if len(noise.points) < 4:
        return noise.sigma**2 / noise.gain
    brightness, variances = np.transpose(noise.points)
    expected = np.square(noise.std(brightness))
    design = np.stack([np.ones(len(expected)), brightness + noise.intercept / noise.gain], 1) / expected[:, None]
    scatter = np.sum(np.square((variances - noise.variance(brightness)) / expected)) / (len(expected) - 2)
    return math.sqrt(scatter) * float(np.linalg.norm(np.linalg.pinv(design)[0])) / noise.gain
