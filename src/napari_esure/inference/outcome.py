"""A result with its error and its checks. The script, the widgets and the library all make it here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.events import Work
from napari_esure.inference.assessment import Assessment, error_of
from napari_esure.inference.error import ErrorEstimate
from napari_esure.inference.restoration import Restoration
from napari_esure.inference.verdict import Verdict

# Writes a result somewhere, and returns what can be read from then on.
Store: TypeAlias = Callable[[Restoration], Work[Stack]]


@dataclass(frozen=True)
class Outcome:
    restoration: Restoration
    result: Stack
    assessments: Sequence[Assessment]
    is_rounded: bool = False  # to integers, as it was written

    @property
    def error(self) -> ErrorEstimate | None:
        """Of all channels together."""
        error = error_of(self.assessments, self.restoration.strength)
        return error and error.rounded(self.is_rounded)

    @property
    def verdicts(self) -> list[Verdict]:
        return [Verdict.of(each, self.restoration.strength, self.is_rounded) for each in self.assessments]

    def weakened(self, strength: float) -> "Outcome":
        """Of one at full strength. The new result is mixed where it is read."""
        restoration = replace(self.restoration, strength=strength)
        return replace(self, restoration=restoration, result=restoration.mixed_from(self.result))

    @property
    def unsteadied(self) -> Stack:
        """The result, moving as the input does, so that the two can be compared."""
        return self.restoration.unsteadied().result() if self.restoration.is_steadied else self.result

    def residual(self) -> Stack:
        return self.restoration.residual(self.unsteadied)


def restoring(restoration: Restoration, store: Store = Restoration.compute, effort: float = 1.0) -> Work[Outcome]:
    """Make a result and assess it. With an `effort` of 0 its error is not estimated, and the network runs no more."""
    result = yield from store(restoration)
    assessments = yield from restoration.assess(None if isinstance(result.data, LazyArray) else result, effort)
    return Outcome(restoration, result, assessments)
