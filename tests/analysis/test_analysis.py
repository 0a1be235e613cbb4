import numpy as np
import pytest
from scenes import blobs, camera, coloured, rmse, white

import napari_esure as ne
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.data.lazy_array import LazyArray
from napari_esure.events import run_task
from napari_esure.io.writing import load_into_memory


def test_a_huge_stack_is_only_sampled(noisy):
    read = []

    def plane(key):
        read.append(noisy[key[1:]].size)
        return white(noisy, 5, seed=key[0])[key[1:]]

    ne.estimate_noise(LazyArray((1_000_000, 128, 128), np.dtype(float), plane), axes="TYX")
    assert sum(read) < 8_000_000


def test_planes_of_different_noise_get_their_own_models(denoiser):
    sigmas = np.array([25, 25, 25, 25, 3, 25, 12, 12, 12])[:, None, None]
    clean = np.stack([100 * blobs((96, 96), seed) for seed in range(9)])
    restoration = run_task(denoiser.prepare(ne.Stack(white(clean, sigmas), "QYX"), passes=1))
    assert [s.noise[0].sigma for s in restoration.analyses] == pytest.approx([25, 3, 25, 12], rel=0.08)
    restored = run_task(load_into_memory(restoration.result())).data
    assert all(rmse(*plane) < 0.55 * sigma for *plane, sigma in zip(restored, clean, sigmas.flat, strict=True))
    np.testing.assert_allclose(restoration.result().data[3:7], restored[3:7], atol=1e-3)  # in other batches


def test_bleaching_is_no_change_of_noise():
    fading = 40 * blobs((96, 96)) * np.geomspace(1, 0.1, 12)[:, None, None]
    assert len(ne.estimate_noise(camera(fading), axes="TYX").channels) == 1


@pytest.mark.parametrize(("widths", "count"), [((0.7, 0.7, 0.7), 1), ((0.8, 0.5, 0.8), 3)])
def test_colours_whose_noise_correlates_differently_are_restored_apart(widths, count):
    noise = np.stack([10 * coloured((160, 160), width, seed) for seed, width in enumerate(widths)], -1)
    stack = ne.Stack(50 * blobs((160, 160), 9, 10)[..., None] + noise, "YXS")
    assert len(run_task(analyse_stack(stack, ne.NoiseSettings()))) == count
