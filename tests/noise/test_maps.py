import numpy as np
import pytest
from scenes import blobs, rmse, white
from skimage import data

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray

CLEAN = 1000 + 100 * blobs((192, 192), width=6)
Y, X = np.indices(CLEAN.shape) - 96
G_FACTOR = 1 + 2 * np.exp(-(Y**2 + X**2) / (2 * 35**2))
TILES = np.kron([[1, 2.5], [1.6, 0.8]], np.ones((96, 96)))


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")  # without the map
@pytest.mark.parametrize("shape", [G_FACTOR, TILES], ids=["smooth", "tiles"])
def test_a_map_is_measured_and_used(denoiser, shape):
    image = white(CLEAN, 6 * shape)
    assert np.median(np.abs(np.asarray(ne.estimate_noise(image).sigma_map().data) / (6 * shape) - 1)) < 0.08
    restored, unaware = (denoiser.apply(image, passes=1, ignore=ignore) for ignore in (None, "noise-map"))
    error = denoiser.estimate_error(image, passes=1)
    assert error.low < rmse(restored, CLEAN) < min(error.high, 0.7 * rmse(unaware, CLEAN))


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")  # without the map
def test_a_given_map_needs_only_the_right_shape(denoiser):
    image = white(CLEAN, 6 * TILES)
    found = np.asarray(ne.estimate_noise(image, noise_map=7 * TILES).sigma_map().data)
    assert np.mean(np.abs(found / (6 * TILES) - 1) < 0.08) > 0.75
    told, unaware = (denoiser.apply(image, noise_map=m, ignore="noise-map", passes=1) for m in (TILES, None))
    assert rmse(told, CLEAN) < 0.6 * rmse(unaware, CLEAN)


def test_training_is_told_the_map(drawn):
    ne.train(white(0 * CLEAN, 6 * TILES), noise_map=TILES, steps=4)
    for batch in drawn:
        assert float((batch.y / batch.noise.std(batch.y)).std((1, 2, 3)).sub(1).abs().max()) < 0.1


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
@pytest.mark.parametrize("picture", [data.camera, data.grass, data.coins])
def test_a_texture_is_not_taken_for_a_map(picture):
    assert not any("varies" in finding for finding in ne.estimate_noise(white(picture(), 4)).findings[0])


def test_a_map_covers_a_plane_that_is_larger_than_the_sample():
    sigmas = np.add.outer(np.zeros(1100), 5 + 3 * np.sin(np.arange(1100) / 40))
    image = white(0 * sigmas, sigmas)
    found = ne.estimate_noise(LazyArray(image.shape, image.dtype, image.__getitem__)).sigma_map().data
    assert np.quantile(np.abs(np.asarray(found) / sigmas - 1), 0.99) < 0.15
