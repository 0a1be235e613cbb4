"""A result with its error and its checks. The script, the widgets and the library all make it here."""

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

# Writes a result somewhere, and returns what can be read from then on.
Store: TypeAlias = Callable[[Restoration], Task[Stack]]


@dataclass(frozen=True)
class Outcome:
    restoration: Restoration
    result: Stack
    assessments: Sequence[Assessment]
    is_rounded: bool = False  # to integers, as it was written

    @property
    def error(self) -> ErrorEstimate | None:
        """Of all channels together."""
        error = combine_errors(self.assessments, self.restoration.strength)
        return error and error.rounded(self.is_rounded)

    @property
    def verdicts(self) -> list[Verdict]:
        return [Verdict.from_assessment(each, self.restoration.strength, self.is_rounded) for each in self.assessments]

    def with_strength(self, strength: float) -> "Outcome":
        """Of one at full strength. The new result is mixed where it is read."""
        restoration = replace(self.restoration, strength=strength)
        return replace(self, restoration=restoration, result=restoration.blend_from(self.result))

    @property
    def unregistered(self) -> Stack:
        """The result, moving as the input does, so that the two can be compared."""
        return self.restoration.unregistered().result() if self.restoration.is_registered else self.result

    def residual(self) -> Stack:
        return self.restoration.residual(self.unregistered)


def restore_and_assess(
    restoration: Restoration, store: Store = Restoration.compute, effort: float = 1.0
) -> Task[Outcome]:
    """Make a result and assess it. With an `effort` of 0 its error is not estimated, and the network runs no more."""
    result = yield from store(restoration)
    assessments = yield from restoration.assess(None if isinstance(result.data, LazyArray) else result, effort)
    return Outcome(restoration, result, assessments)
