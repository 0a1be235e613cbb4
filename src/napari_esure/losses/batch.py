"""What a loss is computed on (a batch of patches), and what it returns.

Images are tensors of (patch, component, y, x), with one component if grey, two if complex and three if RGB. They are in
standard units, that is, shifted and scaled so that the noise's standard deviation is 1 at the mean brightness. The
name `y` is also used for the noisy image, as in the formulas of the losses.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise

# The side, in pixels, of the square over which `ring_mean` estimates the local brightness. It is a judgement: a larger
# square is less noisy, but less local.
RING_SIDE = 5


@dataclass(frozen=True)
class Batch:
    """Some patches of the training data.

    Attributes
    ----------
    y : tensor of (patch, component, y, x)
        The noisy images.
    target : tensor like `y`
        What the output is compared with: `y` itself, a second exposure, or a weighted mean of the two.
    reference : tensor like `y`, or None
        The clean images, if the user gave them. They serve only to report the true error, and no loss uses them.
    loss_mask : tensor of (patch, 1, y, x)
        1 for the pixels whose loss counts, and 0 for the others.
    noise : BatchNoise
        The noise model of each patch of `y`.
    covariance_ratio : tensor of (patch, 1, 1, 1)
        The covariance between the noises of `target` and `y`, over the variance that `noise` gives. It is 1 if the
        target is `y`, unless the loss raises it to allow for an underestimated variance.
    unit : tensor that broadcasts against `y`
        The size of one standard unit in the data's own units. For additive noise, that is its standard deviation.
    neighbours : Neighbours or None
        The means of neighbouring planes, which help to restore a plane of a stack.
    has_second_exposure : bool
        Whether the data have a second exposure, from which the target may be made.
    """

    y: Tensor
    target: Tensor
    reference: Tensor | None
    loss_mask: Tensor
    noise: BatchNoise
    covariance_ratio: Tensor
    unit: Tensor
    neighbours: Neighbours | None
    has_second_exposure: bool


@dataclass(frozen=True)
class LossTerms:
    """What a loss gives for each pixel of a batch. Every tensor is (patch, component, y, x).

    Attributes
    ----------
    risk
        The value whose mean is minimised. For most losses it estimates the squared error.
    propagated
        The covariance between the target's noise and the output, which is how much noise the denoiser lets through.
        It is 0 if the loss does not estimate it.
    restored
        The denoiser's output.
    """

    risk: Tensor
    propagated: Tensor
    restored: Tensor


def ring_mean(y: Tensor) -> Tensor:
    """Return the mean of the pixels around each pixel, without that pixel.

    This estimates the local brightness without the pixel's own noise. A loss would be biased if its weights depended
    on that noise.
    """
    # An extra patch of ones counts the pixels in each square, which are fewer at the edges.
    with_ones = torch.cat([y, torch.ones_like(y[:1])])
    sums = functional.avg_pool2d(with_ones, RING_SIDE, stride=1, padding=RING_SIDE // 2, divisor_override=1)
    return (sums[:-1] - y) / (sums[-1:] - 1)
