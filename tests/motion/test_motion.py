import numpy as np
import pytest
import tifffile
from scenes import blobs, moving, rmse, white
from script import run

import napari_esure as ne
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.data import sample_images
from napari_esure.data.channel import list_channels
from napari_esure.events import run_task
from napari_esure.motion import tracking

SCENE = 0.2 + 1.2 * blobs((160, 160), width=2)
JITTER = np.random.default_rng(0).normal(0, 2, (40, 2))
JITTER -= np.median(JITTER, 0)
MOVIE = moving(SCENE, JITTER, 64)


def counted(photons):
    return np.random.default_rng(1).poisson(photons).astype(np.uint16)


def motion_of(image, axes="TYX", **options):
    return ne.estimate_noise(image, axes=axes, **options).shifts()


def error_of(found, true):
    return np.std(found - true, 0).max()


def test_motion_is_measured_at_under_a_photon_a_pixel():
    noise = ne.estimate_noise(counted(MOVIE), axes="TYX")
    assert error_of(noise.shifts(), JITTER) < 0.2
    assert "motion of 2." in str(noise)


@pytest.mark.parametrize("photons", [0.2, 100])
def test_a_still_movie_has_none(photons):
    assert motion_of(counted(photons * moving(SCENE, 0 * JITTER, 64))) is None


def test_a_drift_out_of_the_field_is_followed_from_block_to_block(monkeypatch):
    monkeypatch.setattr(tracking, "MAX_BLOCK_FRAMES", 16)
    drift = np.outer(np.arange(-48, 48), [0.9, -0.3])
    found = run_task(tracking.find_motion(list_channels(ne.Stack(counted(10 * moving(SCENE, drift, 64)), "TYX")), 0))
    assert error_of(found.shifts, drift) < 0.3


def test_hot_pixels_do_not_hold_a_movie_still():
    hot = 300 * (np.random.default_rng(2).random((64, 64)) < 0.003)
    assert error_of(motion_of(counted(2 * MOVIE) + hot), JITTER) < 0.2


def test_channels_share_a_motion_but_positions_do_not():
    channels = np.stack([white(0 * MOVIE, 1), counted(3 * MOVIE)], 1)
    empty, lit = run_task(analyse_stack(ne.Stack(channels, "TCYX"), ne.NoiseSettings()))
    assert empty.context.motion is lit.context.motion
    assert error_of(lit.motion.shifts, JITTER) < 0.2
    shifts = motion_of(counted(3 * np.stack([MOVIE, MOVIE[::-1]])), "QTYX")
    assert max(error_of(shifts[0], JITTER), error_of(shifts[1], JITTER[::-1])) < 0.2


def test_the_result_moves_as_the_input_does_and_gains_from_the_alignment(denoiser):
    aligned, unaligned = (
        denoiser.apply_lazily(counted(MOVIE), axes="TYX", passes=1, ignore=ignore).data[18:22]
        for ignore in (None, "motion")
    )
    assert rmse(aligned, MOVIE[18:22]) < 0.7 * rmse(unaligned, MOVIE[18:22])


def test_the_script_steadies_a_movie_and_writes_its_shifts(tmp_path, monkeypatch, model_path):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("in.tif", counted(4 * MOVIE))  # without axes
    words = "--register", "--shifts", "shifts.csv", "--residual", "residual.tif", "--passes", 1
    done = run("apply", model_path, "in.tif", "-o", "out.tif", *words)
    assert "motion of" in done.stderr
    assert "looks like noise" in done.stdout
    table = np.genfromtxt("shifts.csv", delimiter=",", names=True)
    assert table["frame"].tolist() == [*range(40)]
    assert rmse(np.stack([table["y"], table["x"]], 1), JITTER) < 0.15
    steady = tifffile.imread("out.tif")
    assert np.isfinite(steady).all()
    assert rmse(steady[:, 6:-6, 6:-6], 4 * SCENE[54:106, 54:106]) < 0.35


def test_shifts_need_frames_and_never_replace_the_input(tmp_path, denoiser, noisy):
    with pytest.raises(ne.InputError, match="no shifts"):
        denoiser.apply(noisy, shifts=tmp_path / "shifts.csv")
    np.save(path := tmp_path / "in.npy", white(np.stack([noisy[:32, :32]] * 3), 10))
    with pytest.raises(ne.InputError, match="input"):
        denoiser.apply(path, axes="TYX", shifts=path)
    denoiser.apply(path, axes="TYX", shifts=tmp_path / "shifts.csv", passes=1)
    assert (tmp_path / "shifts.csv").read_text().split() == ["frame,y,x", *(f"{n},0.00,0.00" for n in range(3))]


@pytest.mark.parametrize("register", [False, True])
def test_tiles_of_a_moving_movie_give_the_pixels_of_one_piece(denoiser, register, with_blocks):
    movie = white(moving(100 * blobs((330, 330), width=2), JITTER[:5], 300)[..., :40], 10)
    restoration = run_task(denoiser.prepare(ne.Stack(movie, "TYX"), ne.NoiseSettings(register=register), passes=1))
    assert restoration.analyses[0].context.motion is not None
    whole = run_task(restoration.compute()).data
    with_blocks(256, 2 * 256 * 40)
    tiled = run_task(restoration.compute()).data
    np.testing.assert_allclose(tiled, whole, atol=0.02)


def test_drifting_repeats_are_aligned_before_they_are_merged():
    clean = 100 * moving(SCENE, np.outer(np.arange(6), [1, -0.7]), 96)
    frames = white(clean, 10)
    merged = ne.denoise(frames, axes="TYX", repeats="T", merge=True, steps=2, passes=1)
    assert rmse(merged, clean[0]) < 0.75 * rmse(ne.denoise(frames[0], steps=2, passes=1), clean[0])
    assert merged.std() == pytest.approx(clean[0].std(), rel=0.02)


@pytest.mark.parametrize("as_pair", [True, False])
def test_a_shifted_exposure_is_aligned_with_the_input(drawn, as_pair):
    first, second = white(clean := 100 * moving(SCENE, [(0, 0), (3.4, -5.5)], 128), 10)
    image, options = (first, {"pair": second}) if as_pair else ([first, second], {"axes": "TYX", "repeats": "T"})
    assert ne.estimate_noise(np.array(image), **options).channels[0].sigma == pytest.approx(10, rel=0.05)
    merged = ne.denoise(np.array(image), merge=True, steps=1, passes=1, **options)
    assert rmse(merged, clean[0]) < 5
    ne.train(np.array(image), steps=1, **options)
    batch = drawn[-1]  # its target is the mean of the two, in units of the noise
    assert rmse(((batch.target - batch.y) * batch.loss_mask).cpu(), 0) < 0.75


def test_the_sample_movie_moves():
    assert "motion of 1." in str(ne.estimate_noise(sample_images.make_calcium_movie(frames=60).noisy))


def test_noise_and_unrelated_images_show_no_motion():
    for seed in range(3):
        assert motion_of(counted(np.stack([0.02 + 0.15 * blobs((64, 64), seed)] * 40))) is None
    assert motion_of(counted(np.stack([200 * blobs((64, 64), seed, 6) for seed in range(6)]))) is None


@pytest.mark.parametrize("mark", [np.nan, -3e38])
def test_steadying_moves_a_hole_and_does_not_spread_it(denoiser, mark):
    movie = white(100 * MOVIE[:8], 10)
    movie[:, 20:30, 20:30] = mark
    steady = denoiser.apply(movie, axes="TYX", register=True, passes=1)
    is_hole = ~(np.abs(steady) < 1e30)
    assert np.abs(steady[~is_hole]).max() < 200
    centres = np.array([np.argwhere(hole).mean(0) for hole in is_hole])
    assert error_of(centres, -JITTER[:8]) < 0.5


def test_a_merge_leaves_out_the_right_outlier_whatever_the_axes(clean):
    repeats = white(np.stack([clean[:, :96]] * 3), 5)
    repeats[1, 30, 70] += 3000
    merged = ne.denoise(repeats, axes="TXY", repeats="T", merge=True, steps=1, passes=1)
    assert np.abs(merged - clean[:, :96]).max() < 20
