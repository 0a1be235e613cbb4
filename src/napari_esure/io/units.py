"""The spellings of units in files. A stack is calibrated in micrometres and seconds."""

import re
from collections.abc import Mapping
from typing import Any

from napari_esure.data.stack import Stack

# Micrometres in each unit of length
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
# Seconds in each unit of time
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


def step(axis: str, value: Any, unit: str | None) -> float:
    """A step in seconds or micrometres; 0, which a Stack drops, if it is not calibrated."""
    table = _SECONDS if axis == "T" else _MICROMETRES
    name = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), str(unit))  # as ImageJ writes µ
    spellings = {name := name.strip().lower(), name.removesuffix("s") if len(name) > 3 else name}
    return float(value or 0) * next((factor for names, factor in table.items() if spellings.intersection(names)), 0.0)


def calibration(steps: Mapping[str, tuple[float, str | None]]) -> tuple[dict[str, float], dict[str, tuple[float, str]]]:
    """A stack's scale; and the steps in other units or in none, which a result is to keep as they are."""
    scale = {axis: step(axis, size, unit) for axis, (size, unit) in steps.items()}
    others = {axis: (size, str(unit or "")) for axis, (size, unit) in steps.items() if size > 0 and not scale[axis]}
    return scale, {axis: pair for axis, pair in others.items() if pair != (1, "")}


def step_and_unit(stack: Stack, axis: str, micrometre: str, second: str) -> tuple[float, str]:
    """For a writer, which gives its names for the two units."""
    if axis in stack.scale:
        return stack.scale[axis], second if axis == "T" else micrometre
    return stack.extras.get("steps", {}).get(axis, (1.0, "")) if axis in stack.axes else (1.0, "")
