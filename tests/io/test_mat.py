import struct
import zlib

import h5py
import numpy as np
import pytest
import scipy.io
from reader_checks import (
    assert_any_name_serves,
    assert_cuts_are_refused,
    assert_few_stay_open,
    assert_holds,
    assert_refused,
    values,
)

import napari_esure as ne

BYTES = values(12, 20, 3, dtype="u1")
CELL, DOUBLE, SINGLE, UINT8, INT16, COMPLEX = 1, 6, 7, 9, 10, 0x800


def element(kind, data, order="<"):
    return struct.pack(f"{order}II", kind, len(data)) + data + bytes(-len(data) % 8)


def matrix(flags, shape, *contents, name=b"x", order="<"):
    """Arrays among the contents are stored as bytes, as MATLAB does with small whole numbers."""
    head = [(6, struct.pack(f"{order}II", flags, 0)), (5, np.array(shape, f"{order}i4").tobytes()), (1, name)]
    body = [part if isinstance(part, bytes) else element(2, part.tobytes("F"), order) for part in contents]
    return element(14, b"".join([*(element(*part, order) for part in head), *body]), order)


def version_5(path, variable, order="<"):
    path.write_bytes(b"MATLAB 5.0 MAT-file".ljust(124) + struct.pack(f"{order}HH", 0x100, 0x4D49) + variable)
    return path


def version_73(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, (kind, data) in variables.items():
            if kind == "cell":
                data = np.array([[file.create_dataset("#refs#/a", data=data.T).ref]], h5py.ref_dtype)
            file[name] = data.T
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("kind", "dtype"), [(DOUBLE, "f8"), (SINGLE, "f4"), (INT16, "i2"), (UINT8, "u1")])
def test_the_type_is_the_class(tmp_path, kind, dtype, order):
    path = version_5(tmp_path / "a.mat", matrix(kind, BYTES.shape, BYTES, order=order), order)
    assert_holds(ne.open_stack(path), "YXS" if dtype == "u1" else "YXZ", BYTES.astype(dtype))
    assert scipy.io.loadmat(path, mat_dtype=True)["x"].dtype.newbyteorder("=") == dtype  # the file is well formed


@pytest.mark.parametrize(("kind", "dtype"), [(DOUBLE, "c16"), (SINGLE, "c8")])
def test_a_complex_array_in_a_cell_keeps_its_class_and_imaginary_part(tmp_path, kind, dtype):
    cells = element(14, b""), matrix(kind | COMPLEX, BYTES.shape, BYTES, BYTES // 2, name=b"")
    path = version_5(tmp_path / "a.mat", matrix(CELL, (1, 2), *cells))
    assert_holds(ne.open_stack(path, image="x{2}"), "YXZ", (BYTES + 1j * (BYTES // 2)).astype(dtype))


@pytest.mark.parametrize("compressed", [False, True])
def test_arrays_within_structures(tmp_path, compressed):
    scans = np.array(
        [[("text", BYTES[..., 0], 5.0), ("more", BYTES, 6.0)]], [(f, object) for f in ("note", "iq", "fs")]
    )
    scipy.io.savemat(tmp_path / "a.mat", {"no": {}, "scan": scans}, do_compression=compressed)
    stack = ne.open_stack(tmp_path / "a.mat")
    assert stack.images == ("0: scan(2).iq (12, 20, 3)", "1: scan(1).iq (12, 20)")
    assert_holds(stack, "YXS", BYTES)


def test_version_4_has_only_doubles(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": BYTES[..., 0], "note": "text"}, format="4")
    assert_holds(ne.open_stack(tmp_path / "a.mat"), "YX", BYTES[..., 0].astype(float))


def test_version_73(tmp_path):
    path = version_73(tmp_path / "a.mat", x=("double", BYTES), note=("char", values(1, 999)), c=("cell", BYTES[..., 0]))
    assert ne.open_stack(path).images == ("0: x (12, 20, 3)", "1: c{1} (12, 20)")
    assert_holds(ne.open_stack(path), "YXZ", BYTES.astype(float))
    assert_holds(ne.open_stack(path, image="c{1}"), "YX", BYTES[..., 0])


def test_a_logical_array_is_ranked_last(tmp_path):
    small, inside = BYTES[..., 0], BYTES > 100
    scipy.io.savemat(old := tmp_path / "old.mat", {"inside": inside, "labels": small})
    new = version_73(tmp_path / "new.mat", inside=("logical", inside.astype("u1")), labels=("uint8", small))
    for path in (old, new):
        assert_holds(ne.open_stack(path), "YX", small)
        assert_holds(ne.open_stack(path, image="inside"), "YXZ", inside)


def test_a_huge_claim_is_refused(tmp_path):
    path, huge = tmp_path / "a.mat", (10**5, 10**5)
    assert_refused(version_5(path, matrix(DOUBLE, huge, BYTES)), "claims")
    assert_refused(version_5(path, matrix(CELL, (1, 1), matrix(CELL, huge))), "holds no image")
    packed = zlib.compress(struct.pack("<II", 14, 2**30))
    assert_refused(version_5(path, struct.pack("<II", 15, len(packed)) + packed), "claims")
    with h5py.File(version_73(path), "a") as file:
        file.create_dataset("cells", huge, h5py.ref_dtype, chunks=(9, 9))
    assert_refused(path, "claims")


def test_a_damaged_storage_type_is_refused(tmp_path):
    path = version_5(tmp_path / "a.mat", matrix(DOUBLE, BYTES.shape, element(99, BYTES.tobytes())))
    assert_refused(path, "is stored as type 99")


@pytest.mark.parametrize("version", ["6", "7", "7.3"])
@pytest.mark.parametrize("check", [assert_cuts_are_refused, assert_few_stay_open, assert_any_name_serves])
def test_as_a_file(tmp_path, check, version):
    if version == "7.3":
        version_73(tmp_path / "a.mat", x=("uint8", BYTES))
    else:
        scipy.io.savemat(tmp_path / "a.mat", {"x": BYTES}, do_compression=version == "7")
    check(tmp_path / "a.mat")
