"""Finding the pixels in which a plane of a movie differs sharply from the one before, as where a molecule blinks.

`context.py` leaves such jumps out of its means over many neighbouring planes. In a mean a jump would be too faint for
the network to reject, and it would show as a ghost in all the other planes.
"""

import torch
from torch import Tensor

from napari_esure.data.arrays import box_sums, dilate
from napari_esure.noise.batch import BatchNoise

BOX_SIDE = 5  # pixels, of the boxes whose means are compared; it suits a Gaussian spot of σ 1.5 pixels
# The standard errors by which the means must differ for a jump. A spot with a peak signal-to-noise ratio of 4 gives
# 6.5, and noise alone exceeds this threshold in one box of 16,000.
MIN_Z_SCORE = 4.0
DILATION_SIDE = 7  # pixels; a square of this side is marked around each jump, which takes in the spot's rim


def find_jumps(planes: Tensor, before: Tensor, is_valid: Tensor, noise: BatchNoise) -> Tensor:
    """Return where two sets of planes differ by more than their noise.

    Parameters
    ----------
    planes, before : tensor of (plane, component, y, x)
        The planes, and the one before each, in the units of `noise`. A component is a colour, or a real or imaginary
        part.
    is_valid : boolean tensor of (plane, 1, y, x)
        The pixels that are valid in both.
    noise : BatchNoise
        The noise of one plane.

    Returns
    -------
    boolean tensor of (plane, 1, y, x)
        The pixels in or near a jump of any component.
    """
    means, means_before = box_sums(torch.stack([planes, before]) * (is_valid / BOX_SIDE**2), BOX_SIDE)
    difference_variance = 2 * noise.std((means + means_before) / 2).square() * noise.variance_of_mean(BOX_SIDE)
    is_jump = (means - means_before).square() > MIN_Z_SCORE**2 * difference_variance
    return dilate(is_jump.any(1, keepdim=True), DILATION_SIDE)
