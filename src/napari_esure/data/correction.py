"""The interface of corrections, which take the faults of a detector out of planes as they are read.

Such faults are hot pixels, fixed offsets and periodic patterns, among others. With them gone, the noise analysis and
the network see a well-behaved detector. The corrections themselves, and the tests that find the faults, are in the
package `corrections`. A *box* is a rectangle of a plane, and a *window* is a box that was read for the noise analysis.
A *component* is one of the real values of a pixel, such as a colour. An *invalid* pixel holds no measurement (see
`validity.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, may_have_any
from napari_esure.data.boxes import relative_box
from napari_esure.data.stack import Box
from napari_esure.data.validity import find_invalid


@dataclass(frozen=True, eq=False, kw_only=True)
class Correction:
    """The base class for the correction of one fault, in one component of a channel.

    A correction must give a pixel the same value in any box that has `margin` around that pixel, so that a result does
    not depend on how the image is tiled.

    Attributes
    ----------
    component : int
        Which component of the channel it changes: a colour, or the real or the imaginary part.
    error : float
        The mean squared error that the correction may add to the true scene.
    is_requested : bool
        Whether the user asked for its kind of fault to be removed.
    is_forced : bool
        Whether it is made only because the user asked, although the evidence is in doubt. It may then remove some of
        the specimen.
    """

    margin: ClassVar[tuple[int, int]] = (0, 0)  # the rows and columns around a pixel that its correction depends on
    replaces_pixels: ClassVar[bool] = False  # whether it replaces pixels that held no measurement, such as hot pixels
    is_undone: ClassVar[bool] = False  # whether it is reversed in the result, because what it takes out is signal
    name: ClassVar[str]  # what the user calls its kind of fault, as in the setting `remove`

    component: int = 0
    error: float = 0.0
    is_requested: bool = False
    is_forced: bool = False

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        """Return the corrected image.

        If there is nothing to do, return `image` itself and not a copy. The caller tells that case by identity.

        Parameters
        ----------
        image : array or tensor of (..., y, x)
            One component, with NaN for invalid pixels. It may be on any device.
        box : Box
            The part of the plane that `image` covers.
        """
        raise NotImplementedError

    def apply_to_window(self, window: Array, box: Box) -> Array:
        """Correct a window for the noise analysis. Unlike other boxes, a window is read without a margin."""
        return self.apply(window, box)

    def hide(self, window: Array, box: Box) -> Array:
        """Return a window in which the fault does not disturb the noise estimate.

        `KeptFault` calls this for a fault that is left in the image.
        """
        return self.apply_to_window(window, box)

    def undo(self, image: AnyArray, box: Box) -> AnyArray:
        """Reverse the correction in a restored image. It is called only if `is_undone` is set."""
        return image

    @property
    def period(self) -> tuple[int, int]:
        """The period of the sensor's pattern in rows and columns, which is (1, 1) if there is no pattern."""
        return 1, 1

    def describe(self) -> str:
        """Describe the fault for the user, or return "" if there is nothing to tell."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.describe()}, removed"


@dataclass(frozen=True, eq=False, kw_only=True)
class KeptFault(Correction):
    """A suspected fault that is left in the image, because it may be the specimen.

    It is hidden from the noise estimate, but the network sees the pixels as they were recorded.

    Attributes
    ----------
    suspect : Correction
        The correction that would remove it.
    """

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
    """The effect of one correction that changed something.

    Attributes
    ----------
    correction : Correction
        The correction that was applied.
    before, after : array or tensor of (..., y, x)
        The component that it changed, before and after the change.
    """

    correction: Correction
    before: AnyArray
    after: AnyArray


class CorrectedPlanes(NamedTuple):
    """A box of one plane or of several, with what the corrections did to it.

    Attributes
    ----------
    values : array or tensor of (..., component, y, x)
        The corrected pixels.
    recorded : array or tensor of (..., component, y, x)
        The pixels before any correction.
    invalid : boolean array or tensor of (..., y, x)
        Which pixels hold no measurement.
    removed : array or tensor of (..., component, y, x)
        What was subtracted from the outliers that were replaced, and 0 elsewhere.
    steps : tuple of CorrectionStep
        The corrections that changed something, in order.
    """

    values: AnyArray
    recorded: AnyArray
    invalid: AnyArray
    removed: AnyArray
    steps: tuple[CorrectionStep, ...] = ()

    @property
    def replaced(self) -> AnyArray:
        """The mask of (..., y, x) of the outliers that were replaced."""
        return (self.removed != 0).any(-3)


def apply_corrections(
    recorded: AnyArray, source_box: Box, box: Box, corrections: Sequence[Correction]
) -> CorrectedPlanes:
    """Apply corrections in order, and crop the result. Invalid pixels stay as they were recorded.

    Parameters
    ----------
    recorded : array or tensor of (..., component, y, x)
        The planes as they were read.
    source_box : Box
        The part of the plane that `recorded` covers: `box`, and the margins that the corrections need.
    box : Box
        The part of the plane to return.
    corrections : sequence of Correction
        The corrections to apply.
    """
    inner = relative_box(box, source_box)
    xp = array_namespace(recorded)
    invalid = find_invalid(recorded)
    values = recorded
    removed = xp.broadcast_to(xp.zeros_like(recorded[..., :1, :1]), recorded.shape)  # zeros that take no memory
    components = []
    if corrections:
        # `may_have_any` saves the masking where no pixel is invalid. On a GPU it is always true.
        masked = xp.where(invalid[..., None, :, :], np.nan, recorded) if may_have_any(invalid) else recorded
        components = [masked[..., component, :, :] for component in range(masked.shape[-3])]
    steps = []
    for correction in corrections:
        before = components[correction.component]
        after = correction.apply(before, source_box)
        if after is before:  # it had nothing to do
            continue
        components[correction.component] = after
        steps.append(CorrectionStep(correction, before[..., *inner], after[..., *inner]))
        if correction.replaces_pixels:
            change = xp.zeros_like(recorded)
            change[..., correction.component, :, :] = xp.where(invalid, 0, before - after)
            removed = removed + change
    if steps:
        values = xp.where(invalid[..., None, :, :], recorded, xp.stack(components, -3))
    return CorrectedPlanes(
        values[..., *inner], recorded[..., *inner], invalid[..., *inner], removed[..., *inner], tuple(steps)
    )


def undo_corrections(planes: AnyArray, box: Box, corrections: Sequence[Correction]) -> AnyArray:
    """Put back the signal that corrections took out for denoising (see `Correction.is_undone`).

    `planes` are restored planes of (..., component, y, x), and are changed in place.
    """
    for correction in reversed(corrections):
        if correction.is_undone:
            component = np.s_[..., correction.component, :, :]
            planes[component] = correction.undo(planes[component], box)
    return planes
