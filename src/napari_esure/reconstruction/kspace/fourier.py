"""Undersampled k-space."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from napari_esure.data.array_types import Array


@dataclass(frozen=True)
class Fourier:
    """From an image for each set of maps to each coil's centred, orthonormal transform, where the mask is true."""

    mask: Array
    maps: Array  # coil, set, and the mask's axes

    def forward(self, x: Array) -> Array:
        axes = range(1, x.ndim)
        return self.mask * fft.fftshift(
            fft.fftn(fft.ifftshift((self.maps * x).sum(1), axes), axes=axes, norm="ortho"), axes
        )

    def adjoint(self, y: Array) -> Array:
        return np.sum(self.maps.conj() * coil_images(self.mask * y)[:, None], 0)


def coil_images(kspace: Array) -> Array:
    """The first axis is the coil."""
    axes = range(1, kspace.ndim)
    return fft.fftshift(fft.ifftn(fft.ifftshift(kspace, axes), axes=axes, norm="ortho"), axes)
