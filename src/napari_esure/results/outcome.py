"""A denoised result together with its estimated error and its verdicts.

The script, the widgets and the library all get an `Outcome` from `restore_and_assess`, and only show it. A verdict is
a line of plain words on one channel. The strength is the weight of the network's output in the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.events import Task
from napari_esure.quality.assessment import Assessment, combine_errors
from napari_esure.quality.error import ErrorEstimate
from napari_esure.quality.verdict import Verdict
from napari_esure.results.restoration import Restoration

# A function that computes a result into memory or into a file, and returns a stack from which it can be read.
Store: TypeAlias = Callable[[Restoration], Task[Stack]]


@dataclass(frozen=True)
class Outcome:
    """A result, and what was measured on it.

    Attributes
    ----------
    restoration : Restoration
        The model, set up for the input stack.
    result : Stack
        The denoised stack.
    assessments : sequence of Assessment
        The measurements of each channel.
    is_rounded : bool
        Whether the result was rounded to integers as it was written, which adds to its error.
    """

    restoration: Restoration
    result: Stack
    assessments: Sequence[Assessment]
    is_rounded: bool = False

    @property
    def error(self) -> ErrorEstimate | None:
        """The estimated error of all channels together, if there is one."""
        error = combine_errors(self.assessments, self.restoration.strength)
        if error is not None and self.is_rounded:
            return error.with_rounding()
        return error

    @property
    def verdicts(self) -> list[Verdict]:
        """What became of each channel, in words."""
        return [Verdict.from_assessment(each, self.restoration.strength, self.is_rounded) for each in self.assessments]

    @property
    def unregistered(self) -> Stack:
        """The result without any motion correction, so that it lines up with the input."""
        return self.restoration.without_registration().result() if self.restoration.is_registered else self.result

    def with_strength(self, strength: float) -> "Outcome":
        """Return this outcome, which must be at full strength, with some of the input mixed back in.

        The new result is lazy, and the network does not run again.
        """
        restoration = replace(self.restoration, strength=strength)
        return replace(self, restoration=restoration, result=restoration.blend_from(self.result))

    def residual(self) -> Stack:
        """Return what was removed from the input, as a lazy stack."""
        return self.restoration.residual(self.unregistered)


def restore_and_assess(
    restoration: Restoration, store: Store = Restoration.compute, effort: float = 1.0
) -> Task[Outcome]:
    """Compute a result by `store`, which by default holds it in memory, and assess it.

    `effort` is the fraction of the usual sample of pixels on which the error is estimated. With 0 no error is
    estimated, and only the residual is checked, which needs no pass of the network if the result is in memory.
    """
    result = yield from store(restoration)
    in_memory = None if isinstance(result.data, LazyArray) else result
    assessments = yield from restoration.assess(in_memory, effort)
    return Outcome(restoration, result, assessments)
