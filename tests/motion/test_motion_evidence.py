import numpy as np
import pytest
from scenes import blobs, moving, spots
from scipy import ndimage

import napari_esure as ne
from napari_esure.data.channel import list_channels
from napari_esure.events import run_task
from napari_esure.motion import tracking

Y, X = np.indices((80, 80))
RADIUS = np.hypot(Y - 40, X - 40)
STOP = RADIUS < 34
SCENE = 20 + 200 * blobs((130, 130), width=2.5)
CELLS = 20 + 100 * blobs((80, 80), width=2)
BEADS = 2 + 300 * spots((80, 80), np.random.default_rng(0).uniform(4, 76, (30, 2)))
JITTER = np.random.default_rng(0).normal(0, 2, (16, 2))
TIMES = np.arange(16)[:, None, None]


def record(photons, seed=1):
    return list_channels(ne.Stack(np.random.default_rng(seed).poisson(photons.clip(0)).astype(np.float32), "TYX"))


def shifts_of(photons, seed=1, thoroughly=False):
    motion = run_task(tracking.find_motion(record(photons, seed), 0, thoroughly))
    return None if motion is None else motion.shifts


def largest_error(found, true):
    return np.abs(found - true - np.median(found - true, 0)).max()


def fringes(angle, period, phase):
    return np.cos(2 * np.pi * ((X * np.cos(angle) + Y * np.sin(angle)) / period + phase))


def structured_illumination(period, angles):
    return np.array([1 + 0.8 * fringes(np.pi * n / 3, period, step / 5) for n in range(angles) for step in range(5)])


def lines(angle, offsets):
    profile = ndimage.gaussian_filter(np.random.default_rng(3).normal(size=300), 1.2)
    across = 150 + Y * np.sin(angle) + X * np.cos(angle)
    return 100 + 50 * np.array([ndimage.map_coordinates(profile, [across - offset]) for offset in offsets])


@pytest.mark.parametrize(
    "movie",
    [
        pytest.param(CELLS * structured_illumination(5, 3), id="SIM"),
        pytest.param(CELLS * structured_illumination(6, 1), id="one angle"),
        pytest.param(BEADS * structured_illumination(5, 3), id="SIM of beads"),
        pytest.param((200 + 0.4 * CELLS) * (1 + 0.8 * fringes(0.6, 7, TIMES / 5)), id="strong fringes"),
        pytest.param(CELLS * (1 + fringes(0, 8, TIMES / 4)) * (1 + fringes(np.pi / 2, 8, TIMES // 4 / 4)), id="spots"),
        pytest.param(CELLS + 200 * (1 + fringes(0.2, 30, TIMES / 15)), id="wave"),
    ],
)
def test_light_that_moves_over_a_still_specimen_is_no_motion(movie):
    assert shifts_of(movie) is None


@pytest.mark.parametrize("seed", [2, 4])
def test_the_drift_of_a_specimen_that_also_deforms_is_followed(seed):
    rng = np.random.default_rng(seed)
    deformation = ndimage.gaussian_filter(rng.normal(size=(2, 80, 80)), (0, 15, 15), mode="wrap")
    flow = 1.8 * deformation / deformation.std() + 2.4 * rng.normal(size=(2, 1, 1))
    scene = 5 + 60 * blobs((80, 80), seed=seed, width=2)
    times = np.linspace(-1, 1, 40)
    movie = np.array([ndimage.map_coordinates(scene, (Y, X) + time * flow, mode="reflect") for time in times])
    shifts = shifts_of(movie)
    true = np.outer(times, -flow.mean((1, 2)))
    assert np.corrcoef((shifts - shifts.mean(0)).ravel(), true.ravel())[0, 1] > 0.8


def test_slow_activity_is_no_motion():
    rng = np.random.default_rng(0)
    traces = ndimage.gaussian_filter1d(rng.random((40, 12)) < 0.05, 3, axis=0, output=float)
    cells = np.array([spots((80, 80), [place], 3) for place in rng.uniform(8, 72, (12, 2))])
    assert shifts_of(CELLS / 50 + 30 * np.tensordot(traces, cells, 1)) is None


@pytest.mark.parametrize("angle", [0, 0.6, np.pi / 2])
def test_lines_shift_only_across_themselves(angle):
    assert all(shifts_of(lines(angle, np.zeros(16)), seed) is None for seed in range(3))
    true = np.outer(JITTER[:, 0], [np.sin(angle), np.cos(angle)])
    assert largest_error(shifts_of(lines(angle, JITTER[:, 0])), true) < 0.1


def test_a_second_exposure_of_lines_is_not_shifted_along_them():
    for seed in range(4):
        shift = tracking.find_shift(record(lines(0, [0]), seed), record(lines(0, [2.5]), seed + 10))
        np.testing.assert_allclose(shift, [0, 2.5], atol=0.1)


def test_fibres_still_shift_along_themselves():
    fibres = 20 + 300 * blobs((130, 130), width=(8, 1.5))
    assert largest_error(shifts_of(moving(fibres, JITTER, 80)), JITTER) < 0.4


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(lambda movie: 5 + movie * STOP, id="field stop"),
        pytest.param(lambda movie: 5 + movie * STOP * np.linspace(1, 0.4, 16)[:, None, None], id="bleaching"),
        pytest.param(lambda movie: (300 + movie) * np.exp(-((RADIUS / 30) ** 2)), id="vignette"),
        pytest.param(
            lambda movie: movie * STOP * (1.5 + sum(fringes(np.pi * n / 3, 4.3, 0) for n in range(3))), id="bundle"
        ),
        pytest.param(lambda movie: (300 + movie) * (1 - BEADS / BEADS.max()), id="dust"),
        pytest.param(
            lambda movie: np.where((Y > 5) & (Y < 15) & (X < 40), 800 * (blobs((80, 80), 1, 1) > 0.5), movie),
            id="time stamp",
        ),
    ],
)
def test_jitter_behind_a_still_frame_is_found(frame):
    assert largest_error(shifts_of(frame(moving(SCENE, JITTER, 80))), JITTER) < 0.4


@pytest.mark.parametrize("path", [0.25 * JITTER, 3 * JITTER, np.outer(np.arange(-8, 8), [0.7, -0.3])])
def test_any_path_is_found_inside_a_field_stop(path):
    assert largest_error(shifts_of(5 + moving(SCENE, path, 80) * STOP), path) < 0.3


def test_a_field_stop_is_left_out_of_every_block(monkeypatch):
    monkeypatch.setattr(tracking, "MAX_BLOCK_FRAMES", 16)
    path = np.random.default_rng(1).normal(0, 2, (48, 2))
    assert largest_error(shifts_of(5 + moving(SCENE, path, 80) * STOP), path) < 0.3


@pytest.mark.parametrize("frame", [0, 2, 4])
@pytest.mark.parametrize("width", [2, 6])
def test_one_repeat_of_five_that_has_jumped_is_found(frame, width):
    path = np.zeros((5, 2))
    path[frame] = 4, -3
    assert largest_error(shifts_of(moving(20 + 1000 * blobs((130, 130), width=width), path, 80)), path) < 0.2
