"""How the channels of an image are coloured and named, in napari and in the report alike."""

from napari_esure.data.stack import Stack

MAX_CHANNELS = 8  # a judgement; more are a spectrum, and not stains
# The first two stay apart for colour-blind readers, and where they overlap they give white.
USUAL_COLOURS = "#00ff00", "#ff00ff", "#00ffff", "#ffff00", "#ff0000", "#0000ff", "#ff8000", "#8000ff"


def is_composite(stack: Stack) -> bool:
    """Whether its channels are shown over one another. A short axis that was only guessed to be C may be time."""
    is_stated = not stack.guessed or bool(stack.channels)
    return 1 < stack.size("C") <= MAX_CHANNELS and is_stated and stack.size("S") == 1 and stack.dtype.kind != "c"


def shown_colours(stack: Stack) -> list[str]:
    """The file's, unless it gives all channels the same."""
    count, stated = stack.size("C"), stack.extras.get("colours") or ()
    stated = stated if len(stated) == count and len(set(stated)) > 1 else (None,) * count
    spare = (colour for colour in USUAL_COLOURS if colour not in stated)
    return [colour or next(spare) for colour in stated]
