"""A model file of each released format must go on giving the result that it gave then.

For format 1, the header and the weights' shapes are kept, and filled with made-up weights. The files in model_format_2
were saved by commit 9c8e0ac itself, and values.json has what that commit computed with them. The model for stacks is as
it was trained; the others were given made-up weights first, so that they compress well. None of these files may change.
"""

import copy
import json
import lzma
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import napari_esure as ne
from napari_esure.inference import stages
from napari_esure.networks.model_header import SETTING_KEYS


def made_up(shapes):
    """Without a random generator, whose stream could change."""
    return {
        name: (np.sin(np.arange(np.prod(shape)) ** 2 % 1009 + len(name)) / np.prod(shape[1:]) ** 0.5 / 2)
        .reshape(shape)
        .astype(np.float32)
        for name, shape in shapes.items()
    }


FROZEN = json.loads(Path(__file__).with_name("model_format_1.json").read_text())
SCENE = 100 + 30 * np.sin(np.arange(48) / 6) * np.cos(np.arange(40) / 5)[:, None]
RIPPLE = np.sin(np.arange(5 * 40 * 48) ** 2 % 10007).reshape(5, 40, 48)  # in place of noise
WHITE = {"correlation": (0, 0), "stripes": (0, 0)}
IMAGES = {
    "grey": (100 + 10 * np.sin(np.arange(40 * 48) ** 2 % 1013).reshape(40, 48), "YX", {"sigma": 7, **WHITE}),
    "stack": (SCENE + 10 * RIPPLE, "TYX", {"gain": 0.4, "intercept": 9, "skew": 0.2, "read_noise": 3, **WHITE}),
    "speckle": (SCENE * np.exp(RIPPLE[0] / 2), "YX", {"looks": 8, "speckle_scale": "amplitude", **WHITE}),
    "complex": (
        SCENE * np.exp(0.3j) + 10 * (RIPPLE[0] + 1j * RIPPLE[1]),
        "YX",
        {"sigma": 7, "correlation": (0.3, 0.1)},
    ),
    "rgb": (np.moveaxis(SCENE + 10 * RIPPLE[:3], 0, -1), "YXS", {"sigma": 7, **WHITE}),
}
FORMAT_2 = Path(__file__).with_name("model_format_2")
IMAGES_FOR_FORMAT_2 = IMAGES | {
    "dncnn": IMAGES["grey"],
    "rician": (SCENE / 4 + 10 * RIPPLE[0], "YX", {"noise": "rician", "sigma": 7, **WHITE}),
}


def loaded(frozen, path):
    save_file(made_up(FROZEN["hidden"] | frozen["ends"]), path, {"napari_esure": json.dumps(frozen["header"])})
    return ne.Denoiser.load(path, device="cpu")


def some_values(denoiser, kind):
    image, axes, settings = IMAGES_FOR_FORMAT_2[kind]
    result = denoiser.apply(image, axes=axes, passes=1, **settings)
    return (result[17, ::6] if kind == "grey" else result.ravel()[:: result.size // 11]).copy().view(np.float32)


def unpack_format_2(kind, folder):
    path = folder / f"{kind}.safetensors"
    path.write_bytes(lzma.decompress((FORMAT_2 / f"{kind}.safetensors.xz").read_bytes()))
    return path


def read_header(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["napari_esure"])


@pytest.fixture
def network_alone(monkeypatch):
    """The steps before and after the network are the same whatever the model file, and may change."""
    monkeypatch.setattr(stages, "lower_chance_peaks", lambda y, *_: y)
    for step in ("refit_flux", "refit_onsets", "refit_events"):
        monkeypatch.setattr(stages, step, lambda y, restored, *_: restored)


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
@pytest.mark.parametrize("kind", IMAGES_FOR_FORMAT_2)
def test_format_2_gives_what_it_gave(tmp_path, network_alone, kind):
    denoiser = ne.Denoiser.load(unpack_format_2(kind, tmp_path), device="cpu")
    expected = json.loads((FORMAT_2 / "values.json").read_text())[kind]
    np.testing.assert_allclose(some_values(denoiser, kind), expected, atol=2e-3)


@pytest.mark.parametrize("kind", IMAGES_FOR_FORMAT_2)
def test_format_2_opens_whole(tmp_path, kind):
    """Saving it again gives back every key of its header and every weight, under the same names."""
    released = unpack_format_2(kind, tmp_path)
    ne.Denoiser.load(released, device="cpu").save(tmp_path / "again")
    of_the_release = {"format": None, "version": None, "checksum": None}
    again = read_header(tmp_path / "again")
    assert [again["settings"].pop(name) for name in ("remove", "joint")] == [None, "auto"]  # format 3 added them
    assert again | of_the_release == read_header(released) | of_the_release
    np.testing.assert_equal(load_file(tmp_path / "again"), load_file(released))


def test_every_setting_has_a_key_in_the_file():
    """A setting without one would be lost on saving. Adding a key needs a new format."""
    assert sorted(SETTING_KEYS.values()) == sorted(setting.name for setting in fields(ne.Settings))


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
@pytest.mark.parametrize("kind", IMAGES)
def test_format_1_opens_whole_and_gives_what_it_gave(tmp_path, network_alone, kind):
    denoiser, header = loaded(FROZEN[kind], tmp_path / "model"), FROZEN[kind]["header"]
    np.testing.assert_allclose(some_values(denoiser, kind), FROZEN[kind]["values"], atol=2e-3)
    about = denoiser.description
    assert (about.settings.sigma, about.steps) == (header["settings"]["sigma"], header["steps"])
    assert len(about.history) == len(header["history"])
    assert about.calibrations[0].measured[0].sigma == header["calibrations"][0]["measured"][0]["sigma"]
    denoiser.save(tmp_path / "again")
    assert ne.Denoiser.load(tmp_path / "again").description == about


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
    frozen = copy.deepcopy(FROZEN["grey"])
    SPOILT[fault](frozen["header"])
    with pytest.raises(ne.InputError, match="damaged"):
        loaded(frozen, tmp_path / "model.safetensors")
