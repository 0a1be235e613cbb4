"""The options that shape a denoised result, whatever the model and the noise are: its passes, strength and type."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.settings import to_option_words


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The options that shape a result. They are checked here, so that a mistake costs no training.

    Attributes
    ----------
    passes : int or None
        How many flips and transposes of the image to restore and average. With None, the image's size decides.
    strength : float
        The result is ``strength * restored + (1 - strength) * image``.
    same_dtype : bool
        Whether a file is written in the input's type, rounded and clipped.
    """

    passes: int | None = None
    strength: float = 1.0
    same_dtype: bool = False

    def __post_init__(self) -> None:
        if self.passes is not None and not 1 <= self.passes <= ORIENTATIONS:
            raise InputError(f"passes is {self.passes}; it must be between 1 and {ORIENTATIONS}.")
        if not 0 <= self.strength <= 1:
            raise InputError(f"strength is {self.strength}; it must be between 0, for the input, and 1.")

    def choose_dtype(self, stack: Stack, computed: np.dtype[Any]) -> np.dtype[Any]:
        """Return the type in which to write the result of `stack`, given the type in which it is `computed`."""
        stored = stack.extras.get("dtype", stack.dtype)  # the original's type, if the stack was derived from another
        # A despeckled complex image is an intensity, whatever the input's type was.
        are_both_real_or_complex = (stored.kind == "c") == (computed.kind == "c")
        return stored if self.same_dtype and are_both_real_or_complex else computed

    def as_options(self) -> list[str]:
        """Return the command-line options that ask for the same."""
        return to_option_words(
            {
                "passes": self.passes,
                "dtype": "same" if self.same_dtype else None,
                "strength": float(self.strength) if self.strength < 1 else None,
            }
        )
