"""Linear measurements, on NumPy arrays."""

from typing import Protocol

from napari_esure.data.stack import Array


class Operator(Protocol):
    """Maps an image to its measurements; `adjoint` is the conjugate transpose of `forward`."""

    def forward(self, x: Array, /) -> Array: ...
    def adjoint(self, y: Array, /) -> Array: ...
