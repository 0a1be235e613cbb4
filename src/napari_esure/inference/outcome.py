"""A result with its error and its checks. The script, the widgets and the library all make it here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from napari_esure.data.lazy import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.events import Notice, Work
from napari_esure.inference.error import ErrorEstimate
from napari_esure.inference.residuals import check_residual
from napari_esure.inference.restoration import Restoration
from napari_esure.io.writing import in_memory

# Is given a result that is computed where it is read, puts it somewhere, and returns what can be read from then on.
Store: TypeAlias = Callable[[Stack], Work[Stack]]


@dataclass(frozen=True)
class Outcome:
    restoration: Restoration
    result: Stack
    error: ErrorEstimate | None

    @property
    def verdict(self) -> str:
        reasons = (f"none, since {survey.misfit}" for survey in self.restoration.surveys if survey.misfit)
        return f"Estimated error: {self.error or next(reasons, 'no useful estimate exists for these data')}"

    @property
    def unsteadied(self) -> Stack:
        """The result, moving as the input does, so that the two can be compared."""
        return self.restoration.unsteadied().result() if self.restoration.is_steadied else self.result

    def residual(self) -> Stack:
        return self.restoration.residual(self.unsteadied)

    def residual_checks(self) -> list[Notice]:
        """One for each channel that has noise."""
        checks = ((survey.title, check_residual(survey, self.unsteadied)) for survey in self.restoration.surveys)
        return [Notice(f"{title}: {check}", not check.passed) for title, check in checks if check]


def restoring(restoration: Restoration, store: Store = in_memory) -> Work[Outcome]:
    result = yield from store(restoration.result())
    error = yield from restoration.assess(None if isinstance(result.data, LazyArray) else result)
    return Outcome(restoration, result, error)
