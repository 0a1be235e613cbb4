"""A model file of each released format must go on giving the result that it gave then.

A real file is too large to keep here, so each format's header and shapes are kept, and filled with made-up weights.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import napari_esure as ne


def made_up(shapes):
    """Without a random generator, whose stream could change."""
    return {
        name: (np.sin(np.arange(np.prod(shape)) ** 2 % 1009 + len(name)) / np.prod(shape[1:]) ** 0.5 / 2)
        .reshape(shape)
        .astype(np.float32)
        for name, shape in shapes.items()
    }


def restored(frozen, path):
    save_file(made_up(frozen["shapes"]), path, {"napari_esure": json.dumps(frozen["header"])})
    denoiser = ne.Denoiser.load(path, device="cpu")
    image = 100 + 10 * np.sin(np.arange(40 * 48) ** 2 % 1013).reshape(40, 48)
    return denoiser, denoiser.apply(image, passes=1, sigma=7, correlation=(0, 0), stripes=(0, 0))[17, ::6]


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
@pytest.mark.parametrize("number", [1])
def test_a_released_format_opens_whole(tmp_path, number):
    frozen = json.loads(Path(__file__).with_name(f"model_format_{number}.json").read_text())
    denoiser, row = restored(frozen, tmp_path / "model.safetensors")
    np.testing.assert_allclose(row, frozen["row"], atol=2e-3)
    about, header = denoiser.description, frozen["header"]
    assert (about.settings.sigma, about.steps, len(about.history)) == (11, header["steps"], len(header["history"]))
    assert about.calibrations[0].measured[0].sigma == header["calibrations"][0]["measured"][0]["sigma"]


def test_any_change_to_a_saved_model_is_noticed(tmp_path, model_path):
    whole = model_path.read_bytes()
    for place in (len(whole) // 2, len(whole) - 2, whole.index(b".", whole.index(b"sigma_mad")) + 1):
        (tmp_path / "model").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ne.InputError, match="checksum"):
            ne.Denoiser.load(tmp_path / "model")


SPOILT = {
    "sigma": lambda header: header["calibrations"][0]["noise"][0].update(sigma=float("nan")),
    "lags": lambda header: header["calibrations"][0]["noise"][0].update(autocorrelation=[]),
    "no models": lambda header: header["calibrations"][0].update(measured=[]),
    "no calibrations": lambda header: header.update(calibrations=[]),
    "method": lambda header: header.update(method="other"),
    "optimism": lambda header: header.update(optimism=[]),
    "history": lambda header: header["history"][0].update(loss="<b>"),
}


@pytest.mark.parametrize("fault", SPOILT)
def test_a_header_is_validated_without_a_checksum_too(tmp_path, fault):
    frozen = json.loads(Path(__file__).with_name("model_format_1.json").read_text())
    SPOILT[fault](frozen["header"])
    with pytest.raises(ne.InputError, match="damaged"):
        restored(frozen, tmp_path / "model.safetensors")
