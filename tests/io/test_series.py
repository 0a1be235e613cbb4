import numpy as np
import pytest
from reader_checks import assert_cuts_are_refused, assert_holds, assert_refused, values

import napari_esure as ne


def series(folder, names):
    planes = values(len(names), 9, 7)
    for name, plane in zip(names, planes, strict=True):
        np.save(folder / f"{name}.npy", plane)
    return planes


@pytest.mark.parametrize(
    ("names", "axes", "lead"),
    [
        ([f"t{t}_z{z}" for t, z in np.ndindex(3, 4)], "TZYX", (3, 4)),
        ([f"ch{c}_frame{t}_{c * 500 + t * t}ms_0" for c, t in np.ndindex(2, 5)], "CTYX", (2, 5)),
        ([f"t{t:02}_{1000 + 37 * t * t}" for t in range(5)], "TYX", (5,)),
        ([f"z{z / 4}" for z in range(6)], "ZYX", (6,)),
        ([f"a_{t}.{z}" for t, z in np.ndindex(3, 4)], "ZTYX", (3, 4)),
        ([f"cell_{minutes}" for minutes in (0, 5, 10, 15)], "ZYX", (4,)),
    ],
)
def test_numbers_in_names_give_the_layout(tmp_path, names, axes, lead):
    planes = series(tmp_path, names)
    assert_holds(stack := ne.open_stack(tmp_path), axes, planes.reshape(*lead, 9, 7))
    assert not stack.remarks


@pytest.mark.parametrize(
    ("names", "lacking"),
    [
        ([f"t{t}_z{z}" for t, z in np.ndindex(3, 4) if (t, z) != (1, 2)], "t1 z2"),
        ([f"t{t}_z{z}" for t, z in np.ndindex(3, 4)][:-1], "t2 z3"),
        ([f"a_{t}_{z}" for t, z in np.ndindex(3, 4)][1:], "0 0"),
        (["t1", "t2", "t4"], "t3"),
        ([f"t{t}_z{z}" for t, z in np.ndindex(3, 4) if z != 1], "t0 z1"),
    ],
)
def test_a_series_that_lacks_a_member_is_refused(tmp_path, names, lacking):
    series(tmp_path, names)
    assert_refused(tmp_path, f"no file is numbered {lacking}.")


@pytest.mark.parametrize(("name", "shortest"), [("a.npy", 130), ("a.png", 26)])
def test_a_cut_plane_is_refused_with_the_cause(tmp_path, name, shortest):
    ne.write_stack(tmp_path / name, ne.Stack(values(20, 30), "YX"))
    assert_cuts_are_refused(tmp_path / name, shortest=shortest)
