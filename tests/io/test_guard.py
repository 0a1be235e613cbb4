import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from reader_checks import pixels, values

import napari_esure as ne
from napari_esure.events import run_task
from napari_esure.io import guard, writing
from napari_esure.io.guard import Guard
from napari_esure.io.inputs import as_stack

STACK = ne.Stack(values(9, 7), "YX")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_input_is_recognised_under_any_name(tmp_path):
    ne.write_stack("a.tif", STACK)
    ne.write_stack("a.zarr", STACK)
    ne.write_stack("outer.zarr", STACK)
    ne.write_stack("outer.zarr/0/inner.npy", STACK)
    os.link("a.tif", "hard.tif")
    (tmp_path / "soft.tif").symlink_to("a.tif")
    (tmp_path / "here").symlink_to(tmp_path)
    guarded = Guard([tmp_path / name for name in ("soft.tif", "a.zarr", "outer.zarr/0/inner.npy")], overwrite=True)
    for name in ("a.tif", "hard.tif", "soft.tif", "here/a.tif", "a.zarr/../a.tif", "here/a.zarr/0/b.tif", "outer.zarr"):
        with pytest.raises(ne.InputError, match="never replaced"):
            guarded.claim(tmp_path / name)


@pytest.mark.parametrize("names", [("a.zarr", "a.zarr/m"), ("a.zarr/m", "a.zarr"), ("b.tif", "B.TIF")])
def test_no_output_lands_on_or_in_another(tmp_path, names):
    ne.write_stack("a.zarr", STACK)
    (guarded := Guard(overwrite=True)).claim(tmp_path / names[0])
    with pytest.raises(ne.InputError, match="two outputs"):
        guarded.claim(tmp_path / names[1])


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, name):
    output = Guard().claim(tmp_path / name)
    with pytest.raises(ne.InputError, match="exists"), writing.create_output(output, STACK, STACK.dtype):
        ne.write_stack(name, STACK)
    np.testing.assert_array_equal(pixels(ne.open_stack(name)), STACK.data)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_library_replaces_its_results_but_no_input(tmp_path, noisy):
    for name in ("a.npy", "second.npy", "b.npy"):
        np.save(name, noisy + np.random.default_rng(len(name)).normal(0, 30, noisy.shape))
    denoiser = ne.train("a.npy", pair="second.npy", steps=1)
    ne.write_stack("out.npy", STACK)
    ne.write_stack("out.npy", result := denoiser.apply_lazily("b.npy", passes=1))
    for name in ("a.npy", "second.npy", "b.npy"):
        with pytest.raises(ne.InputError, match="never replaced"):
            ne.write_stack(name, result)
    with pytest.raises(ne.InputError, match="never replaced"):
        denoiser.save("a.npy")


def test_only_a_bare_zarr_image_is_replaced(tmp_path):
    for _ in range(2):
        ne.write_stack("a.zarr", STACK)
    for folder in ("a.zarr/labels", "notes.zarr"):
        (tmp_path / folder).mkdir()
        with pytest.raises(ne.InputError, match=r"holds labels|is a folder"):
            ne.write_stack(folder.partition("/")[0], STACK)
        assert (tmp_path / folder).exists()


def test_only_what_a_dead_run_left_is_removed(tmp_path):
    leave = "import pathlib; from napari_esure.io import guard; guard._make_temporary_name(pathlib.Path('a')).mkdir()"
    subprocess.run([sys.executable, "-c", leave], check=True)
    (abandoned,) = tmp_path.iterdir()
    elsewhere = tmp_path / abandoned.name.replace(guard._MACHINE_ID, "0" * 8)
    kept = {guard._make_temporary_name(tmp_path / "a"), tmp_path / ".thesis.partial", elsewhere}
    for path in kept:
        path.touch()
    Guard().claim(tmp_path / "a.tif")
    assert set(tmp_path.iterdir()) == kept


def test_a_measurement_never_rounds_to_the_mark_for_no_data():
    for mark, expected in ((0, [1, 1, 0, 255, 255]), (255, [0, 0, 0, 254, 255])):
        stored = np.zeros(5, np.uint8)
        writing.CastingWriter(stored, stored.dtype, mark)[(slice(None),)] = np.array([-3, 0.2, 0, 300, 255])
        assert stored.tolist() == expected


def test_an_input_is_known_however_it_was_opened(tmp_path, denoiser, noisy, monkeypatch):
    np.save("a.npy", noisy)
    given = {"a.npy": ["a.npy", np.load("a.npy", mmap_mode="r")], "a.zarr": [zarr.create_array("a.zarr", data=noisy)]}
    given["a.zarr"].append(da.from_zarr("a.zarr")[1:] + 1)
    given["a.npy"].append(named := xarray.DataArray(noisy))
    named.encoding["source"] = "a.npy"  # as xarray's readers set it
    results = [(name, denoiser.apply_lazily(image)) for name, images in given.items() for image in images]
    monkeypatch.chdir(tmp_path.parent)
    for name, result in results:
        with pytest.raises(ne.InputError, match="never replaced"):
            ne.write_stack(tmp_path / name, result)


def test_a_group_of_numbered_arrays_is_no_pyramid():
    zarr.create_group("a.zarr").create_array("0", data=STACK.data)
    with pytest.raises(ne.InputError, match="holds 0"):
        ne.write_stack("a.zarr", STACK)


VIEWS = {
    "array": np.asarray,
    "slice of an array": lambda mapped: np.asarray(mapped)[1:].T[::2],
    "masked": lambda mapped: np.ma.masked_equal(mapped, 0, copy=False),
    "xarray": lambda mapped: xarray.DataArray(np.asarray(mapped), dims=("y", "x")),
    "list": lambda mapped: [mapped, mapped],
    "stack": lambda mapped: ne.Stack(np.asarray(mapped), "YX"),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_a_memory_map_is_an_input(view):
    ne.write_stack("a.npy", STACK)
    stack = as_stack(VIEWS[view](np.load("a.npy", mmap_mode="r")))
    with pytest.raises(ne.InputError, match="never replaced"):
        ne.write_stack("a.npy", stack)


@pytest.fixture
def deny(monkeypatch):
    """Denies so many renames of unfinished files, as Windows does while a virus scanner reads them."""
    replace = os.replace
    monkeypatch.setattr(guard, "RETRY_PAUSES", (0, 0))

    def deny(times):
        denials = iter(range(times))

        def denying(source, target):
            if (
                str(source).endswith(".partial")
                and Path(target).name.startswith("a.")
                and next(denials, None) is not None
            ):
                raise PermissionError(13, "Access is denied")
            replace(source, target)

        monkeypatch.setattr(os, "replace", denying)

    return deny


@pytest.mark.parametrize("name", ["a.tif", "a.ome.zarr"])
def test_a_denied_rename_is_tried_again(deny, name):
    ne.write_stack(name, ne.Stack(np.ones((4, 4)), "YX"))
    deny(2)
    ne.write_stack(name, STACK)
    assert (ne.open_stack(name).shape, [path.name for path in Path().iterdir()]) == (STACK.shape, [name])


@pytest.mark.parametrize("name", ["a.tif", "a.ome.zarr"])
@pytest.mark.parametrize("exists", [True, False])
def test_a_rename_that_stays_denied_leaves_everything_as_it_was(deny, name, exists):
    if exists:
        ne.write_stack(name, STACK)
    deny(100)
    with pytest.raises(ne.InputError, match="Access is denied"):
        run_task(writing.save_stack(Guard(overwrite=exists).claim(Path(name)), ne.Stack(np.ones((4, 4)), "YX")))
    assert [path.name for path in Path().iterdir()] == ([name] if exists else [])
    if exists:
        np.testing.assert_array_equal(pixels(ne.open_stack(name)), STACK.data)
