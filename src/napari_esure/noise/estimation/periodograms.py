"""The power of square blocks by frequency."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from scipy import fft

from napari_esure.data.stack import Array

Ring: TypeAlias = tuple[float, float]  # of frequencies, in cycles a pixel


def taper(side: int) -> Array:
    """A sine window of unit norm, so that strong low frequencies leak little."""
    return np.sin(np.pi * (np.arange(side) + 0.5) / side) * np.sqrt(2 / side)


@dataclass(frozen=True)
class Periodograms:
    power: Array  # block, y, x; white noise gives its variance

    @classmethod
    def of(cls, blocks: Array) -> Self:
        window = np.outer(*[taper(blocks.shape[-1])] * 2)
        means = (blocks * window).sum((1, 2), keepdims=True) / window.sum()
        return cls(np.abs(fft.fft2((blocks - means) * window)) ** 2)

    @property
    def side(self) -> int:
        return int(self.power.shape[-1])

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.power.mean(0))

    @cached_property
    def frequency(self) -> Array:
        return np.asarray(np.hypot(*np.meshgrid(*[fft.fftfreq(self.side)] * 2)))

    @property
    def off_axes(self) -> Array:
        """The frequencies that row and column offsets do not have."""
        return np.outer(*[np.arange(self.side) > 0] * 2)

    def within(self, ring: Ring) -> Array:
        return (ring[0] <= self.frequency) & (self.frequency < ring[1])

    def energies(self, ring: Ring) -> Array:
        return np.asarray(self.power[:, self.within(ring)].mean(1))

    def level(self, ring: Ring) -> float:
        return float(self.mean[self.within(ring)].mean())

    def select(self, chosen: Array) -> Self:
        return replace(self, power=self.power[chosen])

    def whitened(self) -> Self:
        return replace(self, power=self.power / (self.mean + 1e-300))

    def overlap(self, radius: int) -> Array:
        """The factor by which the window lowers the covariance at each lag."""
        along = np.correlate(taper(self.side), taper(self.side), "full")[self.side - 1 - radius : self.side + radius]
        return np.outer(along, along)

    def seen(self, radius: int) -> Array:
        """M, such that a covariance C out to this lag gives the mean periodogram M C Mᵀ."""
        waves = np.exp(-2j * np.pi * np.outer(fft.fftfreq(self.side), np.arange(-radius, radius + 1)))
        return np.asarray(waves * self.overlap(radius)[radius])
