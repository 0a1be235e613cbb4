"""Fit a still and a moving layer to the Fourier transforms of a movie's frames, at given shifts.

The transform of frame t, whose shift is s_t, is modelled as a still layer A and a moving layer S:

    Y_t(k) = A(k) + S(k) exp(-i k · s_t) + noise.

With the shifts given, that is a linear regression over the frames at each frequency k. The module `layers` searches
for the shifts, and judges the result.

Throughout, `mean` is the mean of the frames' spectra, as (view, y, x), and `changes` are the spectra less that mean, as
(frame, view, y, x). A view is a channel or a depth. A signal-to-noise ratio (SNR) is a layer's power over the noise's,
at one frequency.

A ramp is the phase factor exp(i k · s_t) that undoes a shift. A ring is the set of frequencies of about one magnitude.
The tiny numbers that are added to denominators only prevent a division by zero.
"""

from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.motion.registration import average_rings, frequency_magnitudes, phase_ramp

# A layer exists if its SNR, summed over all frequencies, exceeds that of noise by this many standard errors. They are
# reckoned as if frequencies were independent; the window that tapers the frames makes them less so.
MIN_LAYER_SIGNIFICANCE = 10.0
MIN_SNR = 4.0  # below this a frequency is dropped from a layer; noise alone reaches it at 2% of the frequencies
CLEAR_SNR = 15.0  # above this a frequency clearly belongs to a layer; noise alone does not reach it at any
# A still layer counts only if it has over this fraction as many clear frequencies as the moving layer. A smaller one
# hardly pulls the measured shifts towards zero.
MIN_STILL_FRACTION = 0.05
# The regression's ridge, as a fraction of the mean leverage at frequencies of the same magnitude. It steadies the fit
# at frequencies across a motion that has one direction, which that motion does not change.
RIDGE_FRACTION = 0.1
# A first, rough search uses frequencies up to this, in cycles a pixel. That leaves out the lattice of a fibre bundle,
# which would pull each shift to a whole number of fibres.
ROUGH_SEARCH_FREQUENCY = 0.12


class LayerFit(NamedTuple):
    """The least-squares fit of two layers, at given shifts.

    Attributes
    ----------
    shifts, ramps
        Each frame's shift, and the factor that undoes it in a spectrum.
    leverage
        The sum over the frames of the ramps' squared deviations from their mean, at each frequency. Where it is near 0,
        the shifts hardly turn the phase, and the layers cannot be told apart.
    still, moving_detail
        The spectrum of the still layer, and that of the moving layer times the square root of the leverage. Both are
        shrunk towards 0 where they hardly stand out of the noise.
    still_snr, moving_snr
        The power that only this layer explains at each view and frequency, in units of the noise's.
    """

    shifts: Array
    ramps: Array
    leverage: Array
    still: Array
    moving_detail: Array
    still_snr: Array
    moving_snr: Array

    @property
    def still_significance(self) -> float:
        """The standard errors by which the still layer stands out of the noise."""
        return _measure_significance(self.still_snr)

    @property
    def moving_significance(self) -> float:
        """The standard errors by which the moving layer stands out of the noise."""
        return _measure_significance(self.moving_snr)

    @property
    def has_moving_layer(self) -> bool:
        """Whether the moving layer is significant."""
        return self.moving_significance > MIN_LAYER_SIGNIFICANCE

    @property
    def has_still_layer(self) -> bool:
        """Whether the still layer is significant, and large enough to disturb a registration."""
        return is_notable(self.still_snr, self.moving_snr)


def fit_layers(mean: Array, changes: Array, shifts: Array) -> LayerFit:
    """Fit both layers by least squares, given each frame's shift in pixels as (frame, 2).

    The caller must give at least three frames, since two leave no residual from which to measure the noise.
    """
    count = len(changes)
    shifts = shifts - shifts.mean(0)
    ramps = _compute_ramps(shifts, changes)
    mean_ramp = ramps.mean(0)
    deviations = ramps - mean_ramp
    leverage = np.sum(np.abs(deviations) ** 2, 0) + 1e-12
    projection = np.sum(changes * deviations, 0)
    moving = projection / (leverage + RIDGE_FRACTION * average_rings(leverage))
    still = mean - moving * mean_ramp.conj()
    moving_power = np.abs(projection) ** 2 / leverage
    residual_power = np.sum(np.abs(changes) ** 2, 0) - moving_power
    # The two layers take two of the frames' degrees of freedom.
    noise_power = average_rings(residual_power.clip(0)) / (count - 2) + 1e-20
    still_snr = np.abs(still) ** 2 * leverage / noise_power
    moving_snr = moving_power / noise_power
    moving_detail = _shrink(moving * np.sqrt(leverage), moving_snr)
    return LayerFit(shifts, ramps, leverage, _shrink(still, still_snr), moving_detail, still_snr, moving_snr)


def measure_step_significance(changes: Array, shifts: Array) -> float:
    """Return the standard errors by which shifts explain the differences of adjacent frames, at low frequencies.

    Over longer times, any slow series of shifts would explain some of a specimen's slow activity by chance.
    """
    pairs = len(changes) // 2
    if pairs < 2:
        return 0.0
    # The pairs do not overlap, so that their noise is independent.
    total, explained = _explain_steps(changes, shifts, stride=2)
    residual = average_rings((total - explained).clip(0)) / (pairs - 1) + 1e-20
    return _measure_significance((explained / residual)[:, _mark_low_frequencies(total)])


def measure_explained_fraction(changes: Array, shifts: Array) -> float:
    """Return the fraction of the differences of adjacent frames that shifts explain, apart from noise."""
    steps = len(changes) - 1
    total, explained = _explain_steps(changes, shifts, stride=1)
    # Most frequencies hold only noise, so the median over them gives the noise's power in one difference.
    noise_floor = np.median(average_rings(total), (1, 2), keepdims=True) / steps + 1e-20
    explained_signal = np.sum((explained / noise_floor - 1)[:, _mark_low_frequencies(total)])
    total_signal = np.sum((total / noise_floor - steps)[:, _mark_low_frequencies(total)])
    # The floor, which is the noise's power at one frequency, keeps the fraction finite where nothing changes.
    return float(explained_signal / max(total_signal, 1.0))


def _explain_steps(changes: Array, shifts: Array, stride: int) -> tuple[Array, Array]:
    """Return the power in the differences of adjacent frames, and the part of it that a moving layer explains.

    With a `stride` of 1 every adjacent pair is used. With 2, the pairs have no frame in common.
    """
    differences = changes[1::stride] - changes[:-1:stride]
    ramps = _compute_ramps(shifts, changes)
    turns = ramps[1::stride] - ramps[:-1:stride]
    explained = np.abs(np.sum(differences * turns, 0)) ** 2 / (np.sum(np.abs(turns) ** 2, 0) + 1e-12)
    return np.sum(np.abs(differences) ** 2, 0), explained


def _compute_ramps(shifts: Array, spectra: Array) -> Array:
    """Return the factors that undo the shifts in the spectra, as (frame, 1, y, x)."""
    return phase_ramp(shifts, *spectra.shape[2:])[:, None]


def _mark_low_frequencies(power: Array) -> Array:
    """Return a (y, x) mask of the frequencies that the rough search uses."""
    return frequency_magnitudes(*power.shape[1:]) < ROUGH_SEARCH_FREQUENCY


def _shrink(spectrum: Array, snr: Array) -> Array:
    """Shrink a spectrum towards zero where it hardly stands out of the noise (the non-negative garrote)."""
    return np.asarray(spectrum * (1 - MIN_SNR / np.maximum(snr, MIN_SNR)), np.complex64)


def _measure_significance(snr: Array) -> float:
    """Return the standard errors by which an SNR exceeds 1. A real image's spectrum holds each frequency twice."""
    return float(np.sum(snr - 1) / np.sqrt(2 * snr.size))


def is_notable(snr: Array, other_snr: Array) -> bool:
    """Return whether a layer is significant, and large enough beside the other to disturb its shifts."""
    # Frequencies are counted, since the few of a fringe pattern would outweigh all the specimen's in power.
    count = int(np.count_nonzero(snr > CLEAR_SNR))
    other_count = int(np.count_nonzero(other_snr > CLEAR_SNR))
    return _measure_significance(snr) > MIN_LAYER_SIGNIFICANCE and count > MIN_STILL_FRACTION * other_count
