"""A spectral axis outlasts the way from a stack to layers and back."""

import numpy as np
import pytest
import xarray as xr
from napari.layers import Image

from napari_esure.io.inputs import as_stack
from napari_esure.plugin.channels import as_channel_layers, join_snapshots
from napari_esure.plugin.snapshot import Snapshot


def open_layers(**sizes):
    stack = as_stack(xr.DataArray(np.zeros(tuple(sizes.values())), dims=tuple(sizes)))
    return [Image(data, **layer_kwargs) for data, layer_kwargs, _ in as_channel_layers(stack)]


def describe(layers, axes=None):
    stack = join_snapshots([Snapshot.from_layer(layer) for layer in layers]).to_stack(axes)
    return stack.axes, stack.spectral_axis


@pytest.mark.parametrize(
    ("sizes", "layer_count", "expected"),
    [
        ({"y": 20, "x": 20, "energy": 20}, 1, ("CYX", (0, "energy"))),
        ({"z": 8, "wavelength": 8, "y": 20, "x": 20}, 8, ("ZCYX", (1, "wavelength"))),
        ({"lifetime": 9, "c": 2, "y": 20, "x": 20}, 2, ("QCYX", (0, "lifetime"))),
    ],
)
def test_the_layers_of_a_stack_give_its_axis_back(sizes, layer_count, expected):
    layers = open_layers(**sizes)
    assert (len(layers), describe(layers)) == (layer_count, expected)


def test_one_wavelength_or_those_of_two_images_are_no_spectrum():
    first, second = (open_layers(wavelength=2, y=20, x=20) for _ in range(2))
    assert describe(first[:1]) == ("YX", None)
    assert describe([first[0], second[1]]) == ("CYX", None)


def test_other_letters_overrule_the_file():
    (layer,) = open_layers(echo=9, y=20, x=20)
    assert describe([layer], "ZYX") == ("ZYX", None)
    layer.axis_labels = ("t", "y", "x")
    assert describe([layer]) == ("TYX", None)


def test_labels_name_it_and_a_composite_keeps_what_all_layers_agree_on():
    names = ("lifetime", "lifetime", "echo")
    layers = [Image(np.zeros((9, 20, 20)), axis_labels=(name, "y", "x")) for name in names]
    assert describe(layers[:1]) == ("CYX", (0, "lifetime"))
    assert describe(layers[:2]) == ("CQYX", (1, "lifetime"))
    assert describe(layers[1:]) == ("CQYX", None)
