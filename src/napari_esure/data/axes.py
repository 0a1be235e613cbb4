"""Label each axis of an array with a letter: from its name if it has one, and else by a guess from the shape.

The letters are T (time), Z (depth), C (channel), Y and X (the plane), S (the samples of an RGB or RGBA pixel), I (the
real and the imaginary part) and Q (anything else, such as a stage position). "?" stands for an axis still to guess.
"""

from collections.abc import Sequence

from napari_esure.data.spectral import find_spectral_kind

# The names that files and xarrays give to each axis, in lower case.
_NAMES = {
    "T": ("t", "time", "frame", "frames"),
    "Z": ("z", "slice", "slices", "plane", "depth"),
    "C": ("c", "ch", "channel", "channels", "band", "bands"),
    "Y": ("y", "row", "rows", "height", "lat", "latitude"),
    "X": ("x", "col", "cols", "column", "columns", "width", "lon", "longitude"),
    "S": ("s", "rgb", "rgba"),
    "Q": ("q", "p", "m", "position", "scene"),
}
LETTER_BY_AXIS_NAME = {name: letter for letter, names in _NAMES.items() for name in names}

UNLETTERED_SPECTRAL = "*"  # stands for a spectral axis, until `complete_axes` gives it C or Q

MAX_SAMPLES = 4  # the longest S axis, which is red, green, blue and alpha
RGB_LENGTHS = (3, 4)  # the lengths of an S axis that holds RGB, and RGBA

# Rules of thumb for guessing axes from a shape. They follow what is usual, and the user can overrule them.
MAX_GUESSED_CHANNELS = 4  # a longer axis is more likely to be Z or T
# The last of three axes is taken not to be X if it is both short and much shorter than the other two.
SHORT_AXIS_LENGTH = 16  # "short" is below this
MIN_PLANE_TO_AXIS_RATIO = 4  # "much shorter" is by more than this factor


def guess_axes(shape: tuple[int, ...]) -> str:
    """Guess the letters of an array's axes from its shape alone.

    A last axis of 3 or 4 entries is RGB(A). Otherwise Y and X come last, unless there are three axes and the last is
    short. The axes that remain are guessed by `complete_axes`.
    """
    # For RGB, the two axes before the last must be too long to be channels themselves.
    if len(shape) > 2 and shape[-1] in RGB_LENGTHS and min(shape[-3:-1]) > MAX_GUESSED_CHANNELS:
        return complete_axes("YXS".rjust(len(shape), "?"), shape)
    if len(shape) == 3 and shape[-1] < SHORT_AXIS_LENGTH and min(shape[:2]) > MIN_PLANE_TO_AXIS_RATIO * shape[-1]:
        return "YXC" if shape[-1] <= MAX_GUESSED_CHANNELS else "YXZ"
    return complete_axes("YX".rjust(len(shape), "?"), shape)


def complete_axes(axes: str, shape: Sequence[int]) -> str:
    """Replace each "?" in `axes` by a guess, from the last to the first.

    An axis gets the first of the letters C, Z and T that no other axis has. C is tried only for a short axis of an
    image without S. An axis of length 1, or one for which no letter is left, gets Q.

    Before that, the longest unlettered spectral axis gets C if that is free, and any other gets Q.
    """
    letters = list(axes.replace(UNLETTERED_SPECTRAL, "Q"))
    spectral = [position for position, axis in enumerate(axes) if axis == UNLETTERED_SPECTRAL and shape[position] > 1]
    if spectral and "C" not in axes:
        longest = max(spectral, key=lambda position: shape[position])
        letters[longest] = "C"
    for position in reversed(range(len(axes))):
        if axes[position] != "?":
            continue
        if shape[position] <= 1:
            candidates = ""
        elif shape[position] <= MAX_GUESSED_CHANNELS and "S" not in axes:
            candidates = "CZT"
        else:
            candidates = "ZT"
        letters[position] = next((letter for letter in candidates if letter not in letters), "Q")
    return "".join(letters)


def axes_from_names(names: Sequence[object], shape: tuple[int, ...]) -> tuple[str, bool]:
    """Return the letters for names of axes such as "time" or "y", and whether any of the letters is a guess.

    An axis with a spectral name, such as "energy", is C if no other axis is, and else Q.
    """
    stated = ""
    for name, size in zip(names, shape, strict=True):
        letter = LETTER_BY_AXIS_NAME.get(str(name).lower(), "?")
        is_repeated = letter != "?" and letter in stated
        if is_repeated or (letter == "S" and size > MAX_SAMPLES):
            letter = "Q"
        stated += UNLETTERED_SPECTRAL if find_spectral_kind(name) else letter
    if set(stated) == {"?"}:
        return guess_axes(shape), True
    letters = _ensure_plane_axis(stated, "X")
    letters = _ensure_plane_axis(letters, "Y")
    is_guess = letters != stated or "?" in letters
    return complete_axes(letters, shape), is_guess


def _ensure_plane_axis(letters: str, needed: str) -> str:
    """Give an axis the letter `needed`, which is X or Y, if no axis has that letter.

    The last unnamed axis is chosen. If there is none, then Z, T or Q is, in that order, as in an XZ scan or a line
    scan. A spectral axis is the last resort, as in a row of spectra, which is no image otherwise.
    """
    if needed in letters:
        return letters
    for substitute in f"?ZTQ{UNLETTERED_SPECTRAL}":
        position = letters.rfind(substitute)
        if position >= 0:
            return letters[:position] + needed + letters[position + 1 :]
    return letters


def order_ending_in(last: str, axes: str) -> list[int]:
    """Return the permutation of `axes` that ends with the letters of `last`. The other axes keep their order."""
    return sorted(range(len(axes)), key=lambda position: last.find(axes[position]))


def find_axes_problem(axes: str, shape: tuple[int, ...]) -> str | None:
    """Return why these letters cannot label an array of this shape, in words for the user; or None if they can."""
    if len(axes) != len(shape):
        return f"give {len(shape)} letters"
    if set(axes) - set("TZCYXSQI"):
        return "use the letters T, Z, C, Y, X, S, Q and I"
    if "Y" not in axes or "X" not in axes:
        return "Y and X are needed"
    if any(axes.count(axis) > 1 for axis in "TZCYXSI"):
        return "only Q may be repeated"
    if "S" in axes and shape[axes.index("S")] > MAX_SAMPLES:
        return "S is for RGB(A), so use C for more than four channels"
    if "I" in axes and shape[axes.index("I")] != 2:
        return "I is for the real and the imaginary part, so its length is 2"
    return None
