import numpy as np
import pytest
from scenes import blobs, white

from napari_esure.data.validity import find_invalid

SCENE = blobs((256, 256), width=10)


def test_a_blank_region_is_marked_exactly():
    image = white(SCENE, 1)
    image[40:60, 30:90], image[100, 100:], image[:, :2] = 0, 5, 7
    assert np.array_equal(find_invalid(image[None]), np.isin(image, (0, 5, 7)))


def test_lone_photons_are_measurements():
    counts = np.random.default_rng(0).poisson(0.003, (1, 200, 200))
    assert find_invalid(counts)[counts[0] > 0].mean() < 0.05


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_marks_of_two_kinds_may_touch(denoiser, dtype):
    image = np.random.default_rng(0).normal(200, 10, (64, 64)).astype(dtype)
    image[5, 5:7] = np.finfo(dtype).min, 9.96921e36
    restored = denoiser.apply(image, passes=1)
    assert restored[20:, 20:].std() < 2
    assert (np.abs(restored[5, 5:7]) > 1e36).all()
