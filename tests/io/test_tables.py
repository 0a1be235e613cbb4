import codecs
import csv
from pathlib import Path

import numpy as np
import pytest

from napari_esure.io.guard import Guard
from napari_esure.io.tables import open_table, write_table


def write_and_read(path, header, rows):
    write_table(Guard().claim(path), header, rows)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", Path("=a.tif")])
def test_a_formula_stays_text(tmp_path, name):
    assert write_and_read(tmp_path / "a.csv", [str(name)], [[name]]) == [[f"'{name}"], [f"'{name}"]]


def test_numbers_stay_numbers_and_missing_values_are_empty(tmp_path):
    row = [-1, -0.5, np.float32(-0.1), np.uint64(2**63), None, np.nan, True, 'a, "b"\nc']
    _, cells = write_and_read(tmp_path / "a.csv", "abcdefgh", iter([row]))
    assert cells == ["-1", "-0.5", "-0.1", str(2**63), "", "", "True", 'a, "b"\nc']


@pytest.mark.parametrize(("name", "has_mark"), [("GFP", False), ("β-actin", True)])
def test_only_text_beyond_ascii_brings_a_byte_order_mark(tmp_path, name, has_mark):
    path = tmp_path / "a.csv"
    assert write_and_read(path, ["channel"], [["DAPI"], [name]])[-1] == [name]
    assert path.read_bytes().startswith(codecs.BOM_UTF8) == has_mark
    assert list(tmp_path.iterdir()) == [path]


def test_columns_are_written_as_their_rows_would_be(tmp_path):
    columns = [
        np.array([-1, 2**40]),
        np.array([-0.25, np.nan]),
        np.array([np.nan, np.nan]),
        np.array([True, False]),
        np.array(["=a,b", "=a,b"], object),
        np.array(["", "-é"]),
    ]
    with open_table(Guard().claim(tmp_path / "columns.csv")) as writer:
        writer.add_row("abcdef")
        writer.add_columns(columns)
    write_table(Guard().claim(tmp_path / "rows.csv"), "abcdef", zip(*columns, strict=True))
    assert (tmp_path / "columns.csv").read_bytes() == (tmp_path / "rows.csv").read_bytes()
