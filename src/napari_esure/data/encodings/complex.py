"""Complex values, whose phase is kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_esure.data.encodings.real import Encoding
from napari_esure.data.stack import Array


class Complex(Encoding):
    """The real and imaginary parts share one noise model. Without an offset, a change of phase is a plain rotation."""

    name, components, job, has_offset = "complex", 2, "thermal noise removed, phase kept", False

    def decode(self, samples: Array) -> Array:
        return np.concatenate([samples.real, samples.imag])

    def encode(self, plane: Array) -> Array:
        return plane[:1] + 1j * plane[1:]

    def result_dtype(self, precise: bool) -> np.dtype[Any]:
        return np.dtype(np.complex128 if precise else np.complex64)

    def by_noise_model(self, planes: Sequence[Array]) -> list[list[Array]]:
        return [[part for plane in planes for part in plane]]

    def displayed(self, plane: Array) -> Array:
        return np.hypot(plane[:1], plane[1:])
