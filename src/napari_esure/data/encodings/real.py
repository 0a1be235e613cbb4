"""The base class of the encodings, which also serves grey images, and the encoding of RGB images.

An encoding converts a pixel's stored values, its *samples*, to the real *components* that the network denoises, and
back. Grey and RGB values need no conversion.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray


@dataclass(frozen=True)
class Encoding:
    """One real value for each pixel, which is restored as it is. The other encodings override what differs.

    Stored samples are (..., sample, y, x), and decoded planes are (..., component, y, x). Arguments that are typed
    `AnyArray` may be torch tensors.

    Attributes
    ----------
    name : str
        What messages and model files call the encoding.
    components : int
        The number of real components in a decoded pixel.
    verb : str
        One word for what is done to the image, for messages and names.
    job : str
        A fuller account of what is done, so that a user who wanted despeckling sees that the image was denoised, or the
        reverse.
    residual_name : str
        What the user interface calls the result of `residual`.
    is_linear : bool
        Whether decoding is linear, so that exposures can be averaged as they are stored.
    is_real : bool
        Whether the pixels are restored as real values, which have a brightness and may have an offset. It is false
        only where complex values keep their phase; complex values that are decoded to an intensity count as real.
    looks : float or None
        The number of looks of the speckle (independent intensities averaged in a pixel), if the encoding fixes it.
    """

    name: ClassVar[str] = "grey"
    components: ClassVar[int] = 1
    verb: ClassVar[str] = "denoised"
    job: ClassVar[str] = "denoised"
    residual_name: ClassVar[str] = "Residual"
    is_linear: ClassVar[bool] = True
    is_real: ClassVar[bool] = True
    looks: ClassVar[float | None] = None

    def decode(self, samples: AnyArray) -> AnyArray:
        """Convert stored samples to the components that are restored."""
        return samples

    def encode(self, plane: AnyArray) -> AnyArray:
        """Convert components to the samples that a result stores."""
        return plane

    def result_dtype(self, needs_double: bool) -> np.dtype[Any]:
        """Return the type of a result, in double or in single precision."""
        return np.dtype(np.float64 if needs_double else np.float32)

    def group_by_noise_model(self, planes: Sequence[Array]) -> list[list[Array]]:
        """Split planes of (component, y, x) into 2D images, with one list for each noise model that is to be fitted."""
        return [[plane[component] for plane in planes] for component in range(self.components)]

    def find_global_phase(self, planes: Sequence[Array], sigma: float) -> float | None:
        """Return the phase to take out of all pixels before denoising, in radians. Real values have none, and give 0.

        None means that the network should take out a local phase instead. `planes` are some of the channel's decoded
        planes, and `sigma` is the standard deviation of the noise in each component.
        """
        return 0.0

    def rotate_phase(self, plane: AnyArray, phase: float) -> AnyArray:
        """Add a phase, in radians, to every pixel. Real values stay as they are."""
        return plane

    def residual(self, noisy: AnyArray, restored: AnyArray) -> AnyArray:
        """Return what denoising removed from a decoded plane."""
        with np.errstate(invalid="ignore"):  # an infinite pixel gives NaN
            return noisy - restored

    def to_display(self, plane: Array) -> Array:
        """Return a plane of (component, y, x) as a picture with one grey component, or with three for RGB."""
        return plane


class Colour(Encoding):
    """Red, green and blue, which are restored together."""

    name = "RGB"
    components = 3
