import contextlib

import numpy as np
import pytest
import torch
from scenes import blobs, white

import napari_esure as ne
from napari_esure.events import run_task
from napari_esure.networks.devices import choose_device
from napari_esure.training.fit import Fit, TrainingSource

CLEAN = 100 * blobs((48, 48))
NOISY = white(CLEAN, 10)


@contextlib.contextmanager
def default_type(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "no gradients": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("meta"),
    "double": lambda: default_type(torch.float64),
    "half": lambda: default_type(torch.float16),
}


def everything(folder):
    ne.train(NOISY, blind=(10, 20), steps=1, device="cpu").save(folder / "model")
    denoiser = ne.Denoiser.load(folder / "model", device="cpu")
    ne.write_stack(folder / "a.npy", lazy := denoiser.apply_lazily(NOISY, passes=1))
    return [
        np.load(folder / "a.npy"),
        np.asarray(lazy.data),
        denoiser.estimate_error(NOISY, passes=1).value,
        ne.denoise(np.stack([NOISY, white(CLEAN, 10, 2)]), axes="TYX", steps=1, passes=1, device="cpu"),
        ne.reconstruct(NOISY, psf=np.ones((3, 3)), steps=1, device="cpu"),
    ]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("usual"))


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
@pytest.mark.parametrize("mode", MODES)
def test_the_caller_s_torch_neither_matters_nor_changes(tmp_path, usual, mode):
    state = torch.get_rng_state()
    with MODES[mode]():
        before = torch.is_grad_enabled(), torch.get_default_dtype()
        results = everything(tmp_path)
        assert (torch.is_grad_enabled(), torch.get_default_dtype()) == before
    assert torch.get_rng_state().equal(state)
    for result, expected in zip(results, usual, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("built", "cards", "chosen"),
    [
        (["sm_75", "sm_80", "sm_120"], [(6, 1)], "cpu"),
        (["sm_75", "sm_80", "sm_120"], [(6, 1), (8, 6)], "cuda:1"),
        (["sm_80", "sm_90a"], [(12, 0)], "cpu"),
        (["sm_80", "compute_90"], [(12, 0)], "cuda:0"),
        (["gfx90a"], [(9, 0)], "cuda:0"),
    ],
)
def test_auto_takes_only_a_card_that_torch_has_kernels_for(monkeypatch, built, cards, chosen):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    assert str(choose_device()) == chosen


@pytest.mark.parametrize(
    ("settings", "is_started", "chosen"),
    [
        ({}, False, "cpu"),
        ({}, True, "cuda:0"),
        ({"steps": 1000}, False, "cuda:0"),
        ({"device": "cuda"}, False, "cuda:0"),
    ],
)
def test_auto_starts_no_card_for_a_short_job(monkeypatch, noisy, settings, is_started, chosen):
    class Chosen(Exception):
        pass

    def stop(*arguments):
        raise Chosen

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_started)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("napari_esure.networks.devices._has_kernels", lambda card: True)
    monkeypatch.setattr("napari_esure.training.fit.Description", stop)
    fit = Fit([TrainingSource(ne.Stack(noisy, "YX"))], ne.Settings(**settings))
    with pytest.raises(Chosen):
        run_task(fit.run())
    assert str(fit.device) == chosen
