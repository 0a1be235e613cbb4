import numpy as np
import pytest
from scenes import blobs, camera, rmse, white

import napari_esure as ne

PHOTONS = 10 + 30 * blobs()
CLEAN = 100 + 2 * PHOTONS
MOVIE = np.stack([PHOTONS] * 12)
COLUMNS = np.arange(128)


def findings(image, **options):
    return " ".join(ne.estimate_noise(image, **options).findings[0])


def test_a_plain_camera_has_no_findings():
    assert not any(findings(camera(scale * PHOTONS, seed=seed)) for seed, scale in enumerate((0.1, 1, 10, 100)))
    assert not findings(camera(MOVIE), axes="TYX")


@pytest.mark.parametrize(
    "gains", [[[0.7, 1], [1, 0.4]], [[1, 0.8, 1.1, 0.9, 1.2, 1, 0.85, 1.1]]], ids=["Bayer", "taps"]
)
def test_periodic_gains_are_kept_as_signal(denoiser, gains):
    photons = PHOTONS * np.tile(gains, np.floor_divide(PHOTONS.shape, np.shape(gains)))
    image, clean = camera(photons), 100 + 2 * photons
    assert ne.estimate_noise(image).channels[0].sigma == pytest.approx(rmse(image, clean), rel=0.1)
    restored, unaware = (denoiser.apply(image, passes=1, ignore=ignore) for ignore in (None, "periodic-gain"))
    assert rmse(restored, clean) < min(0.35 * rmse(image, clean), 0.8 * rmse(unaware, clean))


def test_a_mosaic_keeps_the_colour_of_a_region(denoiser):
    red = np.tile([[1, 0], [0, 0]], (64, 64)) * np.where(COLUMNS < 64, 0.35, 0.5)
    photons = 20 * (1 - red)
    restored = denoiser.apply(camera(photons), passes=1)
    for side in (np.s_[::2, :40:2], np.s_[::2, 88::2]):
        assert restored[side].mean() == pytest.approx(100 + 2 * photons[side].mean(), abs=0.6)


@pytest.mark.parametrize("shape", [(1, 128), (128, 1)])
def test_fixed_line_offsets_go_in_a_movie(denoiser, shape):
    offsets = white(np.zeros(shape), 4, seed=5)
    photons = 20 + 10 * blobs(width=6)
    movie, clean = camera(np.stack([photons] * 12)) + offsets - offsets.mean(), 100 + 2 * photons
    restored, unaware = (denoiser.apply(movie, axes="TYX", passes=1, ignore=ignore) for ignore in (None, "offsets"))
    assert rmse(restored, clean) < 0.8 * rmse(unaware, clean)


@pytest.mark.parametrize("profile", [20 * (COLUMNS > 70), 5 + 5 * np.sin(COLUMNS * 1.9)], ids=["wall", "grating"])
def test_a_specimen_along_the_columns_is_neither_offsets_nor_ripple(profile):
    assert not findings(camera(MOVIE + profile), axes="TYX")
    assert not findings(camera(PHOTONS + profile))


@pytest.mark.parametrize("axes", ["YX", "TYX"])
def test_ripple_is_removed_and_the_error_allows_for_it(denoiser, axes):
    photons = MOVIE[:6] if "T" in axes else PHOTONS
    phases = np.random.default_rng(0).random((*photons.shape[:-1], 1))
    image = camera(photons) + 12 * np.sin(2 * np.pi * (COLUMNS / 7.3 + phases))
    assert "period of 7.3 pixels" in findings(image, axes=axes)
    error, truth = (
        denoiser.estimate_error(image, axes=axes, passes=1),
        rmse(denoiser.apply(image, axes=axes, passes=1), CLEAN),
    )
    assert truth < 1.2 * rmse(denoiser.apply(camera(photons), axes=axes, passes=1), CLEAN)
    assert error.low < truth < error.high


def test_dark_frames_take_out_each_offset_and_keep_the_mean(denoiser):
    rng = np.random.default_rng(0)
    offsets, read = rng.normal(0, 12, CLEAN.shape), np.where(rng.random(CLEAN.shape) < 0.05, 25, 3)
    offsets -= offsets.mean()
    dark, image = (
        camera(photons, read=read, seed=s) + offsets for s, photons in enumerate((0 * MOVIE.repeat(5, 0), PHOTONS))
    )
    restored, with_mean = (denoiser.apply(image, dark=frames, passes=1) for frames in (dark, dark.mean(0)))
    assert restored.mean() == pytest.approx(CLEAN.mean(), abs=0.3)
    assert rmse(restored, CLEAN) < 0.98 * rmse(with_mean, CLEAN)
    assert rmse(with_mean, CLEAN) < 0.9 * rmse(denoiser.apply(image, passes=1), CLEAN)


@pytest.mark.parametrize("name", ["dark", "noise_map"])
def test_a_calibration_of_another_size_is_refused(name):
    with pytest.raises(ne.InputError, match="must cover the 128 × 128 pixels"):
        ne.estimate_noise(camera(PHOTONS), **{name: np.ones((64, 64))})


def test_an_unknown_finding_is_refused():
    with pytest.raises(ne.InputError, match="choose among outliers"):
        ne.estimate_noise(CLEAN, ignore="ripple, glare")


def test_fringes_that_move_are_no_ripple():
    phases = 1.3 * COLUMNS + 0.4 * COLUMNS[:, None] + 2.09 * np.arange(6)[:, None, None]
    assert "kept" in findings(camera(40 * (1 + 0.3 * np.cos(phases))), axes="TYX")


def test_a_stuck_pixel_in_the_dark_frames_shifts_nothing(denoiser):
    dark, image = camera(0 * MOVIE, seed=2), camera(PHOTONS)
    dark[:, 40, 40], image[40, 40], dark[3, 5, 5] = 65535, 65535, np.inf
    restored = denoiser.apply(np.stack([image] * 2), axes="CYX", dark=dark, passes=1)
    assert restored.mean() == pytest.approx(CLEAN.mean(), abs=0.3)
