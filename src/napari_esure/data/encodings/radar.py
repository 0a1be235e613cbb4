"""The encodings of images with speckle, such as those of radar.

Such an image may be stored as an intensity, an amplitude, decibels or complex values. Each is decoded to an intensity,
in which speckle is a multiplicative noise, and that intensity is what is restored. `Encoding` describes what each
method is for.
"""

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, is_tensor
from napari_esure.data.encodings.real import Encoding


class Intensity(Encoding):
    """Values that are intensities already. Speckle multiplies them, so what was removed is a ratio."""

    name = "intensity"
    verb = "despeckled"
    job = "despeckled"
    residual_name = "Ratio"

    def residual(self, noisy: AnyArray, restored: AnyArray) -> AnyArray:
        with np.errstate(all="ignore"):
            return noisy / restored

    def to_display(self, plane: Array) -> Array:
        return np.sqrt(plane)  # the amplitude, whose narrower range shows more


class Amplitude(Intensity):
    """Amplitudes, which are the square roots of intensities."""

    name = "amplitude"
    is_linear = False

    def decode(self, samples: AnyArray) -> AnyArray:
        return samples**2

    def encode(self, plane: AnyArray) -> AnyArray:
        return array_namespace(plane).sqrt(plane)


class Decibels(Intensity):
    """Intensities in decibels, which are 10 log10(intensity)."""

    name = "db"
    is_linear = False

    def decode(self, samples: AnyArray) -> AnyArray:
        return 10 ** (samples / 10)

    def encode(self, plane: AnyArray) -> AnyArray:
        with np.errstate(divide="ignore"):
            return 10 * array_namespace(plane).log10(plane)


class SingleLook(Intensity):
    """Single-look complex (SLC) values. Their phase is all speckle, so only the intensity is restored."""

    name = "single-look complex"
    is_linear = False
    looks = 1.0
    job = "despeckled; the result is an intensity, without phase"

    def decode(self, samples: AnyArray) -> AnyArray:
        is_complex = samples.is_complex() if is_tensor(samples) else np.iscomplexobj(samples)
        return abs(samples) ** 2 if is_complex else samples  # real samples are a result's, and so an intensity already
