"""Converting the units that files name to those of a stack, which are micrometres and seconds.

A step is the distance between neighbouring pixels or planes along an axis: a time for the axis T, and a length for any
other. A stack keeps the steps that convert to those units in its `scale`. It keeps the others, such as those in
electronvolts, in ``extras["steps"]``, so that a result can be written with them.
"""

import re
from collections.abc import Mapping
from typing import Any

from napari_esure.data.stack import Stack

# The size of each unit of length in micrometres, by its spellings in lower case
_MICROMETRES = {
    ("km", "kilometer"): 1e9,
    ("m", "meter", "metre"): 1e6,
    ("dm", "decimeter"): 1e5,
    ("in", "inch", "inches"): 25400.0,
    ("cm", "centimeter", "centimetre"): 1e4,
    ("mm", "millimeter", "millimetre"): 1e3,
    ("um", "µm", "μm", "micron", "micrometer", "micrometre"): 1.0,
    ("nm", "nanometer", "nanometre"): 1e-3,
    ("å", "a", "angstrom"): 1e-4,
    ("pm", "picometer"): 1e-6,
}
# The size of each unit of time in seconds, by its spellings in lower case
_SECONDS = {
    ("d", "day"): 86400.0,
    ("h", "hr", "hour"): 3600.0,
    ("min", "minute"): 60.0,
    ("s", "sec", "second"): 1.0,
    ("ms", "msec", "millisecond"): 1e-3,
    ("us", "µs", "μs", "usec", "µsec", "μsec", "microsecond"): 1e-6,
    ("ns", "nsec", "nanosecond"): 1e-9,
    ("ps", "picosecond"): 1e-12,
}
_MAX_SYMBOL_LENGTH = 3  # in letters; a final s marks a plural only in a longer name, and not in "ms"
_UNCALIBRATED = (1.0, "")  # the step and unit that formats give to an axis without calibration


def convert_step(axis: str, value: Any, unit: str | None) -> float:
    """Convert a step to seconds if the axis is T, and otherwise to micrometres.

    The result is 0 if the value is absent or the unit is unknown. A `Stack` takes a step of 0 to mean uncalibrated.
    """
    unit_sizes = _SECONDS if axis == "T" else _MICROMETRES
    return float(value or 0) * _find_unit_size(str(unit), unit_sizes)


def _find_unit_size(unit: str, unit_sizes: Mapping[Any, float]) -> float:
    """Return a unit's size in micrometres or seconds, from one of the tables above, or 0 if the unit is not there."""
    # ImageJ writes a letter such as µ as a backslash, a u and four hexadecimal digits.
    name = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), unit)
    name = name.strip().lower()
    singular = name.removesuffix("s") if len(name) > _MAX_SYMBOL_LENGTH else name
    for spellings, size in unit_sizes.items():
        if name in spellings or singular in spellings:
            return size
    return 0.0


def split_calibration(
    steps: Mapping[str, tuple[float, str | None]],
) -> tuple[dict[str, float], dict[str, tuple[float, str]]]:
    """Convert a file's steps to a stack's units, and set aside those that do not convert.

    Parameters
    ----------
    steps : mapping
        The step and its unit, by the letter of each axis.

    Returns
    -------
    scale : dict
        Each axis's step in micrometres or seconds, or 0 if it does not convert.
    other_steps : dict
        The step and unit of each axis whose unit is absent, or is no known length or time (such as eV), for
        ``extras["steps"]``.
    """
    scale = {axis: convert_step(axis, size, unit) for axis, (size, unit) in steps.items()}
    other_steps = {}
    for axis, (size, unit) in steps.items():
        stated = (size, str(unit or ""))
        if size > 0 and not scale[axis] and stated != _UNCALIBRATED:
            other_steps[axis] = stated
    return scale, other_steps


def get_step_and_unit(stack: Stack, axis: str, micrometre: str, second: str) -> tuple[float, str]:
    """Return the step and unit to write for an axis. `micrometre` and `second` are the format's names for those units.

    An axis without calibration has a step of 1 and an empty unit.
    """
    if axis in stack.scale:
        unit = second if axis == "T" else micrometre
        return stack.scale[axis], unit
    if axis in stack.axes:
        return stack.extras.get("steps", {}).get(axis, _UNCALIBRATED)
    return _UNCALIBRATED
