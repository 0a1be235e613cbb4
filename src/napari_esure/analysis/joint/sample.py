"""Read a sample of joined channels, as cells of 2 × 2 pixels.

A cell gives two values, each with the noise of one pixel if that noise is white. Its *sum* shows a faint specimen
better than a pixel does. Its *difference*, between two opposite corners, shows little but the noise.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.joint.basis import fill_missing
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Index
from napari_esure.data.joined import JoinedChannels
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box
from napari_esure.data.validity import find_invalid, find_missing
from napari_esure.events import Progress, Task
from napari_esure.noise.map import NoiseMap

CELL_SIDE = 2  # pixels
CELLS_PER_BLOCK = 4  # along each side; the sum of such a block shows a wide specimen that is far under the noise

# The size of the sample. The noise that the spectra take from it falls in proportion.
MAX_SAMPLE_PIXELS = 2**18  # of each channel; with more, that noise is far under what the network leaves
MAX_SAMPLE_VALUES = 2**25  # of all channels together, which bounds the memory to some hundreds of megabytes
MIN_WINDOW_COUNT = 16  # a sample that is not the whole image comes from this many places

# A cell with a spike, such as a cosmic ray, is left out, since each would make a principal component of its own. A
# spike must exceed the sum of two terms.
SPIKE_QUANTILE = 0.99  # of the cells of its channel and window
SPIKE_QUANTILE_FACTOR = 3  # times that quantile, which Gaussian noise never reaches
SPIKE_STEPS = 2  # times the smallest step between values, so that lone photons are no spikes


@dataclass(frozen=True, eq=False)
class JointSample:
    """The valid cells of some windows.

    Attributes
    ----------
    sums, differences : ndarray of (channel, cell)
        The two values of each cell. The sums are taken of the pixels less `means`.
    block_sums : ndarray of (channel, block)
        The sum of each wholly valid block of cells, centred and scaled likewise.
    means : ndarray
        The mean of each channel.
    steps : ndarray
        The smallest difference between pixels that each channel shows, which in sparse counts is one photon.
    spiky_channels : list of int
        The channels that have a spike where no other has one, which may be a fault of their own detector.
    windows : list
        For each window, its box and the mask of its valid cells.
    """

    sums: Array
    differences: Array
    block_sums: Array
    means: Array
    steps: Array
    spiky_channels: list[int]
    windows: list[tuple[Box, Array]]

    @property
    def pixels(self) -> int:
        """The number of pixels of each channel."""
        return CELL_SIDE**2 * int(self.sums.shape[1])

    def look_up(self, noise_map: NoiseMap) -> Array:
        """Return the factor that a map of the noise has at each cell."""
        corners = [_split_cells(noise_map.crop(box))[0][0, is_valid] for box, is_valid in self.windows]
        return np.concatenate(corners)


class _Cells(NamedTuple):
    """The cells of one window of some channels, as (channel, cell y, cell x); and where each has a spike."""

    sums: Array
    differences: Array
    has_spike: Array


def read_sample(joined: JoinedChannels) -> Task[JointSample | None]:
    """Return a sample from all over some joined channels, or None if they have no valid cell."""
    max_pixels = min(MAX_SAMPLE_PIXELS, MAX_SAMPLE_VALUES // len(joined))
    is_whole = joined[0].pixels <= max_pixels
    side = max(joined.whole.plane_shape) if is_whole else math.isqrt(max_pixels // MIN_WINDOW_COUNT)
    sums = []
    differences = []
    block_sums = []
    windows = []
    is_spiky = np.zeros(len(joined), bool)
    pixels = 0
    for (index,), box in shuffle_parts(joined[0], side):
        if min(box_shape(box)) < CELL_SIDE or pixels >= max_pixels:
            break
        yield Progress("Comparing the channels", pixels / min(max_pixels, joined[0].pixels))
        chunks, is_valid = _read_window(joined, index, box)
        sums.append(np.concatenate([cells.sums[:, is_valid] for cells in chunks]))
        differences.append(np.concatenate([cells.differences[:, is_valid] for cells in chunks]))
        is_block_valid = _sum_blocks(~is_valid) == 0
        block_sums.append(np.concatenate([_sum_blocks(cells.sums)[:, is_block_valid] for cells in chunks]))
        has_spike = np.concatenate([cells.has_spike for cells in chunks])
        is_spiky |= has_spike[:, has_spike.sum(axis=0) == 1].any(axis=1)
        windows.append((box, is_valid))
        pixels += CELL_SIDE**2 * int(is_valid.sum())
    if not pixels:
        return None

    all_sums = np.concatenate(sums, axis=1)
    all_differences = np.concatenate(differences, axis=1)
    mean_sums = all_sums.mean(axis=1)
    all_sums -= mean_sums[:, None]
    all_block_sums = np.concatenate(block_sums, axis=1) / CELLS_PER_BLOCK - CELLS_PER_BLOCK * mean_sums[:, None]
    steps = math.sqrt(2) * _find_smallest_positive(np.abs(all_differences))
    spiky_channels = np.flatnonzero(is_spiky).tolist()
    return JointSample(all_sums, all_differences, all_block_sums, mean_sums / CELL_SIDE, steps, spiky_channels, windows)


def _read_window(joined: JoinedChannels, index: Index, box: Box) -> tuple[list[_Cells], Array]:
    """Return the cells of each chunk of channels, and the mask of the cells that are valid and have no spike."""
    chunks = []
    total = np.zeros(box_shape(box))
    has_value = np.zeros(box_shape(box), bool)
    for numbers in joined.chunks:
        planes = joined.read(numbers, index, box)
        has_value |= ~find_missing(planes[:, None]).all(axis=0)
        planes = fill_missing(planes)
        total += planes.real.sum(axis=0)
        chunks.append(_make_cells(planes))
    is_invalid = find_invalid(np.where(has_value, total, np.nan)[None])
    is_left_out = np.any([*_split_cells(is_invalid), *(cells.has_spike.any(axis=0) for cells in chunks)], axis=0)
    return chunks, ~is_left_out


def _make_cells(planes: Array) -> _Cells:
    top_left, top_right, bottom_left, bottom_right = _split_cells(planes)
    falling = top_left - bottom_right
    rising = bottom_left - top_right
    checker = top_left + bottom_right - top_right - bottom_left
    # One pixel alone gives all three of these the same size, whereas the specimen's slopes leave the last one small.
    spikes = np.minimum(np.minimum(np.abs(falling + rising), np.abs(falling - rising)), np.abs(checker))
    checker_sizes = np.abs(checker).reshape(len(planes), -1)
    limits = SPIKE_QUANTILE_FACTOR * np.quantile(checker_sizes, SPIKE_QUANTILE, axis=1)
    limits += SPIKE_STEPS * _find_smallest_positive(checker_sizes)
    return _Cells(
        sums=(top_left + top_right + bottom_left + bottom_right) / CELL_SIDE,
        differences=falling / math.sqrt(2),
        has_spike=spikes > limits[:, None, None],
    )


def _split_cells(planes: Array) -> list[Array]:
    """Return the four corners of every whole cell of (..., y, x), row by row."""
    height, width = (side - side % CELL_SIDE for side in planes.shape[-2:])
    return [planes[..., y:height:CELL_SIDE, x:width:CELL_SIDE] for y, x in np.ndindex(CELL_SIDE, CELL_SIDE)]


def _sum_blocks(cells: Array) -> Array:
    """Return the sum of every whole block of (..., cell y, cell x)."""
    rows, columns = (side // CELLS_PER_BLOCK for side in cells.shape[-2:])
    whole = cells[..., : rows * CELLS_PER_BLOCK, : columns * CELLS_PER_BLOCK]
    return np.asarray(whole.reshape(*cells.shape[:-2], rows, CELLS_PER_BLOCK, columns, CELLS_PER_BLOCK).sum((-3, -1)))


def _find_smallest_positive(sizes: Array) -> Array:
    """Return the smallest value above 0 in each row, or 0 if the row has none."""
    smallest = sizes.min(axis=1, where=sizes > 0, initial=np.inf)
    return np.where(np.isfinite(smallest), smallest, 0)
