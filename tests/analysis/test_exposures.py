import numpy as np
import pytest
from scenes import blobs, camera, coloured, white
from scipy import ndimage
from skimage import data

import napari_esure as ne

SCENE = blobs((256, 256), width=10)
CLEAN = 100 * blobs((48, 48))
NOISY = white(CLEAN, 10)


def first(image, **options):
    return ne.estimate_noise(image, **options).channels[0]


@pytest.mark.parametrize("width", [0, 1])
def test_a_pair_separates_noise_from_texture(width):
    a, b = (data.gravel()[:256, :256] + 12 * coloured((256, 256), width, seed) for seed in (1, 2))
    assert first(a, pair=b).sigma == pytest.approx(12, rel=0.07)


def test_pairs_are_told_apart():
    a, b = camera(20 * SCENE, seed=1), camera(20 * SCENE, seed=2)
    assert "independent" in ne.estimate_noise(a, pair=1.2 * b - 30).advice
    assert "share noise" in ne.estimate_noise(a, pair=(a + b) / 2).advice


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: 2 * a + 1, "copy"),
        (lambda a, b: ndimage.zoom(b, 1.02, order=0)[:256, :256], "misaligned"),
        (lambda a, b: b.T, "same scene"),
    ],
)
def test_unusable_pairs_are_refused(change, message):
    a, b = (white(100 * blobs((256, 256), width=3), 10, seed) for seed in (1, 2))
    with pytest.raises(ne.InputError, match=message):
        ne.estimate_noise(a, pair=change(a, b))


def test_a_second_exposure_is_for_every_image_or_none():
    with pytest.raises(ne.InputError, match="every image"):
        ne.train([NOISY, NOISY], pair=[white(CLEAN, 10, 2), None], steps=1)


def test_a_second_exposure_may_have_its_axes_in_another_order():
    first, second = (white(np.stack([CLEAN, CLEAN.T]), 10, seed) for seed in (1, 2))
    found = ne.estimate_noise(ne.Stack(first, "CYX"), pair=ne.Stack(np.moveaxis(second, 0, -1), "YXC"))
    assert "independent" in found.advice


def test_a_second_exposure_with_little_noise_is_no_copy():
    a, b = (white(30 * coloured((128, 128), 0.3, seed=3), 1, seed) for seed in (1, 2))
    assert first(a, pair=b).sigma == pytest.approx(1, rel=0.05)
    with pytest.raises(ne.InputError, match="copy"):
        first(a, pair=a.round())
