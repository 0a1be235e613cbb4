import numpy as np
import pytest
import zarr
from reader_checks import assert_any_name_serves, assert_holds, assert_refused, values
from skimage.measure import block_reduce

import napari_esure as ne
from napari_esure.io.formats import ome_zarr, pyramid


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


@pytest.mark.parametrize(
    ("named", "axes"),
    [
        ({"row": "space", "column": "space"}, "YX"),
        ({"column": "space", "row": "space"}, "XY"),
        ({"r": "space", "c": "space"}, "YX"),
        ({"z": "space", "x": "space"}, "YX"),
        ({"x": "time", "stain": "channel", "i": "space", "j": "space", "k": "space"}, "TCZYX"),
        ({"angle": "rotation", "z": "space", "y": None, "x": None}, "QZYX"),
    ],
)
def test_an_axis_is_what_its_type_says(tmp_path, named, axes):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("0", data=values(*(2, 3, 4, 9, 7)[-len(named) :]))
    described = [{"name": name} | ({"type": kind} if kind else {}) for name, kind in named.items()]
    described[-1]["unit"] = "micrometer"
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [0.5] * len(named)}]}
    group.attrs["multiscales"] = [{"axes": described, "datasets": [level]}]
    stack = ne.open_stack(tmp_path / "a.zarr")
    assert (stack.axes, stack.scale) == (axes, {axes[-1]: 0.5})


def windows(path):
    attributes = zarr.open_group(path, mode="r").attrs
    channels = attributes.get("ome", attributes)["omero"]["channels"]
    return [(channel["window"]["start"], channel["window"]["end"]) for channel in channels]


@pytest.mark.parametrize(("dtype", "top"), [("u1", 100), ("u2", 4000), ("i2", -900), ("f4", 1e-6), ("c8", 3)])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_each_channel_s_window_spans_its_values(tmp_path, dtype, top, zarr_format):
    data = (np.linspace(0, top, 600).reshape(20, 30, 1) * [1, 2]).astype(dtype)
    stack = ne.Stack(data, "YXC", channels=("a", "b"), extras={"zarr_format": zarr_format})
    ne.write_stack(tmp_path / "a.zarr", stack)
    np.testing.assert_allclose(windows(tmp_path / "a.zarr"), np.sort([[0, top], [0, 2 * top]]), atol=0.03 * abs(top))


@pytest.mark.parametrize(
    ("pixels", "window"), [([0] * 9999 + [50], (0, 50)), ([7] * 2, (0, 7)), ([-99, np.nan, 3], (0, 3)), ([-99], (0, 1))]
)
def test_a_window_is_never_empty_and_leaves_out_missing_pixels(tmp_path, pixels, window):
    ne.write_stack(tmp_path / "a.zarr", ne.Stack(np.array([pixels], "f4"), "YX", {}, ("a",), extras={"nodata": -99}))
    assert windows(tmp_path / "a.zarr") == [window]


@pytest.mark.parametrize(("low", "high", "is_kept"), [(90, 1400, True), (-30, 30, False), (0, 9000, False)])
def test_the_input_s_window_stays_only_while_it_suits(tmp_path, low, high, is_kept):
    shown = {"channels": [{"label": "a", "color": "00FF00", "window": {"start": 0, "end": 1500}}]}
    data = np.linspace(low, high, 600).reshape(20, 30)
    ne.write_stack(tmp_path / "a.zarr", ne.Stack(data, "YX", channels=("a",), extras={"omero": shown}))
    expected = (0, 1500) if is_kept else (low, high)
    np.testing.assert_allclose(windows(tmp_path / "a.zarr"), [expected], atol=0.01 * (high - low))


def test_a_plain_array_s_dimension_names_are_believed(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=(data := values(9, 7, 6)), dimension_names=["y", "x", "channel"])
    assert_holds(ne.open_stack(tmp_path / "a.zarr"), "YXC", data)


@pytest.mark.parametrize(("side", "chunk"), [(10**6, 512), (4000, 8)])
def test_a_huge_array_without_chunks_is_refused(tmp_path, side, chunk):
    zarr.create_array(tmp_path / "a.zarr", shape=(side, side), chunks=(chunk, chunk), dtype=np.uint16)
    assert_refused(tmp_path / "a.zarr", "claims a size")


def levels(path):
    group = zarr.open_group(path, mode="r")
    datasets = group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"]
    return [(group[each["path"]][...], each["coordinateTransformations"]) for each in datasets]


@pytest.mark.parametrize(("zarr_format", "dtype"), [(2, "f4"), (3, "c8")])
def test_each_level_holds_the_means_of_the_one_before(tmp_path, monkeypatch, zarr_format, dtype):
    monkeypatch.setattr(ome_zarr, "CHUNK_SIDE", 100)
    stack = ne.Stack(values(1027, 2, 11, dtype=dtype), "XCY", extras={"zarr_format": zarr_format})
    for _ in range(2):  # the second replaces the first
        ne.write_stack(tmp_path / "a.zarr", stack)
    full, half, quarter = (level for level, _ in levels(tmp_path / "a.zarr"))
    assert (full.shape, quarter.shape) == ((2, 11, 1027), (2, 3, 257))
    for fine, coarse in ((full, half), (half, quarter)):
        np.testing.assert_allclose(coarse, block_reduce(fine, (1, 2, 2), np.nanmean, np.nan), rtol=1e-6)


def test_every_level_lies_in_the_same_place(tmp_path):
    x = np.broadcast_to(0.5 * (np.arange(2048.0) + 10), (3, 1, 2048))  # each pixel holds where it is
    ne.write_stack(tmp_path / "a.zarr", ne.Stack(x, "ZYX", {"X": 0.5, "Z": 2}, origin={"X": 10, "Z": 1}))
    found = levels(tmp_path / "a.zarr")
    assert [level.shape[-1] for level, _ in found] == [2048, 1024, 512]
    for level, (scale, translation) in found:
        assert (scale["scale"][:2], translation["translation"][:2]) == ([2, 1], [2, 0])
        places = translation["translation"][2] + scale["scale"][2] * np.arange(level.shape[-1])
        np.testing.assert_array_equal(level[0, 0], places)


@pytest.mark.parametrize(("mark", "dtype", "mean"), [(np.nan, "f4", 14 / 3), (-9999, "f4", 14 / 3), (255, "u1", 5)])
def test_missing_pixels_stay_out_of_the_means(tmp_path, monkeypatch, mark, dtype, mean):
    monkeypatch.setattr(pyramid, "MAX_COARSEST_SIDE", 2)
    plane = np.array([[mark, 4, mark, mark], [4, 6, mark, mark]], dtype)
    ne.write_stack(tmp_path / "a.zarr", ne.Stack(plane, "YX", extras={} if np.isnan(mark) else {"nodata": mark}))
    np.testing.assert_allclose(levels(tmp_path / "a.zarr")[1][0], [[mean, mark]], rtol=1e-6)


def test_the_levels_are_made_from_what_workers_wrote(tmp_path):
    like = ne.Stack(values(4, 600), "YX", channels=("a",))
    with ome_zarr.create(tmp_path / "a.zarr", like, like.dtype, ""):
        ome_zarr.reopen(tmp_path / "a.zarr", like)[slice(None), slice(None)] = np.full(like.shape, 7)
    np.testing.assert_array_equal(levels(tmp_path / "a.zarr")[1][0], np.full((2, 300), 7))
    assert windows(tmp_path / "a.zarr") == [(0, 7)]
