import numpy as np
import pytest
from scenes import blobs, rmse, white

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray
from napari_esure.events import run_task
from napari_esure.io.writing import load_into_memory
from napari_esure.results import restoration

STILL = np.stack([100 * blobs((96, 96), width=2)] * 9)
CLEAN = 100 * blobs((48, 48))


@pytest.mark.parametrize("key", [(1, slice(None), slice(None)), (slice(0, 3, 2), slice(10, 50), 7)])
def test_any_part_of_a_result_can_be_computed_alone(denoiser, key):
    restoration = run_task(denoiser.prepare(ne.Stack(white(STILL[:3], 10), "ZYX"), passes=1))
    np.testing.assert_allclose(
        restoration.result().read(key), run_task(load_into_memory(restoration.result())).data[key], atol=1e-3
    )


def test_writing_a_lazy_result_reads_each_pixel_once(tmp_path, denoiser):
    movie = white(np.broadcast_to(CLEAN, (80, 2, 48, 48)), 10)
    reads = np.zeros(movie.shape, int)

    def read(key):
        reads[key] += 1
        return movie[key]

    lazy = denoiser.apply_lazily(LazyArray(movie.shape, movie.dtype, read), axes="TCYX", passes=1)
    reads[...] = 0
    ne.write_stack(tmp_path / "a.npy", lazy)
    assert (reads == 1).all()
    np.testing.assert_allclose(np.load(tmp_path / "a.npy")[30], lazy.data[30], atol=0.05)


def test_a_residual_sets_up_each_channel_a_fixed_number_of_times(tmp_path, denoiser, monkeypatch):
    image, made, predictor = white(np.stack([CLEAN] * 10), 10), [], restoration.Predictor
    ready = run_task(denoiser.prepare(ne.Stack(image, "CYX"), ne.NoiseSettings(joint="none"), passes=1))
    monkeypatch.setattr(predictor, "__init__", lambda *a, init=predictor.__init__: made.append(1) or init(*a))
    ne.write_stack(tmp_path / "a.npy", ready.residual(ready.result()))
    assert len(made) == 20
    assert rmse(image - np.load(tmp_path / "a.npy"), CLEAN) < 5


def test_a_planes_error_map_is_the_same_whatever_is_read_with_it(denoiser):
    errors = run_task(denoiser.prepare(ne.Stack(white(np.stack([CLEAN] * 4), 10), "TYX"))).error_map().data
    np.testing.assert_allclose(errors[2], errors[...][2], atol=1e-3)
