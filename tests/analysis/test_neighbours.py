import numpy as np
import pytest
from scenes import blobs, rmse, white

import napari_esure as ne
from napari_esure.events import run_task

STILL = np.stack([100 * blobs((96, 96), width=2)] * 9)


def context(denoiser, image, axes):
    return run_task(denoiser.prepare(ne.Stack(image, axes))).analyses[0].context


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


def test_the_context_ends_where_the_scene_has_changed(denoiser):
    volume = white(100 * blobs((80, 64, 64), width=(2.5, 3, 3)), 10)
    assert 3 <= context(denoiser, volume, "ZYX").max_distance < 20
    assert context(denoiser, white(np.stack([volume[0]] * 80), 10, 2), "ZYX").max_distance == 79
