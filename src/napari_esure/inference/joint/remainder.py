"""Find the places where the remainder of joined channels holds more than noise, and keep it there.

The basis misses a spectrum that only a few pixels have. So the remainder is tested at every place and at several
scales: in each channel, in sums of adjacent channels, and by its energy in all. Where any test is significant, a
*gate* opens for all channels alike. The result there is the whole spectrum, so nothing is lost, and nothing of it leaks
into other channels. A gate opens the bands of a Laplacian pyramid (Burt and Adelson, 1983) from its own scale upwards.

Tensors are (channel, component, y, x) in whitened units, with sides that are multiples of `GRID`. Level 0 of the
pyramid has the image's resolution, and each further level has half that of the one before.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from napari_esure.data.array_types import Array
from napari_esure.inference.filters import blur, local_maximum, local_mean, ramp
from napari_esure.networks.resizing import average_pool, upsample
from napari_esure.noise.autocorrelation import WHITE, Lags

LEVEL_COUNT = 4  # the last has a blur of 9 pixels; anything wider and significant has a principal component
GRID = 2 ** (LEVEL_COUNT - 1)
LEVEL_BLUR = 1.0  # the standard deviation of the Gaussian filter of each level, in its own pixels
GATE_SIDE = 5  # pixels of its level, around a significant one, over which a gate is open; it takes in a spot's rim

# A gate that opens by chance lets the noise of all C channels through, so chance must be the rarer the more there are.
# The gate is half open at the z-score whose tail holds about `FALSE_ALARMS` / C².
FALSE_ALARMS = 1e-4
GATE_FADE = 0.5  # standard errors on either side of that, between which it opens
VARIANCE_TOLERANCE = 1.3  # the factor by which the energy may exceed that of the noise, whose model is not exact


class RemainderTest:
    """The evidence against pure noise in a box of the remainder, gathered from one chunk of channels after another.

    Parameters
    ----------
    autocorrelation : Lags
        That of the noise, within a plane.
    channel_count : int
        The number of channels that have noise.
    rank : int
        The number of eigenimages, each of which takes one degree of freedom from the remainder.
    """

    def __init__(self, autocorrelation: Lags, channel_count: int, rank: int) -> None:
        self._filters = [_describe_filter(autocorrelation, sigma) for sigma in _list_blurs()]
        self._channel_count = channel_count
        self._degrees_of_freedom = max(channel_count - rank, 1)
        # For the pixels themselves, and then for each level: the highest squared z-score, and the sum of them all.
        self._peaks = [torch.zeros(())] * len(self._filters)
        self._energies = [torch.zeros(())] * len(self._filters)

    def add(self, remainder: Tensor, variance: Tensor, photon_values: Tensor) -> None:
        """Test some channels, given the variance of their noise and, as (channel, 1, 1, 1), the size of a photon."""
        self._add_scale(0, remainder, variance, photon_values)
        for level in range(LEVEL_COUNT):
            if level:
                remainder = _halve(remainder)
                variance = _halve(variance)
            remainder = blur(remainder, LEVEL_BLUR)
            variance = local_mean(variance, LEVEL_BLUR)
            self._add_scale(level + 1, remainder, variance, photon_values)

    def make_gates(self) -> list[Tensor]:
        """Return how far the gate of each level is open, from 0 to 1, as (1, 1, y, x)."""
        threshold = math.sqrt(2 * math.log(self._channel_count**2 / FALSE_ALARMS))
        significances = [
            ramp(peaks.sqrt().maximum(self._score_energy(energy)), threshold - GATE_FADE, threshold + GATE_FADE)
            for peaks, energy in zip(self._peaks, self._energies, strict=True)
        ]
        gates = [local_maximum(significances[0].maximum(significances[1]), GATE_SIDE)]
        for significance in significances[2:]:
            finer = functional.max_pool2d(gates[-1], 2)
            gates.append(local_maximum(finer.maximum(significance), GATE_SIDE))
        return gates

    def _add_scale(self, number: int, values: Tensor, variance: Tensor, photon_values: Tensor) -> None:
        variance_factor, peak_weight = self._filters[number]
        variance = variance_factor * variance
        photon_values = peak_weight * photon_values
        scores = _square_z_scores(values, variance, photon_values)
        self._energies[number] = self._energies[number] + scores.mean(1, keepdim=True).sum(0, keepdim=True)
        while True:
            peaks = scores.sum(1, keepdim=True).amax(0, keepdim=True)
            self._peaks[number] = self._peaks[number].maximum(peaks)
            if len(values) < 2:
                return
            values = _sum_pairs(values)
            variance = _sum_pairs(variance)
            photon_values = _sum_pairs(photon_values) / 2
            scores = _square_z_scores(values, variance, photon_values)

    def _score_energy(self, energy: Tensor) -> Tensor:
        """Return the z-score of a χ² value, by the approximation of Wilson and Hilferty (1931)."""
        ratio = energy / self._channel_count / VARIANCE_TOLERANCE
        variance = 2 / (9 * self._degrees_of_freedom)
        return torch.as_tensor((ratio ** (1 / 3) - 1 + variance) / math.sqrt(variance))


def keep_gated(remainder: Tensor, gates: Sequence[Tensor]) -> Tensor:
    """Return the part of the remainder that the gates let through. Where all are open, that is the whole of it."""
    gate, *coarser_gates = gates
    if not coarser_gates:
        return gate * remainder
    coarser = _halve(blur(remainder, LEVEL_BLUR))
    band = remainder - upsample(coarser, 2)
    return gate * band + upsample(keep_gated(coarser, coarser_gates), 2)


def measure_passed_noise(gates: Sequence[Array]) -> float:
    """Return about what fraction of the variance of white noise some gates let through."""
    fractions_left = [_describe_filter(WHITE, sigma)[0] for sigma in _list_blurs()[:LEVEL_COUNT]]
    band_fractions = -np.diff(fractions_left, append=0)
    return float(band_fractions @ [np.mean(gate**2) for gate in gates])


def _square_z_scores(values: Tensor, variance: Tensor, photon_values: Tensor) -> Tensor:
    """Return squared z-scores that allow for the long tail of a few photons, as Bernstein's inequality does."""
    return values.square().div_(values.abs().mul_(photon_values / 3).add_(variance))


def _sum_pairs(channels: Tensor) -> Tensor:
    return channels[:-1:2] + channels[1::2]


def _halve(planes: Tensor) -> Tensor:
    return average_pool(planes, side=2, step=2)


def _list_blurs() -> list[float]:
    """Return the whole blur at each scale that is tested, as a standard deviation in the image's pixels."""
    variances = [0.0, LEVEL_BLUR**2]
    for level in range(1, LEVEL_COUNT):
        pixel_area = 4**level
        halving_variance = pixel_area / 16  # that of a mean of two pixels of the level before
        variances.append(variances[-1] + halving_variance + pixel_area * LEVEL_BLUR**2)
    return [math.sqrt(variance) for variance in variances]


def _describe_filter(autocorrelation: Lags, sigma: float) -> tuple[float, float]:
    """Return the fraction of the noise's variance that a Gaussian filter leaves, and the weight of its middle pixel."""
    if not sigma:
        return 1.0, 1.0
    middle = len(autocorrelation) // 2
    smoothed = ndimage.gaussian_filter(np.array(autocorrelation), math.sqrt(2) * sigma, mode="constant")
    peak_weight = 1 / (2 * math.pi * sigma**2)
    return max(float(smoothed[middle, middle]), peak_weight / 2), peak_weight  # never less than of white noise
