"""Decide whether the shifts that a registration found are the specimen's own.

A registration also returns shifts for noise, for moving illumination and for a flow within a still specimen. Undoing
those would blur the specimen. So motion is accepted only if the shifts are significant, if what moves looks like a
specimen, and if two halves of the field move alike.

Frames are arrays of (frame, view, y, x), in which a view is a channel or a depth that moves with the others.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.motion.layers import find_layers, subtract_still_layer
from napari_esure.motion.registration import (
    FULL_SEARCH,
    Search,
    Shifts,
    compute_spectra,
    frequency_magnitudes,
    register,
)

logger = logging.getLogger(__name__)

MIN_REGISTERED_SIDE = 16  # pixels; a smaller image, or half of one, is not registered

# A frame has moved if its distance from the others exceeds the sum of these two.
MIN_SHIFT_STANDARD_ERRORS = 6.0  # for the error that noise causes
MIN_SHIFT_PIXELS = 0.2  # for errors that are not the noise's

# Two halves of the field move alike if the correlation of their shifts passes both of these.
MIN_AGREEMENT = 0.5  # at this correlation, the motion is as large as the error of the shifts
# The correlation must also lie this many standard errors above zero, after Fisher's transform, since a few frames can
# agree by chance.
MIN_AGREEMENT_STANDARD_ERRORS = 1.5

# Recognising a scene of parallel lines, along which no shift can be seen.
#
# A scene may be one of lines if the correlation peak's curvature in its flattest direction is under this fraction of
# that in its sharpest.
MAX_CURVATURE_RATIO = 0.2
GRADIENT_SIGMA = 1.0  # pixels; the smallest at which a sampled derivative of a Gaussian is alike in all directions
GRADIENT_RADIUS = 4  # pixels at which that filter is cut off; as many are dropped at the image's rim

# The edges, in cycles a pixel, of the octaves in which registering must sharpen the mean frame. At lower frequencies a
# shift changes little, and higher ones hold noise.
OCTAVE_EDGES = (1 / 32, 1 / 16, 1 / 8, 1 / 4)


class Scene(NamedTuple):
    """What a registration must know of a scene.

    Attributes
    ----------
    search
        The directions and frequencies in which shifts can be measured.
    still_layer : array of (view, y, x), or None
        What stays in place while the specimen moves, such as a field stop or dust.
    """

    search: Search = FULL_SEARCH
    still_layer: Array | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the default registration suits the scene, as it has no still layer and needs no narrower search."""
        return self.still_layer is None and self.search is FULL_SEARCH

    def isolate(self, frames: Array) -> Array:
        """Return the frames without the still layer."""
        return frames if self.still_layer is None else subtract_still_layer(frames, self.still_layer)


def find_moving_scene(frames: Array, found: Shifts, binning: int) -> tuple[Scene, Shifts] | None:
    """Judge whether the specimen moves, and register it again if the scene calls for that.

    Parameters
    ----------
    frames : array of (frame, view, y, x)
        The binned frames.
    found
        Their shifts, from a registration with the default search.
    binning
        The side of a frame's pixel, in pixels of the image.

    Returns
    -------
    (Scene, Shifts) or None
        The scene and its shifts in binned pixels, or None without evidence that the specimen moves.
    """
    search, found = restrict_to_lines(frames, found)
    scene = Scene(search)
    layers = find_layers(frames, found.values, search, has_moved=has_moved(found, binning))
    if layers is not None and not layers.does_specimen_move:
        if not _sharpens_every_scale(frames, found.values):
            logger.debug("No motion: what changes looks like illumination or activity over a still specimen.")
            return None
        logger.debug("Two layers do not explain the frames, but the shifts sharpen their mean, as for a flow.")
    elif layers is not None:
        logger.debug("A still layer, such as a field stop or dust, is left out of the registration.")
        scene = Scene(search._replace(max_frequency=layers.max_frequency), layers.still)
        frames = scene.isolate(frames)
        found = register(frames, scene.search)
    if not has_moved(found, binning):
        logger.debug("No motion: %d of %d frames match, and none has moved.", found.is_matched.sum(), len(frames))
        return None
    if not any(_move_alike(*halves, search.directions) for halves in _register_halves(frames, scene.search)):
        logger.debug("No motion: the halves of the field do not move alike.")
        return None
    logger.debug("Motion: some frames have moved, and both halves of the field agree.")
    return scene, found


def _sharpens_every_scale(frames: Array, shifts: Array) -> bool:
    """Return whether undoing the shifts gives the mean frame more power in every octave of frequency.

    Shifts that follow moving fringes of illumination sharpen the fringes, but blur the specimen under them.
    """
    centred = shifts - np.median(shifts, 0)
    raw = np.abs(compute_spectra(frames, np.zeros_like(shifts)).mean(0)) ** 2
    registered = np.abs(compute_spectra(frames, centred).mean(0)) ** 2
    octaves = np.digitize(frequency_magnitudes(*frames.shape[2:]), OCTAVE_EDGES)
    gains = ndimage.sum_labels((registered - raw).sum(0), octaves, range(1, len(OCTAVE_EDGES)))
    return bool((gains > 0).all())


def has_moved(found: Shifts, binning: int) -> bool:
    """Return whether any frame lies significantly far from the others."""
    if not found.is_matched.any():
        return False
    values = found.values[found.is_matched]
    variances = found.variances[found.is_matched]
    # A variance is an estimate itself, so one that is lower than usual is not believed.
    return is_significant(values - np.median(values, 0), variances.clip(np.median(variances)), binning)


def is_significant(shifts: Array, variances: Array, binning: int) -> bool:
    """Return whether any shift, in binned pixels, is beyond its error. `binning` is such a pixel's side."""
    return bool((np.abs(shifts) > MIN_SHIFT_STANDARD_ERRORS * np.sqrt(variances) + MIN_SHIFT_PIXELS / binning).any())


def restrict_to_lines(frames: Array, found: Shifts) -> tuple[Search, Shifts]:
    """Return the search that suits the scene, and the shifts that this search finds.

    A scene of parallel lines is registered again, across the lines only, since along them a registration would align
    noise with noise (the aperture problem). Any other scene keeps the full search and the shifts in `found`.
    """
    smallest, largest = np.linalg.eigvalsh(found.curvatures.sum(0))
    if smallest >= MAX_CURVATURE_RATIO * largest:
        return FULL_SEARCH, found
    gradients = _compute_gradients(frames)
    valid = gradients[:, np.isfinite(gradients).all(0)]
    if not valid.size:  # scattered invalid pixels leave no gradient
        return FULL_SEARCH, found
    structure_tensor = valid @ valid.T
    along, across = np.linalg.eigh(structure_tensor).eigenvectors.T.astype(float)
    # The derivative along perfect lines is noise alone, and so does not match between frames.
    has_features = register(np.tensordot(along.astype(np.float32), gradients, 1)).is_mostly_matched
    if has_features and any(_move_alike(*halves, along[None]) for halves in _register_halves(frames, FULL_SEARCH)):
        return FULL_SEARCH, found
    logger.debug("The scene shows no shift along (%.2f, %.2f) in Y and X, so it is followed only across.", *along)
    search = Search(directions=across[None])
    return search, register(frames, search)


def _compute_gradients(frames: Array) -> Array:
    """Return the derivatives along Y and X, without the rim, where mirroring would bend oblique lines."""
    gradients = np.array(
        [
            ndimage.gaussian_filter(frames, GRADIENT_SIGMA, order, radius=GRADIENT_RADIUS, axes=(2, 3))
            for order in ((1, 0), (0, 1))
        ]
    )
    return gradients[..., GRADIENT_RADIUS:-GRADIENT_RADIUS, GRADIENT_RADIUS:-GRADIENT_RADIUS]


def _register_halves(frames: Array, search: Search) -> Iterator[tuple[Shifts, Shifts]]:
    """Yield the shifts of the top and the bottom, and then of the left and the right."""
    contrast = np.square(np.nan_to_num(frames - np.nanmean(frames)).mean((0, 1)))
    for axis, profile in ((2, contrast.sum(1)), (3, contrast.sum(0))):
        if len(profile) < 2 * MIN_REGISTERED_SIDE:
            continue
        # The cut gives each half the same contrast, so that both have something to register.
        middle = np.searchsorted(profile.cumsum(), profile.sum() / 2)
        cut = np.clip(middle, MIN_REGISTERED_SIDE, len(profile) - MIN_REGISTERED_SIDE)
        first, second = np.split(frames, [cut], axis)
        yield register(first, search), register(second, search)


def _move_alike(first: Shifts, second: Shifts, directions: Array) -> bool:
    """Return whether two halves have the same shifts. Shifts that noise or a flow causes differ between the halves."""
    both = first.is_matched & second.is_matched
    if both.sum() < 2:
        return False
    one, other = ((half.values[both] - half.values[both].mean(0)) @ directions.T for half in (first, second))
    # This is like a correlation coefficient, but a difference in the size of the shifts lowers it too.
    agreement = 2 * np.sum(one * other) / (np.sum(one**2 + other**2) + 1e-12)
    standard_error = 1 / np.sqrt(max(one.size - 3, 1))  # of Fisher's transform, which is 1 / √(n - 3)
    return bool(agreement > max(MIN_AGREEMENT, np.tanh(MIN_AGREEMENT_STANDARD_ERRORS * standard_error)))
