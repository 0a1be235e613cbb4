"""Keep the record of each image of a batch on disk, and gather those of all runs that have used an output folder.

Each record is a small JSON file in the journal's folder, so that any number of runs, on any machines, can add theirs.
A result's record has the key of that result in the journal, and counts only while the journal finds the result.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.guard import Guard
from napari_esure.io.positions import Position, make_listing_token
from napari_esure.workflows.journal import Journal, make_key
from napari_esure.workflows.sources import Address, ReadOptions
from napari_esure.workflows.summary.figures import ResultFigures, Source
from napari_esure.workflows.summary.flags import Concern, Flag
from napari_esure.workflows.summary.table import Record

RESULT_SUFFIX = ".row"
FAILURE_SUFFIX = ".failure"
UNCHECKED_FLAG = Flag(Concern.UNCHECKED, "It has no figures, since an earlier version made it. --overwrite makes them.")

_UNREADABLE = (OSError, ValueError, KeyError, TypeError)  # the errors of a record that is absent or damaged


class RecordStore:
    """The records in the journal of one output folder."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def keep_result(self, key: str, source: Source, result_image: str | None, figures: ResultFigures) -> None:
        """Keep the figures of a result. `result_image` finds it in its file, if that holds several images."""
        self._write(f"{key}{RESULT_SUFFIX}", {"source": source, "result_image": result_image, **figures})

    def keep_failures(self, failures: Collection[Record], tried: Collection[str]) -> None:
        """Keep the failures of a run, in place of any earlier ones of the inputs whose names it has `tried`."""
        for path, failure in self._read_failures():
            if failure.source["name"] in tried:
                path.unlink(missing_ok=True)
        for failure in failures:
            assert failure.flag is not None
            name = f"{make_key(failure.source['name'])}{FAILURE_SUFFIX}"
            self._write(name, {"source": failure.source, "reason": failure.flag.text})

    def list_own(
        self, sources: Mapping[str, Source], failures: Sequence[Record], names: Collection[str] | None
    ) -> list[Record]:
        """List a run's `failures`, and the images in the results with these `names`, or in all if that is None.

        `sources` has the inputs of the run by their keys. They may have moved since their records were made.
        """
        records = list(failures)
        for name, keys in self._journal.list_results(names).items():
            for key in keys:
                record = self._read_result(name, key)
                records.append(record._replace(source=sources.get(key, record.source)))
        return records

    def list_all(self, sources: Mapping[str, Source], failures: Sequence[Record]) -> list[Record]:
        """Do as `list_own` does, with the results and the failures of all other runs too.

        Their failures are left out if the input has been removed since, or has a result after all.
        """
        records = self.list_own(sources, failures, None)
        listed = {record.source["name"] for record in records}
        for _, failure in self._read_failures():
            path = failure.source["path"]
            if failure.source["name"] not in listed and path is not None and os.path.lexists(path):
                records.append(failure)
        return records

    def read_thumbnails(self, key: str) -> list[str]:
        """Return the thumbnail of each channel of a result."""
        with contextlib.suppress(*_UNREADABLE):
            return list(self._read(f"{key}{RESULT_SUFFIX}")["thumbnails"])
        return []

    def _read_result(self, name: str, key: str) -> Record:
        with contextlib.suppress(*_UNREADABLE):
            kept = self._read(f"{key}{RESULT_SUFFIX}")
            return Record(kept["source"], name, kept["result_image"], key, kept["channels"], kept["warnings"])
        unknown: Source = {"name": name, "path": None, "position": None, "image": None, "axes": None}
        return Record(unknown, name, key=key, flag=UNCHECKED_FLAG)

    def _read_failures(self) -> Iterator[tuple[Path, Record]]:
        for path in sorted(self._journal.path.glob(f"*{FAILURE_SUFFIX}")):
            with contextlib.suppress(*_UNREADABLE):
                kept = self._read(path.name)
                yield path, make_failure(kept["source"], kept["reason"])

    def _read(self, name: str) -> Any:
        return json.loads((self._journal.path / name).read_bytes())

    def _write(self, name: str, content: Mapping[str, object]) -> None:
        text = json.dumps(content, default=float)  # for NumPy's numbers
        Guard(overwrite=True).claim(self._journal.path / name).write_bytes(text.encode())


def make_source(name: str, address: Address, read_options: ReadOptions) -> Source:
    """Return what it takes to open an input again, and its `name` in the table."""
    return {
        "name": name,
        "path": str(address.file),
        "position": None if address.position is None else address.position.number,
        "image": read_options.named_image,
        "axes": read_options.axes,
    }


def open_source(source: Source) -> Stack:
    """Open an input as its run did."""
    if source["path"] is None:
        raise InputError(f"It is not known which input {source['name']} was made from.")
    position = None
    if source["position"] is not None:  # as the value of --image, a number could be another position's name
        position = Position(source["position"], source["name"], label="", subfolder="", listing=make_listing_token())
    return ReadOptions(source["axes"], source["image"]).open(Path(source["path"]), position)


def make_failure(source: Source, reason: str) -> Record:
    """Return the record of an input that gave no result."""
    return Record(source, flag=Flag(Concern.FAILED, reason))
