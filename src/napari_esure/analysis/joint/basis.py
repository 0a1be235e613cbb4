"""The few spectra that joined channels are mixtures of, and the noise of each channel.

Whitened values are ``(value - mean) / scale``, so that the noise of every channel has a variance of about 1. They may
be complex, and a variance is then that of the real or the imaginary part.
"""

from dataclasses import dataclass

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.validity import find_missing, inpaint


@dataclass(frozen=True, eq=False)
class Basis:
    """The principal components of some channels. Every array has a row for each channel.

    Attributes
    ----------
    means, scales : ndarray
        What whitens the channel. The scale of a channel without noise is 0, and such a channel is never changed.
    spectra : ndarray of (channel, eigenimage)
        Orthonormal columns, the strongest first.
    variances, slopes : ndarray
        The variance of the noise at a whitened brightness z is ``variances + slopes * z``. For Poisson noise, the slope
        is also the whitened value of one photon.
    sampled_pixels : int
        How many pixels of each channel the basis was fitted to.
    """

    means: Array
    scales: Array
    spectra: Array
    variances: Array
    slopes: Array
    sampled_pixels: int

    @property
    def rank(self) -> int:
        """The number of eigenimages."""
        return int(self.spectra.shape[1])

    @property
    def powers(self) -> Array:
        """The fraction of each eigenimage that lies in each channel, as (channel, eigenimage)."""
        return np.asarray(np.abs(self.spectra) ** 2)

    @property
    def leverages(self) -> Array:
        """The fraction of each channel's own noise that goes into the eigenimages, and not into the remainder."""
        return np.asarray(self.powers.sum(axis=1))

    @property
    def sigmas(self) -> Array:
        """The standard deviation of each channel's noise at its mean brightness, in the data's units."""
        return np.asarray(self.scales * np.sqrt(self.variances))

    def whiten(self, planes: Array, numbers: slice) -> Array:
        """Return some channels of (channel, y, x) in whitened units, with their missing pixels filled in."""
        centred = fill_missing(planes - self.means[numbers, None, None])
        centred *= invert_scales(self.scales[numbers])[:, None, None]
        return centred

    def project(self, whitened: Array, numbers: slice) -> Array:
        """Return what some whitened channels contribute to the eigenimages, as (eigenimage, y, x)."""
        return np.tensordot(self.spectra[numbers].conj().T, whitened, axes=1)

    def mix(self, eigenimages: Array, numbers: slice) -> Array:
        """Return the whitened channels that some eigenimages make up, as (channel, y, x)."""
        return np.tensordot(self.spectra[numbers], eigenimages, axes=1)

    def to_channels(self, eigenimages: Array, numbers: slice) -> Array:
        """Return the same as `mix`, in the data's units."""
        return np.asarray(
            self.means[numbers, None, None] + self.scales[numbers, None, None] * self.mix(eigenimages, numbers)
        )

    def predict_eigenimage_variances(self, eigenimages: Array) -> Array:
        """Return the variance of the noise at each pixel of each eigenimage, which follows its channels' brightness."""
        slopes = (self.powers.T * self.slopes) @ self.spectra
        variances = self.powers.T @ self.variances
        return np.asarray(variances[:, None, None] + np.tensordot(slopes, eigenimages, axes=1).real)


def invert_scales(scales: Array) -> Array:
    """Return the factors that whiten some channels. That of a channel without noise is 0, which leaves it out."""
    return np.asarray(1 / np.where(scales > 0, scales, np.inf))


def fill_missing(planes: Array) -> Array:
    """Return planes of (channel, y, x), with each missing pixel filled in from its surroundings in the same channel."""
    as_images = planes[:, None]
    return np.asarray(inpaint(as_images, find_missing(as_images))[:, 0])
