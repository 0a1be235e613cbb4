import numpy as np
import pytest
from scenes import blobs, coloured, moving, rmse, white
from skimage import measure, segmentation

import napari_esure as ne
from napari_esure.analysis.labels import is_label_image
from napari_esure.analysis.sample import Sample
from napari_esure.data.channel import Channel

RNG = np.random.default_rng(0)
SCENE = blobs(width=2)
OBJECTS = measure.label(SCENE > 0.7)
SEEDS = (RNG.random(SCENE.shape) < 0.03) * RNG.integers(1, 60000, SCENE.shape)
LABELS = {
    "objects": OBJECTS,
    "stored as floats": OBJECTS.astype(np.float32),
    "touching cells": segmentation.expand_labels(SEEDS, 20),
    "outlines": OBJECTS * segmentation.find_boundaries(OBJECTS, mode="inner"),
    "with specks": measure.label(white(blobs(width=6), 0.1) > 0.6),
    "ragged mask": 255 * (white(blobs(width=8), 0.1) > 0.5),
}
MEASURED = {
    "sparse counts": RNG.poisson(0.02 * SCENE),
    "dim counts": RNG.poisson(SCENE),
    "single-photon frame": RNG.random(SCENE.shape) < 0.5,
    "noise under one count": white(10 * blobs(width=12), 0.3).round(),
    "correlated noise": (20 * blobs(width=12) + 2 * coloured(SCENE.shape, 1.5)).round(),
    "enlarged": np.kron(white(100 * SCENE[:40, :40], 10).round(), np.ones((3, 3))),
    "mostly clipped": white(600 * blobs(width=12) - 200, 10).clip(0, 255).round(),
}


def looks_like_labels(image):
    return is_label_image(Sample.from_channel(Channel(ne.Stack(image * 1, "YX"))))


@pytest.mark.parametrize("kind", LABELS)
def test_labels_are_recognised(kind):
    assert looks_like_labels(LABELS[kind])


@pytest.mark.parametrize("kind", MEASURED)
def test_noise_is_not_taken_for_labels(kind):
    assert not looks_like_labels(MEASURED[kind])


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
def test_a_channel_of_labels_comes_back_unchanged_unless_told_otherwise(denoiser, noisy, clean):
    image = np.stack([noisy, LABELS["touching cells"]])
    restored = denoiser.apply(image, axes="CYX", passes=1)
    assert rmse(restored[0], clean) < 0.3 * rmse(noisy, clean)
    np.testing.assert_array_equal(restored[1], image[1])
    assert ne.estimate_noise(image[1], ignore="labels").channels[0].level > 0


def test_removing_motion_makes_no_new_labels(denoiser):
    shifts = [(0, 0), (1.4, -2.3), (-2.6, 0.5), (0.3, 1.7)]
    frames = moving(blobs((160, 160), width=2), shifts, 128)
    movie = np.stack([white(100 * frames, 10), 7 * (frames > 0.7) + 20 * (frames < 0.2)], 1)
    labels = denoiser.apply(movie, axes="TCYX", register=True, passes=1)[:, 1]
    assert set(np.unique(labels)) == {0, 7, 20}
    assert np.mean(labels[1] != labels[0]) < 0.5 * np.mean(movie[1, 1] != movie[0, 1])
