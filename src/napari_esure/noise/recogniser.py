"""The interface by which a family of noise, such as speckle, is recognised in an image.

Each subclass of `NoiseModel` holds a `Recogniser` in its class attribute `recogniser`. Its methods are given windows:
parts of the image, with NaN at invalid pixels. The windows of `is_evident` are 2-D. Those of the other methods are
(component, y, x), where a component is a colour, or the real or imaginary part of complex data.

An encoding says how stored values become those that are denoised, as when decibels are turned into intensities.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from napari_esure.data.array_types import Array
from napari_esure.data.encodings import Encoding
from napari_esure.noise.estimation.variance import VarianceCurve
from napari_esure.settings import NoiseSettings

if TYPE_CHECKING:
    from napari_esure.noise.model import NoiseModel


class Recogniser:
    """The tests of whether an image has the noise of one family, and the choice of how its values must then be read.

    A family may override any method. With none overridden, it is used only when the user asks for it, and it takes
    the values as they are stored.
    """

    def is_evident(self, windows: Sequence[Array]) -> bool:
        """Return whether the distribution of the values shows this noise, before any variance is measured."""
        return False

    def explains(self, curve: VarianceCurve, gain: float | None) -> bool:
        """Return whether this family fits the variance by brightness better than those listed before it.

        The order is that of `settings.Family`. `gain` is the slope of the variance, if it is known.
        """
        return False

    def choose_encoding(self, stored: Encoding, windows: Sequence[Array], settings: NoiseSettings) -> Encoding:
        """Choose the encoding for values with this noise. Raise `InputError` if the values cannot have this noise.

        `stored` is the encoding that the type of the data implies, such as grey, colour or complex.
        """
        return stored

    def find_warnings(self, encoding: Encoding, windows: Sequence[Array], found: NoiseModel) -> Iterator[str]:
        """Yield warnings that this family was wrongly chosen or passed over.

        `found` is the model that was chosen. Each warning is a sentence without its subject, which is the image's name.
        """
        yield from ()
