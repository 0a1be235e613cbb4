"""The eight flips and transposes of an image. Each has a number, whose bits say which of them are made.

Training holds the number in a tensor on the device, so that one CUDA graph serves all. Its patches must be square.
"""

from typing import TypeAlias

from torch import Tensor

Orientation: TypeAlias = int | Tensor

ORIENTATIONS = 8
FLIP_X = 1
FLIP_Y = 2
TRANSPOSE = 4


def orient(images: Tensor, orientation: Orientation) -> Tensor:
    """Return images of (..., y, x) in an orientation."""
    return _flip(choose(orientation & TRANSPOSE, images.mT, images), orientation)


def undo_orientation(images: Tensor, orientation: Orientation) -> Tensor:
    """Undo `orient`."""
    images = _flip(images, orientation)
    return choose(orientation & TRANSPOSE, images.mT, images)


def choose(bit: Orientation, if_set: Tensor, otherwise: Tensor) -> Tensor:
    """Choose by a bit of an orientation, without reading it from the device."""
    if isinstance(bit, Tensor):
        return if_set.where(bit > 0, otherwise)
    return if_set if bit else otherwise


def _flip(images: Tensor, orientation: Orientation) -> Tensor:
    for bit, axis in ((orientation & FLIP_X, -1), (orientation & FLIP_Y, -2)):
        if isinstance(bit, Tensor) or bit:
            images = choose(bit, images.flip(axis), images)
    return images
