import shutil

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from dicom_files import EXAMPLES, ORIENTATION, VOLUME, dataset, placed, write, write_slices
from pydicom import uid
from reader_checks import assert_any_name_serves, assert_cuts_are_refused, assert_holds, assert_refused, pixels, values
from script import run, visible

import napari_esure as ne
from napari_esure.workflows.sources import ReadOptions


def test_slices_are_sorted_along_their_normal(tmp_path):
    stack = ne.open_stack(write_slices(tmp_path))
    assert_holds(stack, "ZYX", VOLUME)
    assert (stack.scale, stack.guessed, stack.remarks) == ({"X": 250, "Y": 500, "Z": 2500}, False, ())
    assert set(stack.files) == {tmp_path, *tmp_path.iterdir()}
    assert_holds(ne.open_stack(tmp_path / "Doe.2"), "YX", VOLUME[1])


def test_each_slice_has_its_own_rescaling(tmp_path):
    for z, plane in enumerate(VOLUME):
        write(tmp_path / f"{z}.dcm", plane, RescaleSlope=1 + z / 4, RescaleIntercept=-z, **placed(z))
    z = np.arange(5)[:, None, None]
    assert_holds(ne.open_stack(tmp_path), "ZYX", (VOLUME * (1 + z / 4) - z).astype("f4"))


def test_an_enhanced_file_is_sorted_and_rescaled_by_frame(tmp_path):
    series, order = values(2, 3, 9, 14), [(1, 2), (0, 0), (1, 0), (0, 2), (0, 1), (1, 1)]
    each = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=placed(z)["ImagePositionPatient"])],
            FrameContentSequence=[dataset(TemporalPositionIndex=t + 1)],
            PixelValueTransformationSequence=[dataset(RescaleSlope=t + 1, RescaleIntercept=0)],
        )
        for t, z in order
    ]
    shared = dataset(
        PlaneOrientationSequence=[dataset(ImageOrientationPatient=ORIENTATION)],
        PixelMeasuresSequence=[dataset(PixelSpacing=[0.5, 0.25])],
    )
    groups = {"PerFrameFunctionalGroupsSequence": each, "SharedFunctionalGroupsSequence": [shared]}
    stack = ne.open_stack(write(tmp_path / "IM1", np.array([series[at] for at in order]), **groups))
    assert_holds(stack, "TZYX", series * np.float32([1, 2])[:, None, None, None])
    assert stack.scale == {"X": 250, "Y": 500, "Z": 2500}


@pytest.mark.parametrize("syntax", [None, uid.RLELossless])
@pytest.mark.parametrize(
    ("axes", "movie"), [("TYX", VOLUME.astype("i2") - 9000), ("TYXS", values(5, 9, 14, 3, dtype="u1"))]
)
def test_a_cine_runs_in_time(tmp_path, syntax, axes, movie):
    stack = ne.open_stack(path := write(tmp_path / "a.dcm", movie, syntax, FrameTime=40))
    assert_holds(stack, axes, movie)
    assert (stack.scale, stack.guessed) == ({"T": 0.04}, False)
    assert_any_name_serves(path)


@pytest.mark.parametrize("name", ["CT_small", "MR_small_bigendian", "MR_small_implicit", "MR_small_jp2klossless"])
def test_scanners_files_are_read_as_pydicom_reads_them(name):
    data = pydicom.dcmread(path := EXAMPLES / f"{name}.dcm")
    np.testing.assert_array_equal(pixels(ne.open_stack(path)), pydicom.pixels.apply_rescale(data.pixel_array, data))


def test_lookup_tables_are_applied(tmp_path):
    data = pydicom.dcmread(path := EXAMPLES / "examples_palette.dcm")
    assert_holds(ne.open_stack(path), "YXS", pydicom.pixels.apply_color_lut(data.pixel_array, data))
    table = dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 16])
    table.add_new("LUTData", "US", [n * n for n in range(256)])
    plane = values(9, 14, dtype="u1")
    path = write(tmp_path / "a.dcm", plane, ModalityLUTSequence=[table], RescaleSlope=2, RescaleIntercept=1)
    assert_holds(ne.open_stack(path), "YX", plane.astype("u2") ** 2)


def test_series_and_echoes_are_listed_as_images(tmp_path):
    write_slices(tmp_path, VOLUME[:2], range(2), series=1, SeriesDescription="scout")
    write_slices(tmp_path, start=10, series=2, EchoNumbers=1)
    write_slices(tmp_path, VOLUME + 1, start=20, series=2, EchoNumbers=2)
    for stray in ("test-SR.dcm", "dicomdirtests/DICOMDIR", "README.txt"):
        shutil.copy(EXAMPLES / stray, tmp_path)
    np.save(tmp_path / "result.npy", VOLUME)
    stack = ne.open_stack(tmp_path)
    assert stack.images == (
        "0: series 2 (5, 9, 14) echo 1",
        "1: series 2 (5, 9, 14) echo 2",
        "2: series 1 scout (2, 9, 14)",
    )
    assert stack.remarks == ("result.npy is not DICOM, so it is left out.",)
    assert_holds(ne.open_stack(tmp_path, image=1), "ZYX", VOLUME + 1)
    assert_holds(ne.open_stack(tmp_path, image="series 1 scout"), "ZYX", VOLUME[:2])


def test_repeated_positions_run_in_time_and_none_may_lack(tmp_path):
    write_slices(write_slices(tmp_path, VOLUME + 1, start=5))
    assert_holds(ne.open_stack(tmp_path), "TZYX", np.stack([VOLUME, VOLUME + 1]))
    (tmp_path / "Doe.7").unlink()
    assert_refused(tmp_path, "has 1 of its 2 frames")


def test_tiles_are_not_taken_for_repeats(tmp_path):
    write_slices(write_slices(tmp_path), start=5, tilt=9)
    assert_refused(tmp_path, "side by side")


def test_a_missing_a_doubled_or_a_cut_slice_is_refused(tmp_path):
    shutil.copy(write_slices(tmp_path) / "Doe.4", tmp_path / "copy")
    assert_refused(tmp_path, "twice")
    (tmp_path / "Doe.4").unlink()
    (tmp_path / "copy").write_bytes((tmp_path / "copy").read_bytes()[:400])
    assert_refused(tmp_path, "copy is cut short")
    (tmp_path / "copy").unlink()
    assert_refused(tmp_path, "no image 3")


def test_uneven_slices_have_no_step(tmp_path):
    stack = ne.open_stack(write_slices(tmp_path, places=[0, 1, 2, 4, 6], LossyImageCompression="01"))
    assert (sorted(stack.scale), "grid" in stack.extras) == (["X", "Y"], False)
    assert ["unevenly" in stack.remarks[0], "lossy" in stack.remarks[1]] == [True, True]


@pytest.mark.parametrize("tilt", [0, 1])
def test_a_nifti_result_lies_where_the_slices_do(tmp_path, tilt):
    ne.write_stack(tmp_path / "a.nii", ne.open_stack(write_slices(tmp_path / "in", tilt=tilt)))
    image = nibabel.load(tmp_path / "a.nii")
    np.testing.assert_array_equal(image.dataobj, VOLUME.T)
    left, back, head = 10 - 2.5 * 4, 20 + 0.25 * 8 + tilt * 4, 30 - 0.5 * 6  # of column 8 and row 6 in slice 4
    np.testing.assert_allclose(image.affine @ [8, 6, 4, 1], [-left, -back, head, 1])
    assert (image.header["qform_code"], image.header.get_xyzt_units()[0]) == (not tilt, "mm")


def test_a_folder_of_slices_is_one_input_and_its_result_names_no_patient(tmp_path, model_path, noisy):
    volume = (noisy[:48, :40] + 500).astype("u2") + values(5, 48, 40) % 9
    folders = [write_slices(tmp_path / name, volume) for name in ("Doe", "other")]
    assert run("apply", model_path, folders[0], "-o", tmp_path / "a.tif", "--passes", 1).exit_code == 0
    result = np.asarray(ne.open_stack(tmp_path / "a.tif").data[...])
    assert result.shape == volume.shape
    metadata = (tmp_path / "a.tif").read_bytes().replace(result.tobytes(), b"")  # pixels can spell a name by chance
    assert b"Doe" not in metadata.replace(b"\0", b"")
    assert run("apply", model_path, *folders, "-o", tmp_path / "out", "--passes", 1).exit_code == 0
    assert visible(tmp_path / "out") == ["Doe.ome.tif", "other.ome.tif"]


def test_files_without_a_place_are_a_batch_unless_they_are_stacked(tmp_path):
    files = [write(tmp_path / f"IM{n}", plane, InstanceNumber=5 - n) for n, plane in enumerate(VOLUME)]
    assert ReadOptions().expand([tmp_path]) == files
    assert ReadOptions(as_stack=True).expand([tmp_path]) == [tmp_path]
    assert_holds(ne.open_stack(tmp_path), "ZYX", VOLUME[::-1])
    files[2].unlink()
    assert_refused(tmp_path, "no image 3")
    write(files[2], VOLUME[2], InstanceNumber=1)
    assert_refused(tmp_path, "give the order")


@pytest.mark.parametrize("syntax", [None, uid.RLELossless])
def test_a_cut_file_is_refused(tmp_path, syntax):
    assert_cuts_are_refused(write(tmp_path / "a.dcm", VOLUME, syntax))


def test_false_claims_are_refused(tmp_path):
    assert_refused(write(tmp_path / "a.dcm", VOLUME, uid.RLELossless, NumberOfFrames=10**9), "claims a size")
    assert_refused(write(tmp_path / "b.dcm", VOLUME, Rows=10, DataSetTrailingPadding=bytes(999)), "cut short")
    assert_refused(EXAMPLES / "rtplan.dcm", "holds no image")


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_lossless_grey_jpeg_is_exact_and_keeps_its_sign(tmp_path, syntax, encode):
    movie = (VOLUME % 4096).astype("i2") - 2048
    data = pydicom.dcmread(path := write(tmp_path / "a.dcm", movie, BitsStored=12, HighBit=11, FrameTime=40))
    data.PixelData = pydicom.encaps.encapsulate([bytes(encode(plane.view("u2") & 0xFFF)) for plane in movie])
    data.file_meta.TransferSyntaxUID = syntax
    data.save_as(path)
    assert_holds(ne.open_stack(path), "TYX", movie)
    assert ne.open_stack(path).remarks == ()


def test_other_programs_jpeg_is_read():
    uncompressed = pydicom.dcmread(EXAMPLES / "MR_small.dcm").pixel_array
    assert_holds(ne.open_stack(EXAMPLES / "MR_small_jpeg_ls_lossless.dcm"), "YX", uncompressed)
    twelve_bits = pixels(ne.open_stack(EXAMPLES / "JPGExtended.dcm"))
    assert twelve_bits[420, 140] == pytest.approx(244, abs=1)  # the value in pydicom's own tests


def test_a_missing_decoder_is_named():
    if pydicom.pixels.get_decoder(uid.JPEGLosslessSV1).is_available:
        pytest.skip("a decoder is installed")
    assert_refused(EXAMPLES / "SC_rgb_jpeg_gdcm.dcm", "pylibjpeg")


@pytest.mark.parametrize(
    ("name", "is_lossy"),
    [
        ("SC_rgb_jpeg_dcmtk", True),
        ("JPGExtended", True),
        ("JPEG2000", True),
        ("JPEGLSNearLossless_16", True),
        ("MR_small_jp2klossless", False),
    ],
)
def test_the_transfer_syntax_tells_of_lossy_compression(tmp_path, name, is_lossy):
    data = pydicom.dcmread(EXAMPLES / f"{name}.dcm")
    data.pop("LossyImageCompression", None)
    data.save_as(tmp_path / "a.dcm")
    assert ("lossy" in "".join(ne.open_stack(tmp_path / "a.dcm").remarks)) == is_lossy


@pytest.mark.parametrize("offsets", [[0, 3, 6, 9, 12], [0, -3, -6, -9, -12], [30, 33, 36, 39, 42]])
def test_a_dose_grid_is_placed_by_its_offsets(tmp_path, offsets):
    place = placed(0) | {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    stack = ne.open_stack(write(tmp_path / "a.dcm", VOLUME, GridFrameOffsetVector=offsets, **place))
    is_descending = offsets[1] < 0
    assert_holds(stack, "ZYX", VOLUME[::-1] if is_descending else VOLUME)
    assert (stack.scale["Z"], stack.guessed) == (3000, False)
    assert stack.extras["grid"].affine[2, 3] == (18 if is_descending else 30)


@pytest.mark.filterwarnings("ignore:Invalid value for VR DS")
@pytest.mark.parametrize(
    ("odd", "calibrated"),
    [
        ({"PixelSpacing": [0, 0]}, ""),
        ({"PixelSpacing": [-1, 1]}, ""),
        ({"PixelSpacing": ["nan", 1]}, ""),
        ({"PixelSpacing": ["1e300", "1e-300"]}, ""),
        ({"PixelSpacing": 1}, ""),
        ({"SpacingBetweenSlices": "nan"}, "XY"),
        ({"SpacingBetweenSlices": "1e300"}, "XY"),
        ({"SpacingBetweenSlices": -2}, "XY"),
        ({"ImageOrientationPatient": [0] * 6}, "XY"),
        ({"ImageOrientationPatient": ["1e-30", 0, 0, 0, "1e-30", 0]}, "XY"),
        ({"ImagePositionPatient": ["inf", 0, 0]}, "XY"),
        ({"InstanceNumber": [1, 2], "FrameTime": "nan"}, "XY"),
    ],
)
def test_odd_geometry_is_no_calibration(tmp_path, odd, calibrated):
    stack = ne.open_stack(write(tmp_path / "a.dcm", VOLUME[0], **placed(0) | odd))
    assert "".join(sorted(stack.scale)) == calibrated
    ne.write_stack(tmp_path / "a.nii", stack)
    assert np.isfinite(nibabel.load(tmp_path / "a.nii").affine).all()
    assert_holds(ne.open_stack(tmp_path / "a.nii"), "YX", VOLUME[0])


@pytest.mark.filterwarnings("ignore:Invalid value for VR DS")
def test_a_rescaling_that_is_no_number_is_refused(tmp_path):
    assert_refused(write(tmp_path / "a.dcm", VOLUME, RescaleSlope="nan"), "RescaleSlope is not a number")
