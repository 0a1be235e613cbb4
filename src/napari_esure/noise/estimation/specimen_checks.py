"""A check that needs no trained estimator: noise is everywhere, so it must show in the gaps of a specimen too.

A dense, sharp specimen such as a lattice leaves no flat block to measure, and can pass for strong noise. The small
gaps between its parts then have far less variance than the model says.

Whether a correlated grain in a single image may be the specimen, and not noise.

A grain that fills the frame evenly looks just like correlated noise, to the estimator too. Packed particles and laser
speckle are such grains, and taking one for noise would erase it.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import correlation_at, variance_of_box_mean
from napari_esure.noise.estimation import blocks
from napari_esure.noise.model import NoiseModel

logger = logging.getLogger(__name__)

SIDE = 4  # pixels of a patch; a plane is fitted to it, which leaves 13 degrees of freedom
MIN_PATCHES = 200  # for a steady quantile
QUANTILE = 0.1  # the quietest tenth of the patches stands for the gaps
WHITE_AT_QUANTILE = 0.54  # that quantile of χ² with 13 degrees of freedom, over its mean
MIN_AT_QUANTILE = 0.12  # of the model's variance; even strongly correlated noise gives 0.3
MAX_SKEWNESS = 1.0  # one photon a pixel; sparser photons leave gaps of their own


MIN_GRAIN_CORRELATION = 0.3  # along both axes; an amplifier's lag or a ramp filter acts along one
OPTICAL_CORRELATION = 0.78  # what a Gaussian blur of one pixel gives; a detector's filters are shorter
MAX_GRAIN_SKEWNESS = 0.7  # as of two photons a pixel; a sparser grain is separate spots, like single molecules
SCENE_SIDE = 16  # pixels, of the blocks whose means show a scene through the noise
MIN_SCENE_RATIO = 2  # of the variance of those means over what the grain alone would give them


class Gaps(NamedTuple):
    """What the quietest patches show."""

    sigma: float  # of white noise that would give them their variance
    contradict_model: bool


def measure_gaps(
    model: NoiseModel, windows: Sequence[Array], details: Sequence[Array], allow_sparse_photons: bool
) -> Gaps | None:
    """Hold the quietest patches against a model. Return None if there are too few to tell."""
    values, patches = blocks.cut_overlapping([windows, details], SIDE)
    if len(values) < MIN_PATCHES:
        return None
    projection = _without_plane()
    degrees = np.trace(projection)
    variances = np.square(patches.reshape(-1, SIDE**2) @ projection).sum(axis=1) / degrees
    brightness = values.mean(axis=(1, 2))
    expected = model.variance(brightness) * np.trace(projection @ _correlation_matrix(model)) / degrees

    is_clipped = ((values == values.min()) | (values == values.max())).any(axis=(1, 2))
    is_varied = (patches != patches[:, :1, :1]).any(axis=(1, 2))
    is_usable = ~is_clipped & is_varied & (expected > 0)
    if allow_sparse_photons and model.traits.suits_trained_estimator:
        is_usable &= model.skewness(brightness) < MAX_SKEWNESS
    if is_usable.sum() < MIN_PATCHES:
        return None
    ratio = np.quantile(variances[is_usable] / expected[is_usable], QUANTILE)
    logger.debug("The quietest patches have %.0f%% of the model's variance.", 100 * ratio)
    sigma = np.sqrt(np.quantile(variances[is_usable], QUANTILE) / WHITE_AT_QUANTILE)
    return Gaps(float(sigma), bool(ratio < MIN_AT_QUANTILE))


def _without_plane() -> Array:
    """Return the matrix that takes the mean and the slopes off a flattened patch."""
    plane = np.column_stack([np.ones(SIDE**2), *np.indices((SIDE, SIDE)).reshape(2, -1)])
    return np.eye(SIDE**2) - plane @ np.linalg.pinv(plane)


def _correlation_matrix(model: NoiseModel) -> Array:
    places = list(np.ndindex(SIDE, SIDE))
    lags = model.autocorrelation
    return np.array([[correlation_at(lags, abs(y - v), abs(x - u)) for v, u in places] for y, x in places])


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
    means = blocks.cut_overlapping([windows], SCENE_SIDE)[0].mean(axis=(1, 2))
    stripe_fraction = (model.row_sigma**2 + model.column_sigma**2) / model.sigma**2
    fraction_left = variance_of_box_mean(model.autocorrelation, SCENE_SIDE) + stripe_fraction / SCENE_SIDE
    return bool(means.size and means.var() < MIN_SCENE_RATIO * model.sigma**2 * fraction_left)
