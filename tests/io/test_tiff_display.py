"""TIFFs whose look differs from their values: white as zero, and the palettes and headers of electron microscopes."""

import numpy as np
import pytest
import tifffile
from reader_checks import assert_holds, values

import napari_esure as ne


def inverted(tmp_path, shape=(9, 7)):
    tifffile.imwrite(tmp_path / "in.tif", values(*shape), photometric="miniswhite")
    return ne.open_stack(tmp_path / "in.tif")


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(("dtype", "is_white_zero"), [("u2", True), ("f4", False), ("f8", False)])
def test_only_integers_are_marked_as_white_is_zero(tmp_path, name, dtype, is_white_zero):
    data = values(9, 7, dtype=dtype)
    ne.write_stack(tmp_path / name, inverted(tmp_path).derive(data))
    with tifffile.TiffFile(tmp_path / name) as file:
        assert (file.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE) == is_white_zero
    assert_holds(ne.open_stack(tmp_path / name), "YX", data)


@pytest.mark.parametrize("shape", [(9, 7), (2, 9, 7)])
def test_floats_keep_the_inverted_look_by_their_lookup_table(tmp_path, shape):
    ne.write_stack(tmp_path / "a.tif", inverted(tmp_path, shape).derive(values(*shape, dtype="f4")))
    ne.write_stack(tmp_path / "b.tif", again := ne.open_stack(tmp_path / "a.tif"))
    assert again.extras["inverted"]
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        table = file.pages.first.colormap >> 8 if len(shape) == 2 else file.imagej_metadata["LUTs"][1]
    np.testing.assert_array_equal(table, [np.arange(255, -1, -1)] * 3)


def sem(path, code, header, **options):
    text = header.replace("\n", "\r\n").encode("latin-1")
    tifffile.imwrite(path, values(9, 512, dtype="u1"), extratags=[(code, "B", len(text), text, True)], **options)
    return ne.open_stack(path)


@pytest.mark.parametrize(
    ("code", "header", "size"),
    [
        (34118, "AP_PIXEL_SIZE\nPixel Size = 4 nm\nAP_IMAGE_PIXEL_SIZE\nImage Pixel Size = 1.5 µm", 1.5),
        (34118, "AP_IMAGE_PIXEL_SIZE\nImage Pixel Size = 800 pm", 0.0008),
        (34118, "AP_PIXEL_SIZE\nPixel Size = 4 nm\nAP_WIDTH\nWidth = 4.096 µm", 4.096 / 512),
        (34118, "AP_MAG\nMag = 50.00 K X", None),
        (34682, "[Scan]\nPixelWidth=3.4e-009\nPixelHeight=3.4e-009", 0.0034),
        (34682, "[Scan]\nPixelWidth=\n", None),
        (50431, "[MAIN]\nPixelSizeX=25.0e-9\nPixelSizeY=25.0e-9", 0.025),
    ],
)
def test_an_electron_microscope_s_pixel_size_is_read(tmp_path, code, header, size):
    stack = sem(tmp_path / "a.tif", code, header)
    assert stack.scale == pytest.approx(dict.fromkeys("XY", size) if size else {})


def test_the_annotation_colours_of_a_zeiss_palette_do_not_make_it_rgb(tmp_path):
    palette = np.tile(257 * np.arange(256, dtype="u2"), (3, 1))
    palette[:, 9] = 65535, 0, 0
    stack = sem(tmp_path / "a.tif", 34118, "AP_MAG\nMag = 5 X", photometric="palette", colormap=palette)
    assert_holds(stack, "YX", values(9, 512, dtype="u1"))
