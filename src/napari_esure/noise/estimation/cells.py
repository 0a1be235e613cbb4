"""What the trained estimator says of the noise in some windows: its variance in each cell, and its spectrum."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.validity import inpaint
from napari_esure.garbage import no_garbage_collection

if TYPE_CHECKING:
    from napari_esure.noise.estimation.network import NoiseEstimator

WEIGHTS = Path(__file__).with_name("noise_estimator.safetensors")
CELL = 8  # pixels; the variance is estimated once for each square of this side, over a block of twice that
MIN_SIDE = 4 * CELL  # pixels; a narrower window shows too little to tell noise from specimen
MAX_PIXELS = 300_000  # that are read for a noise model; more would not make it more certain
PLAIN_WIDTH = 0.15  # of the interval of the log variance, which the scatter of a block alone gives plain noise
MAX_CLIPPED_FRACTION = 0.02  # of a cell's block; more narrow its noise by over 4%
MAX_CONTRAST = 35  # times the typical size of the Laplacian, or about 200 σ; beyond it the estimator's answer is wild
MAX_BLANK_FRACTION = 0.05  # of a cell's block; the pixels that fill a gap have no noise


class Interval(NamedTuple):
    """The 10%, 50% and 90% quantiles of what the estimator believes."""

    low: Array
    median: Array
    high: Array


@dataclass(frozen=True)
class CellEstimates:
    """The estimator's answer for the cells that hold measurements.

    Attributes
    ----------
    window, row, column
        Which window each cell lies in, and its centre there in pixels.
    levels
        The means of the 4 × 4 squares that make up each cell's block, as (cell, 16).
    is_clipped
        Whether pixels of the block lie at an end of the range, which narrows their noise.
    log_variance
        The logarithm of the noise's variance in each cell's block.
    spectrum
        The noise's power, with a mean of about 1, from 0 to half a cycle per pixel along Y and X.
    """

    window: Array
    row: Array
    column: Array
    levels: Array
    is_clipped: Array
    log_variance: Interval
    spectrum: Interval

    @property
    def brightness(self) -> Array:
        """The mean of each cell's block."""
        return np.asarray(self.levels.mean(axis=1))

    @property
    def width(self) -> float:
        """The typical width of a cell's interval of the log variance."""
        return float(np.median(self.log_variance.high - self.log_variance.low))


def estimate_cells(
    windows: Sequence[Array], details: Sequence[Array], max_pixels: float = MAX_PIXELS
) -> CellEstimates | None:
    """Run the estimator on the first windows. Return None if they are too small or too blank.

    Parameters
    ----------
    windows
        Images with NaN where they are blank. They give the brightness.
    details
        What shows their noise: the same images, or their differences from another exposure.
    """
    cells: list[Array] = []
    levels = []
    spectra = []
    for number, (window, detail) in enumerate(zip(windows, details, strict=True)):
        if sum(each.shape[1] for each in cells) * CELL**2 >= max_pixels:
            break
        if min(window.shape) < MIN_SIDE:
            continue
        whole_cells = tuple(slice(side - side % CELL) for side in window.shape)
        window = window[whole_cells]
        detail = detail[whole_cells]
        is_blank = ~np.isfinite(window + detail)
        is_blank |= _is_glaring(detail, is_blank)
        is_measured = _block_means(is_blank.astype(float)) <= MAX_BLANK_FRACTION
        if not is_measured.any() or not np.ptp(detail[~is_blank]):
            continue
        log_variance, spectrum = _run_network(_fill_blanks(detail, is_blank))
        levels.append(_block_levels(inpaint(window[None], is_blank)[0])[is_measured])
        rows, columns = CELL * np.indices(is_measured.shape) + CELL // 2
        is_extreme = np.isin(window, [np.nanmin(window), np.nanmax(window)])
        clipped = _block_means(is_extreme.astype(float))
        described = np.stack([np.full(rows.shape, number), rows, columns, clipped, *log_variance])
        cells.append(described[:, is_measured])
        spectra.append(spectrum)
    if not cells:
        return None
    places, (clipped,), log_variance = np.split(np.concatenate(cells, axis=1), [3, 4])
    mean_spectrum = np.average(spectra, axis=0, weights=[each.shape[1] for each in cells])
    window, row, column = places.astype(int)
    is_clipped = clipped > MAX_CLIPPED_FRACTION
    intervals = Interval(*log_variance), Interval(*mean_spectrum)
    return CellEstimates(window, row, column, np.concatenate(levels), is_clipped, *intervals)


def _is_glaring(image: Array, is_blank: Array) -> Array:
    """Return where the image has more contrast than the estimator was trained on, as around a very bright bead."""
    if is_blank.all():
        return np.zeros(image.shape, bool)
    curvature = np.abs(ndimage.laplace(inpaint(image[None], is_blank)[0]))
    # Interpolated pixels have no curvature of their own, and between sparse photons there is none.
    nearby = ndimage.maximum_filter(curvature, 2)
    sizes = nearby[~is_blank & (nearby > 0)]
    if not sizes.size:
        return np.zeros(image.shape, bool)
    is_extreme = curvature > MAX_CONTRAST * np.median(sizes)
    return np.asarray(ndimage.maximum_filter(is_extreme, CELL + 1))


def _fill_blanks(image: Array, is_blank: Array) -> Array:
    """Close narrow gaps by the local mean, and give wide ones one value, as the masks in training had.

    A smooth fill would be a region of the specimen without noise, and show the estimator that there is none.
    """
    if not is_blank.any():
        return image
    is_wide = ndimage.binary_opening(is_blank, np.ones((3, 3), bool))
    return np.where(is_wide, image[~is_blank].min(), inpaint(image[None], is_blank)[0])


def _block_means(image: Array) -> Array:
    """Return the mean of the block around each cell, which reaches half a cell beyond it."""
    return np.asarray(_block_levels(image).mean(axis=2))


def _block_levels(image: Array) -> Array:
    """Return the means of the 16 squares in the block around each cell, as (row, column, square)."""
    half = CELL // 2
    squares = image.reshape(-1, half, image.shape[1] // half, half).mean(axis=(1, 3))
    blocks = sliding_window_view(np.pad(squares, 1, "edge"), (4, 4))[::2, ::2]
    return blocks.reshape(*blocks.shape[:2], -1)


def _run_network(image: Array) -> tuple[Array, Array]:
    """Return the quantiles of the log variance in each cell, and those of the spectrum."""
    network = _load_network()
    import torch

    from napari_esure.noise.estimation.network import SPECTRUM_FLOOR

    # The network is blind to units, but float32 cannot hold every offset and scale.
    scale = image.std()
    normalised = torch.from_numpy(((image - image.mean()) / scale).astype(np.float32))
    with torch.inference_mode(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        estimate = network(normalised[None, None])
    # Quantiles that are learnt apart can cross.
    log_variance, log_spectrum = (np.sort(each[0].numpy().astype(float), axis=0) for each in estimate)
    return log_variance + 2 * np.log(scale), (np.exp(log_spectrum) - SPECTRUM_FLOOR).clip(0)


@functools.cache
def _load_network() -> NoiseEstimator:
    """It is small, and runs on the processor, so that every device gets the same noise model."""
    with no_garbage_collection():  # importing torch sets off several, which find nothing
        import torch
        from safetensors.torch import load

        from napari_esure.noise.estimation.network import NoiseEstimator

    with torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        network = NoiseEstimator().float()
        network.load_state_dict(load(WEIGHTS.read_bytes()))
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
