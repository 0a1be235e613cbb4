import gzip
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
from reader_checks import (
    assert_any_name_serves,
    assert_cuts_are_refused,
    assert_holds,
    assert_refused,
    pixels,
    values,
    with_record,
)
from script import run, visible

import napari_esure as ne
from napari_esure.analysis.merging import drop_axis
from napari_esure.data.lazy import move_plane_last
from napari_esure.io import limits, registry
from napari_esure.io.inputs import crop_region

QFORM = np.array([[0, -2, 0, 30], [-0.5, 0, 0, -7], [0, 0, 3, 11], [0, 0, 0, 1]])
SFORM = QFORM + np.triu(np.full((4, 4), 0.1), 1)
SERIES = values(9, 7, 6, 5)  # i, j, k and t


def write(path, data=SERIES, kind=nibabel.Nifti1Image, order="<", units=("mm", "msec"), scaling=(None, None)):
    image = kind(data, None, kind.header_class(endianness=order), dtype=data.dtype)
    image.set_sform(SFORM, "mni")
    image.set_qform(QFORM, "scanner")
    image.header.set_xyzt_units(*units)
    image.header["pixdim"][4] = 800
    image.header.set_slope_inter(*scaling)
    nibabel.save(image, path)
    return path


def assert_overlays(result, source, expected):
    found, given = nibabel.load(result), nibabel.load(source)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(found, form)(coded=True), getattr(given, form)(coded=True))
    np.testing.assert_allclose(np.asarray(found.dataobj), expected, rtol=1e-6)
    assert found.shape == expected.shape


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII.GZ"])
@pytest.mark.parametrize(("kind", "order"), [(nibabel.Nifti1Image, ">"), (nibabel.Nifti2Image, "<")])
def test_a_result_overlays_its_input(tmp_path, name, kind, order):
    stack = ne.open_stack(source := write(tmp_path / name, kind=kind, order=order))
    assert_holds(stack, "TZYX", SERIES.T)
    assert stack.scale == {"X": 500, "Y": 2000, "Z": 3000, "T": 0.8}
    result = tmp_path / f"b{name}"
    ne.write_stack(result, with_record(stack.derive(pixels(stack) / np.float32(3)), "made here"))
    assert_overlays(result, source, SERIES / 3)
    header = nibabel.load(result).header
    assert (header.get_xyzt_units(), header.get_zooms()) == (("mm", "msec"), (0.5, 2, 3, 800))
    assert header.extensions[0].get_content() == b"made here"


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(("scaling", "dtype"), [((0.25, -1024), "f4"), ((2**-10, 1e6), "f8")])
def test_slope_and_intercept_are_applied_once(tmp_path, name, scaling, dtype):
    stack = ne.open_stack(source := write(tmp_path / name, scaling=scaling))
    assert_holds(stack, "TZYX", (SERIES.T * scaling[0] + scaling[1]).astype(dtype))
    ne.write_stack(tmp_path / "b.nii", stack)
    assert_overlays(tmp_path / "b.nii", source, nibabel.load(source).get_fdata())


@pytest.mark.parametrize(
    ("dims", "axes", "steps"),
    [((9, 7), "YX", (500, 2000)), ((1, 9, 7), "YX", (2000, 3000)), ((9, 7, 6, 1, 3), "CZYX", (500, 2000))],
)
def test_dimensions_of_one_are_hidden_and_come_back(tmp_path, dims, axes, steps):
    stack = ne.open_stack(source := write(tmp_path / "a.nii", data := values(*dims, dtype="c8")))
    assert_holds(stack, axes, data.T.squeeze())
    assert (stack.scale["X"], stack.scale["Y"]) == steps
    ne.write_stack(tmp_path / "b.nii", stack)
    assert_overlays(tmp_path / "b.nii", source, data)


@pytest.mark.parametrize("change", [lambda stack: stack, move_plane_last])
def test_a_cube_whose_axes_are_renamed_or_moved_still_overlays(tmp_path, change):
    source = write(tmp_path / "a.nii", cube := values(6, 6, 6))
    ne.write_stack(tmp_path / "b.nii", change(ne.open_stack(source, axes="YXZ")))
    assert_overlays(tmp_path / "b.nii", source, cube)


def test_merged_repeats_and_a_folder_of_volumes_overlay(tmp_path):
    ne.write_stack(tmp_path / "b.nii", drop_axis(ne.open_stack(source := write(tmp_path / "a.nii")), 0))
    assert_overlays(tmp_path / "b.nii", source, SERIES.mean(3))
    (folder := tmp_path / "volumes").mkdir()
    for t, volume in enumerate(SERIES.T):
        write(folder / f"t{t}.nii.gz", volume.T)
    ne.write_stack(tmp_path / "c.nii", ne.open_stack(folder))
    assert_overlays(tmp_path / "c.nii", source, SERIES)
    assert "T" not in ne.open_stack(tmp_path / "c.nii").scale


def test_other_voxels_claim_no_place(tmp_path):
    ne.write_stack(tmp_path / "b.nii", crop_region(ne.open_stack(write(tmp_path / "a.nii")), 1, 5, 2, 8))
    header = nibabel.load(tmp_path / "b.nii").header
    assert (header["qform_code"], header["sform_code"], header.get_data_shape()) == (0, 0, (6, 4, 6, 5))


@pytest.mark.parametrize("scale", [{}, {"X": 0.25, "Y": 0.5, "T": 2}])
def test_any_stack_is_written_with_only_the_steps_that_are_known(tmp_path, scale):
    ne.write_stack(tmp_path / "a.nii.gz", ne.Stack(data := values(2, 9, 7, 5, 6, 3), "CYXTZQ", scale))
    np.testing.assert_array_equal(nibabel.load(tmp_path / "a.nii.gz").dataobj, data.transpose(2, 1, 4, 3, 0, 5))
    assert ne.open_stack(tmp_path / "a.nii.gz").scale == pytest.approx(scale)


def test_a_long_side_is_written_as_nifti_2(tmp_path):
    ne.write_stack(tmp_path / "a.nii", ne.Stack(values(2, 40000), "YX"))
    assert nibabel.load(tmp_path / "a.nii").shape == (40000, 2, 1)


def test_steps_without_units_are_no_calibration(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.nii", units=(None, None)))
    assert (stack.scale, stack.guessed) == ({}, True)


def test_a_folder_s_results_keep_the_double_suffix(tmp_path, model_path, noisy):
    (folder := tmp_path / "in").mkdir()
    sources = [write(folder / name, noisy[:48, :40]) for name in ("a.nii.gz", "b.nii")]
    (folder / "notes.txt.gz").write_bytes(gzip.compress(b"stray"))
    assert run("apply", model_path, folder, "-o", tmp_path / "out", "--passes", 1).exit_code == 0
    assert visible(tmp_path / "out") == ["a.nii.gz", "b.nii"]
    result = nibabel.load(tmp_path / "out/a.nii.gz")
    assert_overlays(tmp_path / "out/b.nii", sources[1], result.get_fdata())
    assert json.loads(result.header.extensions[0].get_content())["source"] == "a.nii.gz"
    assert registry.strip_suffix(Path("sub.01.NII.gz")) == "sub.01"


def test_damage_is_refused(tmp_path):
    assert_cuts_are_refused(plain := write(tmp_path / "a.nii"))
    packed = gzip.compress(plain.read_bytes())
    bad_sum = packed[:-8] + bytes(4) + packed[-4:]
    for number, content in enumerate([packed[:20], packed[:-99], bad_sum, gzip.compress(plain.read_bytes()[:-2])]):
        (path := tmp_path / f"{number}.nii.gz").write_bytes(content)
        with pytest.raises(ne.InputError, match=r"cut short|CRC"):
            pixels(ne.open_stack(path))
    assert_any_name_serves(plain)


def test_what_is_too_large_or_no_image_is_refused(tmp_path, monkeypatch):
    (header := nibabel.Nifti1Header()).set_data_shape((30000,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    assert_refused(tmp_path / "a.nii.gz", "claims a size")
    assert_refused(write(tmp_path / "b.nii", values(9, 1, 1, 7)), "not an image")
    assert_refused(write(tmp_path / "c.nii", np.zeros((9, 7), [(name, "u1") for name in "RGB"])), "RGB")
    monkeypatch.setattr(limits, "MAX_READ_WHOLE", 1000)
    assert_refused(write(tmp_path / "d.nii.gz"), "Unpack it")
    assert ne.open_stack(write(tmp_path / "d.nii")).shape == SERIES.T.shape


@pytest.mark.parametrize(("name", "time_unit", "axes"), [("a.1.nii", "sec", "TZYX"), ("a.1.nii.gz", "unknown", "QZYX")])
def test_b_values_beside_a_file_make_it_a_diffusion_series(tmp_path, name, time_unit, axes):
    (tmp_path / "a.1.bval").write_text("0 1000 1000 995.5 2e3\n")
    stack = ne.open_stack(source := write(tmp_path / name, units=("mm", time_unit)))
    assert (stack.axes, stack.spectral_axis, stack.guessed) == (axes, (0, "diffusion"), False)
    ne.write_stack(tmp_path / "b.nii", stack)
    assert_overlays(tmp_path / "b.nii", source, SERIES)


@pytest.mark.parametrize("content", [b"0 1000", b"0 0 0 0 0", b"a b c d e", b"\xff\xfe", b""])
def test_b_values_that_do_not_fit_are_ignored(tmp_path, content):
    (tmp_path / "a.bval").write_bytes(content)
    assert ne.open_stack(write(tmp_path / "a.nii")).spectral_axis is None
