"""Files with several positions, written without the package's own writers."""

import numpy as np
import tifffile
import zarr
from scenes import blobs, white

SCENE = 100 * blobs((48, 48))


def make_field(number, seed=0):
    """Each field has a brightness of its own, by which `number_of` knows its result."""
    return white(SCENE + 1000 * (number + 1), 10, 100 * seed + number).astype(np.float32)


def number_of(pixels):
    return round((np.mean(pixels) - SCENE.mean()) / 1000) - 1


def write_series(path, names, numbers=None, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, ome=True) as writer:
        for name, number in zip(names, numbers or range(len(names)), strict=True):
            step = 0.1 * (number + 1)
            metadata = {"axes": "YX", "Name": name, "PhysicalSizeX": step, "PhysicalSizeY": step}
            writer.write(make_field(number, seed), metadata=metadata)


def write_plate(path, fields=("A/1/0", "A/1/1", "B/2/0"), zarr_format=2, make_pixels=make_field):
    def describe(group_path, key, value):
        attributes = {"ome": {"version": "0.5", key: value}} if zarr_format == 3 else {key: value}
        return zarr.create_group(path / group_path, zarr_format=zarr_format, attributes=attributes)

    wells = {}
    for number, field in enumerate(fields):
        well, _, name = field.rpartition("/")
        wells.setdefault(well, []).append({"path": name, "acquisition": 7})
        axes = [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "yx"]
        level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [0.5, 0.5]}]}
        image = describe(field, "multiscales", [{"axes": axes, "datasets": [level]}])
        image.create_array("0", data=make_pixels(number))
    rows, columns = (sorted({well.split("/")[part] for well in wells}) for part in (0, 1))
    listed = []
    for well, images in wells.items():
        row, column = well.split("/")
        describe(well, "well", {"images": images})
        listed.append({"path": well, "rowIndex": rows.index(row), "columnIndex": columns.index(column)})
    for row in rows:
        zarr.create_group(path / row, zarr_format=zarr_format)
    plate = {
        "name": "screen",
        "rows": [{"name": row} for row in rows],
        "columns": [{"name": column} for column in columns],
        "acquisitions": [{"id": 7, "name": "day 1"}],
        "wells": listed,
    }
    describe("", "plate", plate)
