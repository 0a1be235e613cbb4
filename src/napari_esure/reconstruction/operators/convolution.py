"""Blur by a point spread function."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from napari_esure.data.stack import Array
from napari_esure.errors import InputError


class Convolution:
    """The PSF is scaled to sum to 1 and centred on index ``size // 2``. The image is mirrored at its borders."""

    def __init__(self, psf: ArrayLike) -> None:
        kernel = np.asarray(psf)
        if kernel.ndim not in (2, 3) or kernel.dtype.kind not in "iuf":
            raise InputError(
                f"A PSF is a real 2D or 3D image; this one has shape {kernel.shape} and type {kernel.dtype}."
            )
        if not (np.isfinite(kernel).all() and kernel.sum(dtype=float) > 0):
            raise InputError("A PSF must be finite and have a positive sum.")
        self.psf = (kernel / kernel.sum(dtype=float)).astype(np.float32)
        self._margins = [(size - 1 - size // 2, size // 2) for size in kernel.shape]
        self._spectra: dict[tuple[int, ...], Array] = {}

    def check(self, shape: tuple[int, ...]) -> None:
        if len(shape) != self.psf.ndim or any(size > side for size, side in zip(self.psf.shape, shape, strict=True)):
            raise InputError(f"The PSF has shape {self.psf.shape}, which does not fit within images of shape {shape}.")

    def forward(self, x: Array) -> Array:
        blurred = self._filtered(np.pad(x, self._margins, "symmetric"), conjugate=False)
        return blurred[tuple(slice(size - 1, None) for size in self.psf.shape)]

    def adjoint(self, y: Array) -> Array:
        spread = self._filtered(np.pad(y, [(size - 1, 0) for size in self.psf.shape]), conjugate=True)
        for axis, (before, after) in enumerate(self._margins):  # fold the mirrored margins back in
            head, body, tail = np.split(np.moveaxis(spread, axis, 0), [before, spread.shape[axis] - after])
            body[:before] += head[::-1]
            body[len(body) - after :] += tail[::-1]
            spread = np.moveaxis(body, 0, axis)
        return spread

    def _filtered(self, padded: Array, conjugate: bool) -> Array:
        if np.iscomplexobj(padded):
            return np.asarray(self._filtered(padded.real, conjugate) + 1j * self._filtered(padded.imag, conjugate))
        shape = tuple(fft.next_fast_len(side, real=True) for side in padded.shape)
        if shape not in self._spectra:
            self._spectra[shape] = fft.rfftn(self.psf, shape)
        spectrum = self._spectra[shape].conj() if conjugate else self._spectra[shape]
        filtered: Array = fft.irfftn(fft.rfftn(padded, shape) * spectrum, shape)
        return filtered[tuple(map(slice, padded.shape))]
