import numpy as np
import pytest
from scenes import FROM_SCRATCH, blobs, coloured, rmse

import napari_esure as ne

REFLECTIVITY = (0.2 + blobs((160, 160), width=8)) ** 2


def test_despeckling_keeps_the_mean_and_point_targets():
    image = REFLECTIVITY * np.random.default_rng(0).exponential(size=REFLECTIVITY.shape)
    image[80, 80] = 1e6
    restored = ne.denoise(image, noise="speckle", steps=10)
    assert np.mean(image / restored) == pytest.approx(1, abs=0.05)
    assert restored[80, 80] == pytest.approx(1e6, rel=0.01)
    assert restored[83, 83] < 10


def test_despeckling_is_learnt_from_one_image():
    image = REFLECTIVITY * np.random.default_rng(0).exponential(size=REFLECTIVITY.shape)
    restored = ne.denoise(image, noise="speckle", passes=1, **FROM_SCRATCH | {"steps": 50})
    assert rmse(np.log(restored), np.log(REFLECTIVITY)) < 0.5


def test_single_look_complex_is_despeckled_on_request_and_hinted_at_otherwise():
    slc = np.sqrt(REFLECTIVITY / 2) * (coloured((160, 160), 0.7, 1) + 1j * coloured((160, 160), 0.7, 2))
    restored = ne.denoise(slc, noise="speckle", steps=20)
    assert restored.dtype == np.float32
    assert restored.mean() == pytest.approx(np.mean(abs(slc) ** 2), rel=0.02)
    assert np.std(restored / REFLECTIVITY) < 0.32
    with pytest.warns(ne.DenoisingWarning) as warned:
        ne.estimate_noise(slc)
    assert any('noise="speckle"' in str(each.message) for each in warned)
