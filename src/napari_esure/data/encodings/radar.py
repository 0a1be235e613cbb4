"""The ways in which a speckled image is stored. Each is restored as an intensity."""

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, is_tensor
from napari_esure.data.encodings.real import Encoding


class Intensity(Encoding):
    name, verb, job, residual_name = "intensity", "despeckled", "despeckled", "Ratio"

    def residual(self, noisy: AnyArray, restored: AnyArray) -> AnyArray:
        with np.errstate(all="ignore"):
            return noisy / restored

    def to_display(self, plane: Array) -> Array:
        return np.sqrt(plane)


class Amplitude(Intensity):
    name, is_linear = "amplitude", False

    def decode(self, samples: AnyArray) -> AnyArray:
        return samples**2

    def encode(self, plane: AnyArray) -> AnyArray:
        return array_namespace(plane).sqrt(plane)


class Decibels(Intensity):
    name, is_linear = "db", False

    def decode(self, samples: AnyArray) -> AnyArray:
        return 10 ** (samples / 10)

    def encode(self, plane: AnyArray) -> AnyArray:
        with np.errstate(divide="ignore"):
            return 10 * array_namespace(plane).log10(plane)


class SingleLook(Intensity):
    """Complex values, whose phase is all speckle."""

    name, is_linear, looks = "single-look complex", False, 1.0
    job = "despeckled; the result is an intensity, without phase"

    def decode(self, samples: AnyArray) -> AnyArray:
        is_complex = samples.is_complex() if is_tensor(samples) else np.iscomplexobj(samples)
        return abs(samples) ** 2 if is_complex else samples  # a result is an intensity already
