import io
import socket
import zipfile
from dataclasses import replace
from pathlib import Path

import bioimageio.core
import httpx
import numpy as np
import pytest
import torch
import yaml
from bioimageio.spec import ModelDescr, settings
from scenes import blobs, camera
from script import run

import napari_esure as ne
from napari_esure.export.exporting import export_model
from napari_esure.export.notes import PAPER_URL
from napari_esure.networks.model_header import TrainingNoise
from napari_esure.noise.gaussian import Gaussian

IMAGE = camera(40 * blobs((96, 96)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    np.save(folder / "patient.npy", IMAGE)
    ne.train(folder / "patient.npy", steps=1, batch=1, device="cpu").save(folder / "patient.safetensors")
    return ne.Denoiser.load(folder / "patient.safetensors", device="cpu")


@pytest.fixture(scope="module")
def package(model):
    run("export", model.saved.path, "-o", path := model.saved.path.with_suffix(".zip"))
    return path


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def test_it_passes_the_test_of_bioimageio_core_offline(tmp_path, monkeypatch, package):
    asked = []
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *where, **_: asked.append(where) or pytest.fail("it went online"))
    monkeypatch.setattr(settings, "cache_path", tmp_path)
    answers = {PAPER_URL: httpx.Response(200, request=httpx.Request("HEAD", PAPER_URL))}  # it looks the citation up
    monkeypatch.setattr(httpx, "request", lambda method, url, **_: answers[url])
    # Under pydantic 2.14, bioimageio.spec 0.5.12 crashes as it scores any model's metadata; that is no check.
    monkeypatch.setattr(ModelDescr, "_get_metadata_completeness", lambda self: 0.0, raising=False)
    summary = bioimageio.core.test_model(package)
    assert (summary.status, asked) == ("passed", []), summary.format()
    reproduced = {each.loc[-1] for each in summary.details if each.name.startswith("Reproduce")}
    assert reproduced == {"onnx", "torchscript"}


def test_torchscript_agrees_and_is_not_tied_to_the_cpu(model, package):
    script, frame = torch.jit.load(io.BytesIO(members(package)["weights.pt"])), torch.tensor(IMAGE)[None, None].float()
    sigma = model.description.calibrations[0].noise[0].sigma
    assert np.abs(script(frame)[0, 0].numpy() - model.apply(IMAGE, passes=1)).max() < sigma / 50
    assert '"cpu"' not in str(script.inlined_graph)
    assert "prim::device" in str(script.graph)


def test_it_says_what_is_fixed_and_left_out(model, package):
    files = members(package)
    readme, description = files["README.md"].decode(), yaml.safe_load(files["rdf.yaml"])
    assert str(model.description.calibrations[0].noise[0]) in readme
    assert "finding outliers" in readme
    assert (description["license"], description["outputs"][0]["axes"][-1]["halo"]) == ("BSD-3-Clause", 96)
    assert "Zhussip" in description["cite"][0]["text"]


def test_its_test_image_has_the_models_noise(model, package):
    noisy = np.load(io.BytesIO(members(package)["noisy.npy"]))[0, 0]
    found, fixed = ne.estimate_noise(noisy).channels[0], model.description.calibrations[0].noise[0]
    assert found.sigma**2 == pytest.approx(fixed.variance(found.level), rel=0.2)


def test_it_names_no_path(package):
    files = members(package)
    for content in [*files.values(), *members(io.BytesIO(files["weights.pt"])).values()]:
        for secret in ("patient", package.parent, Path(ne.__file__).parent, Path(torch.__file__).parent):
            assert str(secret).encode() not in content


def test_values_too_small_for_its_test_are_refused(tmp_path, model):
    faint = TrainingNoise(*[(Gaussian(0, 1e-7),)] * 2, "grey")
    with pytest.raises(ne.InputError, match=r"Export to \.onnx"):
        export_model(replace(model, description=replace(model.description, calibrations=(faint,))), tmp_path / "m.zip")
