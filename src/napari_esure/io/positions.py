"""The positions of a file that holds several images: its scenes, its series, or the fields of a plate.

Not every image of a file is a position. Its format's module gives each a `Role`, and a thumbnail or the photograph of a
slide's label is also known by its name. Some formats store positions along an axis, as ND2 does. Such a file is one
image, whose result has that axis too.
"""

import re
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from napari_esure.data.stack import to_printable
from napari_esure.io.common import Entry, Role

# What slide scanners and Bio-Formats call the pictures that accompany a scan
ACCESSORY_NAME = re.compile(r"(label|macro|thumbnail|preview)( image)?", re.IGNORECASE)
MAX_LABEL_LENGTH = 48  # characters; a file's name has at most 255 bytes, and Windows limits a path to 260 characters


@dataclass(frozen=True)
class Position:
    """One of the several images of a file.

    Attributes
    ----------
    number : int
        Its place in the list of the file's images, from 0.
    name : str
        What the file calls it, or else "position" and its number. No other position of the file has this name.
    label : str
        The name as a part of a file's name. It is unique too, even where the file system ignores case.
    subfolder : str
        The folder that holds this image alone, within a Zarr folder. It is empty for other formats.
    listing : str
        A token that all positions share which were listed together. They are opened without listing the file anew.
    """

    number: int
    name: str
    label: str
    subfolder: str
    listing: str


class Selection(NamedTuple):
    """The positions of a file that are to be processed, and the names of the images that are left out."""

    positions: list[Position]
    left_out: list[str]


def make_listing_token() -> str:
    """Return a new value for `Position.listing`."""
    return uuid.uuid4().hex


def select_positions(entries: Sequence[Entry], default: Entry, listing: str, *, was_asked: bool) -> Selection:
    """Select the positions among a file's images.

    Parameters
    ----------
    entries : sequence of Entry
        All the images.
    default : Entry
        The image that is opened if none is named. It is always selected.
    listing : str
        The token of this list.
    was_asked : bool
        Whether the user asked for all images. Those that may or may not be positions are then selected too.
    """
    wanted_roles = {Role.POSITION, Role.ALTERNATIVE} if was_asked else {Role.POSITION}
    names = [to_printable(entry.name) or f"position {number}" for number, entry in enumerate(entries)]
    labels = _make_unique([_to_label(name) or f"position_{number}" for number, name in enumerate(names)])
    names = _make_unique(names)
    selection = Selection([], [])
    for number, entry in enumerate(entries):
        is_image = len(entry.shape) > 1 and not ACCESSORY_NAME.fullmatch(entry.name)
        if entry is default or (is_image and entry.role in wanted_roles):
            selection.positions.append(Position(number, names[number], labels[number], entry.subfolder, listing))
        else:
            selection.left_out.append(to_printable(entry.name) or f"image {number}")
    return selection


def _to_label(name: str) -> str:
    """Return a name with only letters, digits, hyphens and underscores, which every file system allows."""
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:MAX_LABEL_LENGTH]


def _make_unique(names: Sequence[str]) -> list[str]:
    """Add its number to each name that occurs more than once in any case, as in "Series@3"."""
    counts = Counter(name.casefold() for name in names)
    unique_names = []
    for number, name in enumerate(names):
        unique_name = name
        if counts[name.casefold()] > 1:
            while unique_name.casefold() in counts:
                unique_name += f"@{number}"
        unique_names.append(unique_name)
    return unique_names
