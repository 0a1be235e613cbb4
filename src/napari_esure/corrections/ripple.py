"""Electrical pick-up: a wave of one frequency and amplitude along the scan line, with a phase of its own."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from napari_esure.data.correction import Correction
from napari_esure.data.stack import Array, Box
from napari_esure.noise.estimation.periodograms import taper
from napari_esure.noise.model import number

# All of these are empirical choices. The phase is fitted over at most this many pixels of a line, and at least so many;
# longer pieces take less of the scene with them, but follow a drifting frequency less well. Then the pieces looked at.
LONGEST_PIECE, SHORTEST_PIECE, FEWEST_PIECES, MOST_PIECES = 192, 48, 32, 2000
# A piece must hold this many waves. The peak must be this many times the median of the frequencies around it, within
# the given steps; and its frequency is found to a fraction of a step.
FEWEST_WAVES, LEAST_PEAK, PEAK_SURROUND, FINE_STEPS = 3, 2.5, 6, 32
# Amplitudes may scatter by this share beyond chance, where a specimen's would by 0.5. The phases of lines some way
# apart may agree this much; if more, the wave has fronts, as gratings, fringes and echoes do.
MOST_SCATTER, COHERENCE_LAG, MOST_COHERENCE = 0.25, 4, 0.6


@dataclass(frozen=True, eq=False, kw_only=True)
class Ripple(Correction):
    margin = 0, LONGEST_PIECE

    frequency: float  # cycles a pixel
    amplitude: float
    width: int  # of the plane

    def apply(self, image: Array, box: Box) -> Array:
        """The known amplitude is taken, so that a line keeps the rest. One that has far less loses only what it has."""
        image, ends = image.copy(), _cuts(self.width) - box[1].start
        for start, stop in itertools.pairwise(ends):
            if start >= 0 and stop <= image.shape[1]:
                waves = _waves(image[:, start:stop], self.frequency)[:, None]
                size = np.where(np.abs(waves) < self.amplitude / 2, np.abs(waves), self.amplitude)
                image[:, start:stop] -= size * np.cos(_turns(stop - start, self.frequency) + np.angle(waves))
        return image

    def __str__(self) -> str:
        size = f"amplitude {number(self.amplitude)} and a period of {1 / self.frequency:.3g} pixels"
        return f"a ripple along the rows, of {size}, which is removed"


def _cuts(width: int) -> Array:
    return np.linspace(0, width, -(-width // LONGEST_PIECE) + 1).astype(int)


def _turns(length: int, frequency: float) -> Array:
    return 2 * np.pi * frequency * np.arange(length)


def _detail(lines: Array, frequency: float) -> Array:
    """Without the scene's slow changes, which would leak into the fit; and zero where blank."""
    known = np.isfinite(lines)
    sums, counts = (ndimage.gaussian_filter1d(a, 1 / frequency, 1) for a in (np.where(known, lines, 0), known * 1.0))
    return np.where(known, lines - sums / (counts + 1e-300), 0)


def _waves(lines: Array, frequency: float) -> Array:
    """Each line's complex amplitude, by least squares."""
    turns = _turns(lines.shape[1], frequency)
    return np.asarray(_detail(lines, frequency) @ np.linalg.pinv([np.cos(turns), -np.sin(turns)]) @ [1, 1j])


def _pieces(windows: Sequence[Array], length: int) -> Array:
    lines = np.concatenate([w[:, a : a + length] for w in windows for a in range(0, w.shape[1] - length + 1, length)])
    return np.asarray(lines[np.isfinite(lines).all(1)][:MOST_PIECES])


def find_ripple(windows: Sequence[Array], differences: Sequence[Array] | None, width: int) -> Ripple | None:
    """`differences` between planes hold less of the scene than those between rows, which serve otherwise."""
    length = min(int(np.diff(_cuts(width)).min()), *(window.shape[1] for window in windows))
    if length < SHORTEST_PIECE:
        return None
    lines = _pieces(windows, length)
    changes = _pieces(differences or [np.diff(window, axis=0) / np.sqrt(2) for window in windows], length)
    if min(len(lines), len(changes)) < FEWEST_PIECES:
        return None
    tapered = (changes - changes.mean(1, keepdims=True)) * taper(length)
    power = np.mean(np.abs(fft.rfft(tapered)) ** 2, 0)
    around = ndimage.median_filter(power, 2 * PEAK_SURROUND + 1, mode="mirror") + 1e-300
    peak = FEWEST_WAVES + int(np.argmax((power / around)[FEWEST_WAVES:-1]))
    if power[peak] < LEAST_PEAK * around[peak]:
        return None
    trials = (peak + np.linspace(-1, 1, 2 * FINE_STEPS + 1)) / length
    responses = tapered @ np.exp(-2j * np.pi * np.outer(np.arange(length), trials))
    frequency = float(trials[np.mean(np.abs(responses) ** 2, 0).argmax()])
    waves, chance = _waves(lines, frequency), 2 * around[peak] / length  # the variance that noise gives each part
    size, scatter = np.median(np.abs(waves)), np.abs(waves).var()
    coherence = np.abs(np.mean(np.exp(1j * np.angle(waves[COHERENCE_LAG:] * waves[:-COHERENCE_LAG].conj()))))
    if scatter > chance + (MOST_SCATTER * size) ** 2 or coherence > MOST_COHERENCE:
        return None
    # The scene's part across the ripple's phase goes with it, and is as large as its part along it, which is seen.
    lost = max(scatter - chance, 0) / 2
    return Ripple(frequency=frequency, amplitude=float(np.sqrt(max(size**2 - scatter, 0))), width=width, error=lost)
