"""Say in plain words what is doubtful about one channel of a result: by itself, or beside the rest of its batch.

The estimated error and the reliable amplitude come from small samples, so nothing is flagged on them.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from napari_esure.noise.model import format_number
from napari_esure.workflows.summary.figures import ChannelFigures

# A field is empty if nothing stands out from its background by this many σ of the noise. Pure noise leaves up to 0.3,
# and noise with row offsets 0.6. Cells whose light is half of σ still give 1.
MIN_PROMINENCE_IN_SIGMAS = 0.75
# A larger fraction of saturated pixels is flagged. Many ordinary 8-bit frames have a few, in their brightest
# specks.
MAX_SATURATED_FRACTION = 0.002

# A file is unlike the rest if it lies beyond the quartiles by this many times their distance (Tukey's fences), on a
# logarithmic scale. So a batch that varies widely, or has a second population, flags neither end of itself.
FENCE_DISTANCE = 1.5
MIN_COMPARED = 3  # of two files that differ, neither is the odd one


class Concern(enum.Enum):
    """A kind of flag, the gravest first. Its value is its word in the table."""

    FAILED = "failed"
    EMPTY = "empty"
    SATURATED = "saturated"
    UNLIKE = "unlike the rest"
    LOST_SPECIMEN = "specimen in residual"
    WARNING = "warning"
    UNCHECKED = "not checked"


class Flag(NamedTuple):
    """One reason to look at a file, with a sentence on it. A warning needs none."""

    concern: Concern
    text: str = ""


class _Quantity(NamedTuple):
    """A figure that is compared between files, and the least factors from the median at which it is flagged.

    The factors are judgements, which leave room for the variation between fields of one specimen.
    """

    key: Literal["brightness", "contrast", "noise"]
    min_factor_below: float
    min_factor_above: float


_COMPARED_QUANTITIES = (
    _Quantity("contrast", 2.5, 5),  # one dividing cell or speck of dirt may be several times as bright as the others
    _Quantity("brightness", 5, 4),  # a mean follows the number of cells in the field
    _Quantity("noise", 2.5, 2),  # shot noise goes as the square root of the brightness
)


class _Norm(NamedTuple):
    """The median of a quantity in a batch, and the range of values that are not flagged."""

    median: float
    low: float
    high: float


class Peers:
    """The same channel in all files of a batch. Empty fields are left out, since they say nothing of the specimen."""

    def __init__(self, channels: Sequence[ChannelFigures]) -> None:
        filled = [channel for channel in channels if not is_empty(channel) and channel["noise"] > 0]
        self._norms: dict[str, _Norm] = {}
        if len(filled) >= MIN_COMPARED:
            self._norms = {quantity.key: _find_norm(filled, quantity) for quantity in _COMPARED_QUANTITIES}

    def compare(self, channel: ChannelFigures) -> Iterator[Flag]:
        """Yield a flag for each way in which a channel is unlike the rest."""
        if not self._norms or is_empty(channel) or channel["noise"] == 0:
            return
        for quantity in _COMPARED_QUANTITIES:
            norm = self._norms[quantity.key]
            value = _read_quantity(channel, quantity)
            if value < norm.low:
                percent = 100 * value / norm.median
                yield Flag(Concern.UNLIKE, f"Its {quantity.key} is only {percent:.2g}% of the usual.")
            elif value > norm.high:
                yield Flag(
                    Concern.UNLIKE, f"Its {quantity.key} is {format_number(value / norm.median)} times the usual."
                )


def is_empty(channel: ChannelFigures) -> bool:
    """Return whether a channel shows no specimen above its noise. One that is saturated all over is not empty."""
    sigma = channel["noise"] / math.sqrt(channel["averaged_planes"])
    is_flat = channel["prominence"] <= MIN_PROMINENCE_IN_SIGMAS * sigma
    return is_flat and channel["saturated"] <= MAX_SATURATED_FRACTION


def flag_channel(channel: ChannelFigures, peers: Peers) -> Iterator[Flag]:
    """Yield the flags of a channel, the gravest first. Its warnings are not among them."""
    if is_empty(channel):
        yield Flag(Concern.EMPTY, "No specimen shows above the noise.")
    if channel["saturated"] > MAX_SATURATED_FRACTION:
        percent = 100 * channel["saturated"]
        yield Flag(Concern.SATURATED, f"{percent:.3g}% of the pixels are at the detector's maximum, and read too low.")
    yield from peers.compare(channel)
    if channel["lost_specimen"]:
        yield Flag(Concern.LOST_SPECIMEN, "What was removed may hold some of the specimen; look at the residual.")


def _read_quantity(channel: ChannelFigures, quantity: _Quantity) -> float:
    """Return a figure for a comparison by ratios.

    A brightness may lie around zero once a background has been subtracted, so it counts as at least the noise.
    """
    if quantity.key == "brightness":
        return max(channel["brightness"], channel["noise"])
    return max(channel[quantity.key], math.ulp(channel["noise"]))


def _find_norm(channels: Sequence[ChannelFigures], quantity: _Quantity) -> _Norm:
    values = np.array([_read_quantity(channel, quantity) for channel in channels])
    median = float(np.median(values))
    # The quartiles are rounded inwards, so that one odd file among three or four does not widen its own fence.
    lower = float(np.quantile(values, 0.25, method="higher"))
    upper = float(np.quantile(values, 0.75, method="lower"))
    reach = (upper / lower) ** FENCE_DISTANCE
    low = min(lower / reach, median / quantity.min_factor_below)
    high = max(upper * reach, median * quantity.min_factor_above)
    return _Norm(median, low, high)
