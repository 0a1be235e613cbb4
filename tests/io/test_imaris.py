"""The files follow bpWriterHDF5.cxx of Bitplane's ImarisWriter."""

import sys

import h5py
import numpy as np
import pytest
from reader_checks import assert_cuts_are_refused, assert_few_stay_open, assert_holds, assert_refused, values

import napari_esure as ne
from napari_esure.data.acquisition import get_acquisition

DATA = values(11, 2, 3, 9, 14)  # TCZYX
VOLUME = "DataSet/ResolutionLevel 0/TimePoint {}/Channel {}"


def describe(group, **attributes):
    group.attrs.update({name: np.frombuffer(str(value).encode(), "S1") for name, value in attributes.items()})


def write(path, data=DATA, number="", unit="um"):
    depth, height, width = data.shape[2:]
    with h5py.File(path, "a") as file:
        for t, c in np.ndindex(data.shape[:2]):
            group = file.create_group(VOLUME.format(t, c).replace("DataSet", f"DataSet{number}"))
            padded = np.pad(data[t, c], [(0, -size % 8) for size in data.shape[2:]])
            group.create_dataset("Data", data=padded, chunks=(8, 8, 8), compression="gzip")
            describe(group, ImageSizeX=width, ImageSizeY=height, ImageSizeZ=depth)
        about = file.create_group(f"DataSetInfo{number}")
        extents = {"ExtMin0": -7, "ExtMax0": 0, "ExtMin1": 1, "ExtMax1": 3.25, "ExtMin2": 0, "ExtMax2": 2 * depth}
        describe(about.create_group("Image"), Unit=unit, **extents)
        times = {f"TimePoint{t + 1}": f"2020-02-05 15:27:{1.5 * t:06.3f}" for t in range(len(data))}
        describe(about.create_group("TimeInfo"), **times)
        describe(about.create_group("Channel 0"), Name="Grün", ColorMode="BaseColor", Color="0.000 1.000 0.200")
        describe(about.create_group("Channel 1"), Name="(name not specified)", ColorMode="TableColor", Color="1 0 0")
    return path


def test_the_padding_is_cut_off_and_the_description_is_read(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.ims"))
    assert_holds(stack, "TCZYX", DATA)
    np.testing.assert_array_equal(stack.read((0, 0, -1, slice(-2, 99), -1)), DATA[0, 0, -1, -2:, -1])
    assert stack.scale == {"X": 0.5, "Y": 0.25, "Z": 2, "T": 1.5}
    assert (stack.channels, stack.extras["colours"]) == (("Grün", ""), ("#00ff33", None))


def test_the_acquisition_is_read(tmp_path):
    with h5py.File(write(tmp_path / "a.ims"), "a") as file:
        about = file["DataSetInfo"]
        describe(about["Image"], NumericalAperture="1.1", LensPower="25x", MicroscopeMode="LaserScanningConfocal")
        describe(about["Channel 0"], LSMExcitationWavelength="488 nm", LSMEmissionWavelength="BP 500-550")
        describe(about["Channel 1"], LSMExcitationWavelength="920.000", LSMEmissionWavelength="600 nm nm")
    acquisition = get_acquisition(ne.open_stack(tmp_path / "a.ims"))
    found = [(each.na, each.magnification, each.wavelength, each.microscope) for each in acquisition.optics]
    assert found == [(1.1, 25, 525, "confocal"), (1.1, 25, 600, "two-photon")]
    plane = {name: array[2, 1, 1] for name, array in acquisition.planes.values.items()}
    assert plane == {"time": 3, "x": -7, "y": 1, "z": 2}


def test_further_images_are_listed(tmp_path):
    path = write(write(tmp_path / "a.ims", DATA[:1]), DATA[1:2, :1, :1], number=1, unit="nm")
    assert ne.open_stack(path).images == ("0: (2, 3, 9, 14)", "1: (9, 14)")
    assert_holds(stack := ne.open_stack(path, image=1), "YX", DATA[1, 0, 0])
    assert stack.scale == pytest.approx({"X": 5e-4, "Y": 2.5e-4})


@pytest.mark.parametrize("part", [VOLUME.format(0, 1), VOLUME.format(10, 1) + "/Data", VOLUME.format(4, 0)[:-10]])
def test_a_missing_volume_is_refused(tmp_path, part):
    with h5py.File(write(tmp_path / "a.ims"), "a") as file:
        del file[part]
    assert_refused(tmp_path / "a.ims", "incomplete")


def test_a_size_beyond_the_data_is_refused(tmp_path):
    with h5py.File(write(tmp_path / "a.ims"), "a") as file:
        describe(file[VOLUME.format(0, 0)], ImageSizeX=10**12)
    assert_refused(tmp_path / "a.ims", "incomplete")


def test_an_unknown_compression_names_the_package_that_reads_it(tmp_path, monkeypatch):
    with h5py.File(write(tmp_path / "a.ims"), "a") as file:
        del (group := file[VOLUME.format(0, 0)])["Data"]
        group.create_dataset("Data", (8, 16, 16), "u2", compression=511, allow_unknown_filter=True)  # a code for tests
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    assert_refused(tmp_path / "a.ims", "pip install hdf5plugin")


def test_cuts_are_refused_and_few_files_stay_open(tmp_path):
    assert_cuts_are_refused(path := write(tmp_path / "a.ims", DATA[:1]))
    assert_few_stay_open(path)
