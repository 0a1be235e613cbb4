"""Complex values, whose phase is kept."""

import cmath
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace
from napari_esure.data.encodings.real import Encoding

# The network's local mean is about this wide, in pixels; and the share of the power that it must keep, a judgement.
PHASE_BLUR, MIN_COHERENCE = 6, 0.3


class Complex(Encoding):
    """The real and imaginary parts share one noise model. Without an offset, a change of phase is a plain rotation."""

    name, components, job, has_offset = "complex", 2, "thermal noise removed, phase kept", False

    def decode(self, samples: AnyArray) -> AnyArray:
        return array_namespace(samples).concatenate([samples.real, samples.imag], -3)

    def encode(self, plane: AnyArray) -> AnyArray:
        return plane[..., :1, :, :] + 1j * plane[..., 1:, :, :]

    def result_dtype(self, precise: bool) -> np.dtype[Any]:
        return np.dtype(np.complex128 if precise else np.complex64)

    def by_noise_model(self, planes: Sequence[Array]) -> list[list[Array]]:
        return [[part for plane in planes for part in plane]]

    def fixed_phase(self, planes: Sequence[Array], sigma: float) -> float | None:
        """Speckle has no local phase. That of the sum serves, only so that it turns as the data do."""
        known = [np.nan_to_num(plane) for plane in planes]
        smooth = sum(np.square(ndimage.gaussian_filter(plane, (0, PHASE_BLUR, PHASE_BLUR))).sum() for plane in known)
        if smooth > MIN_COHERENCE * sum(np.nansum(plane**2 - sigma**2) for plane in planes):
            return None
        real, imaginary = np.sum([plane.sum((1, 2)) for plane in known], 0)
        return float(np.arctan2(imaginary, real))

    def rotate_phase(self, plane: AnyArray, phase: float) -> AnyArray:
        return self.decode(self.encode(plane) * cmath.exp(1j * phase)) if phase else plane

    def to_display(self, plane: Array) -> Array:
        return np.hypot(plane[:1], plane[1:])
