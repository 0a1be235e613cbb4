import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scenes import FROM_SCRATCH, blobs, coloured, rmse, white

import napari_esure as ne
from napari_esure.events import CurvePoint, run_task
from napari_esure.losses.additive import ESureLoss
from napari_esure.losses.thinning import ThinningLoss
from napari_esure.networks import unet
from napari_esure.networks.model import load_starting_model
from napari_esure.optimisation.loop import TrainingLoop
from napari_esure.training import schedule, trainer
from napari_esure.training.fit import Fit, TrainingSource
from napari_esure.training.schedule import choose_schedule
from napari_esure.training.validation import Validation


def heard(work):
    events = []
    return run_task(work, events.append), events


@pytest.mark.parametrize(
    "options", [{}, {"method": "sure"}, {"method": "sure", "divergence": "exact"}, {"divergence": "finite-difference"}]
)
def test_every_risk_learns_from_scratch(clean, noisy, options):
    before, after = (
        rmse(ne.train(noisy, from_scratch=True, steps=steps, batch=1, **options).apply(noisy, passes=1), clean)
        for steps in (1, 50)
    )
    assert after < 0.7 * min(before, 10)


def test_default_training_beats_the_starting_weights():
    """On hard edges at a scale of their own, which the starting weights know only in general."""
    clean = 60.0 * (blobs(width=3) > 0.5)
    image = white(clean, 10)
    trained = ne.train(image, device="cpu")
    untrained = replace(trained, model=load_starting_model("unet", 1))
    after, before = (rmse(each.apply(image, passes=1), clean) for each in (trained, untrained))
    assert after < 0.9 * before


def test_dncnn_learns(noisy):
    trained = ne.train(noisy[:64], network="dncnn", steps=80, batch=1)
    assert trained.model.network == "dncnn"
    assert trained.description.history[-1].loss < 0.8 * trained.description.history[0].loss


@pytest.mark.parametrize(("method", "share"), [("esure", 0.5), ("n2n", 0)])
def test_a_second_exposure_is_the_target_or_half_of_it(clean, noisy, drawn, method, share):
    restored = ne.denoise(noisy, pair=white(clean, 10, 2), method=method, passes=1, **FROM_SCRATCH)
    assert rmse(restored, clean) < 4.7
    assert rmse(drawn[0].target.cpu(), drawn[0].y.cpu().numpy()) == pytest.approx((1 - share) * 2**0.5, rel=0.15)
    assert drawn[0].covariance_ratio.item() == pytest.approx(share, abs=0.1)


def test_low_precision_still_learns(noisy, monkeypatch):
    forward, lowered = unet.UNetLevel.forward, []

    def watched(self, features):
        lowered.append(torch.is_autocast_enabled("cpu"))
        return forward(self, features)

    monkeypatch.setattr(trainer, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(unet.UNetLevel, "forward", watched)
    history = ne.train(noisy, from_scratch=True, steps=6, batch=1, device="cpu").description.history
    assert any(lowered)
    assert history[-1].loss < 0.9 * history[0].loss


def test_repeats_serve_training_only(clean, drawn):
    exposures = white(np.stack([clean] * 3), 10)
    trained = ne.train(exposures, axes="TYX", repeats="T", steps=2)
    # The target is the mean of all three, and the input is one of them.
    assert rmse(drawn[0].target.cpu(), drawn[0].y.cpu().numpy()) == pytest.approx((2 / 3) ** 0.5, rel=0.1)
    assert drawn[0].neighbours is None
    np.testing.assert_allclose(
        trained.apply(exposures, axes="TYX", passes=1)[0], trained.apply(exposures[0], passes=1), atol=1e-3
    )


def test_blind_training_serves_noisier_images(clean):
    trained = ne.train(white(clean, 0.5), blind=(15, 30), **FROM_SCRATCH)
    assert rmse(trained.apply(white(clean, 25, 3), passes=1), clean) < 10


def test_training_learns_to_use_neighbours():
    still = np.stack([100 * blobs((96, 96), width=1)] * 5)  # too fine for one plane to tell from the noise
    restored = ne.denoise(white(still, 15), axes="TYX", sigma=15, passes=1, **FROM_SCRATCH)
    assert rmse(restored, still) < 9


def test_noise2noise_says_what_it_needs(noisy):
    with pytest.raises(ne.InputError, match=r"`pair`.*`blind`"):
        ne.train(noisy, method="n2n")


def test_a_seed_repeats_exactly(noisy):
    first, again, other = (
        ne.train(noisy, steps=3, seed=seed, device="cpu").apply(noisy, passes=1) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_default_run_does_not_look_at_the_clock(monkeypatch):
    """On a machine so busy that every step takes a day."""
    monkeypatch.setattr(schedule, "MAX_CONTEXT_STEPS", 5)
    movie = white(np.stack([100 * blobs((64, 64))] * 4), 10)
    options = {"axes": "TYX", "batch": 1, "passes": 1, "device": "cpu"}
    quiet = ne.denoise(movie, **options)
    days = itertools.count(0, 86400)
    monkeypatch.setattr("napari_esure.optimisation.loop.time", SimpleNamespace(perf_counter=lambda: next(days)))
    np.testing.assert_array_equal(ne.denoise(movie, **options), quiet)
    np.testing.assert_array_equal(ne.denoise(movie, steps=5, **options), quiet)  # as "Copy command" gives it
    assert ne.train(movie, axes="TYX", time=2.5 * 86400).description.steps == 3


def test_a_runaway_is_recovered_or_named(noisy, monkeypatch):
    step = TrainingLoop.take_step

    def poisoned_at(*steps):
        def poisoned(loop):
            step(loop)
            if not steps or loop.taken - 1 in steps:
                loop.step.model.ends.noise.weight.data.fill_(np.nan)
                loop.step.ema_model.ends.noise.weight.fill_(np.nan)

        return poisoned

    monkeypatch.setattr(TrainingLoop, "take_step", poisoned_at(2))
    with pytest.warns(ne.DenoisingWarning, match="ran away"):
        recovered = ne.train(noisy, **FROM_SCRATCH)
    assert [point.step for point in recovered.description.history] == [0, 20, 30]  # the check after 15 steps failed
    assert recovered.description.history[-1].loss < 0.7 * recovered.description.history[0].loss
    monkeypatch.setattr(TrainingLoop, "take_step", poisoned_at())
    with pytest.raises(ne.InputError, match="noise model"), pytest.warns(ne.DenoisingWarning):
        ne.denoise(noisy, steps=6)


def test_the_reference_is_reported_and_never_steers(clean, noisy, denoiser):
    fit = Fit(
        [TrainingSource(ne.Stack(noisy, "YX"), reference=ne.Stack(clean, "YX"))], ne.Settings(steps=3, device="cpu")
    )
    trained, events = heard(fit.run())
    assert all(1 < event.true_rmse < 4 for event in events if isinstance(event, CurvePoint))
    assert np.array_equal(trained.apply(noisy, passes=1), denoiser.apply(noisy, passes=1))


def begun(image, **options):
    fit = Fit([TrainingSource(ne.Stack(image, "YX"))], ne.Settings(steps=1, batch=1, device="cpu", **options))
    run_task(fit.run())
    return fit


def test_counts_are_thinned_and_photons_that_a_camera_resolves_are_blurred():
    counts = np.random.default_rng(0).poisson(0.2 + 3 * blobs((192, 192), width=12).clip(0) ** 2)
    assert isinstance(begun(counts)._trainer.loss_function, ThinningLoss)
    loop = begun(white(counts, 0.1))._trainer
    assert isinstance(loop.loss_function, ESureLoss)
    batch = loop.patches.cut_held_out()
    given = loop.loss_function.make_input(batch, torch.Generator().manual_seed(0))
    assert float((given.added_std / batch.noise.gain).min()) > 0.45  # photons


def test_correlated_noise_is_trained_on_more_warily_unless_it_was_given(clean):
    image = clean + 10 * coloured(clean.shape, 0.8)
    plain, correlated, given = begun(white(clean, 10)), begun(image), begun(image, noise="gaussian", sigma=10)
    assert plain._trainer.loss_function.variance_inflation == given._trainer.loss_function.variance_inflation == 0
    assert correlated._trainer.loss_function.variance_inflation > 0.1
    rates = [
        choose_schedule(ne.Settings(), fit.analyses[0][0], image.size, False, True).learning_rate
        for fit in (plain, correlated)
    ]
    assert rates[1] < rates[0] / 20


def test_weights_that_adjacent_frames_contradict_are_not_kept(monkeypatch):
    """The risk is made to applaud a step that spoils the network, as it does under a wrong noise model."""
    step = TrainingLoop.take_step

    def spoiling(loop):
        step(loop)
        if loop.taken == 4:
            loop.step.model.ends.noise.weight.data.mul_(0.3)

    monkeypatch.setattr(TrainingLoop, "take_step", spoiling)
    monkeypatch.setattr(Validation, "is_worse_than", lambda *_: False)
    monkeypatch.setattr(Validation, "has_diverged_from", lambda *_: False)
    still = np.stack([100 * blobs((64, 64), width=8)] * 12)
    movie = white(still, 10)
    guarded = ne.train(movie, axes="TYX", steps=6, batch=1)
    monkeypatch.setattr(Validation, "contradicts", lambda *_: False)
    spoilt = ne.train(movie, axes="TYX", steps=6, batch=1)
    errors = [rmse(each.apply_lazily(movie, axes="TYX", passes=1).data[6], still[6]) for each in (guarded, spoilt)]
    assert errors[0] < 0.7 * errors[1]
