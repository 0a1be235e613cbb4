from pathlib import Path

import numpy as np
import pytest
import torch
from script import run

import napari_esure as ne
from napari_esure.networks.model import load_starting_model


def weights(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


@pytest.fixture(scope="module")
def start(noisy):
    """Far from the shipped weights, and from the random ones of the default seed."""
    return ne.train(noisy, from_scratch=True, steps=1, batch=1, seed=7)


@pytest.fixture
def start_path(start, tmp_path):
    start.save(path := tmp_path / "start.safetensors")
    return path


def assert_went_on(trained, start):
    """The weights have moved, but far less than the way to the shipped ones."""
    before = weights(start.model)
    moved = (weights(trained.model) - before).norm() / (weights(load_starting_model("unet", 1)) - before).norm()
    assert 0 < moved < 0.1


def test_training_goes_on_from_a_denoiser_and_leaves_it_as_it_was(noisy, start):
    before = start.fingerprint
    assert_went_on(ne.train(noisy, start_from=start, steps=3, batch=1), start)
    assert start.fingerprint == before


@pytest.mark.parametrize("kind", [str, Path])
def test_training_goes_on_from_a_file(noisy, start, start_path, kind):
    assert_went_on(ne.train(noisy, start_from=kind(start_path), steps=3, batch=1), start)


def test_denoise_goes_on_from_a_denoiser_as_train_does(noisy, start):
    options = {"start_from": start, "steps": 1, "batch": 1, "device": "cpu"}
    expected = ne.train(noisy, **options).apply(noisy, passes=1)
    np.testing.assert_allclose(ne.denoise(noisy, passes=1, **options), expected, atol=0.01)


def test_the_script_goes_on_from_a_file(noisy, start, start_path, tmp_path):
    np.save(image := tmp_path / "in.npy", noisy)
    options = "--start-from", start_path, "--steps", 3, "--batch", 1
    assert run("train", image, "-o", tmp_path / "next.safetensors", *options).exit_code == 0
    assert run("denoise", image, "-o", tmp_path / "out.npy", *options).exit_code == 0
    trained = ne.Denoiser.load(tmp_path / "next.safetensors")
    assert_went_on(trained, start)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), trained.apply(noisy), atol=0.1)


def test_a_model_of_another_kind_of_image_is_refused(noisy, start):
    with pytest.raises(ne.InputError, match="another kind"):
        ne.train(noisy + 1j * noisy.T, start_from=start, steps=1)
