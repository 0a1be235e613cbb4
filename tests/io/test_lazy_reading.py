import numpy as np
import pytest
from script import run

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray
from napari_esure.io.raw import RawArray


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".npy", ".nii", ".nii.gz", ".mrc", ".ome.zarr"])
def test_a_stack_s_data_convert_to_an_array(tmp_path, suffix):
    data = np.arange(2 * 8 * 12, dtype="u2").reshape(2, 8, 12)
    ne.write_stack(path := tmp_path / f"a{suffix}", ne.Stack(data, "ZYX"))
    np.testing.assert_array_equal(np.asarray(ne.open_stack(path).data), data, strict=True)
    assert np.array(ne.open_stack(path).data, float).dtype == float


def test_a_run_never_converts_its_input_to_an_array(tmp_path, monkeypatch, noisy):
    ne.write_stack(tmp_path / "a.tif", ne.Stack(np.stack([noisy[:48, :48], noisy[48:96, :48]]), "ZYX"))
    converted = []
    for kind in (RawArray, LazyArray):
        monkeypatch.setattr(kind, "__array__", lambda data, *_, **__: converted.append(data) or data[...])
    assert run("denoise", tmp_path / "a.tif", "-o", tmp_path / "b.tif", "--steps", 1, "--passes", 1).exit_code == 0
    assert converted == []
