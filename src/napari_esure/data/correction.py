"""What is done to a plane as it is read, so that the rest of the program sees a well-behaved detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from napari_esure.data.stack import Array, Box
from napari_esure.data.validity import blank


@dataclass(frozen=True, eq=False, kw_only=True)
class Correction:
    """Of one component. It must give a pixel the same value in any box that has the margin around it."""

    margin: ClassVar[tuple[int, int]] = 0, 0  # rows and columns
    fills: ClassVar[bool] = False  # whether the pixels that it changes held no measurement
    is_undone: ClassVar[bool] = False  # in the result, because what it takes out is signal

    component: int = 0
    error: float = 0.0  # the mean square by which it may spoil the scene

    def apply(self, image: Array, box: Box) -> Array:
        """Blank pixels are NaN. If there is nothing to do, it returns the same array."""
        raise NotImplementedError

    def undo(self, image: Array, box: Box) -> Array:
        return image

    @property
    def period(self) -> tuple[int, int]:
        """Of the sensor's pattern, if it has one."""
        return 1, 1

    @property
    def doubt(self) -> str | None:
        """If it left something that may be a fault: what, and what would settle it."""
        return None

    def __str__(self) -> str:
        """What was found and what is done about it, for the user."""
        raise NotImplementedError


class Corrected(NamedTuple):
    values: Array  # component, y, x
    recorded: Array  # the same, before the corrections
    holes: Array  # which pixels are blank
    removed: Array  # component, y, x: what was taken off the outliers

    @property
    def filled(self) -> Array:
        """Which pixels were outliers."""
        return np.asarray(self.removed.any(0))


def corrected(
    read: Callable[[Box], Array], box: Box, shape: tuple[int, int], corrections: Sequence[Correction]
) -> Corrected:
    """Blank pixels stay as they are."""
    spans = [range(side)[part] for part, side in zip(box, shape, strict=True)]
    margins = [sum(each.margin[axis] for each in corrections) for axis in (0, 1)]
    y, x = (slice(max(s.start - m, 0), min(s.stop + m, n)) for s, m, n in zip(spans, margins, shape, strict=True))
    recorded = values = read((y, x))
    holes, removed = blank(recorded), np.zeros(recorded.shape, float)
    if corrections:
        images = [*np.where(holes, np.nan, recorded)]
        for each in corrections:
            before, images[each.component] = images[each.component], each.apply(images[each.component], (y, x))
            if each.fills and images[each.component] is not before:
                removed[each.component] += np.where(holes, 0, before - images[each.component])
        values = np.where(holes, recorded, images)
    inner = [slice(span.start - wide.start, span.stop - wide.start) for span, wide in zip(spans, (y, x), strict=True)]
    return Corrected(values[:, *inner], recorded[:, *inner], holes[*inner], removed[:, *inner])


def undone(plane: Array, box: Box, corrections: Sequence[Correction]) -> Array:
    """In place."""
    for each in reversed(corrections):
        if each.is_undone:
            plane[each.component] = each.undo(plane[each.component], box)
    return plane
