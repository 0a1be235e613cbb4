import numpy as np
import pytest
from scenes import rmse, white

import napari_esure as ne
from napari_esure.events import CurvePoint, finish
from napari_esure.training import trainer
from napari_esure.training.fit import Fit, Source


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


def test_low_precision_still_learns(clean, noisy, monkeypatch):
    monkeypatch.setattr(trainer, "has_bfloat16", lambda device: True)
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


def test_a_runaway_is_recovered_or_named(clean, noisy, monkeypatch):
    step = trainer.Trainer._step

    def poisoned_at(*steps):
        def poisoned(self, model, *arguments):
            step(self, model, *arguments)
            if not steps or self.steps in steps:
                model.ends.noise.weight.data.fill_(np.nan)

        return poisoned

    monkeypatch.setattr(trainer.Trainer, "_step", poisoned_at(2))
    with pytest.warns(ne.DenoisingWarning, match="ran away"):
        assert rmse(ne.denoise(noisy, steps=6), clean) < 3.5
    monkeypatch.setattr(trainer.Trainer, "_step", poisoned_at())
    with pytest.raises(ne.InputError, match="noise model"), pytest.warns(ne.DenoisingWarning):
        ne.denoise(noisy, steps=6)


def test_the_reference_is_reported_and_never_steers(clean, noisy, denoiser):
    fit = Fit([Source(ne.Stack(noisy, "YX"), reference=ne.Stack(clean, "YX"))], ne.Settings(steps=3, device="cpu"))
    trained, events = heard(fit.run())
    assert all(1 < event.true_rmse < 4 for event in events if isinstance(event, CurvePoint))
    assert np.array_equal(trained.apply(noisy, passes=1), denoiser.apply(noisy, passes=1))
