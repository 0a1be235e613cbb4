"""Two checks that a fitted noise model has not taken the specimen for noise, which denoising would then erase.

Neither check uses the trained noise estimator, since the specimens in question fool that too.

- `measure_gaps` looks between the parts of the specimen. A dense, sharp specimen, such as a lattice, leaves no flat
  block to measure and can pass for strong noise. But noise is everywhere, so it must show in the small gaps as well.
- `may_be_specimen` looks at correlated noise. A grain (a fine texture) that fills the frame evenly, such as packed
  particles or laser speckle, looks just like correlated noise in a single image.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import correlation_at, variance_of_box_mean
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.lattice import cancel_lattice
from napari_esure.noise.model import NoiseModel

logger = logging.getLogger(__name__)

# The check of the gaps, in small patches from which the mean and the slopes are taken off.
PATCH_SIDE = 4  # pixels, which fits into narrow gaps and leaves 13 degrees of freedom
MIN_PATCHES = 200  # fewer give too unsteady a quantile
GAP_QUANTILE = 0.1  # this quantile of the patches' variances, that of the quietest tenth, stands for the gaps
WHITE_GAP_VARIANCE = 0.54  # that quantile for white noise of variance 1, from χ² with 13 degrees of freedom
# The model is contradicted if the gaps have less than this fraction of its variance. The limit leaves a wide margin,
# since even strongly correlated noise gives 0.3.
MIN_GAP_VARIANCE = 0.12
MAX_PATCH_SKEWNESS = 1.0  # the skewness at one photon a pixel; sparser photons leave gaps of their own

# The check of the grain. Its correlations are those of adjacent pixels.
# A specimen's grain has at least this correlation along both axes. An amplifier or a ramp filter acts along only one.
MIN_GRAIN_CORRELATION = 0.3
OPTICAL_CORRELATION = 0.78  # what a Gaussian blur of one pixel gives; a detector's filters are shorter
MAX_GRAIN_SKEWNESS = 0.7  # the skewness at two photons a pixel; a sparser grain is separate spots, like molecules
SCENE_BLOCK_SIDE = 16  # pixels; the means of such blocks show a scene through the grain
MIN_SCENE_VARIANCE_RATIO = 2  # there is a scene if those means have this many times the variance that the grain gives


class Gaps(NamedTuple):
    """What the quietest patches of an image show.

    Attributes
    ----------
    sigma
        The standard deviation of white noise that would give them their variance.
    contradict_model
        Whether they are too quiet for the noise model to be right.
    """

    sigma: float
    contradict_model: bool


def measure_gaps(
    model: NoiseModel, windows: Sequence[Array], details: Sequence[Array], allow_sparse_photons: bool
) -> Gaps | None:
    """Compare the variance of the quietest patches with a model's. Return None if there are too few to tell.

    Parameters
    ----------
    model
        The noise model to check.
    windows
        2-D images, with NaN at invalid pixels. They give the brightness.
    details
        The images in which the noise is measured: the windows themselves, or their differences from another exposure
        or from another part of a lattice.
    allow_sparse_photons
        Whether to leave out patches that are so dark that they may be quiet for want of photons.
    """
    values, patches = blocks.cut_overlapping([windows, details], PATCH_SIDE)
    if len(values) < MIN_PATCHES:
        return None
    projection = _detrending_matrix()
    degrees_of_freedom = np.trace(projection)
    variances = np.square(patches.reshape(-1, PATCH_SIDE**2) @ projection).sum(axis=1) / degrees_of_freedom
    brightness = values.mean(axis=(1, 2))
    # Correlated noise loses more of its variance with the mean and the slopes than white noise does.
    degrees_left = np.trace(projection @ _correlation_matrix(model))
    expected = model.variance(brightness) * degrees_left / degrees_of_freedom

    is_clipped = ((values == values.min()) | (values == values.max())).any(axis=(1, 2))
    is_varied = (patches != patches[:, :1, :1]).any(axis=(1, 2))
    is_usable = ~is_clipped & is_varied & (expected > 0)
    if allow_sparse_photons and model.traits.suits_trained_estimator:
        is_usable &= model.skewness(brightness) < MAX_PATCH_SKEWNESS
    if is_usable.sum() < MIN_PATCHES:
        return None
    ratio = np.quantile(variances[is_usable] / expected[is_usable], GAP_QUANTILE)
    logger.debug("The quietest patches have %.0f%% of the model's variance.", 100 * ratio)
    sigma = np.sqrt(np.quantile(variances[is_usable], GAP_QUANTILE) / WHITE_GAP_VARIANCE)
    return Gaps(sigma=float(sigma), contradict_model=bool(ratio < MIN_GAP_VARIANCE))


def measure_quietest_gaps(
    model: NoiseModel, windows: Sequence[Array], details: Sequence[Array], allow_sparse_photons: bool
) -> Gaps | None:
    """Do as `measure_gaps` does, with and without any lattice in the images, and return the quieter gaps.

    A lattice may be too dense to have gaps until it is cancelled.
    """
    gaps = measure_gaps(model, windows, details, allow_sparse_photons)
    without_lattice = cancel_lattice(details)
    if without_lattice is None:
        return gaps
    lattice_gaps = measure_gaps(model, windows, without_lattice, allow_sparse_photons)
    measured = [each for each in (gaps, lattice_gaps) if each is not None]
    return min(measured, key=lambda each: each.sigma, default=None)


def _detrending_matrix() -> Array:
    """Return the matrix that takes the mean and the slopes off a flattened patch."""
    y, x = np.indices((PATCH_SIDE, PATCH_SIDE))
    plane = np.column_stack([np.ones(PATCH_SIDE**2), y.ravel(), x.ravel()])
    return np.eye(PATCH_SIDE**2) - plane @ np.linalg.pinv(plane)


def _correlation_matrix(model: NoiseModel) -> Array:
    """Return the correlation of the noise between each two pixels of a flattened patch."""
    positions = list(np.ndindex(PATCH_SIDE, PATCH_SIDE))
    lags = model.autocorrelation
    return np.array([[correlation_at(lags, abs(y - v), abs(x - u)) for v, u in positions] for y, x in positions])


def _is_as_smooth_as_optics(model: NoiseModel) -> bool:
    """Return whether the correlation is that of a blur by a pixel or more, along both axes."""
    lags = model.autocorrelation
    lag_one = np.array([correlation_at(lags, 1, 0), correlation_at(lags, 0, 1)])
    lag_two = np.array([correlation_at(lags, 2, 0), correlation_at(lags, 0, 2)])
    # A Gaussian blur gives a correlation of r ** (lag²). White noise on top scales both lags alike, so the ratio of lag
    # 2 to lag 1 is still r³.
    return bool(lag_one.min() > MIN_GRAIN_CORRELATION and np.cbrt(lag_two / lag_one).min() > OPTICAL_CORRELATION)


def may_be_specimen(model: NoiseModel, windows: Sequence[Array]) -> bool:
    """Return whether what a model takes for correlated noise may be the grain of the specimen.

    That is so if the noise is as smooth as an optical blur would make it, if it consists of separate spots, or if the
    windows (2-D parts of the image) show no scene besides it.
    """
    if min(model.correlation.values()) < MIN_GRAIN_CORRELATION:
        return False
    if _is_as_smooth_as_optics(model):
        return True
    if model.skewness(np.array([model.level]))[0] > MAX_GRAIN_SKEWNESS:
        return True
    means = blocks.cut_overlapping([windows], SCENE_BLOCK_SIDE)[0].mean(axis=(1, 2))
    stripe_fraction = (model.row_sigma**2 + model.column_sigma**2) / model.sigma**2
    fraction_left = variance_of_box_mean(model.autocorrelation, SCENE_BLOCK_SIDE) + stripe_fraction / SCENE_BLOCK_SIDE
    return bool(means.size and means.var() < MIN_SCENE_VARIANCE_RATIO * model.sigma**2 * fraction_left)
