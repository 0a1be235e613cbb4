"""The forward model of MRI: coil sensitivities, the Fourier transform, and a sampling mask.

k-space is centred, with its zero frequency at index ``size // 2``, and the transform is orthonormal.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array


@dataclass(frozen=True)
class Fourier:
    """The operator ``y[coil] = mask * FFT(sum over sets of maps[coil, set] * x[set])``.

    Attributes
    ----------
    mask : ndarray of bool
        Where k-space was sampled, as (y, x) or (z, y, x).
    maps : ndarray
        The coils' sensitivities, as (coil, set, ...). Each set of maps has an image of its own. A second set holds
        the part of an object that wraps around the field of view.
    """

    mask: Array
    maps: Array

    def forward(self, x: Array) -> Array:
        """Return k-space as (coil, ...), for images as (set, ...)."""
        axes = range(1, x.ndim)
        coil_images = (self.maps * x).sum(axis=1)
        kspace = fft.fftn(fft.ifftshift(coil_images, axes), axes=axes, norm="ortho")
        return self.mask * fft.fftshift(kspace, axes)

    def adjoint(self, y: Array) -> Array:
        """Return images as (set, ...), for k-space as (coil, ...)."""
        return np.sum(self.maps.conj() * to_coil_images(self.mask * y)[:, None], axis=0)


def to_coil_images(kspace: Array) -> Array:
    """Return the inverse Fourier transform of each coil of (coil, ...)."""
    axes = range(1, kspace.ndim)
    return fft.fftshift(fft.ifftn(fft.ifftshift(kspace, axes), axes=axes, norm="ortho"), axes)
