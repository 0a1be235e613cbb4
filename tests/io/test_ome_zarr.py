import numpy as np
import pytest
import zarr
from reader_checks import assert_any_name_serves, assert_holds, assert_refused, values

import napari_esure as ne


def change(kind, value):
    return {"type": kind, kind: [value, value]}


def placement(path):
    """The first pixel's place, and the step, as the specification composes them."""
    (image,) = zarr.open_group(path, mode="r").attrs["multiscales"]
    origin, step = 0, 1
    for each in image["datasets"][0]["coordinateTransformations"] + image.get("coordinateTransformations", []):
        factor = each.get("scale", [1])[-1]
        origin, step = origin * factor + each.get("translation", [0])[-1], step * factor
    return origin, step, image["axes"][-1].get("unit")


@pytest.mark.parametrize(
    ("unit", "shared", "expected"),
    [
        ("nanometer", [], (4, 0.008, "micrometer")),
        ("millimeter", [change("scale", 0.5), change("translation", 1)], (2001e3, 4e3, "micrometer")),
        (None, [change("scale", 0.5)], (2000, 4, None)),
        ("parsec", [], (4000, 8, "parsec")),
    ],
)
def test_an_image_stays_in_its_place(tmp_path, unit, shared, expected):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("0", data=values(9, 7))
    axes = [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in "yx"]
    level = {"path": "0", "coordinateTransformations": [change("scale", 8), change("translation", 4000)]}
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [level], "coordinateTransformations": shared}]
    ne.write_stack(tmp_path / "b.zarr", ne.open_stack(tmp_path / "a.zarr"))
    assert placement(tmp_path / "b.zarr") == pytest.approx(expected)
    assert_any_name_serves(tmp_path / "b.zarr")


def test_a_plain_array_s_dimension_names_are_believed(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=(data := values(9, 7, 6)), dimension_names=["y", "x", "channel"])
    assert_holds(ne.open_stack(tmp_path / "a.zarr"), "YXC", data)


@pytest.mark.parametrize(("side", "chunk"), [(10**6, 512), (4000, 8)])
def test_a_huge_array_without_chunks_is_refused(tmp_path, side, chunk):
    zarr.create_array(tmp_path / "a.zarr", shape=(side, side), chunks=(chunk, chunk), dtype=np.uint16)
    assert_refused(tmp_path / "a.zarr", "claims a size")
