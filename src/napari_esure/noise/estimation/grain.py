"""Whether a correlated grain in a single image may be the specimen, and not noise.

A grain that fills the frame evenly looks just like correlated noise, to the estimator too. Packed particles and laser
speckle are such grains, and taking one for noise would erase it.
"""

from collections.abc import Sequence

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import correlation_at, variance_of_box_mean
from napari_esure.noise.estimation import blocks
from napari_esure.noise.model import NoiseModel

MIN_GRAIN_CORRELATION = 0.3  # along both axes; an amplifier's lag or a ramp filter acts along one
OPTICAL_CORRELATION = 0.78  # what a Gaussian blur of one pixel gives; a detector's filters are shorter
MAX_GRAIN_SKEWNESS = 0.7  # as of two photons a pixel; a sparser grain is separate spots, like single molecules
SCENE_SIDE = 16  # pixels, of the blocks whose means show a scene through the noise
MIN_SCENE_RATIO = 2  # of the variance of those means over what the grain alone would give them


def is_as_smooth_as_optics(model: NoiseModel) -> bool:
    """Return whether the correlation is that of a blur by a pixel or more, along both axes."""
    lags = model.autocorrelation
    first = np.array([correlation_at(lags, 1, 0), correlation_at(lags, 0, 1)])
    second = np.array([correlation_at(lags, 2, 0), correlation_at(lags, 0, 2)])
    # A Gaussian blur gives r ** lag ** 2. White noise on top scales both lags alike, so their ratio is r ** 3.
    return bool(first.min() > MIN_GRAIN_CORRELATION and np.cbrt(second / first).min() > OPTICAL_CORRELATION)


def may_be_specimen(model: NoiseModel, windows: Sequence[Array]) -> bool:
    """Return whether the grain is as smooth as optics make things, is separate spots, or is all there is."""
    if min(model.correlation.values()) < MIN_GRAIN_CORRELATION:
        return False
    if is_as_smooth_as_optics(model):
        return True
    if model.skewness(np.array([model.level]))[0] > MAX_GRAIN_SKEWNESS:
        return True
    means = blocks.cut([windows], SCENE_SIDE)[0].mean(axis=(1, 2))
    stripe_fraction = (model.row_sigma**2 + model.column_sigma**2) / model.sigma**2
    fraction_left = variance_of_box_mean(model.autocorrelation, SCENE_SIDE) + stripe_fraction / SCENE_SIDE
    return bool(means.size and means.var() < MIN_SCENE_RATIO * model.sigma**2 * fraction_left)
