"""The colours in which a file shows its channels, and their conversion to and from lookup tables.

A stack keeps them in ``extras["colours"]``, as "#rrggbb" or None for each channel. They affect only the display. A
lookup table gives the red, green and blue of each display level, and a ramp is one that runs evenly from black to a
colour.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack

BLACK = "#000000"
WHITE = "#ffffff"
TABLE_LENGTH = 256  # levels in a lookup table, one for each value of a byte
RAMP_TOLERANCE = 1  # in byte values, from 0 to 255; programs round the entries of a ramp differently


def with_colours(stack: Stack, colours: Iterable[str | None]) -> Stack:
    """Return the stack with these colours. `Stack` drops them unless there is an entry for each channel."""
    return replace(stack, extras={**stack.extras, "colours": tuple(colours)})


def get_colours(stack: Stack) -> tuple[str | None, ...]:
    """Return each channel's colour, or None for a channel that has none."""
    return stack.extras.get("colours") or (None,) * stack.size("C")


def from_bytes(rgb: Iterable[int]) -> str:
    """Convert red, green and blue, each from 0 to 255, to "#rrggbb"."""
    return "#" + bytes(map(int, rgb)).hex()


def make_ramp(colour: str) -> Array:
    """Return the lookup table that runs from black to a colour, as bytes of shape (3, 256)."""
    rgb = list(bytes.fromhex(colour[1:]))
    return np.linspace(0, rgb, TABLE_LENGTH, axis=1).round().astype(np.uint8)


def find_ramp_colour(table: Array) -> str | None:
    """Return the colour that a lookup table of (3, level) runs to, or None if the table is not a ramp.

    ImageJ's Fire is not a ramp, for example, and neither is an inverted table.
    """
    colour = from_bytes(table[:, -1])
    if table.shape != (3, TABLE_LENGTH):
        return None
    deviation = np.abs(table.astype(int) - make_ramp(colour)).max()
    return colour if deviation <= RAMP_TOLERANCE else None
