import h5py
import numpy as np
import pytest
from reader_checks import assert_few_stay_open, assert_holds, assert_refused, values

import napari_esure as ne


def axis(name, navigate, size, scale=0.5, units="nm"):
    return {"name": name, "navigate": navigate, "size": size, "scale": scale, "offset": 2, "units": units}


SCAN, IMAGE = ([axis("y", navigate, 9, 2), axis("x", navigate, 7)] for navigate in (True, False))
PATTERN = [axis(name, False, 6, units="1/nm") for name in ("ky", "kx")]
SPECTRUM = axis("Energy", False, 20, units="eV")
PLANE = {"Y": 2e-3, "X": 5e-4}


def write(path, axes):
    data = values(*(each["size"] for each in axes))
    with h5py.File(path, "w") as file:  # in RosettaSciIO's layout
        signal = file.create_group("Experiments/scan")
        signal["data"] = data
        for place, described in enumerate(axes):
            attributes = signal.create_group(f"axis-{place}").attrs
            attributes.update({name: "_None_" if value is None else value for name, value in described.items()})
    return data


@pytest.mark.parametrize(
    ("axes", "letters", "scale", "guessed"),
    [
        (IMAGE, "YX", PLANE, False),
        ([axis("delay", True, 5, 40, "ms"), *IMAGE], "TYX", PLANE | {"T": 0.04}, False),
        ([axis(None, True, 5, 1, None), *IMAGE], "ZYX", PLANE, True),
        (
            [{"name": "z", "navigate": True, "size": 3, "axis": np.array([0, 1, 5.0]), "units": "nm"}, *IMAGE],
            "ZYX",
            PLANE,
            False,
        ),
        ([*SCAN, axis("Energy loss", False, 20, units="eV")], "YXQ", PLANE, False),
        ([*SCAN, axis("time", True, 5, 2, "s"), SPECTRUM], "YXTQ", PLANE | {"T": 2}, False),
        ([SCAN[0], axis("delay", True, 5, 2, "s"), SCAN[1], SPECTRUM], "YTXQ", PLANE | {"T": 2}, False),
        ([*SCAN, axis("z", True, 5), SPECTRUM], "YXZQ", PLANE | {"Z": 5e-4}, False),
        (
            [axis("slow", True, 9, 2), axis("fast", True, 7), axis("tilt", True, 5, 1, "deg"), SPECTRUM],
            "YXZQ",
            PLANE,
            True,
        ),
        ([*SCAN, *PATTERN], "QQYX", {}, False),
        ([SCAN[0], axis("Energy loss", False, 20, units="eV")], "YX", {"Y": 2e-3}, False),
    ],
)
def test_the_plane_is_the_signal_or_else_the_navigation(tmp_path, axes, letters, scale, guessed):
    data = write(tmp_path / "a.hspy", axes)
    assert_holds(stack := ne.open_stack(tmp_path / "a.hspy"), letters, data)
    assert (stack.scale, stack.guessed) == (pytest.approx(scale), guessed)


def test_other_units_and_offsets_go_into_a_result(tmp_path):
    write(tmp_path / "a.hspy", PATTERN)
    ne.write_stack(tmp_path / "b.zarr", ne.open_stack(tmp_path / "a.hspy"))
    result = ne.open_stack(tmp_path / "b.zarr")
    assert (result.extras["steps"]["X"], result.origin["X"]) == ((0.5, "1/nm"), 4)
    assert_few_stay_open(tmp_path / "a.hspy")


def test_a_single_spectrum_is_refused(tmp_path):
    write(tmp_path / "a.hspy", [axis("Energy", False, 20)])
    assert_refused(tmp_path / "a.hspy", "holds no image")


@pytest.mark.parametrize(
    ("axes", "letters", "expected"),
    [
        ([*SCAN, SPECTRUM], "YXQ", (2, "energy")),
        ([*SCAN, axis(None, False, 20, units="keV")], "YXQ", (2, "energy")),
        ([*SCAN, axis(None, False, 20, units="nm")], "YXQ", (2, "wavelength")),
        ([*SCAN, axis("Lifetime", False, 20, units="ns")], "YXT", (2, "lifetime")),
        ([axis("Energy loss", True, 20, units="eV"), *IMAGE], "CYX", (0, "energy")),
        ([*SCAN, axis("depth", False, 20)], "YXZ", None),
        ([axis(None, True, 20), *IMAGE], "ZYX", None),
        ([SCAN[0], SPECTRUM], "YX", None),
    ],
)
def test_a_name_or_a_unit_shows_a_spectral_axis(tmp_path, axes, letters, expected):
    write(tmp_path / "a.hspy", axes)
    stack = ne.open_stack(tmp_path / "a.hspy")
    assert (stack.axes, stack.spectral_axis) == (letters, expected)
