"""The table of measurements, which is a dictionary of columns, and what the user is told of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.events import Notice, Task
from napari_esure.measurement.sums import Sums
from napari_esure.noise.model import NoiseModel

Table: TypeAlias = dict[str, Array]

# Two means disagree if they are more than this many standard errors apart. Gaussian noise gets so far in 0.27% of rows.
DISAGREEMENT_Z_SCORE = 3
# If more than this fraction of the rows disagree, the cause is unlikely to be the dimming of faint objects alone.
MAX_DISAGREEING_FRACTION = 0.5


def make_rows(sums: Sums, place: Mapping[str, object], noise: NoiseModel) -> Table:
    """Return a row for each region. `place` has the values that they all share, such as the channel and the time."""
    count = len(sums.labels)
    pixels = np.where(sums.pixels > 0, sums.pixels, np.nan)
    # A count of n photons has an uncertainty of √(n + 1), so that a region without any does not seem exact.
    variance = sums.variance.clip(0) + noise.photon_value**2
    if noise.sigma == 0:  # nothing is known of the noise of a blank channel
        variance = np.full(count, np.nan)
    # Noise that grows with the brightness is skewed, so a difference must be large at both brightnesses.
    tolerance = DISAGREEMENT_Z_SCORE * np.sqrt(np.maximum(variance, sums.expected_variance))
    return {
        "label": sums.labels.astype(np.uint64 if sums.labels.dtype == np.uint64 else np.int64),
        **{name: _repeat(value, count) for name, value in place.items()},
        "pixels": sums.pixels.astype(np.int64),
        "raw_mean": sums.raw / pixels,
        "raw_standard_error": np.sqrt(variance) / pixels,
        "restored_mean": sums.restored / pixels,
        "disagrees": np.abs(sums.raw - sums.faults - sums.expected) > tolerance,
        "detector_bias": sums.faults / pixels,
        "invalid_pixels": sums.invalid.astype(np.int64),
        "saturated_pixels": sums.saturated.astype(np.int64),
    }


def _repeat(value: object, count: int) -> Array:
    """Return a column of one value, which takes no memory. Text is held as Python's strings, as pandas holds it."""
    return np.broadcast_to(np.array(value, object if isinstance(value, str) else None), count)


def join_tables(parts: Sequence[Table]) -> Table:
    """Return one table with the rows of several, which are emptied on the way so that no row is held twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


@dataclass
class Tally:
    """Counts of the rows of a table, which is given in parts.

    Attributes
    ----------
    rows, disagreeing, saturated, biased : int
        How many rows there are; and how many of them disagree, have saturated pixels, and have a bias from the
        detector's faults of more than their standard error.
    labels : array of int, or None
        The distinct labels, or None before the first row.
    """

    rows: int = 0
    disagreeing: int = 0
    saturated: int = 0
    biased: int = 0
    labels: Array | None = field(default=None, repr=False)

    @property
    def regions(self) -> int:
        """The number of regions."""
        return 0 if self.labels is None else len(self.labels)

    def add(self, part: Table) -> None:
        """Count some more rows."""
        labels = part["label"]
        self.rows += len(labels)
        self.disagreeing += int(part["disagrees"].sum())
        self.saturated += int(np.count_nonzero(part["saturated_pixels"]))
        self.biased += int((np.abs(part["detector_bias"]) > part["raw_standard_error"]).sum())
        if self.labels is None:
            self.labels = labels
        elif not np.array_equal(self.labels, labels):
            self.labels = np.union1d(self.labels, labels)

    def warn(self) -> Task[None]:
        """Yield a warning of each thing that makes raw means untrustworthy."""
        if self.saturated:
            text = f"{self._say_in(self.saturated)} the region has saturated pixels, so its mean is too low."
            yield Notice(f"{text} The column saturated_pixels counts them.", warning=True)
        if self.biased:
            text = f"{self._say_in(self.biased)} the detector's faults shift the raw mean by over its standard error."
            yield Notice(f"{text} Subtract the column detector_bias.", warning=True)
        if self.disagreeing > MAX_DISAGREEING_FRACTION * self.rows and self.disagreeing > 1:
            text = f"{self._say_in(self.disagreeing)} the two means disagree."
            advice = "Unless the objects are faint, the result may be rescaled, or of another image."
            yield Notice(f"{text} {advice}", warning=True)

    def as_json(self) -> dict[str, int]:
        """Return the counts as a dictionary that can be written as JSON."""
        return {
            "regions": self.regions,
            "rows": self.rows,
            "disagreeing_rows": self.disagreeing,
            "saturated_rows": self.saturated,
            "biased_rows": self.biased,
        }

    def _say_in(self, count: int) -> str:
        return f"In {count} of {self.rows} rows"

    def __str__(self) -> str:
        regions = "1 region" if self.regions == 1 else f"{self.regions} regions"
        return f"{regions} measured. {self._say_in(self.disagreeing)} the raw and the restored mean disagree."
