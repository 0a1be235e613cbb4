"""Undersampled k-space."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from napari_esure.data.stack import Array
from napari_esure.errors import InputError


class Fourier:
    """The centred, orthonormal transform, kept where the mask is not zero."""

    def __init__(self, mask: ArrayLike) -> None:
        self.mask = np.asarray(mask) != 0
        if self.mask.ndim not in (2, 3) or not self.mask.any():
            raise InputError(f"A mask is a 2D or 3D image with some samples; this one has shape {self.mask.shape}.")

    def check(self, shape: tuple[int, ...]) -> None:
        if shape != self.mask.shape:
            raise InputError(f"The mask has shape {self.mask.shape}, but the k-space has {shape}.")

    def forward(self, x: Array) -> Array:
        return np.asarray(self.mask * fft.fftshift(fft.fftn(fft.ifftshift(x), norm="ortho")))

    def adjoint(self, y: Array) -> Array:
        return np.asarray(fft.fftshift(fft.ifftn(fft.ifftshift(self.mask * y), norm="ortho")))
