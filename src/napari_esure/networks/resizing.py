"""Shrinking and enlarging planes, which are the last two axes of a tensor.

On a processor these functions are several times as quick as torch's `avg_pool2d` and `interpolate`.
"""

import torch
from torch import Tensor
from torch.nn import functional


def average_pool(planes: Tensor, side: int, step: int) -> Tensor:
    """Return the means over square boxes of `side` pixels, which lie `step` pixels apart.

    The result is smaller by the factor `step`. Where a box reaches beyond the plane, the edge pixel is repeated.
    """
    if side == 1:
        return planes
    if side > step:
        before = (side - step) // 2
        after = side - step - before
        padded = functional.pad(planes.flatten(0, -3), (before, after, before, after), mode="replicate")
        planes = padded.unflatten(0, planes.shape[:-2])
    for axis in (-2, -1):
        first, second, *others = planes.unfold(axis, side, step).unbind(-1)
        planes = first + second  # a new tensor, to which the others can be added in place
        for other in others:
            planes += other
    return planes.mul_(1 / side**2)


def upsample(planes: Tensor, factor: int) -> Tensor:
    """Enlarge planes by bilinear interpolation. The `factor` must be even."""
    # The first and last rows are repeated, so that every new row lies between two old ones.
    padded = torch.cat([planes[..., :1, :], planes, planes[..., -1:, :]], -2)
    along_x = functional.interpolate(padded.flatten(0, -3), scale_factor=factor, mode="linear")
    fractions = torch.linspace(0.5 / factor, 1 - 0.5 / factor, factor, dtype=planes.dtype, device=planes.device)
    along_both = torch.lerp(along_x[:, :-1, None], along_x[:, 1:, None], fractions[:, None]).flatten(1, 2)
    margin = factor // 2
    return along_both[:, margin:-margin].unflatten(0, planes.shape[:-2])
