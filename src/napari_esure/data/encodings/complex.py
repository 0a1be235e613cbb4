"""The encoding of complex images with additive noise, such as MRI and radio-frequency data, whose phase is kept.

The network is given the real and the imaginary part. `Encoding` describes what each method is for.
"""

import cmath
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace
from napari_esure.data.encodings.real import Encoding

# The test of whether an image has a smooth local phase. Blurring keeps the signal's power if the phase is smooth, and
# cancels most of that power if the phase is random, as in speckle.
PHASE_BLUR_STD = 6  # pixels; about the width of the local mean from which the network takes the phase
MIN_COHERENT_FRACTION = 0.3  # of the signal's power, which the blur must keep; a judgement


class Complex(Encoding):
    """Complex values as two components, the real and the imaginary part, which share one noise model."""

    name = "complex"
    components = 2
    job = "thermal noise removed, phase kept"
    is_real = False  # no mean is subtracted, so that a change of phase is a plain rotation about zero

    def decode(self, samples: AnyArray) -> AnyArray:
        return array_namespace(samples).concatenate([samples.real, samples.imag], -3)

    def encode(self, plane: AnyArray) -> AnyArray:
        return plane[..., :1, :, :] + 1j * plane[..., 1:, :, :]

    def result_dtype(self, needs_double: bool) -> np.dtype[Any]:
        return np.dtype(np.complex128 if needs_double else np.complex64)

    def group_by_noise_model(self, planes: Sequence[Array]) -> list[list[Array]]:
        return [[component for plane in planes for component in plane]]

    def find_global_phase(self, planes: Sequence[Array], sigma: float) -> float | None:
        """Return None if the planes have a smooth local phase, and otherwise the phase of their sum.

        The phase of the sum means nothing in itself. But it rotates with the data, so subtracting it makes the result
        independent of the data's global phase.
        """
        finite = [np.nan_to_num(plane) for plane in planes]
        blur = (0, PHASE_BLUR_STD, PHASE_BLUR_STD)
        coherent_power = sum(np.square(ndimage.gaussian_filter(plane, blur)).sum() for plane in finite)
        signal_power = sum(np.nansum(plane**2 - sigma**2) for plane in planes)
        if coherent_power > MIN_COHERENT_FRACTION * signal_power:
            return None
        real, imaginary = np.sum([plane.sum((1, 2)) for plane in finite], axis=0)
        return float(np.arctan2(imaginary, real))

    def rotate_phase(self, plane: AnyArray, phase: float) -> AnyArray:
        return self.decode(self.encode(plane) * cmath.exp(1j * phase)) if phase else plane

    def to_display(self, plane: Array) -> Array:
        return np.hypot(plane[:1], plane[1:])
