"""The eight flips and transposes of an image, which augment the data in training and are averaged over in restoring.

An orientation is a number from 0 to 7, whose bits say which flips and whether the transpose are made. Training holds
the number in a tensor on the device, so that one CUDA graph serves all orientations. Python cannot branch on such a
tensor without waiting for the device. So both the image and its transpose are computed, and `torch.where` picks one.
That needs the two to have the same shape, so the images must then be square.
"""

from typing import TypeAlias

from torch import Tensor

Orientation: TypeAlias = int | Tensor

ORIENTATIONS = 8  # every combination of the three bits

# The bits of an orientation. The transpose is made first.
FLIP_X = 1
FLIP_Y = 2
TRANSPOSE = 4


def orient(images: Tensor, orientation: Orientation) -> Tensor:
    """Flip and transpose images of (..., y, x) into an orientation."""
    images = choose_by_bit(orientation & TRANSPOSE, images.mT, images)
    return _flip(images, orientation)


def undo_orientation(images: Tensor, orientation: Orientation) -> Tensor:
    """Reverse the flips and the transpose that `orient` made for this orientation."""
    images = _flip(images, orientation)
    return choose_by_bit(orientation & TRANSPOSE, images.mT, images)


def choose_by_bit(bit: int | Tensor, if_set: Tensor, otherwise: Tensor) -> Tensor:
    """Return one of two tensors by a bit of an orientation, without reading that bit from the device.

    `bit` is an orientation with all other bits cleared, such as ``orientation & TRANSPOSE``, so it is 0 unless set.
    """
    if isinstance(bit, Tensor):
        return if_set.where(bit > 0, otherwise)
    return if_set if bit else otherwise


def _flip(images: Tensor, orientation: Orientation) -> Tensor:
    for bit, axis in ((orientation & FLIP_X, -1), (orientation & FLIP_Y, -2)):
        if isinstance(bit, Tensor) or bit:  # a bit on the device is not known here, so the flip must be computed
            images = choose_by_bit(bit, images.flip(axis), images)
    return images
