"""The table of a batch: a row for each result and channel, and for each file that failed, the doubtful ones first."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_esure.data.stack import to_printable
from napari_esure.io.series import to_natural_key
from napari_esure.quality.error import ErrorEstimate
from napari_esure.workflows.summary.figures import ChannelFigures, Source
from napari_esure.workflows.summary.flags import Concern, Flag, Peers, flag_channel

# An error is given for a batch if the channels that have an estimate hold this fraction of its pixels. A few that
# have none, such as an empty field, should not take it away.
MIN_ESTIMATED_FRACTION = 0.75
MAX_NAMED_IMAGES = 5  # the doubtful images that a message names; the table has them all


class Record(NamedTuple):
    """What is known of one image of a batch.

    Attributes
    ----------
    source : Source
        The input.
    result : str or None
        The path of its result within the output folder, if there is one.
    result_image : str or None
        Which image of that file it is, if the file holds several.
    key : str
        Where the journal keeps its thumbnails.
    channels : sequence of ChannelFigures
        The figures of each channel, if any were measured.
    warnings : sequence of str
        All its warnings.
    flag : Flag or None
        Why it has no figures, if that is a reason to look at it.
    """

    source: Source
    result: str | None = None
    result_image: str | None = None
    key: str = ""
    channels: Sequence[ChannelFigures] = ()
    warnings: Sequence[str] = ()
    flag: Flag | None = None


@dataclass(frozen=True)
class Row:
    """One row of the table.

    Attributes
    ----------
    record : Record
        The image.
    number : int or None
        Which of its channels the row is about, or None if it has no figures.
    flags : sequence of Flag
        What is doubtful about it, the gravest first.
    warnings : sequence of str
        The warnings that concern it.
    """

    record: Record
    number: int | None
    flags: Sequence[Flag]
    warnings: Sequence[str]

    @property
    def name(self) -> str:
        """The input's name."""
        return self.record.source["name"]

    @property
    def channel(self) -> ChannelFigures | None:
        """The figures, if there are any."""
        return None if self.number is None else self.record.channels[self.number]

    @property
    def channel_name(self) -> str:
        """The channel's name, which may be empty."""
        return "" if self.channel is None else self.channel["name"]

    @property
    def concerns(self) -> list[str]:
        """A word or two for each kind of flag."""
        return list(dict.fromkeys(flag.concern.value for flag in self.flags))

    @property
    def reasons(self) -> list[str]:
        """The sentences of the flags."""
        return [flag.text for flag in self.flags if flag.text]


@dataclass(frozen=True)
class BatchSummary:
    """The table of an output folder, for the front ends to show. Printed, it names the most doubtful images.

    Attributes
    ----------
    folder : Path
        The output folder.
    rows : sequence of Row
        The rows of every run that has used it.
    csv, html : Path or None
        The files that hold the table, unless they could not be written.
    """

    folder: Path
    rows: Sequence[Row]
    csv: Path | None = None
    html: Path | None = None

    @property
    def headline(self) -> str:
        """How many of the images are doubtful, in a few words."""
        count = len({row.name for row in self.rows})
        images = "1 image" if count == 1 else f"{count} images"
        doubtful_count = len(self.list_doubtful())
        return f"Check {doubtful_count} of {images}" if doubtful_count else f"Nothing is flagged in {images}"

    def __str__(self) -> str:
        doubtful = self.list_doubtful()
        lines = [f"{self.headline}:" if doubtful else f"{self.headline}."]
        for name, concerns in islice(doubtful.items(), MAX_NAMED_IMAGES):
            lines.append(f"  {to_printable(name)}: {', '.join(concerns)}")
        if len(doubtful) > MAX_NAMED_IMAGES:
            lines.append(f"  and {len(doubtful) - MAX_NAMED_IMAGES} more")
        if self.html is not None and self.csv is not None:
            lines.append(f"Summary: {self.html} and {self.csv.name}")
        return "\n".join(lines)

    def list_doubtful(self) -> dict[str, list[str]]:
        """Return the concerns of each doubtful image by its name, the gravest first."""
        doubtful: dict[str, list[str]] = {}
        for row in self.rows:
            if row.flags:
                doubtful[row.name] = list(dict.fromkeys([*doubtful.get(row.name, []), *row.concerns]))
        return doubtful


def make_rows(records: Sequence[Record]) -> list[Row]:
    """Return the rows of some images, ordered by their gravest flag and then by name."""
    by_kind = defaultdict(list)
    for record in records:
        for channel in record.channels:
            by_kind[channel["kind"]].append(channel)
    peers = {kind: Peers(channels) for kind, channels in by_kind.items()}
    rows = [row for record in records for row in _flag_record(record, peers)]

    ranks = {concern: rank for rank, concern in enumerate(Concern)}
    rows.sort(key=lambda row: [to_natural_key(Path(part)) for part in row.name.split("/")])
    rows.sort(key=lambda row: ranks[row.flags[0].concern] if row.flags else len(ranks))
    return rows


def pool_errors(channels: Iterable[ChannelFigures]) -> ErrorEstimate | None:
    """Return the error of many channels together, or None if too few of them have an estimate.

    The ends of the interval are pooled as the estimate is. They do not narrow with the number of files, since the
    files share the errors of the method.
    """
    noisy = [channel for channel in channels if channel["noise"] > 0]
    estimated = [(channel["pixels"], channel["error"]) for channel in noisy if channel["error"] is not None]
    weights = [pixels for pixels, _ in estimated]
    if not weights or sum(weights) < MIN_ESTIMATED_FRACTION * sum(channel["pixels"] for channel in noisy):
        return None
    rmses = [(error["value"], error["low"], error["high"]) for _, error in estimated]
    value, low, high = map(math.sqrt, np.average(np.square(rmses), axis=0, weights=weights))
    return ErrorEstimate(value, low, high, peak=max(error["peak"] for _, error in estimated))


def _flag_record(record: Record, peers: dict[str, Peers]) -> Iterator[Row]:
    if not record.channels:
        yield _make_row(record, None, [] if record.flag is None else [record.flag], record.warnings)
    for number, channel in enumerate(record.channels):
        yield _make_row(record, number, flag_channel(channel, peers[channel["kind"]]), channel["warnings"])


def _make_row(record: Record, number: int | None, flags: Iterable[Flag], warnings: Sequence[str]) -> Row:
    warning_flags = [Flag(Concern.WARNING)] if warnings else []
    return Row(record, number, [*flags, *warning_flags], warnings)
