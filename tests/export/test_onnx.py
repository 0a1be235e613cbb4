import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from networks.test_model_formats import FROZEN, loaded
from scenes import blobs, camera, coloured, white
from script import run, visible

import napari_esure as ne
from napari_esure.export import exporting
from napari_esure.export.exporting import export_model
from napari_esure.export.weights import run_onnx
from napari_esure.inference import stages
from napari_esure.networks.model_header import TrainingNoise
from napari_esure.noise.gaussian import Gaussian

SCENE = blobs((93, 110))
QUICK = {"steps": 1, "batch": 1, "device": "cpu"}
KINDS = {
    "photon": (camera(40 * SCENE), {}),
    "sparse counts": (camera(0.5 + 2 * SCENE, gain=1, offset=0, read=0), {}),
    "correlated": (30000 + 100 * SCENE + 10 * coloured(SCENE.shape, (0.4, 0.8)), {}),
    "rician": (np.hypot(white(60 * SCENE, 10), white(0 * SCENE, 10, seed=2)), {"noise": "rician"}),
    "dncnn": (white(100 * SCENE[:45, :50], 10), {"network": "dncnn"}),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def through(path, frames):
    return run_onnx(Path(path).read_bytes(), np.float32(frames)[:, None])[:, 0]


def sigma_of(denoiser, channel=0):
    return denoiser.description.calibrations[channel].noise[0].sigma


def described(denoiser, **changes):
    return replace(denoiser, description=replace(denoiser.description, **changes))


def with_noise(denoiser, *models):
    return described(denoiser, calibrations=tuple(TrainingNoise((each,), (each,), "grey") for each in models))


def test_the_command_gives_what_apply_gives_in_one_pass(denoiser, model_path, noisy):
    np.save("in.npy", noisy)
    run("apply", model_path, "in.npy", "-o", "out.npy", "--passes", 1)
    assert "fixed to Gaussian noise" in run("export", model_path, "-o", "m.onnx").stderr
    result = through("m.onnx", [noisy, 0 * noisy, noisy])
    np.testing.assert_allclose(result[::2], [np.load("out.npy")] * 2, atol=sigma_of(denoiser) / 50, rtol=0)
    onnx.checker.check_model(model := onnx.load("m.onnx"), full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (8, 15)
    assert (model.graph.input[0].name, model.graph.output[0].name) == ("noisy", "denoised")
    assert "finding outliers" in model.doc_string


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_grey_model_agrees(kind):
    image, settings = KINDS[kind]
    denoiser = ne.train(image, **QUICK, **settings)
    export_model(denoiser, "m.onnx")
    assert np.abs(through("m.onnx", [image])[0] - denoiser.apply(image, passes=1)).max() < sigma_of(denoiser) / 50


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
def test_a_file_of_format_1_agrees():
    denoiser, image = loaded(FROZEN["grey"], Path("old")), white(100 * SCENE, 11)
    export_model("old", "m.onnx")
    noise = denoiser.description.calibrations[0].noise[0]
    expected = denoiser.apply(image, passes=1, sigma=noise.sigma, correlation=[*noise.correlation.values()])
    assert np.abs(through("m.onnx", [image])[0] - expected).max() < sigma_of(denoiser) / 50


def test_a_model_of_a_movie_restores_each_plane_alone():
    movie = white(np.broadcast_to(100 * SCENE[:48, :48], (4, 48, 48)), 10)
    export_model(denoiser := ne.train(movie, axes="TYX", **QUICK), "m.onnx")
    alone, helped = (denoiser.apply(movie, axes="TYX", passes=1, context=context) for context in (0, None))
    result = through("m.onnx", movie)
    assert np.abs(result - alone).max() < sigma_of(denoiser) / 50 < np.abs(result - helped).max()


def test_any_size_is_mirrored_to_the_grid(denoiser):
    export_model(denoiser, "m.onnx")
    for shape in [(1, 1), (2, 3), (5, 17), (8, 64), (39, 4)]:
        frame = white(np.full(shape, 50), 10)
        whole = through("m.onnx", [np.pad(frame, [(0, -side % 8) for side in shape], "reflect")])[0]
        np.testing.assert_allclose(through("m.onnx", [frame])[0], whole[: shape[0], : shape[1]], atol=1e-3)


def test_a_channel_is_chosen_and_never_guessed():
    image = np.stack([white(100 * SCENE, 5), camera(60 * SCENE)])
    (denoiser := ne.train(image, axes="CYX", **QUICK)).save("model")
    for words in ([], ["--channel", 2], ["--channel", -1]):
        refused = run("export", "model", "-o", "m.onnx", *words)
        assert refused.exit_code == 2
        assert all(part in refused.stderr for part in ("--channel", "0: Gaussian noise", "1: photon noise"))
    run("export", "model", "-o", "m.onnx", "--channel", 1)
    expected = denoiser.apply(image, axes="CYX", passes=1)[1]
    assert np.abs(through("m.onnx", image[1:])[0] - expected).max() < sigma_of(denoiser, 1) / 50


@pytest.mark.parametrize(("kind", "word"), [("rgb", "RGB"), ("complex", "complex"), ("speckle", "speckled")])
def test_other_kinds_are_told_what_can_be_exported(tmp_path, kind, word):
    loaded(FROZEN[kind], Path("model"))
    refused = run("export", "model", "-o", "m.zip")
    assert (refused.exit_code, visible(tmp_path)) == (2, ["model"])
    assert "grey images with Gaussian, photon or Rician noise" in refused.stderr
    assert f"is for {word} images" in refused.stderr


def test_a_model_without_one_usable_noise_is_refused(denoiser):
    for model, words in [
        (described(denoiser, settings=ne.Settings(blind=(5, 50))), "is blind"),
        (with_noise(denoiser, Gaussian(0, 0)), "no noise"),
        (with_noise(denoiser, Gaussian(1e7, 1)), "float32"),
    ]:
        with pytest.raises(ne.InputError, match=words):
            export_model(model, "m.onnx")


def test_a_model_of_merged_exposures_says_so(denoiser):
    with pytest.warns(ne.DenoisingWarning, match="merged exposures"):
        export_model(described(denoiser, settings=ne.Settings(merge=True)), "m.onnx")
    assert "merged exposures" in onnx.load("m.onnx").doc_string


def test_a_graph_that_differs_is_not_written(tmp_path, monkeypatch, denoiser):
    monkeypatch.setattr(stages, "refit_flux", lambda y, restored, *_: restored + 0.5 * torch.jit.is_tracing())
    with pytest.raises(ne.InputError, match="is off by"):
        export_model(denoiser, "m.onnx")
    assert not visible(tmp_path)


def test_nothing_is_replaced_unasked_and_never_the_model(model_path):
    shutil.copy(model_path, "model.onnx")
    Path("m.onnx").write_text("mine")
    assert "--overwrite" in run("export", "model.onnx", "-o", "m.onnx").stderr
    assert Path("m.onnx").read_text() == "mine"
    assert run("export", "model.onnx", "-o", "m.onnx", "--overwrite").exit_code == 0
    assert "never replaced" in run("export", "model.onnx", "-o", "model.onnx", "--overwrite").stderr
    with pytest.raises(ne.InputError, match="never replaced"):
        export_model(ne.Denoiser.load("model.onnx"), "model.onnx")
    assert Path("model.onnx").read_bytes() == model_path.read_bytes()


def test_a_wrong_suffix_and_a_missing_extra_are_explained(monkeypatch, model_path):
    assert "must end in .onnx" in run("export", model_path, "-o", "m.pt").stderr
    monkeypatch.setattr(exporting, "REQUIRED_MODULES", ["not_installed"])
    assert "napari-esure[export]" in run("export", model_path, "-o", "m.onnx").stderr


def test_the_callers_state_is_left_alone_and_telemetry_is_off(monkeypatch, denoiser):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        export_model(denoiser, "m.onnx")
    assert torch.equal(before, torch.get_rng_state())
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
