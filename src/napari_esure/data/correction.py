"""What is done to a plane as it is read, so that the rest of the program sees a well-behaved detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, may_have
from napari_esure.data.boxes import relative_box
from napari_esure.data.stack import Box
from napari_esure.data.validity import find_invalid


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

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        """Return the corrected images, or the same array if there is nothing to do.

        They are (..., y, x), with NaN where they are blank, and may be a tensor on any device.
        """
        raise NotImplementedError

    def apply_to_window(self, window: Array, box: Box) -> Array:
        """Correct a window of a sample, which has no margin."""
        return self.apply(window, box)

    def hide(self, window: Array, box: Box) -> Array:
        """Return a window in which the noise can be measured, if this correction is not made."""
        return self.apply_to_window(window, box)

    def undo(self, image: AnyArray, box: Box) -> AnyArray:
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

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        return image

    def apply_to_window(self, window: Array, box: Box) -> Array:
        return self.suspect.hide(window, box)

    def describe(self) -> str:
        return self.suspect.describe()

    def __str__(self) -> str:
        return f"{self.describe()}, kept as possibly the specimen (to take out: --remove {self.suspect.name})"


class CorrectionStep(NamedTuple):
    """One component before and after a correction that changed it."""

    correction: Correction
    before: AnyArray
    after: AnyArray


class CorrectedPlanes(NamedTuple):
    """One plane or several, as (..., component, y, x)."""

    values: AnyArray
    recorded: AnyArray  # the same, before the corrections
    invalid: AnyArray  # ..., y, x: which pixels are blank
    removed: AnyArray  # what was taken off the outliers
    steps: tuple[CorrectionStep, ...] = ()

    @property
    def filled(self) -> AnyArray:
        """Which pixels were outliers."""
        return (self.removed != 0).any(-3)


def apply_corrections(recorded: AnyArray, held: Box, box: Box, corrections: Sequence[Correction]) -> CorrectedPlanes:
    """Correct planes that cover `held`, and return a box within that. Blank pixels stay as they are."""
    inner = relative_box(box, held)
    xp = array_namespace(recorded)
    invalid = find_invalid(recorded)
    values = recorded
    removed = xp.broadcast_to(xp.zeros_like(recorded[..., :1, :1]), recorded.shape)  # which takes no memory
    images = []
    if corrections:
        known = xp.where(invalid[..., None, :, :], np.nan, recorded) if may_have(invalid) else recorded
        images = [known[..., component, :, :] for component in range(known.shape[-3])]
    steps = []
    for correction in corrections:
        before = images[correction.component]
        after = correction.apply(before, held)
        if after is before:
            continue
        images[correction.component] = after
        steps.append(CorrectionStep(correction, before[..., *inner], after[..., *inner]))
        if correction.fills:
            change = xp.zeros_like(recorded)
            change[..., correction.component, :, :] = xp.where(invalid, 0, before - after)
            removed = removed + change
    if steps:
        values = xp.where(invalid[..., None, :, :], recorded, xp.stack(images, -3))
    return CorrectedPlanes(
        values[..., *inner], recorded[..., *inner], invalid[..., *inner], removed[..., *inner], tuple(steps)
    )


def undo_corrections(planes: AnyArray, box: Box, corrections: Sequence[Correction]) -> AnyArray:
    """Put back, in place, what the corrections took out that is signal."""
    for correction in reversed(corrections):
        if correction.is_undone:
            component = ..., correction.component, slice(None), slice(None)
            planes[component] = correction.undo(planes[component], box)
    return planes
