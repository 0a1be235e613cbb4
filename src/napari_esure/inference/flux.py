"""Conserving flux. A network that lowers the squared error may still lose or invent light, most of all in the dark."""

import itertools
import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.inference.refits import fit_amplitude
from napari_esure.networks.model import GRID
from napari_esure.noise.autocorrelation import correlation_area
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.model import NoiseModel

NARROW_CELLS = 5  # of the grid, over which the residual is averaged twice; with fewer, more noise comes back
WIDE_CELLS = 9  # the most that the halo of a tile allows
MAX_CORRELATION_AREA = 3  # pixels; noise that is more correlated averages out too slowly over the narrow window
CLASS_RATIO = 4.0  # cells are classed by their variance, in steps of this
CLASSES = range(-4, 7)  # counted from that of the mean brightness
DARKEST_SHARE = 0.02  # of the spread's square is added to the variance, so that light can return to a black region


def window_cells(noise: NoiseModel, *, has_neighbours: bool = False) -> int:
    """Return the width of the window over which flux is conserved, in cells of the grid.

    The window gives some noise back. It is wide where that would show: beside the little that neighbouring planes
    leave, or because the noise is correlated.
    """
    if has_neighbours or correlation_area(noise.autocorrelation) > MAX_CORRELATION_AREA:
        return WIDE_CELLS
    return NARROW_CELLS


def refit_flux(y: Tensor, restored: Tensor, noise: BatchNoise, cells: int, period: tuple[int, int] = (1, 1)) -> Tensor:
    """Return the result, with what its residual holds over some tens of pixels given back.

    Regions of unlike brightness are balanced apart, so that a dim one takes no light from a bright one beside it; and
    so are the colours of a mosaic whose `period` divides the grid. Within a region each pixel's part goes by its
    variance, which for photons is its brightness.
    """
    variance = noise.variance(restored) + DARKEST_SHARE * noise.std(restored).square()
    rows, columns = (math.gcd(length, GRID) for length in period)
    cell = GRID // rows, GRID // columns
    result = restored.clone()
    for row, column in itertools.product(range(rows), range(columns)):
        phase = ..., slice(row, None, rows), slice(column, None, columns)
        residual, weight = (functional.avg_pool2d(each[phase], cell) for each in (y - restored, variance))
        gains = _gains(residual.flatten(0, 1)[:, None], weight.flatten(0, 1)[:, None], cells).unflatten(0, y.shape[:2])
        # By weight, or a bright edge would get the gain of the dim cell beside it.
        both = functional.interpolate(torch.cat([gains * weight, weight]), scale_factor=cell, mode="bilinear")
        result[phase] += variance[phase] * torch.div(*both.chunk(2))
    return result


def _gains(residual: Tensor, variance: Tensor, cells: int) -> Tensor:
    """Return what each cell gets for a unit of its variance. Every residual is handed out in full."""
    variance = variance.clamp(min=1e-12)
    place = (variance.log() / math.log(CLASS_RATIO)).clamp(CLASSES[0], CLASSES[-1])
    classes = torch.arange(CLASSES.start, CLASSES.stop, device=variance.device)[:, None, None]
    memberships = (1 - (place - classes).abs()).clamp(min=0)
    window = partial(box_sums, side=cells)
    windows_a_cell = window(torch.ones_like(residual))
    amplitudes = fit_amplitude(residual / windows_a_cell, variance, memberships / variance, window, 1e-12)
    gains: Tensor = (memberships * window(amplitudes)).sum(1)
    return gains
