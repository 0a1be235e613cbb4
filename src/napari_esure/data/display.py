"""Decide whether the channels of an image are overlaid, and in which colours, in napari and in the report alike."""

from napari_esure.data.stack import Stack

# A composite shows its channels overlaid. The limit is a judgement: an image with more is a spectrum, not a few stains.
MAX_COMPOSITE_CHANNELS = 8
# The colours for channels to which the file gives none, in order of use. Green and magenta come first because
# colour-blind readers can tell them apart, and because they add up to white where they overlap.
DEFAULT_COLOURS = (
    "#00ff00",  # green
    "#ff00ff",  # magenta
    "#00ffff",  # cyan
    "#ffff00",  # yellow
    "#ff0000",  # red
    "#0000ff",  # blue
    "#ff8000",  # orange
    "#8000ff",  # violet
)


def is_composite(stack: Stack) -> bool:
    """Return whether the channels of a stack are shown over one another, each in a colour of its own."""
    has_true_channels = not stack.guessed or bool(stack.channels)  # an axis that was guessed to be C may be time
    is_grey = stack.size("S") == 1 and stack.dtype.kind != "c"
    return 1 < stack.size("C") <= MAX_COMPOSITE_CHANNELS and has_true_channels and is_grey


def choose_colours(stack: Stack) -> list[str]:
    """Return a colour for each channel of a composite: the file's own, unless those are all the same."""
    count = stack.size("C")
    stated = stack.extras.get("colours") or ()
    if len(stated) != count or len(set(stated)) <= 1:
        stated = (None,) * count
    unused = (colour for colour in DEFAULT_COLOURS if colour not in stated)
    return [colour or next(unused) for colour in stated]
