import io
import struct
import tracemalloc
from dataclasses import replace

import mrcfile
import numpy as np
import pytest
from reader_checks import (
    assert_any_name_serves,
    assert_cuts_are_refused,
    assert_few_stay_open,
    assert_holds,
    assert_refused,
    values,
    with_record,
)

import napari_esure as ne

DATA = values(6, 12, 20, dtype="f4")
STAMP = 1146047817
SYMMETRY = b"X,  Y,  Z".ljust(80) + b"-X,  Y+1/2,  -Z".ljust(80)
KEPT = ("cella", "cellb", "mx", "my", "mz", "nxstart", "origin", "ispg", "mapc", "mapr", "maps", "nsymbt", "extra2")


def write(path, data=DATA, extended=b"", **fields):
    with mrcfile.new(path, data, overwrite=True) as file:
        file.voxel_size = (1, 2, 5)
        file.set_extended_header(np.frombuffer(extended, "V1"))
        for name, value in fields.items():
            file.header[name] = value
    return path


def patched(path, offset, layout, *numbers):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, offset, *numbers)
    path.write_bytes(content)
    return path


def saved(path, stack, record=""):
    """The header, extended header and data, as mrcfile reads them once it has found the file valid."""
    ne.write_stack(path, with_record(stack, record))
    assert mrcfile.validate(path, report := io.StringIO()), report.getvalue()
    with mrcfile.open(path) as file:
        return file.header, file.extended_header.tobytes(), file.data


@pytest.mark.parametrize(
    ("stamp", "flags", "dmax", "dtype"),
    [(STAMP, 0, 0, "u1"), (STAMP, 4, 0, "u1"), (STAMP, 5, 200, "i1"), (0, 0, 249, "u1"), (0, 0, 127, "i1")],
)
def test_the_sign_of_bytes(tmp_path, stamp, flags, dmax, dtype):
    data = values(6, 12, 20, dtype="u1")
    path = patched(write(tmp_path / "a.mrc", data.view("i1"), dmax=dmax), 152, "<ii", stamp, flags)
    assert_holds(ne.open_stack(path), "ZYX", data.view(dtype))


def test_bytes_are_written_as_imod_marks_them(tmp_path):
    data = values(6, 12, 20, dtype="u1")
    ne.write_stack(path := tmp_path / "a.mrc", ne.Stack(data, "ZYX"))
    assert_holds(stack := ne.open_stack(path), "ZYX", data)
    assert struct.unpack_from("<12xi60xff24xi40xii", path.read_bytes()) == (0, data.min(), data.max(), 0, STAMP, 0)
    saved(tmp_path / "b.mrc", replace(stack, data=data.view("i1")))
    assert_holds(ne.open_stack(tmp_path / "b.mrc"), "ZYX", data.view("i1"))


@pytest.mark.parametrize(
    ("name", "fields", "axes", "shape"),
    [
        ("a.mrc", {}, "ZYX", DATA.shape),
        ("a.rec", {"ispg": 0}, "ZYX", DATA.shape),
        ("a.mrc", {"ispg": 0, "mz": 1}, "TYX", DATA.shape),
        ("a.ST", {}, "TYX", DATA.shape),
        ("a.mrcs", {"ispg": 0}, "QYX", DATA.shape),
        ("a.mrc", {"ispg": 401, "mz": 3, "cella": (20, 24, 15)}, "QZYX", (2, 3, 12, 20)),
    ],
)
def test_stacks_and_volumes(tmp_path, name, fields, axes, shape):
    stack = ne.open_stack(write(tmp_path / name, **fields))
    assert_holds(stack, axes, DATA.reshape(shape))
    assert stack.guessed == ("T" in axes)
    assert stack.scale == pytest.approx({"X": 1e-4, "Y": 2e-4} | ({"Z": 5e-4} if "Z" in axes else {}))


@pytest.mark.parametrize(
    ("axes", "stored", "ispg", "mz"),
    [("XY", "YX", 0, 1), ("TYX", "TYX", 0, 1), ("YXQ", "QYX", 0, 1), ("YXZ", "ZYX", 1, 6), ("ZQYX", "QZYX", 401, 6)],
)
def test_the_axes_choose_between_a_stack_and_a_volume(tmp_path, axes, stored, ispg, mz):
    data = values(*({"Y": 12, "X": 20, "Z": 6}.get(axis, 5) for axis in axes))
    header, _, found = saved(tmp_path / "a.mrc", ne.Stack(data, axes, {"X": 1e-4, "Y": 2e-4, "Z": 5e-4}))
    assert (header.ispg, header.mz) == (ispg, mz)
    assert header.cella.item() == pytest.approx((20, 24, 30 * ("Z" in axes)))
    np.testing.assert_array_equal(found, data.transpose([axes.index(axis) for axis in stored]))


@pytest.mark.parametrize("order", "<>")
def test_a_result_keeps_the_cell_and_symmetry(tmp_path, order):
    cell = {"cella": (50.1, 60.2, 70.3), "cellb": (90, 94.3, 90), "mx": 40, "my": 48, "mz": 72, "ispg": 4}
    place = {"origin": (1, 2, 3), "nxstart": -21, "mapc": 3, "mapr": 1, "maps": 2}
    stack = ne.open_stack(path := write(tmp_path / "a.map", DATA.astype(f"{order}i2"), SYMMETRY, **cell, **place))
    assert_holds(stack, "YXZ", DATA.astype("i2"))
    header, extended, data = saved(tmp_path / "b.map", stack.derive(DATA / 2))
    with mrcfile.open(path) as file:
        assert [header[name].item() for name in KEPT] == [file.header[name].item() for name in KEPT]
    assert (extended, header.exttyp) == (SYMMETRY, b"CCP4")
    np.testing.assert_array_equal(data, DATA / 2)


@pytest.mark.parametrize(("nint", "nreal", "kind"), [(2, 1, b"SERI"), (0, 32, b"AGAR")])
def test_a_result_keeps_the_tilt_angles(tmp_path, nint, nreal, kind):
    angles = np.arange(-3000, 3000, 1000, "<i2").tobytes()
    path = patched(write(tmp_path / "a.st", DATA, angles, ispg=0, mz=1), 128, "<hh", nint, nreal)
    header, extended, _ = saved(tmp_path / "b.st", ne.open_stack(path))
    assert (extended, header.exttyp, header.ispg) == (angles, kind, 0)
    assert struct.unpack_from("<hh", header.tobytes(), 128) == (nint, nreal)


def test_the_cell_follows_a_change_of_shape_or_of_step(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.mrc", DATA, SYMMETRY, ispg=4, origin=(1, 2, 3)))
    header, extended, _ = saved(tmp_path / "b.mrc", stack.derive(DATA[:3]))
    assert (header.cella.item(), header.origin.item(), header.ispg, extended) == ((20, 24, 15), (1, 2, 3), 1, b"")
    header, _, _ = saved(tmp_path / "c.mrc", replace(stack, scale={**stack.scale, "X": 3e-4}))
    assert header.cella.item() == (60, 24, 30)


def test_statistics_are_true_and_take_little_memory(tmp_path):
    data = values(24, 700, 700, dtype="i2") // np.arange(1, 25, dtype="i2")[:, None, None]
    tracemalloc.start()
    try:
        ne.write_stack(tmp_path / "a.mrc", ne.Stack(data, "ZYX"))
        assert tracemalloc.get_traced_memory()[1] < 4 * data.size
    finally:
        tracemalloc.stop()
    with mrcfile.open(tmp_path / "a.mrc", header_only=True) as file:
        found = [float(file.header[name]) for name in ("dmin", "dmax", "dmean", "rms")]
    assert found == pytest.approx([data.min(), data.max(), data.mean(), data.std()])


@pytest.mark.parametrize("data", [DATA * np.complex64(1j), np.where(DATA > 9000, np.nan, DATA)])
def test_statistics_may_be_undetermined(tmp_path, data):
    header, _, found = saved(tmp_path / "a.mrc", ne.Stack(data, "ZYX"))
    assert header.dmean < header.dmax < header.dmin
    np.testing.assert_array_equal(found, data)


@pytest.mark.parametrize(
    "record", ["", " ", "σ\n\0\x7f\udce9" * 9, "a" * 80 + " " * 200 + "b", "a" * 80 + " ", "a" * 5000]
)
def test_any_record_gives_valid_labels(tmp_path, record):
    header, _, _ = saved(tmp_path / "b.mrc", ne.open_stack(write(tmp_path / "a.mrc")), record)
    text = b"".join(header.label).decode("ascii")
    assert text.isprintable()
    assert text.count("\\u03c3") == record.count("σ")
    assert text.startswith("Created by mrcfile") == (len(record) < 700)


def test_an_old_big_endian_file_has_no_stamps(tmp_path):
    path = patched(write(tmp_path / "a.mrc", DATA.astype(">f4"), nversion=0), 208, "8s", b"")
    assert_holds(stack := ne.open_stack(path), "ZYX", DATA)
    saved(tmp_path / "b.mrc", stack)


def test_a_header_that_cannot_be_true_is_refused(tmp_path):
    path = tmp_path / "a.mrc"
    assert_refused(patched(write(path), 0, "<3i", 10**6, 10**6, 10**6), "cut short")
    assert_refused(patched(write(path), 92, "<i", 2**31 - 1), "cut short")
    assert_refused(write(path, ispg=401, mz=4), "damaged")
    assert_refused(write(path, mode=101), "mode")
    assert_refused(patched(write(path, DATA.astype("i1")), 152, "<ii", STAMP, 16), "two pixels")


@pytest.mark.parametrize("check", [assert_cuts_are_refused, assert_few_stay_open, assert_any_name_serves])
def test_as_a_file(tmp_path, check):
    check(write(tmp_path / "a.mrc", DATA, SYMMETRY))
