"""The colours in which a file shows its channels. A stack keeps them in its extras, as "#rrggbb" or None."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack

BLACK = "#000000"
WHITE = "#ffffff"


def with_colours(stack: Stack, colours: Iterable[str | None]) -> Stack:
    return replace(stack, extras={**stack.extras, "colours": tuple(colours)})


def colours_of(stack: Stack) -> tuple[str | None, ...]:
    return stack.extras.get("colours") or (None,) * stack.size("C")


def from_bytes(rgb: Iterable[int]) -> str:
    return "#" + bytes(map(int, rgb)).hex()


def ramp(colour: str) -> Array:
    """A lookup table of 3 × 256 bytes, from black to the colour."""
    return np.linspace(0, list(bytes.fromhex(colour[1:])), 256, axis=1).round().astype(np.uint8)


def of_table(table: Array) -> str | None:
    """None for a lookup table that is no ramp, such as Fire or an inverted one. Programs round a ramp differently."""
    colour = from_bytes(table[:, -1])
    return colour if table.shape == (3, 256) and np.abs(table.astype(int) - ramp(colour)).max() <= 1 else None
