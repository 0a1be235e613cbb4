"""Reading and writing the metadata of ImageJ's TIFFs, which it calls hyperstacks.

A hyperstack has up to the axes TZCYX, in that order, and S for 8-bit RGB. Its calibration is a list of keys and values
in the first page's description, which tifffile parses into a header. How it is displayed is kept in the stack's
``extras["imagej"]``, so that a result looks like its input. A table is a lookup table (LUT) of shape (3, 256), and a
ramp is one that runs evenly from black to a colour. In writing, `like` is the stack whose shape, axes and calibration
the file is to have. A stack's `extras` are its further metadata, and its axis Q holds images that are unrelated, or of
no stated kind.

Reading can change the pixels too. If the header has a calibration function, the stack gets the values that ImageJ
shows, in place of the stored integers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from napari_esure.data.array_types import Array, Key
from napari_esure.data.extras import Extras
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import BLACK, WHITE, find_ramp_colour, get_colours, make_ramp
from napari_esure.io.formats.tiff.pages import needs_inverted_table
from napari_esure.io.formats.tiff.vendors import read_pixel_sizes
from napari_esure.io.units import get_step_and_unit, split_calibration

AXIS_ORDER = "TZCYXS"
SUPPORTED_DTYPES = (np.uint8, np.uint16, np.int16, np.float32)
# This package's own key in the header. ImageJ has no axis for unrelated images (Q), so these are stored along Z or T,
# and the key lists those letters.
UNRELATED_AXES_KEY = "unrelated"
# The entries of the header that a result inherits: the lookup tables, each channel's displayed range, the display mode
# (such as "composite"), free text, and the unit of the pixels' values ("vunit").
DISPLAY_KEYS = ("LUTs", "Ranges", "mode", "Info", "vunit")
COLORMAP_SCALE = 257  # takes the 8 bits of a table to the 16 bits of TIFF's colour map: 255 * 257 = 65535

# A calibration function turns stored integers x into the values that ImageJ shows. The header gives its code as "cf",
# and its coefficients as "c0", "c1" and so on. The codes are those of ImageJ's class ij.measure.Calibration, and the
# formulas those of its CurveFitter. A file with a code that is not listed, such as 12 (a Gaussian), is refused.
# ``clip(0)`` keeps a negative number from being raised to a fractional power, which would give NaN.
STRAIGHT_LINE = 0
NO_FUNCTION = 20
OPTICAL_DENSITY = 21
CALIBRATION_FUNCTIONS: dict[int, Callable[..., Array]] = {
    **dict.fromkeys(range(4), lambda x, *coefficients: polyval(x, coefficients)),  # polynomials of degree 1 to 4
    4: lambda x, a, b: a * np.exp(b * x),  # exponential
    5: lambda x, a, b: a * x**b,  # power
    6: lambda x, a, b: a * np.log(b * x),  # logarithm
    7: lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b),  # Rodbard
    8: lambda x, a, b, c, d: b * (x - a).clip(0) ** c * np.exp(-(x - a) / d),  # gamma variate
    9: lambda x, a, b, c: a + b * np.log(x - c),  # shifted logarithm
    10: lambda x, a, b, c, d: c * ((x - a) / (d - x)).clip(0) ** (1 / b),  # the second form of Rodbard (RODBARD2)
    11: lambda x, a, b, c: a * np.exp(-b * x) + c,  # exponential with an offset
    13: lambda x, a, b, c: a * (1 - np.exp(-b * x)) + c,  # exponential recovery
    # Uncalibrated optical density. As in ImageJ, a stored 0 counts as 0.5, since its density would be infinite.
    OPTICAL_DENSITY: lambda x: np.log10(255 / x.clip(0.5)),
}
MAX_COEFFICIENTS = 5  # the most that any of these functions has, as a polynomial of degree 4
SIGNED_16_BIT_COEFFICIENTS = [-32768, 1]  # ImageJ stores int16 as uint16, with this straight line


def with_metadata(stack: Stack, file: Any) -> Stack:
    """Return the stack of a `tifffile.TiffFile` with its calibration, channel names and display settings.

    If the header has a calibration function, the pixels of 8 or 16 bits are replaced by their calibrated values.
    """
    header = file.imagej_metadata
    # Steps that do not convert to micrometres or seconds are kept with their own units, in `other_steps`.
    scale, other_steps = split_calibration(_read_steps(file))
    # Without a stated spacing ImageJ assumes one unit between slices, which is not a measurement. The stack gets that
    # step too, but `default_steps` marks it as a default, so that it is not trusted as a calibration.
    states_z_step = "spacing" in header or "scales" in header
    default_steps = {} if states_z_step else {"Z": scale.get("Z")}
    display = {key: header[key] for key in DISPLAY_KEYS if key in header}

    # Each plane has a label. The labels are channel names if they repeat with the channels.
    labels = np.atleast_1d(header.get("Labels", [])).tolist()
    channel_count = header.get("channels", 1)
    channels = labels[:channel_count]
    if labels != channels * (len(labels) // channel_count):
        display["Labels"] = labels
        channels = []

    tables = _read_tables(file, display, channel_count)
    is_8_or_16_bit = stack.dtype.kind in "iu" and stack.dtype.itemsize <= 2
    if is_8_or_16_bit and header.get("cf", NO_FUNCTION) != NO_FUNCTION:
        is_zero_white = stack.extras.get("inverted", False) or any(map(_is_darkening, tables[:1]))
        stack = _apply_calibration_function(stack, header, is_zero_white=is_zero_white)
        display.pop("Ranges", None)  # the displayed ranges are in stored values, which no longer apply

    extras: Extras = {**stack.extras, "imagej": display, "steps": other_steps, "default_steps": default_steps}
    reversed_tables = [table[:, ::-1] for table in tables]
    if stack.dtype.kind == "f" and tables and all(map(_is_visible_ramp, reversed_tables)):
        # A file of floats says that zero is white by having reversed ramps as its tables.
        extras["inverted"] = True
        tables = reversed_tables
    extras["colours"] = tuple(find_ramp_colour(table) for table in tables)

    unrelated_axes = header.get(UNRELATED_AXES_KEY, "")
    return replace(
        stack,
        axes="".join("Q" if axis in unrelated_axes else axis for axis in stack.axes),
        scale=scale,
        channels=tuple(channels),
        # ImageJ gives the pixel at which the coordinates are zero. A stack's origin is the coordinate of its first
        # pixel, in pixels, and so has the opposite sign.
        origin={axis: -header.get(f"{axis.lower()}origin", 0) for axis in "XYZ"},
        extras=extras,
    )


def _read_steps(file: Any) -> dict[str, tuple[float, str | None]]:
    """Return the step along each axis, with its unit as the file spells it."""
    header = file.imagej_metadata
    if "scales" in header:
        return _read_scifio_steps(header)
    sizes = read_pixel_sizes(file) | {"Z": abs(header.get("spacing", 1))}
    steps = {}
    for axis, size in sizes.items():
        unit = header.get(f"{axis.lower()}unit", header.get("unit"))
        if unit not in (None, "pixel", "pixels"):
            steps[axis] = (size, unit)
    steps["T"] = (header.get("finterval", 0), header.get("tunit", "s"))
    return steps


def _read_scifio_steps(header: dict[str, Any]) -> dict[str, tuple[float, str | None]]:
    """Read the steps from the lists of axes, scales and units that ImageJ2's library SCIFIO adds to the header.

    The resolution tags of such a file are not used, since they are not in the unit that the header states.
    """
    names = str(header.get("axes", "")).split(",")
    sizes = str(header["scales"]).split(",")
    units = str(header.get("units", "")).split(",")
    return {
        name[0]: (float(size), unit)
        for name, size, unit in zip(names, sizes, units, strict=False)
        if name in ("X", "Y", "Z", "Time")
    }


def _read_tables(file: Any, display: dict[str, Any], channel_count: int) -> list[Array]:
    """Return the channels' tables. A single channel has its table in the page's colour map, for any pixel type."""
    colormap = file.pages.first.colormap
    if channel_count > 1 or colormap is None:
        return _get_tables(display)
    return [colormap >> 8]  # from 16 bits to 8


def _get_tables(display: dict[str, Any]) -> list[Array]:
    tables = display.get("LUTs", [])
    return tables if isinstance(tables, list) else [tables]  # tifffile gives a single table without a list


def _is_visible_ramp(table: Array) -> bool:
    return find_ramp_colour(table) not in (None, BLACK)


def _is_darkening(table: Array) -> bool:
    """Tell whether a lookup table runs from light to dark, as the inverted table of a scanned gel does."""
    steps = np.diff(table.astype(int))
    return bool(steps.max() <= 0 and steps.min() < 0)


def _apply_calibration_function(stack: Stack, header: dict[str, Any], *, is_zero_white: bool) -> Stack:
    """Return the stack with the values that ImageJ shows, by looking up each stored integer."""
    code = header["cf"]
    if code not in CALIBRATION_FUNCTIONS:
        raise InputError(f"{stack.name} has ImageJ's calibration function {code}. Save it there as 32-bit.")
    coefficients = [header[f"c{number}"] for number in range(MAX_COEFFICIENTS) if f"c{number}" in header]
    is_signed_16_bit = code == STRAIGHT_LINE and coefficients == SIGNED_16_BIT_COEFFICIENTS
    limits = np.iinfo(stack.dtype)
    levels = np.arange(2**limits.bits, dtype=float)
    if code == OPTICAL_DENSITY and is_zero_white:  # the density is that of the grey which is shown
        levels = levels[::-1]
    with np.errstate(all="ignore"):  # a function need not be defined at every level
        values = CALIBRATION_FUNCTIONS[code](levels, *coefficients)
        values = values.astype(np.int16 if is_signed_16_bit else np.float32)

    def read(key: Key) -> Array:
        # `values` begins at the lowest value of the type, which is negative for a signed type.
        return np.asarray(values[stack.data[key].astype(int) - limits.min])

    return replace(stack, data=LazyArray(stack.shape, values.dtype, read))


def choose_hyperstack_axes(like: Stack, dtype: np.dtype[Any]) -> str | None:
    """Return ImageJ's letter for each axis of a stack, or None if a hyperstack cannot hold it in this type.

    ImageJ has colour pixels only as 8-bit RGB, so other samples (S) become channels. An axis Q becomes Z or T, unless
    it has a length of 1 and so need not be stored.
    """
    is_8_bit_rgb = dtype == np.uint8 and like.size("S") == 3
    letters = list(like.axes if is_8_bit_rgb else like.axes.replace("S", "C"))
    if dtype not in SUPPORTED_DTYPES or letters.count("C") > 1:
        return None
    for position in reversed(range(len(letters))):
        if letters[position] == "Q" and like.shape[position] > 1:
            free_letters = [letter for letter in "ZT" if letter not in letters]
            if not free_letters:
                return None
            letters[position] = free_letters[0]
    return "".join(letters)


def make_options(like: Stack, dtype: np.dtype[Any], axes: str, record: str) -> dict[str, Any]:
    """Return the keyword arguments with which `tifffile.imwrite` writes a hyperstack.

    Parameters
    ----------
    like : Stack
        The stack whose shape, calibration and display the file is to have.
    dtype : numpy.dtype
        The type of the stored pixels.
    axes : str
        The letters from `choose_hyperstack_axes`.
    record : str
        The text that says how a result was made. It is added to ImageJ's "Info".
    """
    sizes = dict(zip(axes, like.shape, strict=True))
    header = {"axes": AXIS_ORDER, **like.extras.get("imagej", {})}
    header["Info"] = "\n".join(text for text in (header.get("Info"), record) if text)
    unrelated_axes = "".join(new for old, new in zip(like.axes, axes, strict=True) if old == "Q" and new != "Q")
    if unrelated_axes:
        header[UNRELATED_AXES_KEY] = unrelated_axes

    channels = like.channels
    if "S" in like.axes and "S" not in axes:
        channels, display = _show_samples_as_channels(like)
        header |= display
    if needs_inverted_table(like, dtype) and "S" not in like.axes:
        header["LUTs"] = _make_inverted_tables(like)
    elif "colours" in like.extras:
        header["LUTs"] = _make_tables(like)
    if like.size("C") > 1:
        header["mode"] = "composite"
    if channels:
        header["Labels"] = list(channels) * (sizes.get("T", 1) * sizes.get("Z", 1))

    calibration_entries, resolution = _make_calibration(like)
    options = {
        "shape": tuple(sizes.get(axis, 1) for axis in AXIS_ORDER),
        "imagej": True,
        "metadata": header | calibration_entries,
        "resolution": resolution,
    }
    if "S" in axes:
        return options | {"photometric": "rgb"}
    return options | {"colormap": _make_colormap(like, dtype)}


def _make_calibration(like: Stack) -> tuple[dict[str, Any], tuple[float, float]]:
    """Return the header's entries for the units, steps and origin, and the pixels per unit along X and Y."""
    x_step, x_unit = get_step_and_unit(like, "X", "um", "sec")
    y_step, y_unit = get_step_and_unit(like, "Y", "um", "sec")
    z_step, z_unit = get_step_and_unit(like, "Z", "um", "sec")
    t_step, t_unit = get_step_and_unit(like, "T", "um", "sec")
    entries: dict[str, Any] = {}
    if x_unit or y_unit or z_unit:
        entries["unit"] = _escape_unit(x_unit or "pixel")
        if y_unit != x_unit:
            entries["yunit"] = _escape_unit(y_unit or "pixel")
        if z_unit != x_unit:
            entries["zunit"] = _escape_unit(z_unit or "pixel")
    if z_unit:
        entries["spacing"] = z_step
    if t_unit:
        entries["finterval"] = t_step
        entries["tunit"] = _escape_unit(t_unit)
    for axis, position in like.origin.items():
        if axis in "XYZ":
            entries[f"{axis.lower()}origin"] = -position
    return entries, (1 / x_step, 1 / y_step)


def _make_colormap(like: Stack, dtype: np.dtype[Any]) -> Array | None:
    """Return the table of a single channel as TIFF's colour map, or None if it needs none or cannot have one."""
    colours = get_colours(like)
    if len(colours) > 1:
        return None
    if needs_inverted_table(like, dtype):
        return _make_inverted_tables(like)[0].astype(np.uint16) * COLORMAP_SCALE
    colour = colours[0]
    if colour is None or colour == WHITE:
        return None
    # tifffile writes no colour map for int16. In an inverted image, a colour map would replace the photometric tag's
    # statement that zero is white.
    if dtype == np.int16 or like.extras.get("inverted"):
        return None
    return make_ramp(colour).astype(np.uint16) * COLORMAP_SCALE


def _make_inverted_tables(like: Stack) -> list[Array]:
    return [np.ascontiguousarray(make_ramp(colour or WHITE)[:, ::-1]) for colour in get_colours(like)]


def _make_tables(like: Stack) -> list[Array]:
    """Return a ramp for each channel's colour. A channel with no colour keeps its input's table, such as Fire."""
    inherited = _get_tables(like.extras.get("imagej", {}))
    if len(inherited) != like.size("C"):
        inherited = [make_ramp(WHITE)] * like.size("C")
    return [make_ramp(colour) if colour else table for colour, table in zip(get_colours(like), inherited, strict=True)]


def _show_samples_as_channels(like: Stack) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return channel names for a colour pixel's samples, and the header's entries that show them as the picture was."""
    sample_count = like.size("S")
    # Alpha is black, and so is not shown.
    if sample_count > 2:
        colours = {"red": "#ff0000", "green": "#00ff00", "blue": "#0000ff", "alpha": BLACK}
    else:
        colours = {"grey": WHITE, "alpha": BLACK}
    names = tuple(colours)[:sample_count]
    display: dict[str, Any] = {"mode": "composite", "LUTs": [make_ramp(colours[name]) for name in names]}
    # The input was an 8-bit picture, which was shown over its whole range.
    if like.extras.get("dtype") == np.uint8:
        display["Ranges"] = (0.0, 255.0) * sample_count
    return names, display


def _escape_unit(unit: str) -> str:
    """Write each letter outside ASCII, such as µ, as a Java escape, as ImageJ does."""
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in unit)
