"""ImageJ's hyperstacks: up to TZCYX, in that order, with their calibration in the description."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from napari_esure.data.array_types import Array
from napari_esure.data.extras import Extras
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import BLACK, WHITE, colours_of, of_table, ramp
from napari_esure.io.formats.tiff.pages import needs_inverted_table
from napari_esure.io.formats.tiff.vendors import pixel_sizes
from napari_esure.io.units import calibration, step_and_unit

ORDER = "TZCYXS"
TYPES = (np.uint8, np.uint16, np.int16, np.float32)
UNRELATED = "unrelated"  # our key in the description: the axes that stand in for Q, which ImageJ lacks
NO_FUNCTION = 20  # ij.measure.Calibration's code for uncalibrated values
# By their numbers in ij.measure.Calibration, with the formulas of its CurveFitter.
FUNCTIONS: dict[int, Callable[..., Array]] = {
    **dict.fromkeys(range(4), lambda x, *coefficients: polyval(x, coefficients)),
    4: lambda x, a, b: a * np.exp(b * x),
    5: lambda x, a, b: a * x**b,
    6: lambda x, a, b: a * np.log(b * x),
    7: lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b),
    8: lambda x, a, b, c, d: b * (x - a).clip(0) ** c * np.exp(-(x - a) / d),
    9: lambda x, a, b, c: a + b * np.log(x - c),
    10: lambda x, a, b, c, d: c * ((x - a) / (d - x)).clip(0) ** (1 / b),
    11: lambda x, a, b, c: a * np.exp(-b * x) + c,
    13: lambda x, a, b, c: a * (1 - np.exp(-b * x)) + c,
    21: lambda x: np.log10(255 / x.clip(0.5)),
}


def described(stack: Stack, file: Any) -> Stack:
    info = file.imagej_metadata
    if "scales" in info:  # SCIFIO, whose resolution tags are in other units than it says
        columns = (str(info.get(key, "")).split(",") for key in ("axes", "scales", "units"))
        steps = {a[0]: (float(s), u) for a, s, u in zip(*columns, strict=False) if a in ("X", "Y", "Z", "Time")}
    else:
        sizes = pixel_sizes(file) | {"Z": abs(info.get("spacing", 1))}
        steps = {axis: (size, info.get(f"{axis.lower()}unit", info.get("unit"))) for axis, size in sizes.items()}
        steps = {axis: (size, unit) for axis, (size, unit) in steps.items() if unit not in (None, "pixel", "pixels")}
        steps["T"] = info.get("finterval", 0), info.get("tunit", "s")
    scale, other_steps = calibration(steps)
    defaults = {} if {"spacing", "scales"} & info.keys() else {"Z": scale.get("Z")}
    labels, count = np.atleast_1d(info.get("Labels", [])).tolist(), info.get("channels", 1)
    display = {key: info[key] for key in ("LUTs", "Ranges", "mode", "Info", "vunit") if key in info}
    if not (by_channel := labels == labels[:count] * (len(labels) // count)):
        display["Labels"] = labels
    if stack.dtype.kind in "iu" and stack.dtype.itemsize <= 2 and info.get("cf", NO_FUNCTION) != NO_FUNCTION:
        stack = _through_function(stack, info)
        display.pop("Ranges", None)  # of the stored values
    # ImageJ keeps the table of a single channel in the page's colour map, whatever the pixels' type.
    colormap = file.pages.first.colormap
    tables = _tables(display) if count > 1 or colormap is None else [colormap >> 8]
    extras: Extras = {**stack.extras, "imagej": display, "steps": other_steps, "default_steps": defaults}
    if stack.dtype.kind == "f" and tables and all(of_table(table[:, ::-1]) not in (None, BLACK) for table in tables):
        extras["inverted"] = True  # which is how floats say that white is zero
        tables = [table[:, ::-1] for table in tables]
    extras["colours"] = tuple(of_table(table) for table in tables)
    return replace(
        stack,
        axes="".join("Q" if axis in info.get(UNRELATED, "") else axis for axis in stack.axes),
        scale=scale,
        channels=tuple(labels[:count]) if by_channel else (),
        origin={axis: -info.get(f"{axis.lower()}origin", 0) for axis in "XYZ"},
        extras=extras,
    )


def _tables(display: dict[str, Any]) -> list[Array]:
    tables = display.get("LUTs", [])
    return tables if isinstance(tables, list) else [tables]


def _through_function(stack: Stack, info: dict[str, Any]) -> Stack:
    """The values that ImageJ shows. It stores signed integers this way too."""
    if info["cf"] not in FUNCTIONS:
        raise InputError(f"{stack.name} has ImageJ's calibration function {info['cf']}. Save it there as 32-bit.")
    stored, lowest = stack.data, np.iinfo(stack.dtype).min
    coefficients = [info[f"c{number}"] for number in range(5) if f"c{number}" in info]
    with np.errstate(all="ignore"):
        table = FUNCTIONS[info["cf"]](np.arange(256.0**stack.dtype.itemsize), *coefficients)
        table = table.astype(np.int16 if (info["cf"], coefficients) == (0, [-32768, 1]) else np.float32)
    return replace(stack, data=LazyArray(stack.shape, table.dtype, lambda key: table[stored[key].astype(int) - lowest]))


def hyperstack_axes(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """ImageJ's letter for each axis, or Q for a needless one; None if it cannot hold the stack.

    It has colour pixels only in 8 bits, so other samples become channels.
    """
    letters = list(like.axes.replace("S", "S" if dtype == np.uint8 and like.size("S") == 3 else "C"))
    for place in reversed(range(len(letters))):
        if letters[place] == "Q" and like.shape[place] > 1:
            letters[place] = next((letter for letter in "ZT" if letter not in letters), "?")
    return "".join(letters) if dtype in TYPES and "?" not in letters and letters.count("C") < 2 else None


def options(like: Stack, dtype: np.dtype[Any], axes: str, record: str) -> dict[str, Any]:
    """For tifffile, given `hyperstack_axes`."""
    sizes = dict(zip(axes, like.shape, strict=True))
    metadata, channels = {"axes": ORDER, **like.extras.get("imagej", {})}, like.channels
    metadata["Info"] = "\n".join(filter(None, (metadata.get("Info"), record)))
    if unrelated := "".join(new for old, new in zip(like.axes, axes, strict=True) if old == "Q" != new):
        metadata[UNRELATED] = unrelated
    if "S" in like.axes and "S" not in axes:
        channels, shown = _as_composite(like)
        metadata |= shown
    if needs_inverted_table(like, dtype) and "S" not in like.axes:
        metadata["LUTs"] = _inverted_tables(like)
    elif "colours" in like.extras:
        metadata["LUTs"] = _tables_of(like)
    metadata |= {"mode": "composite"} if like.size("C") > 1 else {}
    if channels:
        metadata["Labels"] = list(channels) * (sizes.get("T", 1) * sizes.get("Z", 1))
    (x, unit), (y, y_unit), (z, z_unit), (t, t_unit) = (step_and_unit(like, axis, "um", "sec") for axis in "XYZT")
    if unit or y_unit or z_unit:
        units = {"unit": unit, "yunit": y_unit, "zunit": z_unit}
        metadata |= {key: _escaped(name or "pixel") for key, name in units.items() if key == "unit" or name != unit}
    metadata |= {"spacing": z} if z_unit else {}
    metadata |= {"finterval": t, "tunit": _escaped(t_unit)} if t_unit else {}
    metadata |= {f"{axis.lower()}origin": -at for axis, at in like.origin.items() if axis in "XYZ"}
    shape = tuple(sizes.get(axis, 1) for axis in ORDER)
    look = {"photometric": "rgb"} if "S" in axes else {"colormap": _colormap(like, dtype)}
    return {"shape": shape, "imagej": True, "metadata": metadata, "resolution": (1 / x, 1 / y), **look}


def _colormap(like: Stack, dtype: np.dtype[Any]) -> Array | None:
    """For a single channel, in TIFF's 16 bits. tifffile writes none for int16, and one would undo an inversion."""
    colour, *others = colours_of(like)
    if not others and needs_inverted_table(like, dtype):
        return _inverted_tables(like)[0].astype(np.uint16) * 257
    if others or colour is None or colour == WHITE or dtype == np.int16 or like.extras.get("inverted"):
        return None
    return ramp(colour).astype(np.uint16) * 257


def _inverted_tables(like: Stack) -> list[Array]:
    return [np.ascontiguousarray(ramp(colour or WHITE)[:, ::-1]) for colour in colours_of(like)]


def _tables_of(like: Stack) -> list[Array]:
    """A channel without a colour keeps its table, which may be one such as Fire."""
    kept = _tables(like.extras.get("imagej", {}))
    kept = kept if len(kept) == like.size("C") else [ramp(WHITE)] * like.size("C")
    return [ramp(colour) if colour else table for colour, table in zip(colours_of(like), kept, strict=True)]


def _as_composite(like: Stack) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Channel names, and the display in which the samples look as they did. Alpha is not shown."""
    count = like.size("S")
    names = ("red", "green", "blue", "alpha")[:count] if count > 2 else ("grey", "alpha")[:count]
    colours = np.eye(count, 3) if count > 2 else np.array([[1, 1, 1], [0, 0, 0]])[:count]
    shown = {"mode": "composite", "LUTs": [np.outer(colour, np.arange(256)).astype(np.uint8) for colour in colours]}
    return names, shown | ({"Ranges": (0.0, 255.0) * count} if like.extras.get("dtype") == np.uint8 else {})


def _escaped(unit: str) -> str:
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in unit)
