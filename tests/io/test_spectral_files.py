"""The formats that hold any array say which axis is spectral by its name. Each instrument's format has its own test."""

import json

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from script import run

import napari_esure as ne

DATA = np.zeros((9, 12, 20), "u2")


def write_tiff(path, axes, data=DATA):
    tifffile.imwrite(path, data, metadata={"axes": axes}, photometric="minisblack")
    return path


def describe(path, **options):
    stack = ne.open_stack(path, **options)
    return stack.axes, stack.spectral_axis


def test_hdf5_labels(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("map", data=DATA)
        for dimension, label in zip(dataset.dims, ("y", "x", "Energy"), strict=True):
            dimension.label = label
    assert describe(tmp_path / "a.h5") == ("YXC", (2, "energy"))
    assert describe(tmp_path / "a.h5", axes="YXZ") == ("YXZ", None)


def test_zarr_dimension_names(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=DATA, dimension_names=("lifetime", "y", "x"))
    assert describe(tmp_path / "a.zarr") == ("CYX", (0, "lifetime"))


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ({"name": "wavelength", "type": "channel"}, ("CYX", (0, "wavelength"))),
        ({"name": "h", "type": "lifetime"}, ("QYX", (0, "lifetime"))),
        ({"name": "echo", "type": "time"}, ("TYX", (0, "echo"))),
        ({"name": "lambda", "type": "space"}, ("ZYX", None)),
    ],
)
def test_ome_zarr_names_and_types(tmp_path, axis, expected):
    group = zarr.create_group(tmp_path / "a.ome.zarr", zarr_format=2)
    group.create_array("0", data=DATA)
    axes = [axis, {"name": "y", "type": "space"}, {"name": "x", "type": "space"}]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [{"path": "0"}]}]
    assert describe(tmp_path / "a.ome.zarr") == expected


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(("code", "expected"), [("E", (1, "wavelength")), ("H", (1, "lifetime")), ("A", None)])
def test_tifffile_s_codes_and_ome_s_modulo_axes(tmp_path, name, code, expected):
    assert describe(write_tiff(tmp_path / name, f"T{code}YX", np.stack([DATA, DATA]))) == ("TQYX", expected)


def test_a_folder_has_the_axis_that_all_its_files_have(tmp_path):
    for number in range(len(DATA)):
        write_tiff(tmp_path / f"p{number}.tif", "HYX")
    assert describe(tmp_path) == ("QQYX", (1, "lifetime"))
    write_tiff(tmp_path / "p3.tif", "EYX")
    assert describe(tmp_path) == ("QQYX", None)


def test_info_shows_it(tmp_path):
    path = write_tiff(tmp_path / "a.tif", "HYX")
    assert "spectral  Q is lifetime (9 planes)" in run("info", path).stdout
    assert json.loads(run("info", path, "--json").stdout)["spectral_axis"] == {"position": 0, "kind": "lifetime"}
