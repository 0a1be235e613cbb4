import json

import numpy as np
import pytest
import safetensors.torch
import torch

import napari_esure as ne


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
