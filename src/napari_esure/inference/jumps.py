"""Where a plane differs sharply from the one before, as where a molecule blinks.

That is left out of the spans' means. In them it would be too faint to notice, and show as a ghost in all other planes.
"""

import torch
from torch import Tensor

from napari_esure.data.arrays import box_sums, dilate
from napari_esure.noise.batch import BatchNoise

BOX_SIDE = 5  # pixels, in which planes are compared; it suits a spot of σ 1.5 pixels
MIN_Z_SCORE = 4.0  # a spot with a peak SNR of 4 gives 6.5, and noise passes this in one box of 16,000
RIM_SIDE = 7  # pixels; it takes in the spot's rim


def find_jumps(planes: Tensor, before: Tensor, is_known: Tensor, noise: BatchNoise) -> Tensor:
    """Return where two sets of planes differ by more than noise, as (plane, 1, y, x).

    The planes are in standard units, and `is_known` marks the pixels that both hold.
    """
    now, then = box_sums(torch.stack([planes, before]) * (is_known / BOX_SIDE**2), BOX_SIDE)
    variance = 2 * noise.std((now + then) / 2).square() * noise.variance_of_mean(BOX_SIDE)
    is_jump = (now - then).square() > MIN_Z_SCORE**2 * variance
    jumps: Tensor = dilate(is_jump.any(1, keepdim=True), RIM_SIDE)
    return jumps
