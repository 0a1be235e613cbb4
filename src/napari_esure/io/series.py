"""Working out from their names how the numbered files of a folder make one stack.

For example, ``cell_t0_z0.tif`` to ``cell_t9_z4.tif`` are a series with the axes T and Z, of sizes 10 and 5. Each number
that varies between the names is a counter, and the word before it may name its axis. The axis Q is anything but time
(T), depth (Z) or channel (C). Only names are looked at here; `reading.py` opens the files. A remark is a sentence that
is shown to the user as a warning.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from napari_esure.errors import InputError

# The word before a number names an axis if it is one of these words, or else by its last letter.
AXIS_BY_WORD = {"ch": "C", "channel": "C", "time": "T", "frame": "T", "slice": "Z", "plane": "Z", "pos": "Q"}
AXIS_BY_LETTER = {
    "t": "T",
    "z": "Z",
    "c": "C",
    "w": "C",  # wavelength
    "p": "Q",  # position
    "s": "Q",  # stage position or site
}
# Gaps in the numbers usually mean that files are missing, which is an error. But if filling the gaps would multiply the
# number of files by at least this factor, the numbers are taken for labels, such as times of day. The value is a
# judgement: a larger one refuses more folders.
MIN_SPARSE_RATIO = 2
MAX_EXAMPLE_NAMES = 3  # names that an error message shows, of a folder without numbers


@dataclass(frozen=True)
class Counter:
    """A number that varies between the names of the files.

    Attributes
    ----------
    axis : str
        The letter of the axis that the word before the number names. It is empty if the word names no axis.
    values : tuple of int
        The number in each file's name.
    """

    axis: str
    values: tuple[int, ...]

    @property
    def distinct_values(self) -> list[int]:
        """The values in ascending order, each once."""
        return sorted(set(self.values))

    @property
    def full_range(self) -> range:
        """The evenly spaced values that the counter would take if no file were missing."""
        distinct = self.distinct_values
        differences = np.diff(np.array(distinct, object))  # Python's integers, since a time stamp may exceed 64 bits
        return range(distinct[0], distinct[-1] + 1, math.gcd(*differences))

    @property
    def full_count(self) -> int:
        """The length of `full_range`, which may be too large for `len`."""
        values = self.full_range
        return (values[-1] - values[0]) // values.step + 1


def to_natural_key(path: Path) -> list[tuple[int, str]]:
    """Return a key that sorts names by the values of their numbers, so that "t2" comes before "t10"."""
    return [(int(part), "") if part.isdecimal() else (-1, part.lower()) for part in re.split(r"(\d+)", path.name)]


def to_name_pattern(path: Path) -> str:
    """Return a file's name in lower case and with # for each number, which the files of a series have in common."""
    return re.sub(r"\d+", "#", path.name.lower())


def find_series(folder: Path, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Return the files of a folder's series in their order, and a remark on each file that is left out.

    `files` are in natural order. An InputError is raised unless they hold exactly one numbered series.
    """
    patterns = [to_name_pattern(file) for file in files]
    numbered_patterns = sorted({each for each in patterns if "#" in each})
    if len(numbered_patterns) != 1:
        examples = ", ".join(numbered_patterns or patterns[:MAX_EXAMPLE_NAMES])
        raise InputError(f"{folder} is not one numbered series of files; its names are like {examples}.")
    remarks = [f"{file.name} is not numbered, so it is left out." for file in files if not re.search(r"\d", file.name)]
    members = [file for file in files if to_name_pattern(file) == numbered_patterns[0]]
    if _is_decimal_series(members):
        members.sort(key=_parse_decimals)
    return members, remarks


def _parse_decimals(path: Path) -> list[Fraction]:
    return [Fraction(number) for number in re.findall(r"\d+(?:\.\d+)?", path.name)]


def _is_decimal_series(files: Sequence[Path]) -> bool:
    """Tell whether the names hold evenly spaced decimal numbers, as in z0.75, z1.0 and z1.25.

    Otherwise the digits before and after a dot are two separate counters.
    """
    columns = zip(*map(_parse_decimals, files), strict=True)
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) != 1:
        return False
    (values,) = varying
    steps = set(np.diff(np.array(sorted(values))))
    return len(steps) == 1 and any(value % 1 for value in values)


def lay_out(files: Sequence[Path], file_axes: str) -> tuple[str, tuple[int, ...], list[str]]:
    """Find the axes along which the files of a series lie, or raise an InputError if a file is missing or doubled.

    Parameters
    ----------
    files : sequence of Path
        The files, in the order that `find_series` gives.
    file_axes : str
        The axes within each file, which the series cannot have again.

    Returns
    -------
    axes : str
        The letters of the series' axes, which go before `file_axes`.
    sizes : tuple of int
        The length of each of these axes. Their product is the number of files.
    remarks : list of str
        A remark if the numbers have gaps, and otherwise none.
    """
    counters = _find_counters(files)
    sizes = tuple(len(counter.distinct_values) for counter in counters)
    _check_complete(files, counters)
    remarks = []
    if math.prod(counter.full_count for counter in counters) > len(files):
        remarks.append(f"The numbers of the files in {files[0].parent.name} have gaps; they are stacked in order.")
    if math.prod(sizes) != len(files):  # the numbers form no grid, so the files lie along one axis
        counters = counters[-1:]
        sizes = (len(files),)
    axes = ""
    for counter in counters:
        axes += _choose_axis(counter, taken=axes + file_axes)
    return axes, sizes, remarks


def _check_complete(files: Sequence[Path], counters: Sequence[Counter]) -> None:
    """Raise an InputError if two files have the same numbers, or if the numbers show that a file is missing."""
    present = set(zip(*(counter.values for counter in counters), strict=True))
    if len(files) > 1 and len(present) < len(files):
        raise InputError(f"Two files in {files[0].parent} have the same numbers.")

    full_count = math.prod(counter.full_count for counter in counters)
    combination_count = math.prod(len(counter.distinct_values) for counter in counters)
    named = [counter for counter in counters if counter.axis]
    expected_values: list[Sequence[int]]
    if len(named) > 1 and combination_count > len(files):  # named axes form a grid, however sparse their numbers are
        expected_values = [counter.distinct_values for counter in counters]
    elif len(files) < full_count < MIN_SPARSE_RATIO * len(files):
        expected_values = [counter.full_range for counter in counters]
    else:
        return
    missing = next(numbers for numbers in itertools.product(*expected_values) if numbers not in present)
    label = " ".join(f"{counter.axis.lower()}{number}" for counter, number in zip(counters, missing, strict=True))
    raise InputError(f"The series in {files[0].parent} lacks a member: no file is numbered {label}.")


def _choose_axis(counter: Counter, taken: str) -> str:
    """Return the first of the counter's own axis, Z and T that is not `taken`, and else Q, which may be repeated."""
    for axis in counter.axis + "ZT":
        if axis == "Q" or axis not in taken:
            return axis
    return "Q"


def _find_counters(files: Sequence[Path]) -> list[Counter]:
    """Return the counters that stand for axes.

    A counter that differs in every file is enough to order the files, and is then returned alone. There is one
    exception: if that counter names no axis while several others do, as in ``img0007_t1_z2``, it merely numbers or
    dates the files, and the named counters are returned.
    """
    if _is_decimal_series(files):
        return [Counter("", tuple(range(len(files))))]
    counters = _parse_counters(files)
    named = [counter for counter in counters if counter.axis]
    unique = [counter for counter in named + counters if len(counter.distinct_values) == len(files)]
    if not unique:
        return counters
    named_numbers = list(zip(*(counter.values for counter in named), strict=True))
    is_ordered_by_named = named_numbers == sorted(set(named_numbers))
    if len(named) > 1 and not unique[0].axis and is_ordered_by_named:
        return named
    return unique[:1]


def _parse_counters(files: Sequence[Path]) -> list[Counter]:
    """Return a counter for each number that varies between the names, from left to right."""
    words_and_numbers = [re.findall(r"([a-z]*)(\d+)", file.name.lower()) for file in files]
    counters = []
    for column in zip(*words_and_numbers, strict=True):
        word, _ = column[0]
        values = tuple(int(number) for _, number in column)
        if len(set(values)) > 1:
            axis = AXIS_BY_WORD.get(word) or AXIS_BY_LETTER.get(word[-1:], "")
            counters.append(Counter(axis, values))
    return counters
