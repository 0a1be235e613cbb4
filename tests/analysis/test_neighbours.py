import numpy as np
import pytest
from scenes import blobs, rmse, white

import napari_esure as ne
from napari_esure.events import finish

STILL = np.stack([100 * blobs((96, 96), width=2)] * 9)


def context(denoiser, image, axes):
    return finish(denoiser.prepare(ne.Stack(image, axes))).surveys[0].context


@pytest.mark.parametrize("depth", [2, 3, 9])
def test_neighbours_help_every_plane(denoiser, depth):
    image = white(STILL[:depth], 15)
    together, apart = (denoiser.apply(image, axes=axes, passes=1) for axes in ("TYX", "QYX"))
    assert all(rmse(a, STILL[0]) < 0.93 * rmse(b, STILL[0]) for a, b in zip(together, apart, strict=True))


def test_unrelated_planes_are_not_neighbours(denoiser):
    image = white(np.stack([100 * blobs((96, 96), seed) for seed in range(6)]), 10)
    assert context(denoiser, image, "ZYX").axis is None


def test_planes_that_share_noise_are_skipped(denoiser):
    image = white(STILL, 15)
    interpolated = np.stack([image[:-1], (image[:-1] + image[1:]) / 2], 1).reshape(-1, 96, 96)
    assert context(denoiser, image, "ZYX").stride == 1
    assert context(denoiser, image.repeat(2, 0), "ZYX").stride == 2
    assert context(denoiser, interpolated, "ZYX").stride == 3


def test_an_event_of_one_frame_keeps_its_frame():
    event = np.zeros_like(STILL)
    for y, x in ((20, 20), (50, 70), (75, 30)):
        event[4, y : y + 5, x : x + 5] = 50
    trained = ne.train(white(STILL + event, 10), axes="TYX", steps=20)
    with_it, without = (trained.apply(white(scene, 10), axes="TYX", passes=1) for scene in (STILL + event, STILL))
    kept = (with_it - without)[:, event[4] > 0].mean(1) / 50
    assert kept[4] > 0.8
    assert np.abs(np.delete(kept, 4)).max() < 0.06
    assert rmse(trained.apply(white(STILL[0], 10), passes=1), STILL[0]) < 6
