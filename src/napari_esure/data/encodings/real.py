"""Real values, which are restored as they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray


@dataclass(frozen=True)
class Encoding:
    """One real value a pixel. The other encodings override what differs.

    Planes are (..., component, y, x). Those that are typed `AnyArray` may be tensors.
    """

    name: ClassVar[str] = "grey"
    components: ClassVar[int] = 1
    verb: ClassVar[str] = "denoised"
    job: ClassVar[str] = "denoised"  # what is done, since a user may have meant the other job
    residual_name: ClassVar[str] = "Residual"
    is_linear: ClassVar[bool] = True  # so that stored exposures can be averaged
    has_offset: ClassVar[bool] = True  # so that no value, not even zero, is special
    looks: ClassVar[float | None] = None  # where the encoding fixes them

    def decode(self, samples: AnyArray) -> AnyArray:
        return samples

    def encode(self, plane: AnyArray) -> AnyArray:
        return plane

    def result_dtype(self, precise: bool) -> np.dtype[Any]:
        return np.dtype(np.float64 if precise else np.float32)

    def by_noise_model(self, planes: Sequence[Array]) -> list[list[Array]]:
        """The images that each noise model is measured on."""
        return [[plane[part] for plane in planes] for part in range(self.components)]

    def fixed_phase(self, planes: Sequence[Array], sigma: float) -> float | None:
        """What is taken out of all pixels alike; None if the network takes out a local phase."""
        return 0.0

    def rotate_phase(self, plane: AnyArray, phase: float) -> AnyArray:
        return plane

    def residual(self, noisy: AnyArray, restored: AnyArray) -> AnyArray:
        with np.errstate(invalid="ignore"):  # an infinite pixel has none
            return noisy - restored

    def to_display(self, plane: Array) -> Array:
        """As a grey or RGB picture."""
        return plane


class Colour(Encoding):
    """Red, green and blue, which are restored together."""

    name, components = "RGB", 3
