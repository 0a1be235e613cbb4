"""The files that a run writes for one input: its result, and any others that describe it.

Each name is claimed from a `Guard` before the work begins, so that no input is overwritten and a mistake costs no time.
"""

from dataclasses import dataclass
from pathlib import Path

from napari_esure.io.guard import Guard, Output


@dataclass(frozen=True)
class Outputs:
    """The files of `OutputPaths`, once the guard has allowed each to be written."""

    result: Output
    residual: Output | None
    error_map: Output | None
    report: Output | None
    shifts: Output | None


@dataclass(frozen=True)
class OutputPaths:
    """Where the user wants the result, and each extra file.

    Attributes
    ----------
    result : Path
        The denoised image, or for a batch the folder of them.
    residual : Path or None
        What was removed from the input.
    error_map : Path or None
        The local error of the result.
    report : Path or None
        An HTML page about the run.
    shifts : Path or None
        A table of the motion of each frame.
    """

    result: Path
    residual: Path | None = None
    error_map: Path | None = None
    report: Path | None = None
    shifts: Path | None = None

    @property
    def has_extras(self) -> bool:
        """Whether more than the result is wanted."""
        return any(path is not None for path in (self.residual, self.error_map, self.report, self.shifts))

    def claim(self, guard: Guard) -> Outputs:
        """Ask the guard for each name. It refuses an input, and a file that may not be replaced."""

        def claim_if_given(path: Path | None) -> Output | None:
            return None if path is None else guard.claim(path)

        return Outputs(
            result=guard.claim(self.result),
            residual=claim_if_given(self.residual),
            error_map=claim_if_given(self.error_map),
            report=claim_if_given(self.report),
            shifts=claim_if_given(self.shifts),
        )
