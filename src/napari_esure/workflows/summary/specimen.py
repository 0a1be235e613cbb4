"""Measure how much of a specimen a channel shows: its brightness, its contrast, and how much of it is saturated.

A window is a rectangle, or box, of one plane. A cell is a small square of pixels, whose mean has less noise than they.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.saturation import MAX_SEARCHED_WINDOWS, SATURATION_SEARCH_SIDE, HighestValues
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import slice_axis
from napari_esure.data.channel import Channel, Index
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box
from napari_esure.data.validity import MIN_NODATA_MARK

CELL_SIDE = 4  # pixels; about the size of the smallest spot that a microscope resolves
# A smooth background is fitted only to this many cells or more. In a smaller image it would follow the specimen.
MIN_BACKGROUND_CELLS = 100
# The highest values of detectors with 8 to 16 bits. A channel that has no other value is saturated, and not empty.
FULL_SCALES = tuple(2**bits - 1 for bits in range(8, 17))


class Survey(NamedTuple):
    """What a sample of the windows of an input's channel shows.

    Attributes
    ----------
    brightness : float
        The mean of the pixels.
    saturated : float
        The fraction of the pixels that are at the detector's maximum.
    plane, box
        The index of the plane and the box of the window with the most contrast, where any specimen is.
    """

    brightness: float
    saturated: float
    plane: Index
    box: Box


class Structure(NamedTuple):
    """The `contrast` between an image's bright and dark parts, and their `prominence` over a smooth background."""

    contrast: float
    prominence: float


def survey_channel(channel: Channel) -> Survey:
    """Read a sample of a channel's windows as they were recorded. A small channel is read whole."""
    channel = channel.without_corrections()
    parts = list(islice(shuffle_parts(channel, SATURATION_SEARCH_SIDE), MAX_SEARCHED_WINDOWS))
    highest_values = HighestValues()
    total = 0.0
    count = 0
    contrasts = []
    for (index,), box in parts:
        window = read_window(channel, index, box)
        highest_values.add(window)
        values = window[np.isfinite(window)] if channel.encoding.is_real else _list_magnitudes(window)
        total += float(values.sum())
        count += values.size
        contrasts.append(_measure_contrast(_average_cells(window)) if len(parts) > 1 else 0.0)

    (index,), box = parts[int(np.argmax(contrasts))]
    saturated_count = _count_saturated(highest_values) if channel.encoding.is_real else 0
    return Survey(total / max(count, 1), saturated_count / max(count, 1), index, box)


def read_window(channel: Channel, index: Index, box: Box) -> Array:
    """Return a window as (component, y, x), with NaN wherever a value is missing."""
    window = channel.read(index, box)
    return np.where(np.abs(window) < MIN_NODATA_MARK, window, np.nan)


def measure_structure(window: Array) -> Structure:
    """Measure a window of a result, as (component, y, x). The component that shows the most counts."""
    cells = _average_cells(window)
    return Structure(_measure_contrast(cells), max(_measure_prominence(component) for component in cells))


def _list_magnitudes(window: Array) -> Array:
    magnitudes = np.hypot(*window)
    return np.asarray(magnitudes[np.isfinite(magnitudes)])


def _count_saturated(highest_values: HighestValues) -> int:
    counts = highest_values.counts
    if len(counts) == 1:
        [(value, count)] = counts.items()
        return count if value in FULL_SCALES else 0
    level = highest_values.find_saturation_level()
    return 0 if level is None else counts[level]


def _average_cells(window: Array) -> Array:
    """Return the mean of each cell of a (component, y, x) window. Single hot or dead pixels do not count."""
    for axis in (-2, -1):
        window = _take_median_of_three(window, axis)
    components, height, width = window.shape
    cell_height = min(CELL_SIDE, height)
    cell_width = min(CELL_SIDE, width)
    rows = height // cell_height
    columns = width // cell_width
    cropped = window[:, : rows * cell_height, : columns * cell_width]
    cells = cropped.reshape(components, rows, cell_height, columns, cell_width)
    return np.asarray(cells.mean(axis=2).mean(axis=-1))


def _take_median_of_three(window: Array, axis: int) -> Array:
    """Return the median of each three adjacent pixels along an axis. It is many times as quick as SciPy's filter."""
    if window.shape[axis] < 3:
        return window
    first = slice_axis(window, axis, 0, -2)
    middle = slice_axis(window, axis, 1, -1)
    last = slice_axis(window, axis, 2, None)
    return np.maximum(np.minimum(first, middle), np.minimum(np.maximum(first, middle), last))


def _measure_contrast(cells: Array) -> float:
    """Return the range of the cells. Unlike their variance, it hardly depends on how crowded the field is."""
    finite = [component[np.isfinite(component)] for component in cells]
    return max((float(np.ptp(values)) for values in finite if values.size), default=0.0)


def _measure_prominence(cells: Array) -> float:
    """Return the furthest that a cell lies from a smooth surface, which stands for uneven illumination."""
    rows, columns = np.nonzero(np.isfinite(cells))
    if not rows.size:
        return 0.0
    values = cells[rows, columns]
    deviations = values - np.median(values)
    if values.size >= MIN_BACKGROUND_CELLS:
        y = (rows - rows.mean()) / max(cells.shape)
        x = (columns - columns.mean()) / max(cells.shape)
        # The surface is a quadratic, and the fourth power of the radius for vignetting.
        terms = np.stack([np.ones_like(y), y, x, y * y, x * x, y * x, (y * y + x * x) ** 2])
        coefficients, *_ = np.linalg.lstsq(terms @ terms.T, terms @ deviations)
        deviations = deviations - coefficients @ terms
    return float(np.abs(deviations).max())
