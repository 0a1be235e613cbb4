import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import torch
from scenes import blobs, rmse, white

import napari_esure as ne
from napari_esure.events import Notice, run_task
from napari_esure.io.writing import load_into_memory


def heard(work):
    events = []
    return run_task(work, events.append), events


def test_a_high_ramp_does_not_band(denoiser):
    ramp = np.tile(np.linspace(30000, 30100, 256), (64, 1))
    assert rmse(denoiser.apply(white(ramp, 3).round().astype(np.uint16), passes=1), ramp) < 0.8


def test_a_strong_signal_unlike_any_seen_is_not_made_worse(denoiser):
    echoes = 3000 * blobs((96, 96)) * np.sin(1.6 * np.arange(96)[:, None] + 9 * blobs((96, 96), seed=3))
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        assert rmse(denoiser.apply(white(echoes, 1), sigma=1, passes=1), echoes) < 1.1


def test_a_model_adapts_to_other_noise(clean, denoiser):
    restoration, events = heard(denoiser.prepare(ne.Stack(white(50 * clean, 100), "YX"), passes=1))
    assert any("adapts" in event.text for event in events if isinstance(event, Notice))
    assert rmse(run_task(load_into_memory(restoration.result())).data, 50 * clean) < 60


def test_apply_warns_as_the_script_does(tmp_path, denoiser, noisy):
    scipy.io.savemat(tmp_path / "a.mat", {"first": noisy, "second": noisy})
    with pytest.warns(ne.DenoisingWarning, match="holds 2 images"):
        denoiser.apply(tmp_path / "a.mat", passes=1)
    spoilt = replace(denoiser, model=copy.deepcopy(denoiser.model))
    spoilt.model.ends.noise.weight.neg_()
    with pytest.warns(ne.DenoisingWarning, match="further from the truth"):
        spoilt.apply(noisy, passes=1)
    with pytest.warns(ne.DenoisingWarning, match="further from the truth"):
        spoilt.estimate_error(noisy, passes=1)


def test_a_recording_serves_apply_though_the_noise_varies_between_planes(denoiser, clean):
    image, recording = white(np.stack([clean] * 2), [[[7]], [[14]]]), white(0 * clean, 10)
    assert len(ne.estimate_noise(image, axes="QYX").channels) == 2
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        result = denoiser.apply_lazily(image, axes="QYX", noise_from=recording)
    assert json.loads(result.extras["record"])["noise"][:2] == [f"Gaussian noise (σ = {recording.std():.3g})"] * 2


@pytest.mark.parametrize("kind", ["complex", "sparse counts"])
def test_only_the_training_data_are_charged_with_its_optimism(clean, kind):
    seen, other = (white(clean, 10, seed) + 1j * white(clean, 10, seed + 1) for seed in (1, 3))
    if kind != "complex":
        seen, other = np.random.default_rng(0).poisson(0.1, (2, 128, 128))
    trained = ne.train(seen, steps=1)
    trained = replace(trained, description=replace(trained.description, optimism=(0.1, 0.2)))
    optimisms = [run_task(trained.prepare(ne.Stack(image, "YX"))).optimism for image in (seen, other)]
    assert optimisms == [(0.1, 0.2), (0, 0)]


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image.astype(np.longdouble),
        lambda image: image.astype(">f4"),
        lambda image: torch.tensor(image, dtype=torch.bfloat16),
        lambda image: torch.tensor(image, requires_grad=True),
    ],
)
def test_the_same_values_in_another_type_give_the_same_result(denoiser, convert):
    image = white(np.full((48, 48), 100.0), 10).round()
    np.testing.assert_allclose(denoiser.apply(convert(image), passes=1), denoiser.apply(image, passes=1), rtol=1e-5)


@pytest.mark.parametrize(
    "told", [{"ignore": "outliers"}, {"keep_outliers": True}, {"by_channel": '[{"ignore": "outliers"}]'}]
)
def test_a_model_remembers_what_to_leave_alone(noisy, tmp_path, told):
    image = noisy.copy()
    image[40, 40] = 5000
    ne.train(image, steps=1, **told).save(tmp_path / "model")
    denoiser = ne.Denoiser.load(tmp_path / "model")
    assert denoiser.apply(image, passes=1)[40, 40] > 4800
    if "keep_outliers" not in told:
        assert denoiser.apply(image, passes=1, ignore="")[40, 40] < 200


def test_a_model_that_ignored_motion_can_still_remove_it():
    applied = ne.Settings(ignore="motion,ripple").for_other_data(ne.NoiseSettings(register=True))
    assert (applied.seeks("motion"), applied.seeks("ripple")) == (True, False)
