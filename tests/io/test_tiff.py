import json
import logging
import re

import numpy as np
import pytest
import tifffile
from reader_checks import (
    assert_any_name_serves,
    assert_cuts_are_refused,
    assert_few_stay_open,
    assert_holds,
    assert_refused,
    pixels,
    values,
    with_record,
)
from scenes import rmse, white

import napari_esure as ne
from napari_esure.io.formats.tiff import writer

PLANES = values(6, 40, 50)
PLACE = [(33550, 12, 3, (10.0, 10.0, 0.0), True), (34737, 2, 0, "WGS 84|", True)]


def nodata(text):
    return [(42113, 2, 0, text, True)]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zlib", "rowsperstrip": 7, "predictor": True},
        {"compression": "zstd", "byteorder": ">"},
        {"compression": "lzw", "tile": (16, 32)},
        {"tile": (16, 16)},
        {"tile": (4, 16, 16), "volumetric": True},
        {"compression": "packbits", "bigtiff": True, "metadata": None},
        {"byteorder": ">"},
    ],
)
def test_every_encoding_reads_alike(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES, **options)
    assert_holds(stack := ne.open_stack(path), "ZYX", PLANES)
    np.testing.assert_array_equal(stack.read((2, slice(5, 30), slice(17, 49))), PLANES[2, 5:30, 17:49])
    assert_few_stay_open(path)
    assert_any_name_serves(path)


@pytest.mark.parametrize(("planar", "axes"), [("contig", "ZYXS"), ("separate", "ZSYX")])
def test_compressed_samples(tmp_path, planar, axes):
    data = values(2, 40, 50, 3, dtype="u1").transpose(["ZYXS".index(axis) for axis in axes])
    options = {"photometric": "rgb", "planarconfig": planar, "compression": "lzw", "tile": (16, 16), "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", data, **options)
    assert_holds(ne.open_stack(tmp_path / "a.tif", axes=axes), axes, data)


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"axes": "TCYX", "PhysicalSizeX": 0.3}},
        {"imagej": True, "metadata": {"axes": "TCYX", "finterval": 2, "Labels": ["a", "b"] * 3}},
        {"compression": "zlib"},
        {"compression": "zlib", "metadata": None},
        {},
    ],
)
def test_a_cut_file_is_refused_with_the_cause(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES[:, :8, :9].reshape(3, 2, 8, 9), **options)
    assert_cuts_are_refused(path, shortest=8)


@pytest.mark.parametrize("way", ["level", "configuration", "everywhere"])
def test_a_cut_is_noticed_when_the_caller_has_silenced_logging(tmp_path, monkeypatch, request, way):
    logger = logging.getLogger("tifffile")
    request.addfinalizer(lambda: (logger.setLevel(logging.NOTSET), logging.disable(logging.NOTSET)))
    logger.setLevel(logging.CRITICAL if way == "level" else logging.NOTSET)
    monkeypatch.setattr(logger, "disabled", way == "configuration")  # as dictConfig does by default
    logging.disable(logging.CRITICAL if way == "everywhere" else logging.NOTSET)
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES[:, :8, :9], metadata=None)
    with tifffile.TiffFile(path) as file:
        end = file.pages[4].offset
    path.write_bytes(path.read_bytes()[:end])
    assert_refused(path, "cut short")
    assert not logger.isEnabledFor(logging.ERROR)


def test_only_a_strip_that_fails_is_called_damage(tmp_path, monkeypatch):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES, compression="zlib")
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        raw.seek(file.pages[3].dataoffsets[0])
        raw.write(bytes(50))
    stack = ne.open_stack(path)
    np.testing.assert_array_equal(stack.data[2], PLANES[2])
    with pytest.raises(ne.InputError, match="damaged"):
        pixels(stack)
    monkeypatch.delattr("napari_esure.io.formats.tiff.pixels.enclose_key")
    with pytest.raises(ne.InputError, match="NameError") as caught:
        pixels(stack)
    assert "is damaged" not in str(caught.value)


def test_a_huge_claim_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES[0], compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(20_000)
    assert_refused(path, "claims a size of 20000 × 20000")
    tifffile.imwrite(path, PLANES, ome=True, metadata={"axes": "TYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeT="6"', 'SizeT="2000000000"'))
    assert_refused(path, "claims 2000000000 planes")


def test_ome_calibration_is_that_of_the_image_with_the_pixels(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for size in (1.0, 0.2, 0.5):
            file.write(PLANES[0], metadata={"axes": "YX", "PhysicalSizeX": size})
    absent = '<TiffData IFD="0"><UUID FileName="absent.ome.tif">urn:uuid:1</UUID></TiffData>'
    original = tifffile.tiffcomment(path)
    for stand_in in ("<MetadataOnly/>", absent):
        tifffile.tiffcomment(path, re.sub(r"<TiffData[^>]*/>", stand_in, original, count=1).encode())
        assert [ne.open_stack(path, image=number).scale for number in (0, 1)] == [{"X": 0.2}, {"X": 0.5}]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ({"cf": 0, "c0": -32768.0, "c1": 1.0}, (PLANES.astype(int) - 32768).astype(np.int16)),
        ({"cf": 1, "c0": 5, "c1": 0.5, "c2": 0.25}, (5 + 0.5 * PLANES + 0.25 * PLANES**2.0).astype(np.float32)),
        ({"cf": 5, "c0": 2, "c1": 0.5}, (2 * PLANES**0.5).astype(np.float32)),
        ({"cf": 20}, PLANES),
    ],
)
def test_imagej_calibration_functions(tmp_path, function, expected):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, imagej=True, metadata={"axes": "TYX", **function})
    ne.write_stack(tmp_path / "b.tif", ne.open_stack(tmp_path / "a.tif"))
    for name in ("a.tif", "b.tif"):
        assert_holds(ne.open_stack(tmp_path / name), "TYX", expected)


@pytest.mark.parametrize(
    ("display", "densities"),
    [
        ({}, [2.7076, 1, 0.0458, 0]),
        ({"photometric": "miniswhite"}, [0, 0.0458, 1, 2.7076]),
        ({"colormap": np.tile(np.arange(255, -1, -1, dtype=np.uint16) * 257, (3, 1))}, [0, 0.0458, 1, 2.7076]),
    ],
)
def test_optical_density_follows_the_grey_that_imagej_shows(tmp_path, display, densities):
    gel = np.tile(np.uint8([0, 25, 230, 255]), (4, 1))
    tifffile.imwrite(tmp_path / "a.tif", gel, description="ImageJ=1.54f\ncf=21\n", metadata=None, **display)
    np.testing.assert_allclose(ne.open_stack(tmp_path / "a.tif").data[0], densities, atol=0.01)


@pytest.mark.parametrize(("unit", "size"), [("\\u03BCm", 0.5), ("\\u212B", 5e-5), ("inch", 12700), ("deg", None)])
def test_imagej_units_and_origin_are_kept(tmp_path, unit, size):
    metadata = {"axes": "TYX", "unit": unit, "finterval": 2, "tunit": "\\u00B5s", "xorigin": 10}
    tifffile.imwrite(tmp_path / "a.tif", PLANES, imagej=True, resolution=(2, 2), metadata=metadata)
    ne.write_stack(tmp_path / "b.tif", ne.open_stack(tmp_path / "a.tif"))
    for stack in (ne.open_stack(tmp_path / name) for name in ("a.tif", "b.tif")):
        assert (stack.scale.get("X"), stack.scale["T"]) == (size and pytest.approx(size, rel=1e-4), pytest.approx(2e-6))
        assert stack.origin == {"X": -10}
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert size or (file.imagej_metadata["unit"], file.pages[0].resolution) == ("deg", (2, 2))


@pytest.mark.parametrize(
    ("axes", "dtype", "written"),
    [
        ("TCZYX", "f4", "TZCYX"),
        ("YXZ", "f4", "ZYX"),
        ("YXC", "i2", "CYX"),
        ("QCYX", "f4", "ZCYX"),
        ("TYXS", "f4", "TCYX"),
        ("SZYX", "u2", "ZCYX"),
        ("TSYX", "u1", "TYXS"),
    ],
)
@pytest.mark.parametrize("is_big", [False, True])
def test_a_tif_is_a_hyperstack_in_imagej_s_order(tmp_path, monkeypatch, axes, dtype, written, is_big):
    monkeypatch.setattr(writer, "is_big", lambda *_: is_big)
    data = values(*({"T": 5, "Z": 4, "Q": 4, "C": 2, "S": 3, "Y": 9, "X": 7}[axis] for axis in axes), dtype=dtype)
    ne.write_stack(tmp_path / "a.tif", ne.Stack(data, axes))
    same = axes.replace("Q", "Z").replace("S", "S" if "S" in written else "C")
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert (file.is_imagej, file.is_bigtiff, file.series[0].axes) == (True, False, written)
        np.testing.assert_array_equal(file.asarray(), data.transpose([same.index(axis) for axis in written]))


def test_a_restored_colour_picture_is_a_composite(tmp_path, denoiser, clean):
    picture = white(clean[..., None] * [1, 0.7, 0.4] + 60, 10).astype(np.uint8)
    ne.write_stack(tmp_path / "a.tif", result := denoiser.apply_lazily(picture, passes=1))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert (file.imagej_metadata["mode"], file.imagej_metadata["LUTs"][1][:, -1].tolist()) == (
            "composite",
            [0, 255, 0],
        )
        np.testing.assert_allclose(file.asarray(), np.moveaxis(result.data[...], -1, 0), atol=1e-3)


@pytest.mark.parametrize("bands", [2, 3, 4, 6])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("metadata", [None, {}])
def test_geotiff_bands_stay_the_samples_of_one_page(tmp_path, bands, planar, metadata):
    data = np.moveaxis(PLANES[:bands], 0, -1 if planar == "contig" else 0)
    about = '<GDALMetadata><Item name="STATISTICS_MEAN" sample="0">9</Item><Item name="SCALE">2</Item></GDALMetadata>'
    tags = [*PLACE, (42112, 2, 0, about, True)]
    options = {"photometric": "minisblack", "planarconfig": planar, "extratags": tags, "metadata": metadata}
    tifffile.imwrite(tmp_path / "a.tif", data, **options)
    ne.write_stack(tmp_path / "b.tif", stack := ne.open_stack(tmp_path / "a.tif"))
    assert stack.size("C") == bands
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        (page,) = file.pages
        np.testing.assert_array_equal(page.asarray(), data, strict=True)
        assert [page.tags.valueof(code) for code, *_ in PLACE] == [(10, 10, 0), "WGS 84|"]
        assert page.tags.valueof(42112) == '<GDALMetadata><Item name="SCALE">2</Item></GDALMetadata>'
        assert json.loads(page.description)["napari_esure"]


@pytest.mark.parametrize(
    ("dtype", "mark", "result"),
    [
        ("f8", "-1.7976931348623157e+308", "f8"),
        ("f8", "-9999.9", "f8"),
        ("f4", "-3.40282e+38", "f4"),
        ("i4", "2147483647", "f8"),
        ("i4", "-9999", "f4"),
    ],
)
def test_no_data_pixels_match_their_tag(tmp_path, denoiser, clean, noisy, dtype, mark, result):
    image = noisy.astype(dtype)
    image[50, 50] = image[:9] = float(mark)
    tifffile.imwrite(tmp_path / "a.tif", image, extratags=nodata(mark))
    ne.write_stack(tmp_path / "b.tif", denoiser.apply_lazily(tmp_path / "a.tif", passes=1))
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        restored, tag = file.asarray(), float(file.pages[0].tags.valueof(42113))
    assert restored.dtype == result
    np.testing.assert_array_equal(invalid := restored.astype(float) == tag, image == image[0, 0])
    assert rmse(restored[~invalid], clean[~invalid]) < 4


def test_a_mark_that_the_type_cannot_hold_marks_nothing(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((4, 4), "u1"), extratags=nodata("-9999"))
    assert not np.isnan(ne.open_stack(tmp_path / "a.tif").values((0, 0)))


def test_control_characters_in_names_break_no_file(tmp_path):
    stack = ne.Stack(PLANES[:2], "CYX", channels=("GFP\0\x01", "a\nb\udce9"))
    for name in ("a.tif", "a.ome.tif", "a.ome.zarr"):
        ne.write_stack(tmp_path / name, with_record(stack, "\x02"))
        assert ne.open_stack(tmp_path / name).channels == ("GFP", "a b")


@pytest.mark.parametrize(("data", "axes"), [(np.moveaxis(PLANES[:3], 0, -1), "YXC"), (PLANES[0], "YX")])
def test_a_description_that_another_program_left_stale_is_ignored(tmp_path, data, axes):
    options = {"photometric": "minisblack", "planarconfig": "contig" if data.ndim == 3 else None, "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", data, description='{"shape": [3, 40, 50], "axes": "CYX"}', **options)
    assert_holds(ne.open_stack(tmp_path / "a.tif"), axes, data)


def test_a_sidecar_gives_no_data_and_a_warning(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0])
    (tmp_path / "a.tfw").touch()
    (tmp_path / "a.tif.aux.xml").write_text("<P><Band><NoDataValue>7.000E+00</NoDataValue></Band></P>")
    stack = ne.open_stack(tmp_path / "a.tif")
    assert (stack.extras["nodata"], ["a.tfw" in remark for remark in stack.remarks]) == (7, [True])
    (tmp_path / "a.tif.aux.xml").write_text("<P><Band>")
    assert_refused(tmp_path / "a.tif", "aux.xml, which may mark no data, is damaged")


@pytest.mark.parametrize("name", ["b.tif", "b.ome.tif"])
def test_a_copy_is_shown_the_same_way_up(tmp_path, name):
    tifffile.imwrite(tmp_path / "a.tif", PLANES, extratags=[(274, "H", 1, 4, False)])
    ne.write_stack(tmp_path / name, ne.open_stack(tmp_path / "a.tif"))
    with tifffile.TiffFile(tmp_path / name) as file:
        assert {page.aspage().tags.valueof(274) for page in file.pages} == {4}


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif"])
@pytest.mark.parametrize("axes", ["YXS", "SZYX", "TCYXS"])
def test_an_axis_of_one_sample_is_written(tmp_path, axes, suffix):
    shape = [{"S": 1, "Y": 6, "X": 7}.get(axis, 2) for axis in axes]
    values = np.random.default_rng(0).normal(size=shape)
    ne.write_stack(tmp_path / f"a{suffix}", ne.Stack(values, axes, {"X": 0.5, "Y": 0.5}))
    written = ne.open_stack(tmp_path / f"a{suffix}")
    assert written.axes == axes.replace("S", "")
    np.testing.assert_array_equal(written.data[:], values.squeeze())
