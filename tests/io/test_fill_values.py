import h5py
import numpy as np
import pytest
import xarray
from scenes import rmse

import napari_esure as ne

MARKS = {
    "_FillValue": {"_FillValue": -9999},
    "missing_value": {"missing_value": np.array([-9999.0])},
    "not exact in float32": {"nodata": -999.9},
    "two marks": {"_FillValue": -9999, "missing_value": 65535},
}


@pytest.mark.parametrize("kind", MARKS)
def test_the_missing_pixels_of_an_xarray_stay_missing(denoiser, noisy, clean, kind):
    marks = np.hstack([*MARKS[kind].values()]).astype(np.float32)
    is_missing = np.random.default_rng(0).random(noisy.shape) < 0.02
    values = noisy.copy()
    values[is_missing] = np.resize(marks, is_missing.sum())
    restored = denoiser.apply(xarray.DataArray(values, dims=("y", "x"), attrs=MARKS[kind]), passes=1).values
    np.testing.assert_array_equal(restored == marks[0], is_missing)
    assert rmse(restored[~is_missing], clean[~is_missing]) < 0.3 * rmse(noisy, clean)


def test_an_hdf5_dataset_has_its_mark(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["image"] = np.array([[1, 2], [-1, 4]], np.int16)
        file["image"].attrs["_FillValue"] = np.array([-1], np.int16)
    np.testing.assert_array_equal(ne.open_stack(tmp_path / "a.h5").values(np.s_[:, :]), [[1, 2], [np.nan, 4]])
