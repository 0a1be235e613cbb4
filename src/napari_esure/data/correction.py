"""What is done to a plane as it is read, so that the rest of the program sees a well-behaved detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from napari_esure.data.stack import Array, Box
from napari_esure.data.validity import blank


@dataclass(frozen=True, eq=False, kw_only=True)
class Correction:
    """A change to one component. It must give a pixel the same value in any box that has the margin around it.

    Attributes
    ----------
    error : float
        The mean square by which it may spoil the scene.
    is_requested : bool
        Whether the user asked for its kind of fault to be removed.
    is_forced : bool
        Whether it is made for that reason alone, and so may take the specimen.
    """

    margin: ClassVar[tuple[int, int]] = (0, 0)  # rows and columns
    fills: ClassVar[bool] = False  # whether the pixels that it changes held no measurement
    is_undone: ClassVar[bool] = False  # in the result, because what it takes out is signal
    name: ClassVar[str]  # what the user calls its kind of fault

    component: int = 0
    error: float = 0.0
    is_requested: bool = False
    is_forced: bool = False

    def apply(self, image: Array, box: Box) -> Array:
        """Return the corrected image, or the same array if there is nothing to do. Blank pixels are NaN."""
        raise NotImplementedError

    def apply_to_window(self, window: Array, box: Box) -> Array:
        """Correct a window of a sample, which has no margin."""
        return self.apply(window, box)

    def hide(self, window: Array, box: Box) -> Array:
        """Return a window in which the noise can be measured, if this correction is not made."""
        return self.apply_to_window(window, box)

    def undo(self, image: Array, box: Box) -> Array:
        return image

    @property
    def period(self) -> tuple[int, int]:
        """The period of the sensor's pattern, in rows and columns."""
        return 1, 1

    def describe(self) -> str:
        """Return what was seen, for the user, or nothing if there is nothing to tell."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.describe()}, removed"


@dataclass(frozen=True, eq=False, kw_only=True)
class Kept(Correction):
    """A finding that may be the specimen. It is hidden from the noise estimate, and the network sees it as recorded."""

    suspect: Correction

    def apply(self, image: Array, box: Box) -> Array:
        return image

    def apply_to_window(self, window: Array, box: Box) -> Array:
        return self.suspect.hide(window, box)

    def describe(self) -> str:
        return self.suspect.describe()

    def __str__(self) -> str:
        return f"{self.describe()}, kept as possibly the specimen (to take out: --remove {self.suspect.name})"


class Step(NamedTuple):
    """One component before and after a correction that changed it."""

    correction: Correction
    before: Array
    after: Array


class Corrected(NamedTuple):
    values: Array  # component, y, x
    recorded: Array  # the same, before the corrections
    holes: Array  # which pixels are blank
    removed: Array  # component, y, x: what was taken off the outliers
    steps: tuple[Step, ...] = ()

    @property
    def filled(self) -> Array:
        """Which pixels were outliers."""
        return np.asarray(self.removed.any(0))


def corrected(
    read: Callable[[Box], Array], box: Box, shape: tuple[int, int], corrections: Sequence[Correction]
) -> Corrected:
    """Read a box with the margin that the corrections need, and make them. Blank pixels stay as they are."""
    outer, inner = _add_margin(box, shape, corrections)
    recorded = read(outer)
    holes = blank(recorded)
    values = recorded
    removed = np.zeros(recorded.shape, float)
    steps = []
    if corrections:
        images = list(np.where(holes, np.nan, recorded))
        for correction in corrections:
            before = images[correction.component]
            after = correction.apply(before, outer)
            if after is before:
                continue
            images[correction.component] = after
            steps.append(Step(correction, before[inner], after[inner]))
            if correction.fills:
                removed[correction.component] += np.where(holes, 0, before - after)
        values = np.where(holes, recorded, images)
    return Corrected(values[:, *inner], recorded[:, *inner], holes[inner], removed[:, *inner], tuple(steps))


def _add_margin(box: Box, shape: tuple[int, int], corrections: Sequence[Correction]) -> tuple[Box, Box]:
    """Return the box with the corrections' margins, and where the box itself lies in that."""
    outer = []
    inner = []
    for axis, side in enumerate(shape):
        span = range(side)[box[axis]]
        margin = sum(correction.margin[axis] for correction in corrections)
        start = max(span.start - margin, 0)
        outer.append(slice(start, min(span.stop + margin, side)))
        inner.append(slice(span.start - start, span.stop - start))
    return (outer[0], outer[1]), (inner[0], inner[1])


def undone(plane: Array, box: Box, corrections: Sequence[Correction]) -> Array:
    """Put back, in place, what the corrections took out that is signal."""
    for correction in reversed(corrections):
        if correction.is_undone:
            plane[correction.component] = correction.undo(plane[correction.component], box)
    return plane
