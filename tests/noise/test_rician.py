import numpy as np
import pytest
import torch
from scenes import blobs, camera, rmse, white
from scipy import stats

import napari_esure as ne
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.rician import Rician

SIGNAL = 120 * (blobs((192, 192), width=14) - 0.45).clip(0) ** 0.5
IMAGE = np.hypot(white(SIGNAL, 8, 1), white(0 * SIGNAL, 8, 2))


def test_the_moments_are_those_of_rices_distribution():
    signals = np.linspace(0, 10, 41)
    mean, variance = stats.rice.stats(signals)
    noise, means = BatchNoise.from_models([[Rician(3, 1)]]), torch.tensor(mean, dtype=torch.float32)
    np.testing.assert_allclose(Rician(3, 1).variance(mean), variance, atol=0.02)
    np.testing.assert_allclose(noise.correct_bias(means, means).flatten(), signals, atol=0.02)
    np.testing.assert_allclose(noise.expected_value(torch.tensor(signals)).flatten(), mean, atol=0.01)


def test_the_noise_floor_is_removed():
    assert ne.estimate_noise(IMAGE, noise="rician").channels[0].sigma == pytest.approx(8, rel=0.04)
    denoiser = ne.train(IMAGE, noise="rician", steps=3)
    restored, error = denoiser.apply(IMAGE, passes=2), denoiser.estimate_error(IMAGE, passes=2)
    assert restored[SIGNAL == 0].mean() < 0.3 * IMAGE[SIGNAL == 0].mean()
    assert (restored - SIGNAL)[SIGNAL > 20].mean() == pytest.approx(0, abs=0.3)
    (verdict,) = ne.examine(denoiser, IMAGE, passes=1).verdicts
    assert ("looks like noise" in verdict.text, "Brightness" in verdict.text) == (True, False)
    assert error.value == pytest.approx(rmse(restored, SIGNAL), rel=0.3)


def test_it_is_suggested_only_where_the_data_look_so(recwarn):
    ne.estimate_noise(camera(3.7 + SIGNAL, gain=1, offset=0, read=0))
    assert not recwarn
    with pytest.warns(ne.DenoisingWarning, match='noise="rician"'):
        ne.estimate_noise(IMAGE)


@pytest.mark.parametrize(("image", "message"), [(IMAGE - 20, "negative"), (IMAGE + 1j * IMAGE.T, "complex")])
def test_other_data_are_refused(image, message):
    with pytest.raises(ne.InputError, match=message):
        ne.estimate_noise(image, noise="rician")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_edges_of_air_make_no_map_of_sigma(seed):
    signal = 100.0 * (blobs((128, 128), seed, width=5) > 0.6)
    image = np.hypot(white(signal, 8, seed), white(0 * signal, 8, seed + 10))
    assert "varies with position" not in str(ne.estimate_noise(image, noise="rician"))
