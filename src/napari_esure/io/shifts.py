"""Writing the motion that was measured in a movie as a CSV table, with the shift of each frame in pixels."""

from decimal import Decimal

import numpy as np

from napari_esure.data.motion import Motion
from napari_esure.io.guard import Output
from napari_esure.io.tables import write_table


def write_shifts(output: Output, motion: Motion, grid_axes: str) -> None:
    """Write a row for each frame, with its number and its shift along Y and X.

    Parameters
    ----------
    output : Output
        The file to write, as `Guard.claim` returns it.
    motion : Motion
        The shift of every plane. ``motion.axis`` is the position in `grid_axes` of the axis along which the frames run.
    grid_axes : str
        The letters of the axes along which the stack's planes lie, such as "TZ". The slices of a volume share one row.
        Any other axis, such as the stage position, is numbered in a column before the frame.
    """
    series_axes = [axis for axis, letter in enumerate(grid_axes) if letter != "Z" and axis != motion.axis]
    row_axes = [*series_axes, motion.axis]
    shifts = np.moveaxis(motion.shifts, row_axes, range(len(row_axes)))
    rows_shape = shifts.shape[: len(row_axes)]
    # The array is now (*rows, Z slice, 2), and the first slice stands for its volume.
    first_slice_shifts = shifts.reshape(*rows_shape, -1, 2)[..., 0, :]

    series_names = [grid_axes[axis].lower() for axis in series_axes]
    rows = ([*index, *map(_round_shift, first_slice_shifts[index])] for index in np.ndindex(rows_shape))
    write_table(output, [*series_names, "frame", "y", "x"], rows)


def _round_shift(shift: float) -> Decimal:
    return Decimal(f"{shift:z.2f}")  # z writes -0.00 as 0.00
