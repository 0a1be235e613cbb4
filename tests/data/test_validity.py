import numpy as np
from scenes import blobs, white

from napari_esure.data.validity import blank

SCENE = blobs((256, 256), width=10)


def test_a_blank_region_is_marked_exactly():
    image = white(SCENE, 1)
    image[40:60, 30:90], image[100, 100:], image[:, :2] = 0, 5, 7
    assert np.array_equal(blank(image[None]), np.isin(image, (0, 5, 7)))


def test_lone_photons_are_measurements():
    counts = np.random.default_rng(0).poisson(0.003, (1, 200, 200))
    assert blank(counts)[counts[0] > 0].mean() < 0.05
