"""When in doubt, keep it: specimens that look like a detector's faults, and the evidence that tells them apart."""

import logging

import numpy as np
import pytest
from scenes import blobs, camera, rmse, white
from scipy import ndimage, special

import napari_esure as ne
from napari_esure.analysis.detector import find_faults, remove_kept_stripes
from napari_esure.analysis.sample import Sample
from napari_esure.data.channel import Channel
from napari_esure.data.correction import KeptFault
from napari_esure.noise.gaussian import Gaussian

SIDE = 120
SIGMA = 5
Y, X = np.indices((SIDE, SIDE))
FLAT = np.full(Y.shape, 100.0)
HALO = 100 + 300 * np.exp(-((Y - 60) ** 2 + (X - 60) ** 2) / (2 * 30**2))
CELLS = 100 + 100 * blobs(Y.shape, width=3)
LINES = white(np.zeros(SIDE), 8, seed=3)


def points(count=20, seed=0):
    marks = np.zeros(Y.shape)
    marks[*np.random.default_rng(seed).integers(4, SIDE - 4, (2, count))] = 1
    return marks


def small_spots(width, count=30):
    """Return Gaussians of unit sum, anywhere within their pixels."""
    places = np.random.default_rng(0).uniform(4, SIDE - 4, (2, count, 1))
    rows, columns = np.diff(special.ndtr((np.arange(SIDE + 1) - 0.5 - places) / width))
    return rows.T @ columns


def fibres(height, tilt=0.0):
    phases = np.random.default_rng(0).uniform(0, 7, SIDE)[Y // height]
    return 100 + 30 * np.cos(2 * np.pi * X / 9.3 + tilt * Y + phases)


def still(image, frames=8):
    return np.stack([image] * frames)


def search(clean, column_sigma=0.0, **settings):
    """Return the sample after the search for faults, and the noise model that it was given."""
    stack = ne.Stack(white(clean, SIGMA), "TYX"[-clean.ndim :])
    model = Gaussian(100.0, SIGMA, column_sigma=column_sigma)
    return find_faults(Sample.from_channel(Channel(stack)), [model], ne.NoiseSettings(**settings)), model


def change(sample):
    """Return the largest change that the corrections make to the first plane."""
    plane = sample.channel.inspect((0,) * len(sample.channel.grid), np.s_[:, :])
    return np.abs(plane.values - plane.recorded).max()


LOOKALIKES = {
    "points on nothing": (FLAT + 500 * points(), "outliers"),
    "points on a halo": (HALO + 500 * points(), "outliers"),
    "Bragg peaks among other detail": (CELLS + 500 * ((Y % 17 == 5) & ((X + Y // 17 * 3) % 19 == 7)), "outliers"),
    "undersampled stars among other detail": (CELLS + 150 * small_spots(0.25), "outliers"),
    "dark particles among other detail": (CELLS - 90 * small_spots(0.35), "outliers"),
    "full stops in print": (FLAT + 200 * ((X + Y) % 12 == 0) + 200 * points(), "outliers"),
    "still points in a movie": (still(FLAT + 30 * points()), "outliers"),
    "points in two frames": (still(FLAT + 500 * points(), 2), "outliers"),
    "a spectrum": (still(FLAT + LINES), "offsets"),
    "a spectrum that follows the light": (still(CELLS + LINES * (CELLS - 100) / 50), "offsets"),
    "striated fibres": (fibres(6), "ripple"),
    "thin, slanted fibres": (fibres(2, tilt=0.8), "ripple"),
    "curved fringes": (100 + 30 * np.cos(X / 1.5 + Y**2 / 40), "ripple"),
}


@pytest.mark.parametrize(("clean", "fault"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_kept_and_named_unless_its_removal_is_requested(clean, fault):
    sample, _ = search(clean)
    assert change(sample) == 0
    kept = [each for each in sample.channel.corrections if isinstance(each, KeptFault) and each.describe()]
    assert any(f"--remove {fault}" in str(each) for each in kept)
    assert change(search(clean, remove=fault)[0]) > 2 * SIGMA


FAULTS = {
    "hot pixels among blurred detail": CELLS + 500 * points(),
    "cosmic rays in an empty movie": np.stack([FLAT + 500 * points(5, seed) for seed in range(8)]),
    "column offsets among blurred detail": still(CELLS + LINES),
    "column offsets under a sharp scene that moves": np.stack(
        [100 + 40 * ((X + Y + 2 * frame) % 12 == 0) + LINES for frame in range(8)]
    ),
    "ripple": fibres(1),
}


@pytest.mark.parametrize("faulty", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_removed_on_evidence(faulty):
    assert change(search(faulty)[0]) > 2 * SIGMA


def test_a_movie_loses_its_cosmic_rays_and_keeps_its_still_points():
    movie = np.stack([FLAT + 500 * points() + 500 * points(5, seed) for seed in range(1, 9)])
    filled = search(movie)[0].channel.inspect((0,), np.s_[:, :]).replaced
    np.testing.assert_array_equal(filled, points(5, 1) > points())


@pytest.mark.parametrize("clean", [FLAT + 500 * points(), fibres(6)], ids=["points", "fibres"])
def test_what_is_kept_is_left_out_of_the_noise_estimate(clean):
    assert search(clean)[0].windows[0].std() == pytest.approx(SIGMA, rel=0.05)


@pytest.mark.parametrize(
    ("clean", "is_noise"),
    [
        (FLAT + LINES, False),
        (CELLS + 2 * ndimage.gaussian_filter(LINES, 0.8), False),
        (CELLS + LINES, True),
        (FLAT + white(np.zeros((8, 1, SIDE)), 8, seed=3), True),
    ],
    ids=["a spectrum", "blurred layers", "sharp among blurred detail", "new in each frame"],
)
def test_lines_stay_in_the_noise_model_only_on_evidence(clean, is_noise):
    sample, model = search(clean, column_sigma=8.0)
    assert (remove_kept_stripes([model], sample.channel)[0].column_sigma > 0) == is_noise


@pytest.mark.parametrize("pitch", [4, 6, 8])
def test_a_lattice_with_gaps_is_no_periodic_gain(pitch):
    sites = (Y % pitch == 1) & (X % pitch == 2) & (np.random.default_rng(0).random(Y.shape) < 0.6)
    sample, _ = search(FLAT + ndimage.gaussian_filter(1000.0 * sites, 0.8))
    assert change(sample) == 0


def test_a_mosaic_under_light_of_one_colour_is_a_periodic_gain():
    sample, _ = search(CELLS * np.tile([[0.03, 1], [1, 0.05]], (SIDE // 2, SIDE // 2)))
    assert sample.channel.corrections[0].period == (2, 2)


def test_what_is_kept_reaches_the_result_and_has_an_estimated_error(denoiser):
    photons = 50 + 400 * points()
    found = ne.examine(denoiser, camera(photons), passes=1)
    assert rmse(found.restored, 100 + 2 * photons) < 5
    assert found.verdicts[0].error is not None


def test_each_decision_is_logged_with_its_evidence(caplog):
    with caplog.at_level(logging.DEBUG, "napari_esure"):
        search(fibres(6))
    assert "kept; the phases of adjacent rows agree" in caplog.text
