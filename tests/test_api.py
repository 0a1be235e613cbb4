import numpy as np
import pytest
from scenes import blobs, camera, rmse, white
from skimage import data

import napari_esure as ne
from napari_esure.events import Notice, run_task
from napari_esure.io.writing import load_into_memory
from napari_esure.training.fit import Fit, TrainingSource


def heard(work):
    events = []
    return run_task(work, events.append), events


def test_gain_and_offset_do_not_matter():
    photons = 20 * blobs()
    image = camera(photons)
    plain, scaled = ne.denoise(image, steps=4), ne.denoise(1e-3 * image + 30, steps=4)
    assert rmse((scaled.astype(float) - 30) * 1e3, plain) < 0.03 * rmse(plain, 2 * photons + 100)


@pytest.mark.parametrize("shape", [(5, 7), (15, 6), (1, 40), (33, 71)])
def test_small_and_odd_sizes_work(shape):
    image = white(np.full(shape, 50.0), 5)
    restored = ne.denoise(image, steps=2)
    assert (restored.shape, restored.dtype) == (shape, np.float32)
    assert rmse(restored, 50) < 0.95 * rmse(image, 50)


def test_nan_stays_and_empty_regions_stay_empty(clean, noisy):
    image = noisy + 30000
    image[:20], image[60:64, 60:64] = 0, np.nan
    restored = ne.denoise(image, steps=2)
    assert np.array_equal(np.isnan(restored), np.isnan(image))
    assert not restored[:20].any()
    assert rmse(restored[20:26], clean[20:26] + 30000) < 5


@pytest.mark.parametrize("dim", [0.05, 1])
def test_brightness_is_kept_in_dim_and_bright_regions(dim):
    photons = np.where(np.arange(256) < 128, dim, 60 * dim) * np.ones((192, 1))
    image = np.random.default_rng(0).poisson(photons)
    restored = ne.denoise(image, steps=20)
    for part in (np.s_[:, :112], np.s_[:, 144:]):
        assert restored[part].mean() == pytest.approx(image[part].mean(), abs=0.05 * image[part].std())


@pytest.mark.parametrize("image", [data.camera()[:256, 128:384], data.checkerboard(), data.shepp_logan_phantom()])
def test_a_clean_image_comes_back_as_it_was(image):
    fit = Fit([TrainingSource(ne.Stack(image, "YX"))], ne.Settings(steps=3))
    _, events = heard(fit.run())
    assert any("little noise" in event.text for event in events if isinstance(event, Notice))
    assert rmse(run_task(load_into_memory(fit.make_restoration(passes=1).result())).data, image) < 0.005 * np.ptp(image)


@pytest.mark.parametrize("value", [7.0, np.nan])
def test_a_constant_image_is_refused(value):
    with pytest.raises(ne.InputError, match="constant"):
        ne.denoise(np.full((64, 64), value))
