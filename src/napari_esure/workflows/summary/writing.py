"""Write summary.csv and summary.html into a batch's output folder, where other runs may be writing them too.

A summary is replaced by each later one. Any other file of its name is the user's, as is a summary that has been edited.
The two are told apart by a checksum, of which the folder's journal keeps a mark for every summary that was written.
"""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task
from napari_esure.io.guard import Guard, Output, OutputExistsError
from napari_esure.workflows.journal import KEY_DIGITS, Journal, hash_file
from napari_esure.workflows.summary.page import write_page
from napari_esure.workflows.summary.records import RecordStore
from napari_esure.workflows.summary.spreadsheet import write_spreadsheet
from napari_esure.workflows.summary.table import BatchSummary, Record, Row, make_rows

CSV_NAME = "summary.csv"
HTML_NAME = "summary.html"
TURN_NAME = "summary.turn"  # a file in the journal's folder, which changes whenever a run begins to summarise


def write_summary(
    journal: Journal, guard: Guard, locate: Callable[[str], Path], collect: Callable[[], Sequence[Record]]
) -> Task[BatchSummary]:
    """Write the table of a batch, and return it. A file that a spreadsheet has locked costs only a warning.

    Parameters
    ----------
    journal : Journal
        That of the output folder.
    guard : Guard
        It protects the run's inputs, and says whether the user has asked to overwrite files.
    locate : callable
        It gives the path for a file of some name.
    collect : callable
        It lists the images that are in the folder at that moment.
    """
    yield Progress("Summarising", 0)
    try:
        csv = yield from _claim(locate(CSV_NAME), journal, guard)
        html = yield from _claim(locate(HTML_NAME), journal, guard)
        turn = journal.path / TURN_NAME
        Guard(overwrite=True).claim(turn).write_bytes(uuid.uuid4().bytes)
        while True:
            turn_before = turn.read_bytes()
            summary = BatchSummary(journal.folder, make_rows(collect()), csv.path, html.path)
            write_page(html, summary, _make_thumbnail_reader(RecordStore(journal)))
            write_spreadsheet(csv, summary.rows)
            # If another run has finished meanwhile, its fuller table may just have been replaced by this one.
            if turn.read_bytes() == turn_before:
                return summary
    except (InputError, OSError) as error:
        yield Notice(f"The summary is not up to date: {error} Run the batch again to write it.", warning=True)
        return BatchSummary(journal.folder, make_rows(collect()))


def _claim(usual: Path, journal: Journal, guard: Guard) -> Task[Output]:
    """Claim the `usual` name or else a numbered one: the first that is free, or holds an earlier summary."""

    def locate_mark(summary: Path) -> Path:
        return journal.path / f"{hash_file(summary)[:KEY_DIGITS]}.summary"

    def may_write(path: Path) -> bool:
        if guard.overwrite and path == usual:
            return True
        return locate_mark(path).exists() if path.is_file() else not path.is_symlink()

    numbered = (usual.with_suffix(f".{number}{usual.suffix}") for number in itertools.count(2))
    for path in filter(may_write, itertools.chain([usual], numbered)):
        with contextlib.suppress(OutputExistsError):  # an input, another output of this run, or a folder
            output = guard.claim(path, overwrite=True)
            break
    if output.path != usual:
        yield Notice(f"{usual} was not written by a batch, or was edited, so it is kept. See {output.path.name}.")
    return replace(output, on_complete=lambda finished: locate_mark(finished).touch())


def _make_thumbnail_reader(store: RecordStore) -> Callable[[Row], str | None]:
    read_thumbnails = functools.lru_cache(maxsize=1)(store.read_thumbnails)  # an image's rows are mostly adjacent

    def read(row: Row) -> str | None:
        thumbnails = read_thumbnails(row.record.key)
        return thumbnails[row.number] if row.number is not None and row.number < len(thumbnails) else None

    return read
