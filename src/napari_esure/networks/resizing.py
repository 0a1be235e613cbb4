"""Shrinking and enlarging planes, several times as quickly as `avg_pool2d` and `interpolate` do on a processor."""

import torch
from torch import Tensor
from torch.nn import functional


def average_pool(planes: Tensor, side: int, step: int) -> Tensor:
    """Return the means over square boxes, one for each step. Beyond the edges, the last pixel is repeated."""
    if side == 1:
        return planes
    if side > step:
        margins = (side - step) // 2, (side - step + 1) // 2
        planes = functional.pad(planes.flatten(0, -3), margins * 2, "replicate").unflatten(0, planes.shape[:-2])
    for axis in (-2, -1):
        first, second, *others = planes.unfold(axis, side, step).unbind(-1)
        planes = first + second
        for other in others:
            planes += other
    return planes.mul_(1 / side**2)


def upsample(planes: Tensor, factor: int) -> Tensor:
    """Interpolate planes bilinearly, to sides that are an even `factor` as long."""
    rows = torch.cat([planes[..., :1, :], planes, planes[..., -1:, :]], -2)
    wide = functional.interpolate(rows.flatten(0, -3), scale_factor=factor, mode="linear")
    fractions = torch.linspace(0.5 / factor, 1 - 0.5 / factor, factor, dtype=planes.dtype, device=planes.device)
    between = torch.lerp(wide[:, :-1, None], wide[:, 1:, None], fractions[:, None]).flatten(1, 2)
    return between[:, factor // 2 : -factor // 2].unflatten(0, planes.shape[:-2])
