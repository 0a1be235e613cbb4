"""Find and subtract ripple, which is electrical pick-up in a scanned image.

Ripple is a wave along the rows, with one frequency and one amplitude all over the image, but a phase of its own in
each row. Striated muscle, gratings and fringes are such waves too, but their phase goes on from each row into the next.

Rows are cut into pieces. The frequency is a peak in their mean power spectrum, and the phase is fitted to each piece.

A box is the rectangle of the plane that an image covers, and a window is a box that was read for the noise analysis.
Images may be NumPy arrays or tensors. `xp` is their library, and `convert_like` brings an array to their library and
device.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from napari_esure.corrections.evidence import Evidence, Finding
from napari_esure.corrections.observation import Observation
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import MIN_DENOMINATOR, AnyArray, array_namespace, convert_like
from napari_esure.data.correction import Correction
from napari_esure.data.stack import Box
from napari_esure.noise.model import format_number

# In pixels. The fit to a longer piece takes less of the scene with it, but follows a drifting frequency less well.
MAX_PIECE_LENGTH = 192
MIN_PIECE_LENGTH = 48  # pixels; in narrower images no ripple is sought, as its fit would take too much of the scene

# Finding the frequency.
MIN_PIECES = 32  # the fewest pieces that are averaged into a power spectrum; with fewer, no ripple is sought
MAX_PIECES = 2000  # bounds the time of the search
MIN_CYCLES = 3  # ripple has at least this many cycles in a piece; slower changes are the scene's
MIN_PEAK_RATIO = 2.5  # a peak must have this many times the median power of the frequencies around it
PEAK_SURROUND = 6  # frequencies to each side of the peak, over which that median is taken
FINE_STEPS = 32  # a step of the spectrum is divided into this many, to refine the frequency

# Telling ripple from the specimen.
# How far the amplitude may scatter between pieces, as a fraction of itself and beyond what noise gives. A texture's
# amplitude scatters by 0.5.
MAX_AMPLITUDE_SCATTER = 0.25
# How well the phases of adjacent rows may agree, from 0 to 1. Even stripes that are only two rows high give 0.5.
MAX_PHASE_COHERENCE = 0.25


@dataclass(frozen=True, eq=False, kw_only=True)
class Ripple(Correction):
    """A correction that subtracts a wave from each piece of each row, at the phase that the piece shows.

    Attributes
    ----------
    frequency
        In cycles a pixel.
    amplitude
        In the data's units.
    width
        The plane's width in pixels, which fixes where rows are cut, whatever box is read.
    """

    margin = (0, MAX_PIECE_LENGTH)  # a pixel's correction depends on its whole piece, but on no other row
    name = "ripple"

    frequency: float
    amplitude: float
    width: int

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        return self._subtract(image, _cut_row(self.width) - box[1].start)

    def apply_to_window(self, window: Array, box: Box) -> Array:
        """Correct a window. It was read without a margin, so it is cut into pieces of its own."""
        return self._subtract(window, _cut_row(window.shape[1]))

    def describe(self) -> str:
        size = f"amplitude {format_number(self.amplitude)} and a period of {1 / self.frequency:.3g} pixels"
        return f"a wave along the rows, of {size}"

    def __str__(self) -> str:
        return f"{self.describe()}, removed as ripple"

    def _subtract(self, image: AnyArray, ends: Array) -> AnyArray:
        """Subtract the wave from each piece that lies wholly within the image. `ends` are the columns between pieces.

        The wave has the ripple's known amplitude, and not the piece's own, so that the piece keeps what the scene has
        at that frequency. But from a piece that shows under half of the known amplitude, only what it shows is
        subtracted.
        """
        xp = array_namespace(image)
        ripple = xp.zeros_like(image)
        for start, stop in itertools.pairwise(ends.tolist()):
            if start >= 0 and stop <= image.shape[-1]:
                parts = _fit_wave_parts(image[..., start:stop], self.frequency)
                amplitudes = xp.hypot(parts[..., :1], parts[..., 1:])
                factors = xp.where(
                    amplitudes < self.amplitude / 2, 1, self.amplitude / amplitudes.clip(MIN_DENOMINATOR, None)
                )
                ripple[..., start:stop] = (factors * parts) @ convert_like(
                    _make_wave_basis(stop - start, self.frequency), image
                )
        return image - ripple


def find_ripple(observation: Observation) -> Iterator[Finding]:
    """Yield a wave that has the same amplitude over the whole field."""
    width = observation.channel.plane_shape[1]
    length = min(int(np.diff(_cut_row(width)).min()), *(window.shape[1] for window in observation.windows))
    if length < MIN_PIECE_LENGTH:
        return
    pieces = _cut_pieces(observation.windows, length)
    changes = _cut_changes(observation, length)
    if min(len(pieces), len(changes)) < MIN_PIECES:
        return
    peak = _find_peak(changes)
    # A wave that hardly changes between rows or planes cancels in their differences. It may well be the specimen, so it
    # is sought in the pieces themselves only if the user asked to have ripple removed.
    if peak is None and Ripple.name in observation.requested:
        peak = _find_peak(pieces)
    if peak is None:
        return
    frequency, noise_variance = peak
    waves = _fit_waves(pieces, frequency)
    amplitude = np.median(np.abs(waves))
    scatter = np.abs(waves).var()
    if scatter > noise_variance + (MAX_AMPLITUDE_SCATTER * amplitude) ** 2:
        return
    ripple = Ripple(
        frequency=frequency,
        # Noise and the scene raise the mean square of the fitted amplitudes, so their scatter is taken off.
        amplitude=float(np.sqrt(max(amplitude**2 - scatter, 0))),
        width=width,
        # This is the mean squared error that the correction adds. Fitting the phase also removes the scene's part in
        # quadrature with the ripple. That part is as large as the part in phase, which shows as scatter of the
        # amplitude.
        error=max(scatter - noise_variance, 0) / 2,
        component=observation.component,
    )
    coherence = _measure_coherence(waves)
    reason = f"the phases of adjacent rows agree by {coherence:.2f}, where chance gives 0 and stripes give 1"
    yield Finding(ripple, Evidence(coherence < MAX_PHASE_COHERENCE, reason))


def _cut_row(width: int) -> Array:
    """Return the columns at which a row's pieces begin, followed by its width."""
    count = math.ceil(width / MAX_PIECE_LENGTH)
    return np.linspace(0, width, count + 1).astype(int)


def _cut_pieces(windows: Sequence[Array], length: int) -> Array:
    """Return pieces of rows without invalid pixels, as (piece, x). Successive pieces mostly come from adjacent rows."""
    strips = [
        window[:, start : start + length]
        for window in windows
        for start in range(0, window.shape[1] - length + 1, length)
    ]
    pieces = np.concatenate(strips)
    return np.asarray(pieces[np.isfinite(pieces).all(1)][:MAX_PIECES])


def _cut_changes(observation: Observation, length: int) -> Array:
    """Return pieces of the differences between rows or between planes, whichever hold less of the scene."""
    choices = [_cut_pieces([np.diff(window, axis=0) for window in observation.windows], length)]
    if observation.neighbours is not None:
        choices.append(_cut_pieces(list(map(np.subtract, observation.windows, observation.neighbours)), length))
    changes = min(choices, key=lambda pieces: np.median(pieces.var(1)) if len(pieces) >= MIN_PIECES else np.inf)
    return np.asarray(changes / np.sqrt(2))  # a difference has twice the variance of one row


def _find_peak(pieces: Array) -> tuple[float, float] | None:
    """Return the frequency of a peak in the spectrum, and the variance that noise gives an amplitude at it.

    Return None if no peak stands out.
    """
    length = pieces.shape[1]
    taper = np.sqrt(2 / length) * np.sin(np.pi * (np.arange(length) + 0.5) / length)
    tapered = (pieces - pieces.mean(1, keepdims=True)) * taper
    power = np.mean(np.abs(fft.rfft(tapered)) ** 2, 0)
    around = ndimage.median_filter(power, 2 * PEAK_SURROUND + 1, mode="mirror") + np.finfo(float).tiny
    peak = MIN_CYCLES + int(np.argmax((power / around)[MIN_CYCLES:-1]))
    if power[peak] < MIN_PEAK_RATIO * around[peak]:
        return None
    trials = (peak + np.linspace(-1, 1, 2 * FINE_STEPS + 1)) / length
    responses = tapered @ np.exp(-2j * np.pi * np.outer(np.arange(length), trials))
    frequency = trials[np.mean(np.abs(responses) ** 2, 0).argmax()]
    return float(frequency), float(2 * around[peak] / length)


def _make_wave_basis(length: int, frequency: float) -> Array:
    """Return the two waves that the real and the imaginary part of a complex amplitude multiply."""
    angles = 2 * np.pi * frequency * np.arange(length)
    return np.stack([np.cos(angles), -np.sin(angles)])


def _fit_waves(pieces: Array, frequency: float) -> Array:
    """Return the complex amplitude of the wave in each piece."""
    return np.asarray(_fit_wave_parts(pieces, frequency) @ [1, 1j])


def _fit_wave_parts(pieces: AnyArray, frequency: float) -> AnyArray:
    """Return the real and the imaginary part of each piece's amplitude, by least squares, along the last axis."""
    xp = array_namespace(pieces)
    length = pieces.shape[-1]
    is_valid = xp.isfinite(pieces)
    # The scene's mean level and slow changes would leak into the fit, so both are subtracted. The mean is subtracted
    # first, since the blur of a large level would be rounded in float32.
    level = xp.nansum(pieces, -1) / is_valid.sum(-1).clip(1, None)
    pieces = xp.where(is_valid, pieces - level[..., None], 0)
    blur = convert_like(ndimage.gaussian_filter1d(np.eye(length), 1 / frequency), pieces)
    weights = (xp.ones_like(pieces) * is_valid) @ blur
    detail = xp.where(is_valid, pieces - pieces @ blur / weights.clip(MIN_DENOMINATOR, None), 0)
    return detail @ convert_like(np.linalg.pinv(_make_wave_basis(length, frequency)), pieces)


def _measure_coherence(waves: Array) -> float:
    """Return how well a row's phase follows from those above it, from 0 to 1.

    The step between rows is constant for straight stripes at any angle, and changes slowly for curved ones.
    """
    phases = np.angle(waves)
    return max(float(np.abs(np.mean(np.exp(1j * np.diff(phases, order))))) for order in (1, 2))
