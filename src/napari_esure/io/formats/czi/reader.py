"""Open a Zeiss CZI file, with its calibration, channels and acquisition.

A file holds one or more scenes, such as the wells of a plate, and each scene is offered as an image of its own. Its
pixels are stored in subblocks, usually one for each tile of each plane. Besides T, C, Z, Y and X, a subblock has the
coordinates S, which numbers the scene, and M, which numbers the tile of a mosaic. In a stack, however, S is the axis of
a colour pixel's samples: red, green and blue.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from napari_esure.data.acquisition import Acquisition, with_acquisition
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import WHITE, with_colours
from napari_esure.io.common import Entry, to_stack_axes
from napari_esure.io.formats.czi.acquisition import CHANNELS_XPATH, IMAGE_XPATH, read_optics, read_plane_log
from napari_esure.io.formats.czi.mosaic import SAMPLES, assemble_lazily, find_bounds
from napari_esure.io.formats.czi.pixels import open_pixels
from napari_esure.io.formats.czi.segments import Subblock, find_file_part, read_contents
from napari_esure.io.scans import as_planes

MICROMETRES_PER_METRE = 1e6  # the file gives its pixel sizes in metres


def list_entries(path: Path) -> list[Entry]:
    """List the scenes of a CZI file."""
    subblocks, metadata = read_contents(path)
    in_tile_order = sorted(_drop_pyramid(subblocks), key=lambda subblock: subblock.start.get("M", 0))
    scenes = defaultdict(list)
    for subblock in in_tile_order:
        scenes[subblock.start.get("S", 0)].append(subblock)

    scene_elements = metadata.iterfind(f"{IMAGE_XPATH}/Dimensions/S/Scenes/Scene")
    names = {element.get("Index"): element.get("Name", "") for element in scene_elements}
    found = []
    for number, scene in sorted(scenes.items()):
        shape = tuple(len(bound) for bound in find_bounds(scene).values() if len(bound) > 1)
        found.append(Entry(names.get(str(number), ""), shape, partial(_load, path, scene, metadata)))
    return found


def _identify_planes(subblock: Subblock) -> frozenset[tuple[str, int, int]]:
    """Return the name, start and size of each dimension that tells which planes a subblock belongs to.

    The size is usually 1, but a line scan has many time points in one subblock.
    """
    names = [name for name in subblock.start if name not in ("S", "M", "Y", "X")]
    return frozenset((name, subblock.start[name], subblock.size[name]) for name in names)


def _drop_pyramid(subblocks: list[Subblock]) -> list[Subblock]:
    """Leave out the downsampled copies that are stored for display.

    Some programs do not mark these copies. So an unmarked subblock is left out too, if it is stored on another grid
    than the image's and its plane is also stored at full resolution.
    """
    planes_in_full = {_identify_planes(subblock) for subblock in subblocks if not subblock.is_resampled}

    def is_copy(subblock: Subblock) -> bool:
        return subblock.is_resampled and (subblock.is_pyramid or _identify_planes(subblock) in planes_in_full)

    return [subblock for subblock in subblocks if not is_copy(subblock)]


def _load(path: Path, scene: list[Subblock], metadata: Element) -> Stack:
    """Open one scene as a stack, whose pixels are read when they are sliced."""
    bounds = find_bounds(scene)
    plane_bounds = {name: bound for name, bound in bounds.items() if name not in ("Y", "X", SAMPLES)}
    _check_complete(path, scene, plane_bounds)

    # A large acquisition is split into numbered files, called parts. Part 0 is the main file.
    parts = {0} | {subblock.part for subblock in scene}
    files = {part: find_file_part(path, part) for part in sorted(parts)}
    tiles = [open_pixels(files[subblock.part], subblock) for subblock in scene]
    if len({tile.shape[-1] for tile in tiles}) > 1:
        raise InputError(f"{path} mixes grey and colour channels, which cannot be read as one image.")

    # The metadata describe all the file's channels, of which this scene may have only some.
    own_channels = slice(bounds["C"].start, bounds["C"].stop)
    channel_names = [channel.get("Name", "") for channel in metadata.iterfind(CHANNELS_XPATH)]
    stack = Stack(
        assemble_lazily(scene, tiles, bounds),
        axes=to_stack_axes(["S" if name == SAMPLES else name for name in bounds]),
        scale=_read_scale(metadata),
        channels=tuple(channel_names[own_channels]),
        name=path.name,
        remarks=tuple(_find_remarks(path, scene, bounds, metadata)),
        files=tuple(files.values()),
    )
    acquisition = Acquisition(read_optics(metadata)[own_channels], read_plane_log(files, scene, plane_bounds, metadata))
    # `as_planes` drops the axes of length 1, and gives a line scan another axis as its Y.
    stack = with_acquisition(as_planes(stack), acquisition)
    return with_colours(stack, _read_colours(metadata)[own_channels])


def _read_scale(metadata: Element) -> dict[str, float]:
    """Read the step along each axis, in micrometres or seconds. It is 0 where the file gives none."""
    scale = {}
    for distance in metadata.iterfind("Metadata/Scaling/Items/Distance"):
        scale[distance.get("Id", "")] = float(distance.findtext("Value") or 0) * MICROMETRES_PER_METRE
    scale["T"] = float(metadata.findtext(f"{IMAGE_XPATH}/Dimensions/T/Positions/Interval/Increment") or 0)
    return scale


def _read_colours(metadata: Element) -> list[str | None]:
    """Read each channel's "#rrggbb" from the display settings, or else from the description of the image."""
    channels = metadata.findall("Metadata/DisplaySetting/Channels/Channel") or metadata.findall(CHANNELS_XPATH)
    return [_read_colour(channel) for channel in channels]


def _read_colour(channel: Element) -> str | None:
    mode = channel.findtext("ColorMode", "Color")
    if mode == "Color":
        return "#" + channel.findtext("Color", "").strip()[-6:]  # it is stored as #AARRGGBB
    if mode == "None":
        return WHITE
    return None  # the other modes do not show the stored colour


def _check_complete(path: Path, scene: list[Subblock], plane_bounds: dict[str, range]) -> None:
    """Refuse a scene that lacks planes, or tiles of some planes. They would be read as zeros."""
    distinct_tiles = {(_identify_planes(subblock), subblock.start.get("M")) for subblock in scene}
    tile_counts = Counter(planes for planes, _ in distinct_tiles)
    found = sum(math.prod(size for _, _, size in planes) for planes in tile_counts)
    expected = math.prod(len(bound) for bound in plane_bounds.values())
    if found < expected:
        raise InputError(f"{path} is incomplete: it has {found} of its {expected} planes.")
    min_tiles = min(tile_counts.values())
    max_tiles = max(tile_counts.values())
    if min_tiles < max_tiles:
        raise InputError(f"{path} is incomplete: a plane of its mosaic has {min_tiles} of its {max_tiles} tiles.")


def _find_remarks(path: Path, scene: list[Subblock], bounds: dict[str, range], metadata: Element) -> Iterator[str]:
    """Yield what the user should know about how the scene is read."""
    if any(subblock.is_resampled for subblock in scene):  # as in Airyscan and PALM
        yield f"{path.name} stores pixels on another grid than the image's; each is read from the nearest."
    for name in "TZC":
        stated = int(metadata.findtext(f"{IMAGE_XPATH}/Size{name}") or 0)
        if stated > len(bounds[name]):
            yield f"The metadata of {path.name} give {name} a size of {stated}, but this image has {len(bounds[name])}."
