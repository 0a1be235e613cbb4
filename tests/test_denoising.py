import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import blobs, camera, rmse, white
from skimage import data

import napari_esure as ne
from napari_esure import training
from napari_esure.batch import Applying, write_result
from napari_esure.events import Checkpoint, Notice, finish
from napari_esure.fitting import Fit, Source
from napari_esure.io.guard import Guard
from napari_esure.noise.neighbourhood import Neighbourhood
from napari_esure.patches import Patches, collect
from napari_esure.prediction import Predictor
from napari_esure.residuals import check_residual
from napari_esure.restoration import passes_for
from napari_esure.survey import survey_stack
from napari_esure.windows import Window


def heard(work):
    events = []
    return finish(work, events.append), events


@pytest.mark.parametrize(
    "options", [{}, {"method": "sure"}, {"method": "sure", "divergence": "exact"}, {"divergence": "finite-difference"}]
)
def test_every_risk_learns_from_scratch(clean, noisy, options):
    before, after = (
        rmse(ne.train(noisy, from_scratch=True, steps=steps, batch=1, **options).apply(noisy, passes=1), clean)
        for steps in (1, 50)
    )
    assert after < 0.7 * min(before, 10)


def test_dncnn_learns(clean, noisy):
    trained = ne.train(noisy[:64], network="dncnn", steps=30, batch=1)
    assert trained.description.history[-1].loss < trained.description.history[0].loss


@pytest.mark.parametrize("method", ["esure", "n2n"])
def test_a_second_exposure_is_used(clean, noisy, method):
    assert rmse(ne.denoise(noisy, pair=white(clean, 10, 2), method=method, steps=4), clean) < 3.5


def test_merging_beats_one_exposure(clean, noisy, denoiser):
    single, second = rmse(denoiser.apply(noisy), clean), white(clean, 10, 2)
    assert rmse(ne.denoise(noisy, pair=2 * second + 5, merge=True, steps=2), clean) < 0.9 * single
    merged = ne.denoise(np.stack([noisy, second]), axes="TYX", repeats="t", merge=True, steps=2)
    assert merged.shape == clean.shape
    assert rmse(merged, clean) < 0.9 * single


@pytest.mark.parametrize("fill", [0, np.nan])
def test_merging_leaves_out_what_is_blank_in_one_exposure(clean, noisy, fill):
    second = white(clean + 500, 10, 2)
    second[:12] = fill
    for image, options in (
        (noisy + 500, {"pair": second}),
        (np.stack([second, noisy + 500]), {"axes": "TYX", "repeats": "T"}),
    ):
        assert rmse(ne.denoise(image, merge=True, steps=1, passes=1, **options)[:12], clean[:12] + 500) < 8


def test_low_precision_still_learns(clean, noisy, monkeypatch):
    monkeypatch.setattr(training, "has_bfloat16", lambda device: True)
    history = ne.train(noisy, from_scratch=True, steps=6, batch=1).description.history
    assert history[-1].loss < history[0].loss


def test_repeats_serve_training_only(clean):
    exposures = white(np.stack([clean] * 3), 10)
    trained = ne.train(exposures, axes="TYX", repeats="T", steps=2)
    np.testing.assert_allclose(
        trained.apply(exposures, axes="TYX", passes=1)[0], trained.apply(exposures[0], passes=1), atol=1e-3
    )


def test_blind_training_serves_noisier_images(clean):
    trained = ne.train(white(clean, 2), blind=(5, 30), steps=4)
    assert rmse(trained.apply(white(clean, 25, 3)), clean) < 8


def test_noise2noise_says_what_it_needs(noisy):
    with pytest.raises(ne.InputError, match=r"--pair.*--blind"):
        ne.train(noisy, method="n2n")


def test_a_seed_repeats_exactly(noisy):
    first, again, other = (
        ne.train(noisy, steps=3, seed=seed, device="cpu").apply(noisy, passes=1) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_gain_and_offset_do_not_matter():
    photons = 20 * blobs()
    image = camera(photons)
    plain, scaled = ne.denoise(image, steps=4), ne.denoise(1e-3 * image + 30, steps=4)
    assert rmse((scaled.astype(float) - 30) * 1e3, plain) < 0.03 * rmse(plain, 2 * photons + 100)


def test_a_high_ramp_does_not_band(denoiser):
    ramp = np.tile(np.linspace(30000, 30100, 256), (64, 1))
    assert rmse(denoiser.apply(white(ramp, 3).round().astype(np.uint16), passes=1), ramp) < 0.8


@pytest.mark.parametrize("shape", [(5, 7), (15, 6), (1, 40), (33, 71)])
def test_small_and_odd_sizes_work(shape):
    image = white(np.full(shape, 50.0), 5)
    restored = ne.denoise(image, steps=2)
    assert (restored.shape, restored.dtype) == (shape, np.float32)
    assert rmse(restored, 50) < 0.95 * rmse(image, 50)


@settings(max_examples=4)
@given(st.integers(230, 330), st.integers(20, 300), st.sampled_from([128, 210, 256]), st.sampled_from([1, 2]))
def test_tiles_leave_no_seams(denoiser, height, width, tile, depth):
    image = camera(np.stack([30 * blobs((height, width))] * depth))
    image[:, 100:120, 10:15] = np.nan
    (survey,) = finish(denoiser.prepare(ne.Stack(image, "ZYX"))).surveys
    box = (slice(0, height), slice(0, width))
    tiled, whole = (Predictor(denoiser.model, survey, tile=side).restore((0,), box) for side in (tile, 1024))
    np.testing.assert_allclose(tiled, whole, atol=1e-3)


def test_passes_are_the_mean_over_distinct_flips(denoiser, noisy):
    image = noisy[:64, :48]
    turned = denoiser.apply(np.rot90(image), passes=8, sigma=10, noise="gaussian")
    assert rmse(np.rot90(turned, -1), denoiser.apply(image, passes=8, sigma=10, noise="gaussian")) < 1e-3
    assert [passes_for(ne.Stack(np.broadcast_to(0, (n, 512, 512)), "TYX")) for n in (1, 16, 9000)] == [8, 4, 2]


def test_running_out_of_memory_retries_with_smaller_tiles(denoiser, monkeypatch):
    image = white(100 * blobs((600, 40)), 10)
    expected, run = denoiser.apply(image, passes=1), Predictor.run

    def cramped(self, y, neighbours):
        if y.shape[-2] > 520:
            raise torch.OutOfMemoryError
        return run(self, y, neighbours)

    monkeypatch.setattr(Predictor, "run", cramped)
    np.testing.assert_allclose(denoiser.apply(image, passes=1), expected, atol=1e-3)
    np.testing.assert_allclose(denoiser.apply_lazily(image, passes=1).data[:], expected, atol=1e-3)


@pytest.mark.parametrize("threads", [1, 4])
def test_overlapped_writing_gives_the_plain_result(denoiser, threads):
    image = camera(np.stack([30 * blobs((300, 40))] * 9))
    image[3, 100:120, 10:15] = np.nan
    (survey,) = finish(denoiser.prepare(ne.Stack(image, "ZYX"))).surveys
    predictor, written = Predictor(denoiser.model, survey, tile=256), np.zeros(image.shape)
    predictor.threads = threads
    assert survey.neighbourhood is not None
    assert len(list(predictor.write(written))) == 9 * 3
    plain = [Predictor(denoiser.model, survey).stored((z,), (slice(0, 300), slice(0, 40))) for z in range(9)]
    np.testing.assert_allclose(written, plain, atol=1e-3)


@pytest.mark.parametrize("stride", [1, 3])
def test_each_plane_is_read_once_for_all_its_neighbours(denoiser, monkeypatch, stride):
    image, read, reads = camera(np.stack([30 * blobs((32, 32))] * 30)), Window.read, []
    (survey,) = finish(survey_stack(ne.Stack(image, "ZYX"), ne.Settings(gain=2)))
    survey = replace(survey, neighbourhood=Neighbourhood(0, stride))
    monkeypatch.setattr(Window, "read", lambda *arguments: reads.append(arguments) or read(*arguments))
    list(Predictor(denoiser.model, survey).write(np.zeros(image.shape)))
    assert len(reads) == 30


@pytest.mark.parametrize("failing", ["prediction.Window.read", "io.writing.Converting.__setitem__", None])
def test_a_failure_or_a_stop_leaves_no_file_and_no_thread(denoiser, noisy, tmp_path, monkeypatch, failing):
    def fail(*arguments):
        raise ne.InputError("The disk is gone")

    restoration = finish(denoiser.prepare(ne.Stack(np.stack([noisy] * 4), "QYX"), passes=1))
    output = Guard().claim(tmp_path / "out.tif")
    work, threads = write_result(denoiser, restoration, output, Applying()), set(threading.enumerate())
    if failing:
        monkeypatch.setattr(f"napari_esure.{failing}", fail)
        with pytest.raises(ne.InputError, match="is gone"):
            finish(work)
    else:
        assert [next(work).fraction for _ in range(2)] == [0, 0.25]
        work.close()
    assert set(threading.enumerate()) <= threads
    assert not list(tmp_path.iterdir())


def test_the_error_is_the_same_when_the_result_is_at_hand(denoiser, noisy):
    image = noisy[:125].copy()
    image[40:50, 60:70] = np.nan
    restoration = finish(denoiser.prepare(ne.Stack(image, "YX")))
    result = finish(restoration.to_array())
    computed, read, spoilt = (
        finish(restoration.assess(given)) for given in (None, ne.Stack(result, "YX"), ne.Stack(result + 3, "YX"))
    )
    assert read.value == pytest.approx(computed.value, rel=1e-3)
    assert spoilt.value > 1.1 * computed.value


def test_patches_are_drawn_more_often_where_there_is_detail():
    clean = np.concatenate([np.zeros((128, 512)), 100 + 100 * blobs((128, 512), width=2)], 1)
    surveys = finish(survey_stack(ne.Stack(white(clean, 10), "YX"), ne.Settings()))
    patches = Patches(finish(collect(surveys, [None], "esure")), surveys, "esure", torch.device("cpu"))
    detailed = patches.draw(400, torch.Generator().manual_seed(0)).y.mean((1, 2, 3)) > 0
    assert 0.7 < detailed.float().mean() < 0.95


def test_a_dim_channel_is_drawn_as_often_as_a_bright_one():
    image = np.stack([white(300 * blobs(), 1), white(10 * blobs(), 10)])
    surveys = finish(survey_stack(ne.Stack(image, "CYX"), ne.Settings()), lambda event: None)
    patches = Patches(finish(collect(surveys, [None] * 2, "esure")), surveys, "esure", torch.device("cpu"))
    assert 0.4 < (patches.draw(400, torch.Generator().manual_seed(0)).unit > 5).float().mean() < 0.6


def test_nan_stays_and_empty_regions_stay_empty(clean, noisy):
    image = noisy + 30000
    image[:20], image[60:64, 60:64] = 0, np.nan
    restored = ne.denoise(image, steps=2)
    assert np.array_equal(np.isnan(restored), np.isnan(image))
    assert not restored[:20].any()
    assert rmse(restored[20:26], clean[20:26] + 30000) < 5


@pytest.mark.parametrize("dim", [0.05, 1])
def test_brightness_is_kept_in_dim_and_bright_regions(dim):
    photons = np.where(np.arange(256) < 128, dim, 60 * dim) * np.ones((192, 1))
    image = np.random.default_rng(0).poisson(photons)
    restored = ne.denoise(image, steps=20)
    for part in (np.s_[:, :112], np.s_[:, 144:]):
        assert restored[part].mean() == pytest.approx(image[part].mean(), abs=0.05 * image[part].std())


@pytest.mark.parametrize("image", [data.camera()[:256, 128:384], data.checkerboard(), data.shepp_logan_phantom()])
def test_a_clean_image_comes_back_as_it_was(image):
    fit = Fit([Source(ne.Stack(image, "YX"))], ne.Settings(steps=3))
    _, events = heard(fit.run())
    assert any("little noise" in event.text for event in events if isinstance(event, Notice))
    assert rmse(finish(fit.restoration(passes=1).to_array()), image) < 0.005 * np.ptp(image)


@pytest.mark.parametrize("value", [7.0, np.nan])
def test_a_constant_image_is_refused(value):
    with pytest.raises(ne.InputError, match="constant"):
        ne.denoise(np.full((64, 64), value))


def test_a_strong_signal_unlike_any_seen_is_not_made_worse(denoiser):
    echoes = 3000 * blobs((96, 96)) * np.sin(1.6 * np.arange(96)[:, None] + 9 * blobs((96, 96), seed=3))
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        assert rmse(denoiser.apply(white(echoes, 1), sigma=1, passes=1), echoes) < 1.1


def test_a_model_adapts_to_other_noise(clean, denoiser):
    restoration, events = heard(denoiser.prepare(ne.Stack(white(50 * clean, 100), "YX"), passes=1))
    assert any("adapts" in event.text for event in events if isinstance(event, Notice))
    assert rmse(finish(restoration.to_array()), 50 * clean) < 60


def test_a_runaway_is_recovered_or_named(clean, noisy, monkeypatch):
    step = training.Trainer._step

    def poisoned_at(*steps):
        def poisoned(self, model, *arguments):
            step(self, model, *arguments)
            if not steps or self.steps in steps:
                model.ends.noise.weight.data.fill_(np.nan)

        return poisoned

    monkeypatch.setattr(training.Trainer, "_step", poisoned_at(2))
    with pytest.warns(ne.DenoisingWarning, match="ran away"):
        assert rmse(ne.denoise(noisy, steps=6), clean) < 3.5
    monkeypatch.setattr(training.Trainer, "_step", poisoned_at())
    with pytest.raises(ne.InputError, match="noise model"), pytest.warns(ne.DenoisingWarning):
        ne.denoise(noisy, steps=6)


def test_the_estimated_error_is_near_the_truth():
    clean = data.camera().astype(float)
    fit = Fit([Source(ne.Stack(white(clean, 25), "YX"))], ne.Settings(sigma=25, steps=5))
    finish(fit.run())
    restoration = fit.restoration(passes=1)
    quality, truth = finish(restoration.assess()), rmse(finish(restoration.to_array()), clean)
    assert abs(20 * np.log10(quality.value / truth)) < 0.5
    assert quality.low < truth < quality.high


def test_the_reference_is_reported_and_never_steers(clean, noisy, denoiser):
    fit = Fit([Source(ne.Stack(noisy, "YX"), reference=ne.Stack(clean, "YX"))], ne.Settings(steps=3, device="cpu"))
    trained, events = heard(fit.run())
    assert all(1 < event.true_rmse < 4 for event in events if isinstance(event, Checkpoint))
    assert np.array_equal(trained.apply(noisy, passes=1), denoiser.apply(noisy, passes=1))


def test_the_residual_check_notices_lost_specimen(clean, noisy, denoiser):
    restoration = finish(denoiser.prepare(ne.Stack(noisy, "YX"), passes=1))
    assert check_residual(restoration.surveys[0], restoration.result()).passed
    assert not check_residual(restoration.surveys[0], ne.Stack(0.5 * clean + 25, "YX")).passed


def test_a_saved_model_is_the_same_model(noisy, denoiser, model_path):
    loaded = ne.Denoiser.load(model_path, device="cpu")
    assert loaded.description == denoiser.description
    assert np.array_equal(loaded.apply(noisy, passes=1), denoiser.apply(noisy, passes=1))


def test_other_files_are_not_loaded_as_models(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickle")
    safetensors.torch.save_file({}, tmp_path / "newer", {"napari_esure": json.dumps({"format": 99, "version": "9"})})
    for name, message in (("pickle", "not a napari-esure model"), ("newer", "upgrade"), ("absent", "does not exist")):
        with pytest.raises(ne.InputError, match=message):
            ne.Denoiser.load(tmp_path / name)
