"""Writing a table as a CSV file that is safe to open in a spreadsheet."""

import codecs
import csv
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.io.guard import Output

# A spreadsheet runs a cell that begins with one of these as a formula. The last four are the full-width forms, which
# Excel accepts in East Asian locales.
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
LINE_END = csv.excel.lineterminator


def write_table(output: Output, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file in UTF-8, taking one row at a time.

    Parameters
    ----------
    output : Output
        The file to write, as `Guard.claim` returns it.
    header : iterable of str
        The names of the columns.
    rows : iterable of iterables
        The cells of each row. Numbers are written in full, and None and NaN leave the cell empty. Text and paths that
        a spreadsheet would run as a formula get an apostrophe in front.
    """
    with open_table(output) as writer:
        writer.add_row(header)
        for row in rows:
            writer.add_row(row)


class TableWriter:
    """The lines of a CSV file that is being written.

    Attributes
    ----------
    is_ascii : bool
        Whether all the text so far is ASCII.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.is_ascii = True
        self._file = file
        self._lines = csv.writer(_Echo())

    @property
    def is_empty(self) -> bool:
        """Whether no row has been added yet."""
        return self._file.tell() == 0

    def add_row(self, row: Iterable[object]) -> None:
        """Add one row, whose cells are written as `write_table` says."""
        self._write(self._format_row(row))

    def add_columns(self, columns: Iterable[Array]) -> None:
        """Add a row for each entry of some arrays of equal length. For many rows this is much quicker."""
        cells = [self._format_column(column) for column in columns]
        lines = map(",".join, zip(*cells, strict=True))
        self._write(LINE_END.join([*lines, ""]))

    def _format_row(self, row: Iterable[object]) -> str:
        return str(self._lines.writerow(map(_prepare_cell, row)))

    def _format_cell(self, value: object) -> str:
        # The row gets a second cell, since a lone empty one would be put in quotes.
        return self._format_row([value, None]).removesuffix("," + LINE_END)

    def _format_column(self, column: Array) -> list[str]:
        if len(column) and (column == column[0]).all():  # as in many columns, such as the channel's
            return [self._format_cell(column.item(0))] * len(column)
        values = column.tolist()
        if column.dtype.kind not in "biuf":
            return list(map(self._format_cell, values))
        cells = list(map(str, values))
        for position in np.flatnonzero(np.isnan(column)).tolist():
            cells[position] = ""
        return cells

    def _write(self, text: str) -> None:
        self.is_ascii = self.is_ascii and text.isascii()
        self._file.write(text.encode(errors="backslashreplace"))  # a file's name may hold bytes that are not text


@contextmanager
def open_table(output: Output) -> Iterator[TableWriter]:
    """Yield a writer for rows that come bit by bit. The file appears only if the context ends without an error.

    Excel reads a file as UTF-8 only if it begins with a byte order mark, which other programs take for a part of the
    first column's name. So the mark is written only where the table holds more than ASCII.
    """
    with output.write_atomically() as temporary, tempfile.TemporaryFile(dir=temporary.parent) as body:
        writer = TableWriter(body)
        yield writer
        body.seek(0)
        with temporary.open("wb") as file:
            if not writer.is_ascii:
                file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(body, file)


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def _prepare_cell(value: object) -> object:
    if isinstance(value, str | Path):
        return escape_formula(str(value))
    if isinstance(value, float | np.floating) and math.isnan(value):
        return None
    return value


class _Echo:
    """A stand-in for a file, with which a CSV writer returns each line."""

    def write(self, line: str) -> str:
        return line
