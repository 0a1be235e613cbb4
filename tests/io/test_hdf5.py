import json

import h5py
import numpy as np
import psutil
import pytest
from reader_checks import (
    assert_any_name_serves,
    assert_cuts_are_refused,
    assert_few_stay_open,
    assert_holds,
    assert_refused,
    open_files,
    pixels,
    values,
)

import napari_esure as ne

DATA = values(3, 12, 20)


def write(path, data=DATA, labels=(), **attributes):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("scan/raw", data=data, compression="gzip")
        dataset.attrs.update(attributes)
        for dimension, label in zip(dataset.dims, labels, strict=False):
            dimension.label = label
    return path


def link(path, **targets):
    with h5py.File(path, "a") as file:
        for name, (target, inner) in targets.items():
            file[name] = h5py.ExternalLink(target, inner)
    return path


def virtual(path, names, inner="scan/raw"):
    layout = h5py.VirtualLayout((len(names), *DATA.shape), DATA.dtype)
    for number, name in enumerate(names):
        layout[number] = h5py.VirtualSource(name, inner, DATA.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("all", layout)
    return path


@pytest.mark.parametrize("kind", [str, np.bytes_])
@pytest.mark.parametrize("keys", ["zyxc", "cxyt", "tcyx"])
def test_axistags(tmp_path, keys, kind):
    tags = kind(json.dumps({"axes": [{"key": key, "typeFlags": 2, "resolution": 1.0} for key in keys]}))
    stack = ne.open_stack(write(tmp_path / "a.h5", data := values(6, 12, 20, 3), axistags=tags))
    assert_holds(stack, keys.upper(), data)
    assert (stack.guessed, stack.scale) == (False, {})


def test_resolutions_count_where_ilastik_gives_their_units(tmp_path):
    tags = {"axes": [{"key": key, "resolution": size} for key, size in zip("tyx", (40, 200, 0.1), strict=True)]}
    units = {"t": "ms", "y": "nm", "x": "μm"}
    stack = ne.open_stack(write(tmp_path / "a.h5", axistags=json.dumps(tags), axis_units=json.dumps(units)))
    assert stack.scale == pytest.approx({"T": 0.04, "Y": 0.2, "X": 0.1})


@pytest.mark.parametrize("tags", ["not JSON", "[]", '{"axes": [{"key": "x"}]}'])
def test_axistags_that_do_not_fit_are_ignored(tmp_path, tags):
    stack = ne.open_stack(write(tmp_path / "a.h5", axistags=tags))
    assert (stack.axes, stack.guessed) == ("CYX", True)


@pytest.mark.parametrize(
    ("labels", "axes", "guessed"), [(("time", "row", "column"), "TYX", False), (("Time", "", ""), "TYX", True)]
)
def test_dimension_labels(tmp_path, labels, axes, guessed):
    stack = ne.open_stack(write(tmp_path / "a.h5", labels=labels))
    assert (stack.axes, stack.guessed) == (axes, guessed)


def test_element_size(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.h5", element_size_um=[0.5, 0.2, 0.1]))
    assert (stack.axes, stack.guessed, stack.scale) == ("ZYX", False, {"Z": 0.5, "Y": 0.2, "X": 0.1})


def test_a_linked_file_is_an_input(tmp_path):
    other = write(tmp_path / "other.h5")
    stack = ne.open_stack(path := link(tmp_path / "a.h5", group=("other.h5", "scan"), back=("a.h5", "/")))
    assert_holds(stack, "CYX", DATA)
    assert (stack.files, stack.images) == ((path, other), ())
    del stack
    assert not open_files(tmp_path)


def test_a_broken_link_is_named(tmp_path):
    assert_refused(link(tmp_path / "a.h5", data=("gone.h5", "raw")), "gone.h5")
    assert "gone.h5" in ne.open_stack(link(write(tmp_path / "b.h5"), data=("gone.h5", "raw"))).remarks[0]


def test_the_sources_of_a_virtual_dataset_are_inputs(tmp_path):
    near, moved = write(tmp_path / "near.h5"), write(tmp_path / "moved.h5", DATA + 1)
    stack = ne.open_stack(path := virtual(tmp_path / "a.h5", ["near.h5", str(tmp_path / "old" / "moved.h5")]))
    np.testing.assert_array_equal(pixels(stack), [DATA, DATA + 1])
    assert stack.files == (path, near, moved)


def test_a_virtual_dataset_that_lacks_a_source_is_refused(tmp_path):
    source = write(tmp_path / "b.h5")
    assert_refused(virtual(tmp_path / "a.h5", ["b.h5", "gone.h5"]), "gone.h5, which is missing")
    assert_refused(virtual(tmp_path / "a.h5", ["b.h5"], "other"), "dataset other")
    source.write_bytes(source.read_bytes()[:-9])
    assert_refused(virtual(tmp_path / "a.h5", ["b.h5"]), "b.h5 is cut short")


def test_more_sources_and_links_than_may_be_open(tmp_path):
    resource = pytest.importorskip("resource")
    names = [write(tmp_path / f"{number}.h5").name for number in range(60)]
    whole, linked = virtual(tmp_path / "a.h5", names), link(tmp_path / "b.h5", **{n: (n, "scan/raw") for n in names})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        np.testing.assert_array_equal(pixels(ne.open_stack(whole)), [DATA] * 60)
        assert len(ne.open_stack(linked).images) == 60
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_external_storage(tmp_path):
    (raw := tmp_path / "a.raw").write_bytes(DATA.tobytes())
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", DATA.shape, DATA.dtype, external=str(raw))
    assert ne.open_stack(path).files == (path, raw)
    raw.write_bytes(DATA.tobytes()[:-2])
    assert_refused(path, "a.raw is cut short")


@pytest.mark.parametrize(
    "layout", [{"shape": (10**6, 10**6)}, {"shape": (9, 9), "maxshape": (None, None), "chunks": (30000, 30000)}]
)
def test_a_huge_claim_is_refused(tmp_path, layout):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", dtype="u2", compression="gzip", **layout)
    assert_refused(tmp_path / "a.h5", "claims")


@pytest.mark.parametrize("check", [assert_cuts_are_refused, assert_few_stay_open, assert_any_name_serves])
def test_as_a_file(tmp_path, check):
    check(write(tmp_path / "a.h5"))
