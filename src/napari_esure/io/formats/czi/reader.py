"""Zeiss CZI. Each scene is an image, put together from the subblocks that a read touches."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from napari_esure.data.acquisition import Acquisition, with_acquisition
from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.colours import WHITE, with_colours
from napari_esure.io.common import Entry, known_axes
from napari_esure.io.formats.czi import segments
from napari_esure.io.formats.czi.acquisition import IMAGE, read_optics, read_planes
from napari_esure.io.formats.czi.segments import Subblock
from napari_esure.io.scans import as_planes

_SAMPLES = "samples"  # not a dimension of the file, in which S is the scene


def entries(path: Path) -> list[Entry]:
    subblocks, metadata = segments.contents(path)
    scenes = defaultdict(list)
    for subblock in sorted(_without_pyramid(subblocks), key=lambda subblock: subblock.start.get("M", 0)):
        scenes[subblock.start.get("S", 0)].append(subblock)
    names = {s.get("Index"): s.get("Name", "") for s in metadata.iterfind(f"{IMAGE}/Dimensions/S/Scenes/Scene")}
    return [
        Entry(
            names.get(str(number), ""),
            tuple(len(span) for span in _bounds(scene).values() if len(span) > 1),
            partial(_load, path, scene, metadata),
        )
        for number, scene in sorted(scenes.items())
    ]


def _plane(subblock: Subblock) -> frozenset[tuple[str, int, int]]:
    """The start and size along all but the dimensions that place a tile. A line scan has many times in a subblock."""
    return frozenset((n, at, subblock.size[n]) for n, at in subblock.start.items() if n not in ("S", "M", "Y", "X"))


def _without_pyramid(subblocks: list[Subblock]) -> list[Subblock]:
    """Some writers do not mark the pyramid: it is then the shrunken copies of planes that are there in full."""
    in_full = {_plane(s) for s in subblocks if s.stored == s.size}
    return [s for s in subblocks if s.stored == s.size or not (s.is_pyramid or _plane(s) in in_full)]


def _bounds(scene: list[Subblock]) -> dict[str, range]:
    others = sorted({name for subblock in scene for name in subblock.start} - set("SMTCZYX"))
    bounds = {
        name: range(
            min(s.start.get(name, 0) for s in scene), max(s.start.get(name, 0) + s.size.get(name, 1) for s in scene)
        )
        for name in (*others, *"TCZYX")
    }
    return bounds | {_SAMPLES: range(segments.PIXEL_TYPES.get(scene[0].pixel_type, ("", 1))[1])}


def _load(path: Path, scene: list[Subblock], metadata: Element) -> Stack:
    bounds = _bounds(scene)
    _check_complete(path, scene, bounds)
    files = {part: segments.file_part(path, part) for part in sorted({0, *(s.part for s in scene)})}
    tiles = [segments.pixels(files[subblock.part], subblock) for subblock in scene]
    if len({tile.shape[-1] for tile in tiles}) > 1:
        raise InputError(f"{path} mixes grey and colour channels, which cannot be read as one image.")
    distances = metadata.iterfind("Metadata/Scaling/Items/Distance")  # in metres
    scale = {distance.get("Id", ""): float(distance.findtext("Value") or 0) * 1e6 for distance in distances}
    scale["T"] = float(metadata.findtext(f"{IMAGE}/Dimensions/T/Positions/Interval/Increment") or 0)
    channels = [channel.get("Name", "") for channel in metadata.iterfind(f"{IMAGE}/Dimensions/Channels/Channel")]
    held = slice(bounds["C"].start, bounds["C"].stop)
    stack = Stack(
        _mosaic(scene, tiles, bounds),
        known_axes(["S" if name == _SAMPLES else name for name in bounds]),
        scale,
        tuple(channels[held]),
        path.name,
        remarks=tuple(_remarks(path, scene, bounds, metadata)),
        files=tuple(files.values()),
    )
    leading = {name: span for name, span in bounds.items() if name not in ("Y", "X", _SAMPLES)}
    acquisition = Acquisition(read_optics(metadata)[held], read_planes(files, scene, leading, metadata))
    return with_colours(with_acquisition(as_planes(stack), acquisition), _colours(metadata)[held])


def _colours(metadata: Element) -> list[str | None]:
    """Those of the display, or else of the acquisition. They are #AARRGGBB, and idle in other modes than Color."""
    shown = metadata.findall("Metadata/DisplaySetting/Channels/Channel")
    return [
        {"Color": "#" + channel.findtext("Color", "").strip()[-6:], "None": WHITE}.get(
            channel.findtext("ColorMode", "Color")
        )
        for channel in shown or metadata.iterfind(f"{IMAGE}/Dimensions/Channels/Channel")
    ]


def _check_complete(path: Path, scene: list[Subblock], bounds: dict[str, range]) -> None:
    tiles = Counter(plane for plane, _ in {(_plane(s), s.start.get("M")) for s in scene})
    found = sum(math.prod(size for _, _, size in plane) for plane in tiles)
    expected = math.prod(len(span) for name, span in bounds.items() if name not in ("Y", "X", _SAMPLES))
    if found < expected:
        raise InputError(f"{path} is incomplete: it has {found} of its {expected} planes.")
    if (fewest := min(tiles.values())) < (most := max(tiles.values())):
        raise InputError(f"{path} is incomplete: a plane of its mosaic has {fewest} of its {most} tiles.")


def _remarks(path: Path, scene: list[Subblock], bounds: dict[str, range], metadata: Element) -> Iterator[str]:
    if any(subblock.stored != subblock.size for subblock in scene):  # as in Airyscan and PALM
        yield f"{path.name} stores pixels on another grid than the image's; each is read from the nearest."
    for name in "TZC":
        if (stated := int(metadata.findtext(f"{IMAGE}/Size{name}") or 0)) > len(bounds[name]):
            yield f"The metadata of {path.name} give {name} a size of {stated}, but this image has {len(bounds[name])}."


def _mosaic(scene: list[Subblock], tiles: list[Sliceable], bounds: dict[str, range]) -> LazyArray:
    """Later tiles lie on top, and what no tile covers is 0."""
    *names, _ = bounds
    starts = np.array([[subblock.start.get(name, 0) for name in names] for subblock in scene])
    stops = starts + [[subblock.size.get(name, 1) for name in names] for subblock in scene]
    dtype = np.result_type(*{tile.dtype for tile in tiles})

    def read(key: Key) -> Array:
        *spans, samples = (
            np.arange(span.start, span.stop)[part] for span, part in zip(bounds.values(), key, strict=True)
        )
        wanted = [np.atleast_1d(span) for span in spans]
        block = np.zeros((*map(len, wanted), len(bounds[_SAMPLES])), dtype)
        if block.size:
            touched = ((starts <= [at.max() for at in wanted]) & (stops > [at.min() for at in wanted])).all(1)
            for number in np.flatnonzero(touched):
                inside = [(a <= at) & (at < b) for at, a, b in zip(wanted, starts[number], stops[number], strict=True)]
                places = dict(
                    zip(names, np.ix_(*(at[mask] for at, mask in zip(wanted, inside, strict=True))), strict=True)
                )
                block[np.ix_(*inside)] = _picked(scene[number], tiles[number], places)
        block = segments.swap_red_and_blue(block)[..., samples]
        return block.reshape([size for at in (*spans, samples) for size in np.shape(at)])

    return LazyArray(tuple(map(len, bounds.values())), dtype, read)


def _picked(subblock: Subblock, tile: Sliceable, places: dict[str, Array]) -> Array:
    """A tile's pixels on an open mesh of the image's coordinates."""
    start, size, stored = subblock.start, subblock.size, subblock.stored
    return tile[tuple((places[n] - start[n]) * stored[n] // size[n] if n in places else 0 for n in subblock.order)]
