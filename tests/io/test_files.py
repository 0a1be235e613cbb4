import errno
import re
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reader_checks import with_record

import napari_esure as ne
from napari_esure.io import limits, writing
from napari_esure.io.raw import RawArray

PLANES = np.random.default_rng(0).integers(0, 4000, (6, 40, 50)).astype(np.uint16)
NAMES = ('DAPI <&> "λ"', "=GFP\\ 'b'")


def pixels(stack):
    return stack.read((slice(None),) * len(stack.shape))


@st.composite
def stacks(draw):
    letters = [*draw(st.sets(st.sampled_from("TZCQS"), max_size=3).map(sorted)), "Y", "X"]
    usual = sorted(letters, key="QTZCYXS".index)
    axes = "".join(draw(st.just(usual) | st.permutations(letters)))
    shape = [
        {"T": 5, "Z": 3, "C": 2, "Q": 4, "S": draw(st.sampled_from([3, 4])), "Y": 9, "X": 7}[axis] for axis in axes
    ]
    dtype = draw(st.sampled_from(["uint8", "uint16", "int16", "float32", "float64", "complex64"]))
    scale = draw(st.sampled_from([{}, {"X": 0.125, "Y": 0.25, "Z": 2.5, "T": 0.04}, {"T": 3.0}, {"Z": 0.5}]))
    return ne.Stack((np.arange(np.prod(shape)).reshape(shape) % 251).astype(dtype), axes, scale, NAMES)


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".ome.zarr", ".npy", ".mrc"])
@settings(max_examples=40)
@given(stacks())
def test_stacks_survive_a_round_trip(suffix, stack):
    assume(not writing.explain_unsupported(Path(f"a{suffix}"), stack, stack.dtype))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"Bild ü 1{suffix.upper()}")
        ne.write_stack(path, with_record(stack, '{"made": "<here>"}'))
        back = ne.open_stack(path, axes=stack.axes if suffix == ".npy" else None)
        axes = re.sub("[TQ]", "T" if "T" in stack.axes else "Q", back.axes) if suffix == ".mrc" else back.axes
        samples_are_channels = "S" in stack.axes and "S" not in axes
        axes = axes.replace("C", "S") if samples_are_channels else axes
        assert back.dtype == stack.dtype
        np.testing.assert_array_equal(pixels(back).transpose([axes.index(axis) for axis in stack.axes]), stack.data)
        if suffix != ".npy":
            expected = {axis: size for axis, size in stack.scale.items() if suffix != ".mrc" or axis != "T"}
            assert back.scale == pytest.approx(expected)
            assert back.channels == stack.channels or samples_are_channels


def test_planes_appended_one_by_one_are_one_stack(tmp_path):
    for plane in PLANES:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    np.testing.assert_array_equal(pixels(ne.open_stack(tmp_path / "a.tif")), PLANES)


def test_a_fourth_plane_is_not_taken_for_alpha(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[:4], photometric="rgb", planarconfig="separate")
    assert ne.open_stack(tmp_path / "a.tif").axes == "CYX"


@pytest.mark.parametrize("dpi", [72, 96, 300, 1200])
def test_a_print_resolution_is_no_pixel_size(tmp_path, dpi):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0], resolution=(dpi, dpi), resolutionunit="INCH")
    assert ne.open_stack(tmp_path / "a.tif").scale == {}


def test_palette_indices_are_intensities_only_under_a_ramp(tmp_path):
    indices, ramp = PLANES[0].astype(np.uint8), np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    shuffled = np.random.default_rng(0).permutation(ramp, 1)
    for colormap, expected in ((ramp, indices), (shuffled, shuffled.T[indices])):
        tifffile.imwrite(tmp_path / "a.tif", indices, colormap=colormap)
        np.testing.assert_array_equal(pixels(ne.open_stack(tmp_path / "a.tif")), expected)


def test_each_file_of_an_ome_set_opens_its_own_image(tmp_path):
    def image(number):
        planes = "".join(
            f'<TiffData FirstT="{t}" PlaneCount="1"><UUID FileName="{n}.ome.tif">urn:uuid:{n}</UUID></TiffData>'
            for t, n in enumerate(range(3 * number, 3 * number + 3))
        )
        sizes = 'SizeX="50" SizeY="40" SizeZ="1" SizeC="1" SizeT="3"'
        return (
            f'<Image ID="Image:{number}"><Pixels DimensionOrder="XYCZT" Type="uint16" {sizes}>{planes}</Pixels></Image>'
        )

    for n, plane in enumerate(PLANES):
        content = '<BinaryOnly MetadataFile="0.ome.tif" UUID="urn:uuid:0"/>' if n else image(0) + image(1)
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{n}">'
        )
        tifffile.imwrite(
            tmp_path / f"{n}.ome.tif", plane, description=f"{xml}{content}</OME>", metadata=None, ome=False
        )
    for n in range(6):
        np.testing.assert_array_equal(pixels(ne.open_stack(tmp_path / f"{n}.ome.tif")), PLANES[n // 3 * 3 :][:3])
    (tmp_path / "4.ome.tif").unlink()
    with pytest.raises(ne.InputError, match="missing"):
        ne.open_stack(tmp_path / "5.ome.tif")


def test_a_single_plane_keeps_its_channel_name(tmp_path):
    ne.write_stack(tmp_path / "a.tif", ne.Stack(PLANES[0], "YX", channels=("Bright",)))
    assert ne.open_stack(tmp_path / "a.tif").channels == ("Bright",)


def test_other_images_are_listed_and_can_be_chosen(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["labels"], file["scan/raw"] = PLANES // 2, PLANES
    assert ne.open_stack(tmp_path / "a.h5").images == ("0: scan/raw (6, 40, 50)", "1: labels (6, 40, 50)")
    np.testing.assert_array_equal(pixels(ne.open_stack(tmp_path / "a.h5", image="labels")), PLANES // 2)
    with pytest.raises(ne.InputError, match="scan/raw"):
        ne.open_stack(tmp_path / "a.h5", image="other")
    with pytest.warns(ne.DenoisingWarning, match="only the first"):
        ne.estimate_noise(tmp_path / "a.h5")


def test_matlab_keeps_the_plane_first(tmp_path):
    values = (PLANES * (1 + 2j)).transpose(1, 2, 0)
    scipy.io.savemat(tmp_path / "old.mat", {"scan": {"iq": values, "note": "text"}})
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        file["iq"] = np.rec.fromarrays([values.real.T, values.imag.T], names="real,imag")
    with (tmp_path / "new.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    for name in ("old.mat", "new.mat"):
        assert ne.open_stack(tmp_path / name).axes == "YXZ"
        np.testing.assert_array_equal(pixels(ne.open_stack(tmp_path / name)), values)


def test_a_numbered_folder_is_read_in_natural_order(tmp_path):
    for number, plane in zip((1, 2, 9, 10, 11, 100), PLANES, strict=True):
        ne.write_stack(tmp_path / f"cell_t{number}.PNG", ne.Stack(plane, "YX"))
    for stray in ("notes.txt", "._cell_t1.PNG", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    assert ne.open_stack(tmp_path).axes == "TYX"
    assert "gaps" in ne.open_stack(tmp_path).remarks[0]
    np.testing.assert_array_equal(pixels(ne.open_stack(tmp_path)), PLANES)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.npy", "a.mrc", "plain.tif", "zlib.tif"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.8])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    if name.startswith("a."):
        ne.write_stack(path, ne.Stack(PLANES, "ZYX"))
    else:
        tifffile.imwrite(path, PLANES, metadata=None, compression="zlib" if name == "zlib.tif" else None)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ne.InputError, match=name):
        pixels(ne.open_stack(path))


def test_a_file_too_large_to_read_whole_is_refused(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"x": PLANES})
    monkeypatch.setattr(limits, "MAX_READ_WHOLE", 1000)
    with pytest.raises(ne.InputError, match=r"read whole.*limit"):
        ne.open_stack(tmp_path / "a.mat")


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nd2", None)
    (tmp_path / "a.nd2").write_text("x")
    with pytest.raises(ne.InputError, match="pip install nd2"):
        ne.open_stack(tmp_path / "a.nd2")


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.tif").write_text("old")
    monkeypatch.setattr(RawArray, "allocate", full)
    with pytest.raises(ne.InputError, match="No space"):
        ne.write_stack(tmp_path / "a.tif", ne.Stack(PLANES, "ZYX"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_integers_are_rounded_and_clipped():
    stored = np.zeros(4, np.uint8)
    writing.CastingWriter(stored, stored.dtype)[(slice(None),)] = np.array([-3, 0.6, 254.4, 300])
    assert stored.tolist() == [0, 1, 254, 255]
