import dask.array
import numpy as np
import pytest
import xarray
from scenes import blobs, rmse, white

from napari_esure.data.axes import guess_axes

STILL = np.stack([100 * blobs((96, 96), width=2)] * 9)


def test_the_order_of_axes_does_not_matter(denoiser):
    image = white(np.stack([STILL[:3], 1e-3 * STILL[:3]]), [[[[10]]], [[[0.01]]]])
    restored = denoiser.apply(image, axes="CZYX", passes=1)
    assert rmse(restored[1], 1e-3 * STILL[:3]) < 0.005
    turned = denoiser.apply(dask.array.from_array(image.transpose(3, 1, 2, 0)), axes="XZYC", passes=1)
    np.testing.assert_allclose(turned.transpose(3, 1, 2, 0), restored, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((9, 9), "YX"),
        ((9, 9, 3), "YXS"),
        ((2, 9, 9), "CYX"),
        ((20, 9, 9), "ZYX"),
        ((9, 8, 2, 9, 9), "TZCYX"),
        ((99, 99, 8), "YXZ"),
    ],
)
def test_axes_are_guessed_as_documented(shape, axes):
    assert guess_axes(shape) == axes


@pytest.mark.parametrize(
    ("dims", "axes"),
    [
        (("channel", "y", "x"), "CYX"),
        (("lat", "lon", "time"), "YXT"),
        (("time", "range", "beam"), "TYX"),
        (("angle", "Y", "X"), "ZYX"),
        (("dim_0", "dim_1", "dim_2"), "ZYX"),
    ],
)
def test_named_dimensions_are_believed(denoiser, dims, axes):
    array = xarray.DataArray(white(np.zeros((20, 20, 20)), 1), dims=dims)
    assert denoiser.apply_lazily(array).axes == axes
