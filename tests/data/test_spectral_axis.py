"""A stack knows which of its axes is spectral, and never takes another axis for it."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from napari_esure.analysis.merging import drop_axis
from napari_esure.data.lazy import move_plane_last, transpose_lazily
from napari_esure.data.spectral import SpectralAxis
from napari_esure.data.stack import Stack
from napari_esure.io.inputs import as_stack, crop_region


def make_named(axes=None, **sizes):
    return as_stack(xr.DataArray(np.zeros(tuple(sizes.values())), dims=tuple(sizes)), axes)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Wavelength", "wavelength"),
        ("λ", "wavelength"),
        ("wavelength (nm)", "wavelength"),
        ("lifetime", "lifetime"),
        ("Energy loss", "energy"),
        ("echo_time", "echo"),
        ("DIFFUSION", "diffusion"),
        ("b-value", "diffusion"),
    ],
)
def test_the_name_of_a_dimension_gives_the_kind(name, kind):
    assert make_named(**{name: 9}, y=20, x=20).spectral_axis == (0, kind)


@pytest.mark.parametrize(
    ("sizes", "axes", "expected", "is_guess"),
    [
        ({"y": 20, "x": 20, "energy": 30}, "YXC", (2, "energy"), False),
        ({"a": 20, "b": 20, "energy": 3}, "YXC", (2, "energy"), True),
        ({"lifetime": 9, "c": 2, "y": 20, "x": 20}, "QCYX", (0, "lifetime"), False),
        ({"a": 3, "echo": 9, "y": 20, "x": 20}, "ZCYX", (1, "echo"), True),
        ({"time": 20, "x": 20, "wavelength": 9}, "YXC", (2, "wavelength"), True),
        ({"wavelength": 4, "lifetime": 9, "y": 20, "x": 20}, "QCYX", (1, "lifetime"), False),
        ({"echo": 1, "y": 20, "x": 20}, "QYX", None, False),
        ({"x": 20, "energy": 30}, "XY", None, True),
        ({"channel": 9, "y": 20, "x": 20}, "CYX", None, False),
    ],
)
def test_a_spectral_axis_is_c_or_q_wherever_there_is_a_plane_without_it(sizes, axes, expected, is_guess):
    stack = make_named(**sizes)
    assert (stack.axes, stack.spectral_axis, stack.guessed) == (axes, expected, is_guess)


@pytest.mark.parametrize(("axes", "expected"), [("ZCYX", (1, "echo")), ("TQYX", None), ("CZYX", None)])
def test_another_letter_overrules_the_name(axes, expected):
    sizes = {"t": 9, "echo": 9, "y": 20, "x": 20}
    assert make_named(**sizes).with_axes(axes).spectral_axis == expected
    assert make_named(axes, **sizes).spectral_axis == expected


def test_it_outlasts_the_joining_of_complex_parts():
    sizes = {"part": 2, "echo": 9, "y": 20, "x": 20}
    assert make_named("ICYX", **sizes).spectral_axis == (0, "echo")
    assert make_named(**sizes).with_axes("ICYX").with_axes("ICYX").spectral_axis == (0, "echo")
    assert make_named("IYX", echo=2, y=20, x=20).spectral_axis is None


def test_it_outlasts_cropping_deriving_and_transposing():
    stack = make_named(y=20, x=20, energy=20)
    assert crop_region(stack, 0, 5, 0, 5).spectral_axis == (2, "energy")
    assert stack.derive(np.ones(stack.shape)).spectral_axis == (2, "energy")
    assert move_plane_last(stack).spectral_axis == (0, "energy")


def test_it_is_not_mistaken_for_another_q_of_its_length():
    stack = Stack(np.zeros((9, 9, 20, 20)), "QQYX").with_spectral_axis(SpectralAxis(1, "lifetime"))
    assert transpose_lazily(stack, [1, 0, 2, 3]).spectral_axis == (0, "lifetime")
    assert replace(stack, data=np.zeros((9, *stack.shape)), axes="QQQYX").spectral_axis == (2, "lifetime")
    assert drop_axis(stack, 1).spectral_axis is None


def test_merging_repeats_moves_it_or_removes_it():
    stack = make_named(position=4, c=2, diffusion=9, y=20, x=20)
    assert drop_axis(stack, 0).spectral_axis == (1, "diffusion")
    assert drop_axis(stack, 2).spectral_axis is None
