"""A movie's motion as a table."""

import csv
import io

import numpy as np

from napari_esure.data.motion import Motion
from napari_esure.io.guard import Output


def write_shifts(output: Output, motion: Motion, grid_axes: str) -> None:
    """A row for each frame. Any other series, such as a position, is numbered in a column before it."""
    kept = [axis for axis, name in enumerate(grid_axes) if name != "Z" and axis != motion.axis] + [motion.axis]
    shifts = np.moveaxis(motion.shifts, kept, range(len(kept)))
    shifts = shifts.reshape(*shifts.shape[: len(kept)], -1, 2)[..., 0, :]
    table = csv.writer(text := io.StringIO())
    table.writerow([*(grid_axes[axis].lower() for axis in kept[:-1]), "frame", "y", "x"])
    table.writerows([*index, *(f"{shift:z.2f}" for shift in shifts[index])] for index in np.ndindex(shifts.shape[:-1]))
    output.write_bytes(text.getvalue().encode())
