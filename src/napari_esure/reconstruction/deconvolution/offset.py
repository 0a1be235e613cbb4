"""Estimate the detector's offset, the value that it records without light. A deconvolved image stays above it.

Under Poisson-Gaussian noise the variance rises in a line with the brightness, and that line reaches zero a little below
the offset. An estimate that is too high cuts into real light, whereas one that is too low does little harm, so the
estimate errs downwards.
"""

import math
from dataclasses import replace

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.reconstruction.problem import Problem

# Read noise puts the line's zero below the offset. It can be measured only in a region that is almost dark, and even
# there faint light passes for read noise.
#
# A region counts as almost dark if it lies less than this many photons above the line's zero.
MAX_DARK_PHOTONS = 8
MAX_READ_NOISE = 1.5  # photons; no more is believed than an sCMOS camera has

OFFSET_MARGIN = 2  # standard errors that are taken off the estimate, so that it errs downwards
MIN_LINE_POINTS = 4  # measured variances; with fewer, their scatter about the line gives no standard error

# These two values are empirical.
DARKEST_QUANTILE = 0.001  # of the denoised data, taken as their darkest level so that a few outliers do not count
# A tile has an empty background if more than this fraction of it lies within one standard deviation of the noise from
# its darkest pixel.
MIN_BACKGROUND_FRACTION = 0.4


def find_darkest_level(denoised: Array, noise: NoiseModel) -> float:
    """Return the lowest brightness among some denoised values and those at which the noise was measured."""
    levels = [float(np.quantile(denoised, DARKEST_QUANTILE))]
    levels += [brightness for brightness, _ in noise.points]
    return min(levels)


def is_pure_poisson(noise: NoiseModel) -> bool:
    """Return whether the variance is in proportion to the values, which shows that the offset is 0."""
    return isinstance(noise, PoissonGaussian) and noise.intercept == 0


def estimate_offset(noise: NoiseModel, denoised: Array, *, is_light: bool) -> float:
    """Estimate the value that the detector records without light.

    With ``variance = gain * value + intercept``, it is ``(read noise² - intercept) / gain``, less a margin.

    Parameters
    ----------
    noise : NoiseModel
        The channel's noise.
    denoised : ndarray
        A sample of its denoised values.
    is_light : bool
        Whether the data are intensities. The offset is then at least 0, unless the data are negative themselves.

    Returns
    -------
    float
        The offset in the data's units, or minus infinity if nothing shows one.
    """
    darkest = find_darkest_level(denoised, noise)
    offset = -math.inf
    if isinstance(noise, PoissonGaussian) and noise.gain:
        if is_pure_poisson(noise):
            return 0.0
        line_zero = -noise.intercept / noise.gain
        read_noise_photons = 0.0
        if darkest < line_zero + MAX_DARK_PHOTONS * noise.gain:
            read_noise_photons = min(noise.read_noise / noise.gain, MAX_READ_NOISE)
        offset = line_zero + read_noise_photons**2 * noise.gain - OFFSET_MARGIN * _standard_error_of_zero(noise)
        offset = min(offset, darkest)
    if is_light and darkest >= 0:
        return max(offset, 0.0)
    return offset


def raise_bound_to_background(problem: Problem) -> Problem:
    """Return a tile's problem with its lower bound raised to its background, if the tile is largely empty.

    Whether that background is the camera's offset or a glow, nothing in the tile is darker. A bound below the
    background would let dark rings form around bright objects.
    """
    if problem.lower_bound == -math.inf or not problem.valid.any():
        return problem
    values = problem.target[problem.valid > 0]
    darkest = float(values.min())
    # In a problem's units, the variance of the noise is 1 + gain × brightness.
    sigma = max(1 + problem.gain * darkest, 0) ** 0.5
    background_count = (values < darkest + sigma).sum()
    if background_count > MIN_BACKGROUND_FRACTION * len(values):
        return replace(problem, lower_bound=max(problem.lower_bound, darkest))
    return problem


def _standard_error_of_zero(noise: PoissonGaussian) -> float:
    """Return the standard error of the brightness at which the variance's line is zero, by weighted least squares.

    The error of each measured variance is taken to be in proportion to its size.
    """
    if len(noise.points) < MIN_LINE_POINTS:
        return noise.sigma**2 / noise.gain  # the whole distance from the typical brightness to the zero
    brightness, variances = np.transpose(noise.points)
    expected = np.square(noise.std(brightness))
    above_zero = brightness + noise.intercept / noise.gain
    design = np.stack([np.ones(len(expected)), above_zero], axis=1) / expected[:, None]
    relative_residuals = (variances - noise.variance(brightness)) / expected
    # The line's two parameters take two degrees of freedom.
    residual_variance = np.sum(np.square(relative_residuals)) / (len(expected) - 2)
    intercept_weights, _ = np.linalg.pinv(design)
    return math.sqrt(residual_variance) * float(np.linalg.norm(intercept_weights)) / noise.gain
