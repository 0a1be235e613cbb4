"""Separate what stays in place in a movie from what moves, so that only the specimen's motion is followed.

A field stop, a vignette, a fibre bundle or dust stays in place while the specimen moves. In structured illumination
the specimen stays in place while the fringes move. Either way, the spectrum of frame t has two layers,

    Y_t(k) = A(k) + S(k) exp(-i k · s_t) + noise,

where A is still and S is shifted by s_t. A registration that presumes one layer finds a compromise between their
shifts. This module searches for the moving layer's true shifts, with the fit of `layer_fit`, and judges whether that
layer is a specimen.

Frames are arrays of (frame, view, y, x), in which a view is a channel or a depth that moves with the others.

`spectra` are their Fourier transforms, `mean` is the mean of those, and `changes` are the spectra less that mean. "The
window" is the taper that is applied to a frame before its transform. The tiny numbers that are added to denominators
only prevent a division by zero.
"""

import logging
from typing import NamedTuple

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.motion import registration
from napari_esure.motion.layer_fit import (
    MIN_LAYER_SIGNIFICANCE,
    MIN_SNR,
    ROUGH_SEARCH_FREQUENCY,
    LayerFit,
    fit_layers,
    is_notable,
    measure_explained_fraction,
    measure_step_significance,
)
from napari_esure.motion.registration import (
    Search,
    Shifts,
    average_rings,
    compute_spectra,
    frequency_magnitudes,
    match,
    match_in_sequence,
    subtract_mean,
    undo_shift,
)

logger = logging.getLogger(__name__)

MIN_LAYER_FRAMES = 3  # two layers would fit any two frames exactly
# The moving layer must explain this fraction of the change between frames. Wrong shifts explain about a third, and
# right ones over half.
MIN_EXPLAINED_FRACTION = 0.4
# Standard errors that a moving layer needs if the one-layer registration did not see its shifts. A chance fit to waves
# or fringes reaches about 50.
MIN_NEW_SIGNIFICANCE = 100.0
# A still layer pulls the measured shifts towards zero. Shifts of more than this fraction of the frame's side show that
# no such layer has held them back, so none is sought.
MAX_HELD_BACK_SHIFT = 0.25

# Moving illumination is told from a specimen by its form: it averages out, or repeats itself, or is a small spot.
# How strongly the moving layer shows in the mean frame is 1 for a scene that moves, and 0 for fringes that average out.
MIN_SHOWN_IN_MEAN = 0.5
FAR_LAG_FRACTION = 0.25  # of the frame's side; a specimen no longer resembles itself at this distance
MAX_FAR_CORRELATION = 0.6  # of the moving layer with itself at such lags; a specimen has 0.2, and a lattice 0.9
MIN_EXTENT_RATIO = 0.45  # of the moving layer's radius to the still layer's; a scene within a round stop has 0.7


class Layers(NamedTuple):
    """Two layers that explain a movie.

    Attributes
    ----------
    still : array of (view, y, x)
        The layer that stays in place.
    max_frequency : float
        The frequency, in cycles a pixel, up to which shifts explain how the frames change. Beyond it lie noise, and
        the beats of the scene with a fibre bundle, which would pull each shift to a whole number of fibres.
    does_specimen_move : bool
        False if the moving layer looks like illumination, or explains too little.
    """

    still: Array
    max_frequency: float
    does_specimen_move: bool


def find_layers(frames: Array, shifts: Array, search: Search, *, has_moved: bool) -> Layers | None:
    """Find a still and a moving layer in a movie.

    Parameters
    ----------
    frames : array of (frame, view, y, x)
        The movie.
    shifts : array of (frame, 2)
        The shifts in pixels from a plain registration, which presumes a single layer.
    search
        The directions and frequencies in which shifts can be measured.
    has_moved
        Whether those shifts are significant.

    Returns
    -------
    Layers or None
        None if one layer explains the frames.
    """
    if len(frames) < MIN_LAYER_FRAMES:
        return None
    spectra = compute_spectra(frames, np.zeros_like(shifts))
    mean = spectra.mean(0)
    changes = spectra - mean
    fit = fit_layers(mean, changes, shifts)
    has_moved = has_moved and fit.has_moving_layer  # a few frames may have broken free of a still layer by chance
    if has_moved and not (fit.has_still_layer and _stays_behind(frames, shifts)):
        logger.debug("One moving layer explains the frames.")
        return None

    # Small shifts come out too short beside a still layer. Matching whole frames to the moving layer restores them.
    if has_moved or measure_step_significance(changes, shifts) > MIN_LAYER_SIGNIFICANCE:
        shifts = fit.shifts + _match_moving_layer(spectra, changes, fit, search).values
    start = _choose_starting_shifts(changes, shifts, search, has_moved=has_moved)
    if start is None:
        logger.debug("The frames show no layer that moves over a still one.")
        return None
    shifts, is_new = start
    fit = _refine_layers(spectra, mean, changes, shifts, search)

    # The window hides the rim of the fitted still layer, where a time stamp may lie. So the still layer is taken as the
    # untapered mean frame less the moving layer's part in it.
    still = np.mean([subtract_mean(frame) for frame in frames], 0) - fft.ifft2(mean - fit.still).real
    logger.debug(
        "A still layer shows by %.0f standard errors, and a moving one by %.0f.",
        fit.still_significance,
        fit.moving_significance,
    )
    # Taking out a still layer that was fitted at wrong shifts would leave frames that confirm them.
    explained = measure_explained_fraction(changes, fit.shifts)
    logger.debug("The moving layer explains %.0f%% of the change between frames.", 100 * explained)
    is_weak = is_new and fit.moving_significance < MIN_NEW_SIGNIFICANCE
    does_specimen_move = (
        not is_weak and explained > MIN_EXPLAINED_FRACTION and _is_like_specimen(fit, mean, dominates=has_moved)
    )
    return Layers(still, _find_max_frequency(fit.moving_snr), bool(does_specimen_move))


def _choose_starting_shifts(
    changes: Array, shifts: Array, search: Search, *, has_moved: bool
) -> tuple[Array, bool] | None:
    """Return the shifts that best explain the changes, and whether the one-layer registration had missed them.

    Return None if nothing moves.
    """
    # Beside a still layer, a plain registration measures large shifts as zero. Subtracting the mean frame removes that
    # layer, so the changes are registered too.
    rough_search = search._replace(max_frequency=ROUGH_SEARCH_FREQUENCY)
    candidates = [shifts, match_in_sequence(changes, rough_search), match_in_sequence(changes, search)]
    significances = [measure_step_significance(changes, each) for each in candidates]
    best = int(np.argmax(significances))
    if significances[best] > MIN_LAYER_SIGNIFICANCE:
        is_new = best > 0 or not has_moved
        return candidates[best], is_new
    return (shifts, False) if has_moved else None


def _refine_layers(spectra: Array, mean: Array, changes: Array, shifts: Array, search: Search) -> LayerFit:
    """Fit the layers and match the frames to the moving one in turn, until the shifts settle."""
    rough_search = search._replace(max_frequency=ROUGH_SEARCH_FREQUENCY)
    fit = fit_layers(mean, changes, shifts)
    for round_number in range(registration.MAX_ROUNDS):
        # Low frequencies come first, which frees shifts that the lattice of a fibre bundle has captured.
        is_rough = round_number == 0
        steps = _match_moving_layer(spectra - fit.still, changes, fit, rough_search if is_rough else search).values
        fit = fit_layers(mean, changes, fit.shifts + steps)
        if not is_rough and np.std(steps, 0).max() < registration.SETTLED_CHANGE:
            break
    return fit


def subtract_still_layer(frames: Array, still: Array) -> Array:
    """Take the still layer out of each frame, as strongly as it shows there, which changes with bleaching."""

    def find_edges(image: Array) -> Array:
        """Return the differences along Y and X, as the real and the imaginary part of one array."""
        return np.nan_to_num(np.diff(image, axis=1)[:, :, 1:] + 1j * np.diff(image, axis=2)[:, 1:])

    # Edges are compared, since the broad shading of the two layers can be alike by chance.
    still_edges = find_edges(still)
    energy = np.sum(np.abs(still_edges) ** 2, (1, 2), keepdims=True) + 1e-30
    moving = np.empty_like(frames)
    for number, frame in enumerate(frames):
        strength = np.sum((find_edges(frame) * still_edges.conj()).real, (1, 2), keepdims=True) / energy
        moving[number] = frame - strength * still
    return moving


def _stays_behind(frames: Array, shifts: Array) -> bool:
    """Return whether registered frames show a layer that goes the opposite way, as a true still layer does.

    The window that tapers the frames is a still layer too, which matters in a smooth scene. Here the window is applied
    after the registration, so that it moves with the scene and is not mistaken for such a layer.
    """
    centred = shifts - (shifts.max(0) + shifts.min(0)) / 2
    margin_y, margin_x = np.ceil(centred.max(0)).astype(int)
    height, width = frames.shape[2:]
    if max(margin_y / height, margin_x / width) > MAX_HELD_BACK_SHIFT:
        return False
    common = np.s_[:, margin_y : height - margin_y, margin_x : width - margin_x]
    registered = np.array([undo_shift(frame, shift)[common] for frame, shift in zip(frames, centred, strict=True)])
    spectra = compute_spectra(registered, centred - np.round(centred))
    opposite = fit_layers(spectra.mean(0), spectra - spectra.mean(0), -centred)
    return is_notable(opposite.moving_snr, opposite.still_snr)


def _match_moving_layer(spectra: Array, changes: Array, fit: LayerFit, search: Search) -> Shifts:
    """Match each frame to the moving layer as the other frames show it.

    Only changes enter that reference, so it holds nothing of the still layer, however wrong the shifts are.
    """
    terms = changes * (fit.ramps - fit.ramps.mean(0))
    # A frame's own term is left out of its reference, or its noise would match at no shift.
    # Its change from the mean holds only (n - 1) / n of the frame, which the factor makes up for.
    references = terms.sum(0) - terms * (len(changes) / (len(changes) - 1))
    search = search._replace(max_frequency=min(search.max_frequency, _find_max_frequency(fit.moving_snr)))
    return match(spectra * fit.ramps, references, search, is_aligned=True)


def _find_max_frequency(moving_snr: Array) -> float:
    """Return the frequency at which the moving layer's signal-to-noise ratio has faded, beyond its peak."""
    snr = average_rings(moving_snr).max(0)
    frequencies = frequency_magnitudes(*snr.shape)
    is_faded = (frequencies > frequencies.flat[snr.argmax()]) & (snr < MIN_SNR)
    return float(frequencies[is_faded].min(initial=np.inf))


def _is_like_specimen(fit: LayerFit, mean: Array, *, dominates: bool) -> bool:
    """Return whether the moving layer has the form of a specimen, and not of fringes, a wave or a spot of light.

    The layer `dominates` if a one-layer registration already followed it.
    """
    shown = _measure_strength_in_mean(fit, mean)
    far_correlation = _measure_far_correlation(fit.moving_detail)
    extent = _measure_extent(fit.moving_detail) / _measure_extent(fit.still)
    logger.debug(
        "The moving layer shows in the mean by %.2f. Its far correlation is %.2f, and its extent %.2f.",
        shown,
        far_correlation,
        extent,
    )
    averages_out = shown < MIN_SHOWN_IN_MEAN
    # A lone cell is small too, but it outweighs the sensor's pattern behind it.
    is_spot = extent < MIN_EXTENT_RATIO and not dominates
    return not (averages_out or is_spot or far_correlation > MAX_FAR_CORRELATION)


def _measure_strength_in_mean(fit: LayerFit, mean: Array) -> float:
    """Regress the mean frame on the blurred image that the moving layer should leave in it.

    Return the slope. Fringes over a specimen imitate a shift, but leave no such image.
    """
    expected = fit.moving_detail * fit.ramps.mean(0).conj()
    observed = mean * np.sqrt(fit.leverage)
    weights = 1 / (average_rings(np.abs(observed) ** 2) + 1e-30)
    covariance = np.sum(weights * (observed * expected.conj()).real)
    return float(covariance / (np.sum(weights * np.abs(expected) ** 2) + 1e-30))


def _measure_far_correlation(spectrum: Array) -> float:
    """Return the highest autocorrelation of a layer at distant lags."""
    autocorrelation = fft.ifft2(np.sum(np.abs(spectrum) ** 2, 0)).real
    lags_y, lags_x = (np.abs(fft.fftfreq(side)) for side in autocorrelation.shape)
    is_far = np.maximum.outer(lags_y, lags_x) >= FAR_LAG_FRACTION
    return float(autocorrelation[is_far].max() / (autocorrelation[0, 0] + 1e-30))


def _measure_extent(spectrum: Array) -> float:
    """Return the RMS distance of a layer's energy from its centre, in pixels."""
    energy = np.sum(fft.ifft2(spectrum).real ** 2, 0) + 1e-30
    positions = np.indices(energy.shape).reshape(2, -1)
    return float(np.sqrt(np.trace(np.cov(positions, aweights=energy.ravel(), bias=True))))
