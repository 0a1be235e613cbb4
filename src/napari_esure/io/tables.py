"""Writing a table as a CSV file that is safe to open in a spreadsheet."""

import codecs
import csv
import itertools
import math
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from napari_esure.io.guard import Output

# A spreadsheet runs a cell that begins with one of these as a formula. The last four are the full-width forms, which
# Excel accepts in East Asian locales.
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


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

    Notes
    -----
    Excel reads a file as UTF-8 only if it begins with a byte order mark, which other programs take for a part of the
    first column's name. So the mark is written only where the table holds more than ASCII.
    """
    with output.write_atomically() as temporary, tempfile.TemporaryFile(dir=temporary.parent) as body:
        is_ascii = True
        lines = csv.writer(_Echo())
        for row in itertools.chain([header], rows):
            line = lines.writerow(map(_prepare_cell, row))
            is_ascii = is_ascii and line.isascii()
            body.write(line.encode(errors="backslashreplace"))  # a file's name may hold bytes that are not text

        body.seek(0)
        with temporary.open("wb") as file:
            if not is_ascii:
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
