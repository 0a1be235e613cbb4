"""Running the trained noise estimator (`network.py`) on windows, which are 2-D parts of an image.

The estimator gives the noise's variance for each cell, a square of 8 × 8 pixels, from the block of 16 × 16 pixels
around it. It also gives the noise's spectrum. Each answer is an interval, which is wide where noise cannot be told from
specimen. This file prepares the pixels for the estimator, and keeps the answers for the cells that can be believed.
torch is imported only when the estimator runs, since it is slow to load.
"""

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
from napari_esure.noise.estimation.cell_size import CELL_SIDE

if TYPE_CHECKING:
    from napari_esure.noise.estimation.network import NoiseEstimator

WEIGHTS_PATH = Path(__file__).with_name("noise_estimator.safetensors")
MIN_WINDOW_SIDE = 4 * CELL_SIDE  # pixels; a narrower window shows too little to tell noise from specimen
MAX_PIXELS = 300_000  # about this many pixels are used for a noise model; more would not make it more certain
# The width of the interval of the log variance for plain noise, without any specimen. It comes from sampling alone.
PLAIN_WIDTH = 0.15

# Cells that are left out or marked, by the fraction of the pixels in their block that are invalid or clipped.
MAX_INVALID_FRACTION = 0.05  # a cell with more is left out, since the values that fill in for them have no noise
MAX_CLIPPED_FRACTION = 0.02  # a cell with more is marked, since they narrow its noise by over 4%
# A Laplacian of more than this many times its typical size, or about 200 standard deviations of the noise, is more
# contrast than the estimator was trained on. Its answer for such a region, called glare, is unreliable.
MAX_CURVATURE_RATIO = 35

MIN_WIDE_GAP = 3  # pixels; invalid regions of this width or more are given one value, and narrower ones are inpainted


class Interval(NamedTuple):
    """The estimator's answer with its uncertainty: `low`, `median` and `high` are its 10%, 50% and 90% quantiles."""

    low: Array
    median: Array
    high: Array


@dataclass(frozen=True)
class CellEstimates:
    """The estimator's answer for the cells that hold measurements.

    Attributes
    ----------
    window, row, column
        The index of the window that each cell lies in, and the cell's centre within that window, in pixels.
    levels
        The mean brightness of each of the 16 squares of 4 × 4 pixels that make up a cell's block, as (cell, 16).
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
    """Run the estimator on the first windows. Return None if they are too small, constant or mostly invalid.

    Parameters
    ----------
    windows
        Images with NaN at invalid pixels. They give the brightness.
    details
        The images in which the noise is measured: the windows themselves, or their differences from another exposure.
    max_pixels
        No further window is begun once the cells that were kept cover this many pixels.
    """
    parts = []
    cell_count = 0
    for index, (window, detail) in enumerate(zip(windows, details, strict=True)):
        if cell_count * CELL_SIDE**2 >= max_pixels:
            break
        part = _estimate_window(index, window, detail)
        if part is not None:
            parts.append(part)
            cell_count += len(part.window)
    return _join(parts) if parts else None


def _estimate_window(index: int, window: Array, detail: Array) -> CellEstimates | None:
    """Run the estimator on the window that has this index. Return None if none of its cells can be measured."""
    if min(window.shape) < MIN_WINDOW_SIDE:
        return None
    whole_cells = tuple(slice(side - side % CELL_SIDE) for side in window.shape)
    window = window[whole_cells]
    detail = detail[whole_cells]
    is_invalid = ~np.isfinite(window + detail)
    is_invalid |= _find_glare(detail, is_invalid)
    is_kept = _block_means(is_invalid.astype(float)) <= MAX_INVALID_FRACTION
    if not is_kept.any() or not np.ptp(detail[~is_invalid]):
        return None

    log_variance, spectrum = _run_network(_fill_invalid(detail, is_invalid))
    rows, columns = np.nonzero(is_kept)
    is_extreme = np.isin(window, [np.nanmin(window), np.nanmax(window)])
    clipped_fraction = _block_means(is_extreme.astype(float))
    return CellEstimates(
        window=np.full(len(rows), index),
        row=CELL_SIDE * rows + CELL_SIDE // 2,
        column=CELL_SIDE * columns + CELL_SIDE // 2,
        levels=_block_levels(inpaint(window[None], is_invalid)[0])[is_kept],
        is_clipped=clipped_fraction[is_kept] > MAX_CLIPPED_FRACTION,
        log_variance=Interval(*log_variance[:, is_kept]),
        spectrum=Interval(*spectrum),
    )


def _join(parts: Sequence[CellEstimates]) -> CellEstimates:
    """Join the cells of several windows, and average their spectra by their numbers of cells."""
    log_variance = np.concatenate([part.log_variance for part in parts], axis=1)
    cell_counts = [len(part.window) for part in parts]
    spectrum = np.average([part.spectrum for part in parts], axis=0, weights=cell_counts)
    return CellEstimates(
        window=np.concatenate([part.window for part in parts]),
        row=np.concatenate([part.row for part in parts]),
        column=np.concatenate([part.column for part in parts]),
        levels=np.concatenate([part.levels for part in parts]),
        is_clipped=np.concatenate([part.is_clipped for part in parts]),
        log_variance=Interval(*log_variance),
        spectrum=Interval(*spectrum),
    )


def _find_glare(image: Array, is_invalid: Array) -> Array:
    """Return where the image has more contrast than the estimator was trained on, as around a very bright bead."""
    if is_invalid.all():
        return np.zeros(image.shape, bool)
    curvature = np.abs(ndimage.laplace(inpaint(image[None], is_invalid)[0]))
    # Interpolated pixels have no curvature of their own, so each pixel takes the largest nearby. Zeros, as between
    # sparse photons, are left out of the typical size.
    nearby = ndimage.maximum_filter(curvature, size=2)
    sizes = nearby[~is_invalid & (nearby > 0)]
    if not sizes.size:
        return np.zeros(image.shape, bool)
    is_extreme = curvature > MAX_CURVATURE_RATIO * np.median(sizes)
    # Half a cell to each side of an extreme pixel is marked too.
    return np.asarray(ndimage.maximum_filter(is_extreme, size=CELL_SIDE + 1))


def _fill_invalid(image: Array, is_invalid: Array) -> Array:
    """Fill narrow invalid regions with the local mean, and wide ones with one value, like the masks in training.

    A wide, smooth fill would look like a part of the specimen without noise, and tell the estimator that the image has
    no noise.
    """
    if not is_invalid.any():
        return image
    is_wide = ndimage.binary_opening(is_invalid, np.ones((MIN_WIDE_GAP, MIN_WIDE_GAP), bool))
    return np.where(is_wide, image[~is_invalid].min(), inpaint(image[None], is_invalid)[0])


def _block_means(image: Array) -> Array:
    """Return the mean of the block around each cell, which reaches half a cell beyond it."""
    return np.asarray(_block_levels(image).mean(axis=2))


def _block_levels(image: Array) -> Array:
    """Return the means of the 16 quarter-cells in the block around each cell, as (row, column, square)."""
    half = CELL_SIDE // 2
    squares = image.reshape(-1, half, image.shape[1] // half, half).mean(axis=(1, 3))
    # A block is 4 × 4 of these squares, and adjacent cells are 2 squares apart.
    blocks = sliding_window_view(np.pad(squares, 1, "edge"), (4, 4))[::2, ::2]
    return blocks.reshape(*blocks.shape[:2], -1)


def _run_network(image: Array) -> tuple[Array, Array]:
    """Return the quantiles of the log variance in each cell, and those of the spectrum."""
    network = _load_network()
    import torch

    from napari_esure.noise.estimation.network import SPECTRUM_FLOOR

    # The network's answer does not depend on offset and scale, but it takes float32, which cannot hold every one.
    scale = image.std()
    normalised = torch.from_numpy(((image - image.mean()) / scale).astype(np.float32))
    with torch.inference_mode(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        estimate = network(normalised[None, None])
    # The three quantiles are separate outputs, which can come out in the wrong order, so they are sorted.
    log_variance = np.sort(estimate.log_variance[0].numpy().astype(float), axis=0)
    log_spectrum = np.sort(estimate.log_spectrum[0].numpy().astype(float), axis=0)
    return log_variance + 2 * np.log(scale), (np.exp(log_spectrum) - SPECTRUM_FLOOR).clip(0)


@functools.cache
def _load_network() -> NoiseEstimator:
    """Load the estimator. It is small and runs on the processor, so that every device gets the same noise model."""
    with no_garbage_collection():  # importing torch sets off several collections, which find nothing
        import torch
        from safetensors.torch import load

        from napari_esure.noise.estimation.network import NoiseEstimator

    with torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        network = NoiseEstimator().float()
        network.load_state_dict(load(WEIGHTS_PATH.read_bytes()))
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
