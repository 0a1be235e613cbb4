import json

import numpy as np
import pytest
import tifffile
from scenes import blobs, camera, coloured
from script import run

import napari_esure as ne
from napari_esure.noise.estimation.mad import sigma_mad

PHOTONS = 5 + 100 * blobs((96, 96))
CHANNELS = np.stack([camera(PHOTONS), PHOTONS + 4 * coloured(PHOTONS.shape, 0.6)])


def test_each_channel_gets_white_gaussian_noise_with_its_own_mad():
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        estimate = ne.estimate_noise(CHANNELS, axes="CYX", sigma="mad")
    for model, plane in zip(estimate.channels, CHANNELS, strict=True):
        assert (model.model, model.correlation) == ("gaussian", {"Y": 0, "X": 0})
        assert model.sigma == pytest.approx(sigma_mad([plane]), rel=0.01)


def test_one_channel_can_be_given_the_mad():
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        first, second = ne.estimate_noise(CHANNELS, axes="CYX", by_channel='[{}, {"sigma": "mad"}]').channels
    assert first.model == "photon"
    assert second.sigma == second.sigma_mad


def test_a_model_its_record_and_its_report_hold_the_mad(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("in.tif", CHANNELS[0].astype(np.float32))
    words = "--save-model", "model.safetensors", "--report", "report.html", "--steps", 1, "--passes", 1
    assert run("denoise", "in.tif", "-o", "out.tif", "--sigma", "mad", *words).exit_code == 0
    assert b"--sigma mad" in (tmp_path / "out.tif").read_bytes()
    assert ">mad<" in (tmp_path / "report.html").read_text()
    tifffile.imwrite("other.tif", other := 3 * CHANNELS[0].astype(np.float32))
    applied = run("apply", "model.safetensors", "other.tif", "-o", "applied.tif", "--passes", 1, "--json")
    assert json.loads(applied.stdout)["channels"][0]["noise"] == pytest.approx(sigma_mad([other]), rel=0.01)


@pytest.mark.parametrize("told", [{"sigma": "mad"}, {"by_channel": '[{"sigma": "mad"}]'}])
def test_the_mad_outlasts_a_merge_and_gives_way_to_other_noise(told):
    trained = ne.Settings(merge=True, **told)
    assert trained.after_merging().for_channel(0).sigma == "mad"
    assert trained.for_other_data(ne.NoiseSettings(ignore="motion")).for_channel(0).sigma == "mad"
    assert trained.for_other_data(ne.NoiseSettings(sigma=3)).for_channel(0).sigma == 3
    assert trained.for_other_data(ne.NoiseSettings(noise="photon")).for_channel(0).sigma is None


def test_the_mad_is_refused_where_it_means_nothing():
    with pytest.raises(ne.InputError, match="presumes Gaussian"):
        ne.NoiseSettings(sigma="mad", gain=2)
    with pytest.raises(ne.InputError, match="a number or 'mad'"):
        ne.NoiseSettings(sigma="median")
    with pytest.raises(ne.InputError, match="MAD is 0"):
        ne.estimate_noise(np.random.default_rng(0).poisson(0.02, (128, 128)), sigma="mad", ignore="labels")
