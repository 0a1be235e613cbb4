"""Condensing a table of measurements to one row for each region, as the features of a napari layer need it."""

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.measurement.table import Table


def summarise_by_label(table: Table) -> Table:
    """Return a row for each label, with columns for each channel, which begin with its name if there are several.

    The means are over all of a region's pixels at all time points. The standard error takes the noise of different
    time points to be independent. The column ``disagreements`` counts those at which the two means disagree.
    """
    labels = np.unique(table["label"])
    channels, first_rows = np.unique(table["channel"], return_index=True)
    names = list(table["channel_name"][first_rows])
    if len(set(names)) < len(names):
        names = [f"{name} {channel}" for name, channel in zip(names, channels, strict=True)]
    summary = {"label": labels}
    for channel, name in zip(channels, names, strict=True):
        prefix = f"{name} " if len(channels) > 1 else ""
        rows = (table["channel"] == channel) & (table["pixels"] > 0)
        summary |= {prefix + column: values for column, values in _summarise_rows(table, rows, labels).items()}
    return summary


def _summarise_rows(table: Table, rows: Array, labels: Array) -> Table:
    members = np.searchsorted(labels, table["label"][rows])
    pixels = table["pixels"][rows]

    def add_up(values: Array) -> Array:
        return np.bincount(members, values, len(labels))

    all_pixels = add_up(pixels)
    all_pixels = np.where(all_pixels > 0, all_pixels, np.nan)
    return {
        "raw_mean": add_up(table["raw_mean"][rows] * pixels) / all_pixels,
        "raw_standard_error": np.sqrt(add_up((table["raw_standard_error"][rows] * pixels) ** 2)) / all_pixels,
        "restored_mean": add_up(table["restored_mean"][rows] * pixels) / all_pixels,
        "disagreements": add_up(table["disagrees"][rows]).astype(int),
    }
