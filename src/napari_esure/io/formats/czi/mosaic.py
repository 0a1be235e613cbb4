"""Put the subblocks of one scene of a Zeiss CZI file together as one lazy array.

A subblock is a piece of the image, usually one tile of one plane, and knows its own start and size along each
dimension. A scene is one imaged region, such as a well. It is a mosaic if each of its planes has several tiles.

A pixel's samples are its stored values: one for grey, and three or four for colour. A key is a slicing of an array,
with an integer or a slice for every axis.
"""

import numpy as np

from napari_esure.data.array_types import Array, Key, Sliceable
from napari_esure.data.lazy_array import LazyArray
from napari_esure.io.formats.czi.pixels import count_samples, swap_red_and_blue
from napari_esure.io.formats.czi.segments import Subblock

SAMPLES = "samples"  # our name for the axis of red, green and blue, since CZI uses the letter S for the scene


def find_bounds(scene: list[Subblock]) -> dict[str, range]:
    """Return the coordinates that a scene covers along each axis of its array.

    The axes are any unusual dimensions of the file, then T, C, Z, Y and X, and lastly `SAMPLES`. The file's dimensions
    S (the scene) and M (the number of a tile) are not axes.
    """
    unusual = sorted({name for subblock in scene for name in subblock.start} - set("SMTCZYX"))
    bounds = {}
    for name in (*unusual, *"TCZYX"):
        start = min(subblock.start.get(name, 0) for subblock in scene)
        stop = max(subblock.start.get(name, 0) + subblock.size.get(name, 1) for subblock in scene)
        bounds[name] = range(start, stop)
    bounds[SAMPLES] = range(count_samples(scene[0]))
    return bounds


def assemble_lazily(scene: list[Subblock], tiles: list[Sliceable], bounds: dict[str, range]) -> LazyArray:
    """Return a scene as an array that reads only the subblocks that a slice touches.

    Parameters
    ----------
    scene
        The subblocks. Later ones lie on top of earlier ones, and what none covers is 0.
    tiles
        The stored pixels of each subblock.
    bounds
        The coordinates along each axis, from `find_bounds`.

    Returns
    -------
    LazyArray
        It has an axis for each of `bounds`, and its samples are in the order RGB(A).
    """
    names = [name for name in bounds if name != SAMPLES]
    # Each of these arrays has a row for each subblock, and a column for each name.
    starts = np.array([[subblock.start.get(name, 0) for name in names] for subblock in scene])
    sizes = np.array([[subblock.size.get(name, 1) for name in names] for subblock in scene])
    stops = starts + sizes
    dtype = np.result_type(*{tile.dtype for tile in tiles})

    def paste_tiles(block: Array, wanted: list[Array]) -> None:
        """Fill a block, whose coordinates along each named axis are `wanted`."""
        lowest = [coordinates.min() for coordinates in wanted]
        highest = [coordinates.max() for coordinates in wanted]
        is_touched = ((starts <= highest) & (stops > lowest)).all(axis=1)
        for number in np.flatnonzero(is_touched):
            masks = []
            covered = []
            for coordinates, start, stop in zip(wanted, starts[number], stops[number], strict=True):
                is_inside = (start <= coordinates) & (coordinates < stop)
                masks.append(is_inside)
                covered.append(coordinates[is_inside])
            mesh = dict(zip(names, np.ix_(*covered), strict=True))
            block[np.ix_(*masks)] = _read_tile(scene[number], tiles[number], mesh)

    def read(key: Key) -> Array:
        # The coordinates that the key selects along each axis: an array where it has a slice, and else a scalar.
        selected = [np.arange(bound.start, bound.stop)[part] for bound, part in zip(bounds.values(), key, strict=True)]
        wanted = [np.atleast_1d(coordinates) for coordinates in selected[:-1]]
        block = np.zeros((*map(len, wanted), len(bounds[SAMPLES])), dtype)
        if block.size:
            paste_tiles(block, wanted)
        block = swap_red_and_blue(block)[..., selected[-1]]
        return block.reshape([len(coordinates) for coordinates in selected if np.ndim(coordinates)])

    return LazyArray(tuple(map(len, bounds.values())), dtype, read)


def _read_tile(subblock: Subblock, tile: Sliceable, mesh: dict[str, Array]) -> Array:
    """Read a tile's pixels at coordinates of the image, which `mesh` gives for each axis as `numpy.ix_` does.

    A tile may be stored on another grid than the image's. Each coordinate then gets the stored pixel that it falls in.
    """
    key: list[Array | int] = []
    for name in subblock.order:
        if name in mesh:
            key.append((mesh[name] - subblock.start[name]) * subblock.stored_size[name] // subblock.size[name])
        else:
            key.append(0)
    return tile[tuple(key)]
