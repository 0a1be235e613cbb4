"""A letter for each axis of an array: from its names, or else from its shape."""

from collections.abc import Sequence

_NAMES = {
    "T": ("t", "time", "frame", "frames"),
    "Z": ("z", "slice", "slices", "plane", "depth"),
    "C": ("c", "ch", "channel", "channels", "band", "bands"),
    "Y": ("y", "row", "rows", "height", "lat", "latitude"),
    "X": ("x", "col", "cols", "column", "columns", "width", "lon", "longitude"),
    "S": ("s", "rgb", "rgba"),
    "Q": ("q", "p", "m", "position", "scene"),
}
LETTERS = {name: letter for letter, names in _NAMES.items() for name in names}
# Guesses from what is usual: no more channels than RGBA has, and a last axis is not X if it is under 16 long and the
# others are several times as long.
MAX_CHANNELS, SHORT_AXIS, PLANE_RATIO = 4, 16, 4


def guess_axes(shape: tuple[int, ...]) -> str:
    """RGB(A) if the last axis has 3 or 4 entries; otherwise the plane is last, or first if the last
    axis is short. Other axes are channels if short, then Z, then T.
    """
    lead, tail = list(shape[:-2]), "YX"
    if len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) > MAX_CHANNELS:
        lead, tail = list(shape[:-3]), "YXS"
    elif len(shape) == 3 and shape[-1] < SHORT_AXIS and min(shape[:2]) > PLANE_RATIO * shape[-1]:
        return "YXC" if shape[-1] <= MAX_CHANNELS else "YXZ"
    return complete_axes("?" * len(lead) + tail, shape)


def complete_axes(axes: str, shape: Sequence[int]) -> str:
    """With a guess for each "?", from the last to the first."""
    letters = list(axes)
    for place in reversed([place for place, letter in enumerate(axes) if letter == "?"]):
        candidates = "C" * (shape[place] <= MAX_CHANNELS and "S" not in axes) + "ZT" if shape[place] > 1 else ""
        letters[place] = next((letter for letter in candidates if letter not in letters), "Q")
    return "".join(letters)


def axes_from_names(names: Sequence[object], shape: tuple[int, ...]) -> tuple[str, bool]:
    """The letters for names such as "time" or "y", and whether any of them is a guess."""
    letters = ""
    for name, size in zip(names, shape, strict=True):
        letter = LETTERS.get(str(name).lower(), "?")
        letters += "Q" if (letter != "?" and letter in letters) or (letter == "S" and size > 4) else letter
    if set(letters) == {"?"}:
        return guess_axes(shape), True
    stated = letters
    for needed in "XY":
        if needed not in letters:  # the last unnamed axis serves, or else Z or T, as in an XZ or line scan
            place = next((at for letter in "?ZTQ" if (at := letters.rfind(letter)) >= 0), None)
            letters = letters if place is None else letters[:place] + needed + letters[place + 1 :]
    return complete_axes(letters, shape), letters != stated or "?" in letters


def order_ending_in(last: str, axes: str) -> list[int]:
    """The places of `axes`, with those named in `last` at the end and in its order. The others keep theirs."""
    return sorted(range(len(axes)), key=lambda place: last.find(axes[place]))


def find_axes_problem(axes: str, shape: tuple[int, ...]) -> str | None:
    if len(axes) != len(shape):
        return f"give {len(shape)} letters"
    if set(axes) - set("TZCYXSQI"):
        return "use the letters T, Z, C, Y, X, S, Q and I"
    if "Y" not in axes or "X" not in axes:
        return "Y and X are needed"
    if any(axes.count(axis) > 1 for axis in "TZCYXSI"):
        return "only Q may be repeated"
    if "S" in axes and shape[axes.index("S")] > 4:
        return "S is for RGB(A), so use C for more than four channels"
    if "I" in axes and shape[axes.index("I")] != 2:
        return "I is for the real and the imaginary part, so its length is 2"
    return None
