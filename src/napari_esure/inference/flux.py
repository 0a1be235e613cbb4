"""Conserving flux, so that a region of the result has the same summed intensity as that region of the input.

A network that lowers the squared error may still lose or invent light, most of all in the dark. So the local mean of
the residual, which is the input less the result, is added back. The work is done on square cells of `GRID` pixels.

In code, `y` is the noisy input. In a shape, y and x are rows and columns, and a component is a colour, or a real or
imaginary part.
"""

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

# The side of the square window over which the residual is averaged, twice in succession.
NARROW_WINDOW_CELLS = 5  # the usual one; a narrower one lets more noise back into the result
WIDE_WINDOW_CELLS = 9  # the widest that the overlap allows between the tiles in which a large plane is restored
# The correlation area is the number of pixels that are worth one independent pixel. Above this value, the noise
# averages out too slowly over the narrow window.
MAX_CORRELATION_AREA = 3

# Cells are put in classes by their noise's variance, which follows their brightness, and each class keeps its own flux.
CLASS_RATIO = 4.0  # of the variances of adjacent classes
CLASSES = range(-4, 7)  # powers of that ratio; class 0 has the variance of the mean brightness

# Light is given back in proportion to the variance, which can be 0 in the dark, so none could return to a black region.
# `BatchNoise.std` is positive even there, so this fraction of its square is added to the variance.
DARK_VARIANCE_FRACTION = 0.02
VARIANCE_EPSILON = 1e-12  # keeps the logarithm of a variance, and the fit of an empty class, finite


def choose_window_cells(noise: NoiseModel, *, has_neighbours: bool = False) -> int:
    """Return the side of the window over which flux is conserved, in cells.

    The residual's mean over the window holds some noise, which returns to the result. So the window is wide where that
    would show: if neighbouring planes help, since they leave very little noise, or if the noise is correlated.
    """
    if has_neighbours or correlation_area(noise.autocorrelation) > MAX_CORRELATION_AREA:
        return WIDE_WINDOW_CELLS
    return NARROW_WINDOW_CELLS


def refit_flux(y: Tensor, restored: Tensor, noise: BatchNoise, cells: int, period: tuple[int, int] = (1, 1)) -> Tensor:
    """Return `restored` plus the local mean of the residual, which is taken over some tens of pixels.

    Regions of unlike brightness are balanced separately, so that a dim one takes no light from a bright one beside it.
    Within a region each pixel gets a part in proportion to its variance, which for Poisson noise is its brightness.

    Parameters
    ----------
    y, restored : tensor of (plane, component, y, x)
        The input and the network's result, in the units of `noise`. Their sides are multiples of `GRID`.
    noise : BatchNoise
        The input's noise.
    cells : int
        The side of the window, from `choose_window_cells`.
    period : tuple of two ints
        The period of a sensor's colour mosaic, in pixels. If it divides `GRID`, each colour keeps its own flux.
    """
    variance = noise.variance(restored) + DARK_VARIANCE_FRACTION * noise.std(restored).square()
    row_period = math.gcd(period[0], GRID)
    column_period = math.gcd(period[1], GRID)
    cell_shape = (GRID // row_period, GRID // column_period)  # in pixels of one colour
    result = restored.clone()
    for row, column in itertools.product(range(row_period), range(column_period)):
        colour = (..., slice(row, None, row_period), slice(column, None, column_period))
        cell_residual = functional.avg_pool2d((y - restored)[colour], cell_shape)
        cell_variance = functional.avg_pool2d(variance[colour], cell_shape)
        amplitudes = _fit_cell_amplitudes(
            cell_residual.flatten(0, 1)[:, None], cell_variance.flatten(0, 1)[:, None], cells
        ).unflatten(0, y.shape[:2])
        # The interpolation is weighted by variance, or a bright edge would get the amplitude of the dim cell beside it.
        coarse = torch.cat([amplitudes * cell_variance, cell_variance])
        weighted, weights = functional.interpolate(coarse, scale_factor=cell_shape, mode="bilinear").chunk(2)
        result[colour] += variance[colour] * (weighted / weights)
    return result


def _fit_cell_amplitudes(residual: Tensor, variance: Tensor, cells: int) -> Tensor:
    """Return each cell's amplitude, which times a pixel's variance is the intensity that is added to that pixel.

    The amplitudes are such that the intensity that is added sums to the residual's sum.

    The arguments are (image, 1, cell y, cell x), and the result is (image, cell y, cell x).
    """
    variance = variance.clamp(min=VARIANCE_EPSILON)
    position = (variance.log() / math.log(CLASS_RATIO)).clamp(CLASSES[0], CLASSES[-1])
    classes = torch.arange(CLASSES.start, CLASSES.stop, device=variance.device)[:, None, None]
    # A cell belongs to the two classes that it lies between, with memberships that add up to 1.
    memberships = (1 - (position - classes).abs()).clamp(min=0)

    # A cell's residual is divided equally among the windows that contain the cell. Within each window, each class's
    # total is then shared among the cells of that class, in proportion to their variance.
    window = partial(box_sums, side=cells)
    windows_per_cell = window(torch.ones_like(residual))
    amplitudes = fit_amplitude(residual / windows_per_cell, variance, memberships / variance, window, VARIANCE_EPSILON)
    return (memberships * window(amplitudes)).sum(1)
