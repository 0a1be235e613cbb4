"""Channels that are denoised together: that it helps, and that it is safe."""

import numpy as np
import pytest
import tifffile
from scenes import blobs, camera, complex_noise, moving, rmse, spots, white
from script import run
from spectra import counted, dyes, emission

import napari_esure as ne
from napari_esure.analysis.joint import eigenimages
from napari_esure.results import joint

CLEAN = 3 * dyes()
COUNTS = counted(CLEAN)
GAINS = np.geomspace(0.1, 10, 16)[:, None, None]
VOLUME = 50 * dyes(12, (8, 48, 48))


@pytest.fixture(scope="module")
def restore(denoiser):
    return lambda noisy, axes="CYX", **settings: denoiser.apply(noisy, axes=axes, passes=1, **settings)


@pytest.fixture(scope="module")
def restored(restore):
    return restore(COUNTS)


@pytest.mark.parametrize(
    ("clean", "noisy", "axes", "settings"),
    [
        pytest.param(CLEAN, COUNTS, "CYX", {}, id="counts"),
        pytest.param(20 * CLEAN + 100, camera(10 * CLEAN), "CYX", {}, id="camera"),
        pytest.param(CLEAN * GAINS, COUNTS * GAINS, "CYX", {}, id="unequal gains"),
        pytest.param(CLEAN, np.abs(CLEAN + complex_noise(CLEAN.shape)), "CYX", {"noise": "rician"}, id="Rician"),
        pytest.param(CLEAN * 1j, CLEAN * 1j + complex_noise(CLEAN.shape), "CYX", {}, id="complex"),
        pytest.param(VOLUME, white(VOLUME, 20), "CZYX", {}, id="volume"),
        pytest.param(VOLUME.swapaxes(0, 1), white(VOLUME.swapaxes(0, 1), 20), "TCYX", {}, id="movie"),
    ],
)
@pytest.mark.filterwarnings("ignore::napari_esure.DenoisingWarning")  # one channel alone leaves doubts
def test_joining_beats_each_channel_alone(clean, noisy, axes, settings):
    together, alone = (
        ne.denoise(noisy, axes=axes, steps=2, passes=1, joint=setting, **settings) for setting in ("auto", "none")
    )
    assert rmse(together, clean) < 0.85 * rmse(alone, clean)


def test_the_neighbouring_planes_help_joined_channels_too(restore):
    noisy = white(VOLUME, 20)
    assert rmse(restore(noisy, "CZYX"), VOLUME) < 0.95 * rmse(restore(noisy, "CZYX", context=0), VOLUME)


def test_each_channel_keeps_its_sum(restored):
    assert restored.sum((1, 2), dtype=float) == pytest.approx(COUNTS.sum((1, 2)), rel=1e-6)


@pytest.mark.parametrize(
    ("spectrum", "places", "width"),
    [
        pytest.param(25 * emission(32, 0.92, 0.04), [(20, 20), (100, 140)], 1.2, id="a dye in two spots"),
        pytest.param(60 * (np.arange(32) == 17), [(100, 140)], 1.0, id="one channel"),
        pytest.param(80 * emission(32, 0.5, 0.03), [(100, 140)], 0.1, id="one pixel"),
    ],
)
def test_a_rare_spectrum_is_kept_and_does_not_leak(restore, spectrum, places, width):
    common = counted(3 * dyes(32, (192, 192)))
    rare = counted(spectrum[:, None, None] * spots((192, 192), places, width), seed=2)
    change = restore(common + rare) - restore(common)
    around = (slice(None), slice(97, 104), slice(137, 144))
    added = rare[around].sum((1, 2))
    kept = change[around].sum((1, 2))
    assert kept[added > 0].sum() == pytest.approx(added.sum(), rel=0.15)
    # The other channels get back their own noise there, and no more than that.
    is_other = spectrum < 0.1
    assert abs(kept[is_other].sum()) < 3 * np.sqrt(common[around][is_other].sum())
    assert rmse(change[:, 40:80, 40:120], 0) < 0.05


def test_lifetimes_are_no_more_biased_than_in_the_input(restore):
    times = np.arange(32) * 0.3
    lifetimes = np.where(blobs((96, 96), 3, width=6) > 0.5, 1.0, 3.0)
    decays = np.exp(-times[:, None, None] / lifetimes)
    noisy = counted((40 + 60 * blobs((96, 96), 4)) * decays / decays.sum(0))

    def fit(planes):
        """Return the lifetime of the greatest likelihood in each pixel, which follows from the mean arrival time."""
        candidates = np.linspace(0.1, 20, 2000)
        weights = np.exp(-times / candidates[:, None])
        return np.interp(np.tensordot(times, planes, 1) / planes.sum(0), weights @ times / weights.sum(1), candidates)

    before, after = fit(noisy), fit(restore(noisy))
    for lifetime in (1.0, 3.0):
        region = lifetimes == lifetime
        assert abs(after[region].mean() - lifetime) < abs(before[region].mean() - lifetime) + 0.01 * lifetime
    assert rmse(after, lifetimes) < 0.5 * rmse(before, lifetimes)


def test_fractional_anisotropy_is_no_more_biased_than_in_the_input(restore):
    gradients = white(np.zeros((30, 3)), 1)
    gradients /= np.linalg.norm(gradients, axis=1, keepdims=True)
    fibres = np.stack([blobs((96, 96), seed, width=6) - 0.5 for seed in range(3)])
    cosines = np.tensordot(gradients, fibres / np.linalg.norm(fibres, axis=0), 1)
    is_fibre = blobs((96, 96), 5, width=6) > 0.5
    clean = 100 * np.exp(-0.8 - np.where(is_fibre, 1.3, 0.2) * (cosines**2 - 1 / 3))
    noisy = white(clean, 6)

    def fit(planes):
        design = (gradients[:, :, None] * gradients[:, None]).reshape(30, 9)
        tensors = np.tensordot(np.linalg.pinv(design), -np.log(planes.clip(1) / 100), 1)
        values = np.linalg.eigvalsh(np.moveaxis(tensors, 0, -1).reshape(96, 96, 3, 3))
        return np.sqrt(1.5 * 3 * values.var(-1) / (values**2).sum(-1))

    truth, before, after = fit(clean), fit(noisy), fit(restore(noisy))
    for region in (is_fibre, ~is_fibre):
        assert abs((after - truth)[region].mean()) < abs((before - truth)[region].mean()) + 0.01
    assert rmse(after, truth) < 0.7 * rmse(before, truth)


def test_the_order_of_the_axes_does_not_matter(restore, restored):
    assert restore(COUNTS.transpose(1, 2, 0), "YXC") == pytest.approx(restored.transpose(1, 2, 0), abs=1e-4)


def test_missing_pixels_stay_missing_and_do_not_spread(restore, restored):
    holed = COUNTS.astype(np.float32)
    holed[:, :10, :10] = np.nan
    holed[3, 50, 50] = np.nan
    result = restore(holed)
    assert np.array_equal(np.isnan(result), np.isnan(holed))
    assert np.sqrt(np.nanmean((result - CLEAN) ** 2)) < 1.1 * rmse(restored, CLEAN)


@pytest.mark.parametrize("channel", [0, 3, 7])
def test_a_hot_pixel_of_one_channel_is_removed_as_if_that_were_alone(restore, channel):
    clean = 20 * dyes(8, (64, 64))
    noisy = camera(np.stack([clean] * 6))
    noisy[:, channel, 20, 30] += 800
    assert restore(noisy, "TCYX")[:, channel, 20, 30] == pytest.approx(2 * clean[channel, 20, 30] + 100, abs=20)


def test_an_empty_channel_stays_empty(restore):
    noisy = COUNTS.copy()
    noisy[4] = 0
    result = restore(noisy)
    assert not result[4].any()
    assert rmse(result[5:], CLEAN[5:]) < 0.3 * rmse(noisy[5:], CLEAN[5:])


def test_the_strength_blends_with_the_input(restore, restored):
    assert restore(COUNTS, strength=0.25) == pytest.approx(0.25 * restored + 0.75 * COUNTS, abs=1e-4)


def test_tiles_and_a_temporary_file_give_what_any_part_gives_alone(denoiser, restore, restored, monkeypatch):
    monkeypatch.setattr(eigenimages, "TILE_SIDE", 64)
    monkeypatch.setattr(joint, "MAX_SCRATCH_BYTES", 0)
    tiled = restore(COUNTS)
    assert rmse(tiled, restored) < 0.2 * rmse(restored, CLEAN)
    lazy = denoiser.apply_lazily(ne.Stack(COUNTS, "CYX"), passes=1)
    assert lazy.data[5, 50:80, 10:70] == pytest.approx(tiled[5, 50:80, 10:70], abs=0.01)


def test_a_moving_movie_is_registered_in_every_channel(restore):
    shifts = np.random.default_rng(0).uniform(-3, 3, (10, 2))
    clean = np.stack([moving(plane, shifts, 80) for plane in 50 * dyes(8, (100, 100))], axis=1)
    result = restore(white(clean, 10), "TCYX", register=True)[..., 8:-8, 8:-8]
    assert result.std(axis=0).mean() < 0.2 * clean.std(axis=0).mean()


def test_there_is_one_verdict_whose_error_is_right(denoiser):
    found = ne.examine(denoiser, COUNTS, axes="CYX")
    (verdict,) = found.verdicts
    error = rmse(found.restored, CLEAN)
    assert verdict.error.value == pytest.approx(error, rel=0.3)
    assert rmse(found.error_map(), 0) == pytest.approx(error, rel=0.4)
    assert found.residual() == pytest.approx(COUNTS - found.restored, abs=1e-4)
    assert verdict.reliable_above["spots"] > 0
    assert "16 channels" in str(found)


@pytest.mark.parametrize("suffix", [".ome.tif", ".ome.zarr", ".npy"])
def test_a_saved_model_serves_a_file_with_other_dyes_and_more_channels(tmp_path, suffix):
    clean = 2 * dyes(40, (80, 112), seed=9)[::-1]
    for name, image in (("first.tif", COUNTS), ("other.tif", counted(clean))):
        tifffile.imwrite(tmp_path / name, image, imagej=True, metadata={"axes": "CYX"})
    model = tmp_path / "model.safetensors"
    assert run("train", tmp_path / "first.tif", "-o", model, "--steps", 2).exit_code == 0
    target = tmp_path / f"result{suffix}"
    extras = ["--residual", tmp_path / "residual.npy", "--report", tmp_path / "report.html"]
    finished = run("apply", model, tmp_path / "other.tif", "-o", target, *extras)
    assert "denoised together, as 3 principal components" in finished.output
    result = ne.open_stack(target, axes="CYX").data[:]
    assert rmse(result, clean) < 0.15 * rmse(counted(clean), clean)
    assert np.load(tmp_path / "residual.npy") == pytest.approx(counted(clean) - result, abs=1e-4)
    assert "40 channels" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_batch_has_one_row_for_each_file(tmp_path, model_path):
    (tmp_path / "in").mkdir()
    for seed in range(2):
        tifffile.imwrite(tmp_path / f"in/{seed}.tif", counted(CLEAN, seed), imagej=True, metadata={"axes": "CYX"})
    run("apply", model_path, tmp_path / "in", "-o", tmp_path / "out", "--passes", 1)
    _, *rows = (tmp_path / "out/summary.csv").read_text(encoding="utf-8").splitlines()
    assert ["16 channels" in row for row in rows] == [True, True]
