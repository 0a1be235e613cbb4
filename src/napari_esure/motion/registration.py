"""Measure the shifts between images of one scene, to a fraction of a pixel and at any noise.

The cross-correlation is weighted by the coherence at each spatial frequency, which gives the most likely shift for
Gaussian noise (Knapp and Carter, IEEE TASSP 1976). So noise, and what changes between frames, count for little.

Frames are arrays of (frame, view, y, x), with NaN at invalid pixels. A view is a channel or a depth, and all the views
of a frame move alike. A frame's spectrum is the Fourier transform of each view, after tapering by a Tukey window.

A ring is the set of spatial frequencies of about one magnitude. The tiny numbers that are added to denominators only
prevent a division by zero.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array
from napari_esure.data.validity import mean_of_valid

# Registering a movie.
#
# Each frame is matched to the mean of the others at most this many times. More rounds take longer.
MAX_ROUNDS = 4
SETTLED_CHANGE = 0.15  # pixels RMS; after a smaller change, another round would alter far less than the shifts' error
# If single frames are too dim to match, this many consecutive ones are averaged. Their means still show a drift.
POOLED_FRAMES = 4
MIN_MATCHED_FRACTION = 0.5  # of the frames, for a registration to count as successful

# Finding the peak of a cross-correlation.
UPSAMPLING = 8  # steps a pixel in the search for the peak; one step of Newton's method then finds its top
TAPER_FRACTION = 0.2  # of each side, over which the window falls to zero so that the image's edges make no peak
# A peak must stand out by this many standard errors. The highest of 100,000 shifts in pure noise reaches 4.5, or 5 in
# tapered frames.
MIN_PEAK_SIGNIFICANCE = 6.0

# Weighting the frequencies.
RING_COUNT = 24  # rings of spatial frequencies of about one magnitude, in which powers are averaged
INITIAL_COHERENCE = 0.9  # until frames are aligned, this fraction of the power above the noise floor is taken as common
MAX_COHERENCE = 0.999  # keeps the weights finite in frames without noise


class Search(NamedTuple):
    """The limits of a registration's search.

    Attributes
    ----------
    directions : array of (1, 2) or (2, 2)
        Unit vectors in Y and X, along which shifts are sought. A scene of parallel lines has only one.
    max_frequency : float
        Spatial frequencies above this, in cycles a pixel, are ignored.
    """

    directions: Array = np.eye(2)
    max_frequency: float = np.inf


FULL_SEARCH = Search()


class Shifts(NamedTuple):
    """The result of a registration.

    Attributes
    ----------
    values : array of (frame, 2)
        How far the scene is displaced along Y and X, in pixels.
    variances : array of (frame, 2)
        The variance of each value. It is infinite where a frame has no match.
    curvatures : array of (frame, 2, 2)
        The curvature of the correlation's peak, which is small along a direction in which the scene is constant.
    """

    values: Array
    variances: Array
    curvatures: Array

    @property
    def is_matched(self) -> Array:
        """Which frames have a significant match."""
        return np.asarray(np.isfinite(self.variances).all(1))

    @property
    def is_mostly_matched(self) -> bool:
        """Whether enough frames have a match for the registration to count as successful."""
        return bool(self.is_matched.mean() >= MIN_MATCHED_FRACTION)


def register(frames: Array, search: Search = FULL_SEARCH) -> Shifts:
    """Measure each frame's shift from the scene's median position.

    Each frame is first matched to the one before, and then, for a few rounds, to the mean of all the others.

    Parameters
    ----------
    frames : array of (frame, view, y, x)
        The images, in float32.
    search
        The directions and frequencies that may be used.

    Returns
    -------
    Shifts
        The shifts in pixels, with their variances.
    """
    shifts = match_in_sequence(compute_spectra(frames, np.zeros((len(frames), 2))), search)
    for _ in range(MAX_ROUNDS):
        shifts -= np.median(shifts @ search.directions.T, 0) @ search.directions
        spectra = compute_spectra(frames, shifts)
        # The reference leaves out the frame itself, whose noise would match at no shift.
        changes = match(spectra, spectra.sum(0) - spectra, search, is_aligned=True)
        # A frame's offset from the mean of the n - 1 others is n / (n - 1) times its offset from the mean of all.
        shifts += changes.values * (1 - 1 / len(frames))
        if np.sqrt(np.mean(changes.values**2)) < SETTLED_CHANGE:
            break
    found = changes._replace(values=shifts)
    if found.is_mostly_matched or len(frames) < 2 * POOLED_FRAMES:
        return found
    pooled = _register_pooled(frames, search)
    return pooled if pooled.is_mostly_matched else found


def _register_pooled(frames: Array, search: Search) -> Shifts:
    """Register the means of consecutive frames, and give each frame the shift of its mean."""
    groups = np.array_split(frames, len(frames) // POOLED_FRAMES)
    means = np.array([mean_of_valid((frame, 1.0) for frame in group) for group in groups], np.float32)
    sizes = [len(group) for group in groups]
    found = Shifts(*(np.repeat(part, sizes, 0) for part in register(means, search)))
    # The frames of a group share one measurement, so each is given only its part of that measurement's weight.
    return found._replace(variances=found.variances * POOLED_FRAMES)


def undo_shift(frame: Array, shift: Array) -> Array:
    """Undo a frame's shift, to the nearest pixel. Pixels that would come from outside the frame are NaN."""
    rows, columns = (np.arange(side) + round(offset) for side, offset in zip(frame.shape[1:], shift, strict=True))
    inside = np.outer((rows >= 0) & (rows < len(rows)), (columns >= 0) & (columns < len(columns)))
    return np.where(inside, frame.take(rows, 1, mode="clip").take(columns, 2, mode="clip"), np.nan)


def subtract_mean(frame: Array) -> Array:
    """Return each view less its mean, and 0 where it is invalid."""
    valid = np.isfinite(frame)
    mean = np.where(valid, frame, 0).sum((1, 2), keepdims=True) / valid.sum((1, 2), keepdims=True).clip(1)
    return np.where(valid, frame - mean.astype(np.float32), 0)


def compute_spectra(frames: Array, shifts: Array) -> Array:
    """Return the Fourier transforms of the frames, with their shifts undone."""
    height, width = frames.shape[2:]
    window = np.outer(_tukey_window(height), _tukey_window(width)).astype(np.float32)
    spectra = phase_ramp(shifts - np.round(shifts), height, width)[:, None].repeat(frames.shape[1], axis=1)
    for number, (frame, shift) in enumerate(zip(frames, shifts, strict=True)):
        # The window is applied after the shift is undone. Applied before, it would pull the measured shift towards
        # zero.
        windowed = subtract_mean(undo_shift(frame, shift)) * window
        spectra[number] *= fft.fft2(windowed)
    return spectra


def _tukey_window(side: int) -> Array:
    """Return Tukey's window without its zeros. Importing SciPy's would add a third to the script's start-up."""
    to_end = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)) / (side + 1)
    return np.sin(np.pi * np.minimum(to_end / TAPER_FRACTION, 0.5)) ** 2


def phase_ramp(shift: Array, height: int, width: int) -> Array:
    """Return the factor of (..., y, x) that undoes a shift of (..., 2) in a Fourier transform."""
    along_y = np.exp(2j * np.pi * fft.fftfreq(height) * shift[..., :1]).astype(np.complex64)
    along_x = np.exp(2j * np.pi * fft.fftfreq(width) * shift[..., 1:]).astype(np.complex64)
    return along_y[..., :, None] * along_x[..., None, :]


def match_in_sequence(spectra: Array, search: Search) -> Array:
    """Return rough shifts from the first frame, by matching each frame to the one before."""
    steps = match(spectra[1:], spectra[:-1], search, is_aligned=False)
    return np.concatenate([np.zeros((1, 2)), steps.values]).cumsum(0)


def match(spectra: Array, references: Array, search: Search, *, is_aligned: bool) -> Shifts:
    """Measure the shift of each spectrum against its own reference.

    Parameters
    ----------
    spectra, references : arrays of (frame, view, y, x)
        Fourier transforms, as `compute_spectra` gives them.
    search
        The directions and frequencies that may be used.
    is_aligned
        Whether the two are nearly aligned already, so that their coherence can be measured and need not be guessed.

    Returns
    -------
    Shifts
        The shifts in pixels. Where there is no match, a shift is 0 and its variance is infinite.
    """
    from skimage.registration import phase_cross_correlation  # slow to import, and single planes do without it

    count = len(spectra)
    height, width = spectra.shape[2:]
    weights = _weigh_frequencies(spectra, references, is_aligned=is_aligned)
    weights[:, frequency_magnitudes(height, width) > search.max_frequency] = 0
    directions = search.directions
    wavenumbers = (2 * np.pi * _frequencies(height, width)).astype(np.float32)
    wavenumber_products = (wavenumbers[:, None] * wavenumbers).reshape(4, -1)
    # Correlating with an impulse leaves the weighted cross-spectrum as it is, so scikit-image only finds its peak.
    impulse = np.ones((height, width), np.complex64)
    found = Shifts(np.zeros((count, 2)), np.full((count, 2), np.inf), np.zeros((count, 2, 2)))
    for number, (spectrum, reference) in enumerate(zip(spectra, references, strict=True)):
        cross = (weights * spectrum * reference.conj()).sum(0)
        if not cross.any():
            continue
        peak, _, _ = phase_cross_correlation(
            cross, impulse, upsample_factor=UPSAMPLING, space="fourier", normalization=None
        )
        peak = directions @ peak @ directions  # projected onto the allowed directions

        # With that shift undone, the phases are zero where the two agree. So the imaginary part is noise alone.
        aligned = (cross * phase_ramp(peak, height, width)).ravel()
        agreement = np.ascontiguousarray(aligned.real)
        noise = np.ascontiguousarray(aligned.imag)
        # The factor √2 allows for a real image's spectrum holding each frequency twice.
        if agreement.sum() <= MIN_PEAK_SIGNIFICANCE * np.sqrt(2) * np.linalg.norm(noise):
            continue

        # One step of Newton's method finds the top of the peak. The noise of its slope gives the shift's variance.
        curvature = (wavenumber_products @ agreement).reshape(2, 2).astype(float)
        allowed_curvature = directions @ curvature @ directions.T
        if np.linalg.eigvalsh(allowed_curvature)[0] <= 0:
            continue
        inverse = directions.T @ np.linalg.inv(allowed_curvature) @ directions
        slope = -(wavenumbers @ noise)
        slope_covariance = 2 * (wavenumber_products @ noise**2).reshape(2, 2)
        # The top lies within one step of the upsampled peak, so Newton's step is clipped to that.
        found.values[number] = peak + np.clip(inverse @ slope, -1 / UPSAMPLING, 1 / UPSAMPLING)
        found.variances[number] = np.diag(inverse @ slope_covariance @ inverse).clip(0)
        found.curvatures[number] = curvature
    return found


def _weigh_frequencies(spectra: Array, references: Array, *, is_aligned: bool) -> Array:
    """Return Knapp and Carter's weight for each view and frequency.

    It is ``c / (1 - c**2) / sqrt(P * Q)``, where c is the coherence, and P and Q are the powers of the two spectra.
    """

    def cross_power(first: Array, second: Array) -> Array:
        products = ((one * other.conj()).real for one, other in zip(first, second, strict=True))
        return average_rings(np.asarray(sum(products)))

    power = cross_power(spectra, spectra)
    scale = np.sqrt(power * cross_power(references, references)) + 1e-30
    if is_aligned:
        coherence = (cross_power(spectra, references) / scale).clip(0, MAX_COHERENCE)
    else:
        noise_floor = power.min((1, 2), keepdims=True)
        coherence = INITIAL_COHERENCE * (1 - noise_floor / (power + 1e-30))
    # A frequency without any power, whose scale is only the floor that was added above, gets no weight.
    weights = np.where(scale > 1e-29, coherence / (1 - coherence**2) / scale, 0).astype(np.float32)
    weights[:, 0, 0] = 0  # the mean says nothing of a shift
    return weights


def average_rings(power: Array) -> Array:
    """Replace each value of (view, y, x) by the mean over the spatial frequencies of about its magnitude."""
    rings = _assign_rings(*power.shape[1:])
    means = np.array([np.bincount(rings, view.ravel()) for view in power]) / np.bincount(rings)
    return np.asarray(means[:, rings].reshape(power.shape))


def _frequencies(height: int, width: int) -> Array:
    """Return the cycles a pixel along Y and X, for each element of a flattened Fourier transform."""
    return np.reshape(np.meshgrid(fft.fftfreq(height), fft.fftfreq(width), indexing="ij"), (2, -1))


def frequency_magnitudes(height: int, width: int) -> Array:
    """Return the cycles a pixel, in whatever direction, for each element of a Fourier transform."""
    return np.asarray(np.hypot(*_frequencies(height, width)).reshape(height, width))


@functools.lru_cache(maxsize=4)
def _assign_rings(height: int, width: int) -> Array:
    """Return the ring of each frequency. Rings are narrow at low frequencies, where the power falls quickly."""
    radius = frequency_magnitudes(height, width).ravel()
    return np.unique((np.sqrt(radius / radius.max()) * RING_COUNT).astype(int), return_inverse=True)[1]
