from dataclasses import replace

import numpy as np
import pytest
import tifffile
import zarr
from reader_checks import pixels, values

import napari_esure as ne

COLOURS = "#ff8000", "#00ffff"
GREEN = np.outer([0, 1, 0], np.arange(256)).astype(np.uint8)
FIRE = np.clip(3 * np.arange(256) - 256 * np.arange(3)[:, None], 0, 255).astype(np.uint8)


def coloured(stack, *colours):
    return replace(stack, extras={**stack.extras, "colours": colours})


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.ome.zarr"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4", "f8", "c8"])
@pytest.mark.parametrize(("axes", "shape"), [("YX", (9, 7)), ("ZYX", (5, 9, 7)), ("YXCZ", (9, 7, 2, 5))])
def test_colours_are_saved(tmp_path, name, dtype, axes, shape):
    stack = ne.Stack(values(*shape, dtype=dtype), axes)
    ne.write_stack(tmp_path / name, coloured(stack, *COLOURS[: stack.size("C")]))
    back = ne.open_stack(tmp_path / name)
    assert back.extras["colours"] == COLOURS[: stack.size("C")]
    np.testing.assert_array_equal(pixels(back).transpose([back.axes.index(axis) for axis in axes]), stack.data)


def test_ome_colours_are_signed_integers_of_red_green_blue_and_alpha(tmp_path):
    ne.write_stack(path := tmp_path / "a.ome.tif", coloured(ne.Stack(values(3, 9, 7), "CYX"), *COLOURS, None))
    channels = tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]["Channel"]
    assert [channel["Color"] for channel in channels[:2]] == [0xFF8000FF - 2**32, 0x00FFFFFF]
    assert ne.open_stack(path).extras["colours"] == (*COLOURS, None)


def test_a_new_colour_replaces_a_lookup_table_and_others_stay(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values(2, 9, 7), imagej=True, metadata={"axes": "CYX", "LUTs": [GREEN, FIRE]})
    stack = ne.open_stack(tmp_path / "a.tif")
    assert stack.extras["colours"] == ("#00ff00", None)
    ne.write_stack(tmp_path / "b.tif", coloured(stack, "#FF0000", None))
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        np.testing.assert_array_equal(file.imagej_metadata["LUTs"], [GREEN[[1, 0, 2]], FIRE])


def test_a_new_colour_replaces_omero_s_and_its_window_stays(tmp_path):
    shown = [{"color": "00FF00", "window": {"start": 3}, "lut": "fire.lut"}] * 2
    stack = ne.Stack(values(2, 9, 7), "CYX", extras={"omero": {"channels": shown, "rdefs": {"model": "greyscale"}}})
    ne.write_stack(tmp_path / "a.zarr", coloured(stack, "#ff8000", None))
    assert zarr.open_group(tmp_path / "a.zarr", mode="r").attrs["omero"] == {
        "channels": [{"color": "FF8000", "window": {"start": 3}}, shown[1]],
        "rdefs": {"model": "color"},
    }


def test_imagej_finds_the_colour_of_a_single_channel_in_the_colour_map(tmp_path):
    ne.write_stack(tmp_path / "a.tif", coloured(ne.Stack(values(9, 7, dtype="f4"), "YX"), "#00ff00"))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        np.testing.assert_array_equal(file.pages.first.colormap >> 8, GREEN)


def test_channels_without_colours_open_as_a_composite_too(tmp_path):
    ne.write_stack(tmp_path / "a.tif", ne.Stack(values(2, 9, 7), "CYX"))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert file.imagej_metadata["mode"] == "composite"
    assert "colours" not in ne.open_stack(tmp_path / "a.tif").extras


def test_there_is_one_colour_for_each_channel_or_no_key():
    stack = coloured(ne.Stack(values(2, 9, 7), "CYX"), *COLOURS)
    assert "colours" not in stack.with_axes("ZYX").extras
    assert "colours" not in coloured(stack, "#000000", "nonsense").extras
