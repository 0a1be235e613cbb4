"""How a folder's numbered files lie along axes."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from napari_esure.errors import InputError

LETTERS = {"t": "T", "z": "Z", "c": "C", "w": "C", "p": "Q", "s": "Q"}
LONG_NAMES = {"ch": "c", "channel": "c", "time": "t", "frame": "t", "slice": "z", "plane": "z", "pos": "p"}


@dataclass(frozen=True)
class Counter:
    """A number in the names, for each file; and the axis that the word before it names."""

    axis: str
    values: tuple[int, ...]

    @property
    def span(self) -> range:
        """The values that it would take in even steps."""
        distinct = sorted(set(self.values))
        return range(distinct[0], distinct[-1] + 1, math.gcd(*np.diff(np.array(distinct, object))))


def natural(path: Path) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part.lower()) for part in re.split(r"(\d+)", path.name)]


def pattern(path: Path) -> str:
    return re.sub(r"\d+", "#", path.name.lower())


def numbered(folder: Path, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The members of the folder's one series, and remarks on the rest."""
    patterns = [pattern(file) for file in files]
    if len(series := sorted({each for each in patterns if "#" in each})) != 1:
        raise InputError(
            f"{folder} is not one numbered series of files; its names are like {', '.join(series or patterns[:3])}."
        )
    remarks = [f"{file.name} is not numbered, so it is left out." for file in files if not re.search(r"\d", file.name)]
    members = [file for file, each in zip(files, patterns, strict=True) if each == series[0]]
    return sorted(members, key=_decimals) if _is_decimal(members) else members, remarks


def _decimals(path: Path) -> list[Fraction]:
    return [Fraction(number) for number in re.findall(r"\d+(?:\.\d+)?", path.name)]


def _is_decimal(files: Sequence[Path]) -> bool:
    """Whether the names count evenly in decimals, as in z0.75, z1.0 and z1.25, and not in two numbers."""
    columns = [column for column in zip(*map(_decimals, files), strict=True) if len(set(column)) > 1]
    return len(columns) == 1 and len(set(np.diff(np.array(sorted(columns[0]))))) == 1 and any(n % 1 for n in columns[0])


def layout(files: Sequence[Path], inner: str) -> tuple[str, tuple[int, ...], list[str]]:
    """The axes and sizes of files in natural order, each of which has the `inner` axes; and remarks."""
    counters, remarks = [Counter("", tuple(range(len(files))))] if _is_decimal(files) else _counters(files), []
    sizes = tuple(len(set(counter.values)) for counter in counters)
    places = set(zip(*(counter.values for counter in counters), strict=True))
    if len(files) > 1 and len(places) < len(files):
        raise InputError(f"Two files in {files[0].parent} have the same numbers.")
    spanned = math.prod((c.span[-1] - c.span[0]) // c.span.step + 1 for c in counters)
    named_grid = sum(bool(counter.axis) for counter in counters) > 1 and math.prod(sizes) > len(files)
    # Numbers that fill under half of their span are no count, but such as times of day.
    if len(files) < spanned < 2 * len(files) or named_grid:
        grid = [sorted(set(c.values)) if named_grid else c.span for c in counters]
        lacking = next(place for place in itertools.product(*grid) if place not in places)
        words = " ".join(f"{c.axis.lower()}{at}" for c, at in zip(counters, lacking, strict=True))
        raise InputError(f"The series in {files[0].parent} lacks a member: no file is numbered {words}.")
    if spanned > len(files):
        remarks.append(f"The numbers of the files in {files[0].parent.name} have gaps; they are stacked in order.")
    if math.prod(sizes) != len(files):
        counters, sizes = counters[-1:], (len(files),)
    axes = ""
    for counter in counters:
        axes += next(axis for axis in counter.axis + "ZTQ" if axis == "Q" or axis not in axes + inner)
    return axes, sizes, remarks


def _counters(files: Sequence[Path]) -> list[Counter]:
    """Those that vary. Beside named ones, one that differs in every file only counts or dates the files."""
    counters = []
    for found in zip(*(re.findall(r"([a-z]*)(\d+)", file.name.lower()) for file in files), strict=True):
        word, values = found[0][0], tuple(int(number) for _, number in found)
        if len(set(values)) > 1:
            counters.append(Counter(LETTERS.get(LONG_NAMES.get(word, word[-1:]), ""), values))
    named = [counter for counter in counters if counter.axis]
    unique = [counter for counter in named + counters if len(set(counter.values)) == len(files)]
    if not unique:
        return counters
    places = list(zip(*(counter.values for counter in named), strict=True))
    is_grid = len(named) > 1 and not unique[0].axis and places == sorted(set(places))
    return named if is_grid else unique[:1]
