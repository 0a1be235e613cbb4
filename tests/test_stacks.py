import dask.array
import numpy as np
import pytest
from scenes import blobs, camera, rmse, white

import napari_esure as ne
from napari_esure.data.axes import guess_axes
from napari_esure.data.lazy import LazyArray
from napari_esure.events import finish

STILL = np.stack([100 * blobs((96, 96), width=2)] * 9)


def neighbourhood(denoiser, image, axes):
    return finish(denoiser.prepare(ne.Stack(image, axes))).surveys[0].neighbourhood


@pytest.mark.parametrize("depth", [2, 3, 9])
def test_neighbours_help_every_plane(denoiser, depth):
    image = white(STILL[:depth], 15)
    together, apart = (denoiser.apply(image, axes=axes, passes=1) for axes in ("TYX", "QYX"))
    assert all(rmse(a, STILL[0]) < 0.93 * rmse(b, STILL[0]) for a, b in zip(together, apart, strict=True))


def test_unrelated_planes_are_not_neighbours(denoiser):
    image = white(np.stack([100 * blobs((96, 96), seed) for seed in range(6)]), 10)
    assert neighbourhood(denoiser, image, "ZYX") is None


def test_planes_that_share_noise_are_skipped(denoiser):
    image = white(STILL, 15)
    interpolated = np.stack([image[:-1], (image[:-1] + image[1:]) / 2], 1).reshape(-1, 96, 96)
    assert neighbourhood(denoiser, image, "ZYX").stride == 1
    assert neighbourhood(denoiser, image.repeat(2, 0), "ZYX").stride == 2
    assert neighbourhood(denoiser, interpolated, "ZYX").stride == 3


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


def test_the_order_of_axes_does_not_matter(denoiser):
    image = white(np.stack([STILL[:3], 1e-3 * STILL[:3]]), [[[[10]]], [[[0.01]]]])
    restored = denoiser.apply(image, axes="CZYX", passes=1)
    assert rmse(restored[1], 1e-3 * STILL[:3]) < 0.005
    turned = denoiser.apply(dask.array.from_array(image.transpose(3, 1, 2, 0)), axes="XZYC", passes=1)
    np.testing.assert_allclose(turned.transpose(3, 1, 2, 0), restored, rtol=1e-5)


def test_rgb_is_restored_and_alpha_passes_through():
    clean = STILL[0, ..., None] * [1, 0.7, 0.4, 1]
    image = white(clean, [10, 10, 10, 0])
    restored = ne.denoise(image, steps=2)
    assert rmse(restored[..., :3], clean[..., :3]) < 4.5
    np.testing.assert_allclose(restored[..., 3], image[..., 3], rtol=1e-6)


@pytest.mark.parametrize("tint", [[1, 1, 1], [0, 1, 0]])
def test_grey_or_one_colour_saved_as_rgb_is_restored_as_well_as_grey(clean, noisy, tint):
    assert rmse(ne.denoise(noisy[..., None] * tint, steps=2), clean[..., None] * tint) < 3.5


def test_a_huge_stack_is_only_sampled(noisy):
    read = []

    def plane(key):
        read.append(noisy[key[1:]].size)
        return white(noisy, 5, seed=key[0])[key[1:]]

    ne.estimate_noise(LazyArray((1_000_000, 128, 128), np.dtype(float), plane), axes="TYX")
    assert sum(read) < 5_000_000


@pytest.mark.parametrize("key", [(1, slice(None), slice(None)), (slice(0, 3, 2), slice(10, 50), 7)])
def test_any_part_of_a_result_can_be_computed_alone(denoiser, key):
    restoration = finish(denoiser.prepare(ne.Stack(white(STILL[:3], 10), "ZYX"), passes=1))
    np.testing.assert_allclose(restoration.result().read(key), finish(restoration.to_array())[key], atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((9, 9), "YX"),
        ((9, 9, 3), "YXS"),
        ((2, 9, 9), "CYX"),
        ((20, 9, 9), "ZYX"),
        ((9, 8, 2, 9, 9), "TZCYX"),
        ((99, 99, 8), "YXZ"),
    ],
)
def test_axes_are_guessed_as_documented(shape, axes):
    assert guess_axes(shape) == axes


def test_planes_of_different_noise_get_their_own_models(denoiser):
    sigmas = np.array([25, 25, 25, 25, 3, 25, 12, 12, 12])[:, None, None]
    clean = np.stack([100 * blobs((96, 96), seed) for seed in range(9)])
    restoration = finish(denoiser.prepare(ne.Stack(white(clean, sigmas), "QYX"), passes=1))
    assert [s.noise[0].sigma for s in restoration.surveys] == pytest.approx([25, 3, 25, 12], rel=0.08)
    restored = finish(restoration.to_array())
    assert all(rmse(*plane) < 0.55 * sigma for *plane, sigma in zip(restored, clean, sigmas.flat, strict=True))
    np.testing.assert_array_equal(restoration.result().read((slice(3, 7), slice(None), slice(None))), restored[3:7])


def test_bleaching_is_no_change_of_noise():
    fading = 40 * blobs((96, 96)) * np.geomspace(1, 0.1, 12)[:, None, None]
    assert len(ne.estimate_noise(camera(fading), axes="TYX").channels) == 1


def test_an_rgb_model_refuses_an_image_with_an_empty_colour(noisy):
    colour = white(STILL[0, ..., None] * [1, 0.7, 0.4], 10)
    with pytest.raises(ne.InputError, match="colour"):
        ne.train(colour, steps=1).apply(colour * [1, 1, 0])
