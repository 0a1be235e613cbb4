"""What napari can open through the plugin, and what a result says of where it came from."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from dicom_files import VOLUME, placed, write, write_slices
from napari.components import ViewerModel
from napari.utils import progress
from npe2 import PluginManager, PluginManifest
from qtpy.QtWidgets import QFileDialog

import napari_esure as ne
from napari_esure.events import Progress
from napari_esure.io import registry
from napari_esure.plugin import files, runner, saving
from napari_esure.plugin.apply_widget import ApplyWidget
from napari_esure.plugin.denoise_widget import DenoiseWidget
from napari_esure.plugin.reconstruct_widget import JOB_LABELS, ReconstructWidget
from napari_esure.plugin.snapshot import Snapshot

READ_BY_NAPARI = {*registry.SUFFIXES["tiff"], ".png", ".npy", ".zarr", ".dcm", ".dicom"}


@pytest.fixture
def empty_viewer():
    PluginManager.instance().discover()
    return ViewerModel()


def patterns_of(distribution):
    readers = PluginManifest.from_distribution(distribution).contributions.readers
    return {pattern.removeprefix("*") for reader in readers for pattern in reader.filename_patterns}


def test_the_plugin_claims_every_suffix_that_napari_cannot_read():
    readable = {suffix for suffixes in registry.SUFFIXES.values() for suffix in suffixes}
    assert patterns_of("napari-esure") == readable - READ_BY_NAPARI
    assert patterns_of("napari") >= READ_BY_NAPARI


def test_the_hub_has_a_category_for_each_kind_of_contribution():
    categories = PluginManifest.from_distribution("napari-esure").categories
    assert set(categories) == {"Image Processing", "Measurement", "IO", "Dataset"}


def test_every_format_that_holds_a_result_can_be_saved():
    writable = {name for name, suffixes in registry.SUFFIXES.items() if registry.find_writer(Path(f"a{suffixes[0]}"))}
    writable.remove("png")  # which holds no floats
    in_menu = PluginManifest.from_distribution("napari-esure").contributions.writers[0].filename_extensions
    in_dialog = re.findall(r"\*([.\w]+)", " ".join(saving.RESULT_FILE_TYPES))
    for offered in (in_menu, in_dialog):
        assert {registry.detect_format(Path(f"a{suffix}")) for suffix in offered} == writable


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.map", "a.MR.0001.IMA"])
def test_napari_opens_a_file_through_the_plugin(empty_viewer, tmp_path, name):
    if name.endswith("IMA"):
        write(tmp_path / name, VOLUME)
    else:
        ne.write_stack(tmp_path / name, ne.Stack(VOLUME, "ZYX"))
    (layer,) = empty_viewer.open(str(tmp_path / name), plugin="napari-esure")
    np.testing.assert_array_equal(layer.data, VOLUME)


@pytest.mark.parametrize("kind", ["dicom", "numbered", "a.ome.zarr"])
def test_a_folder_opens_as_one_image(empty_viewer, make, settle, monkeypatch, tmp_path, kind):
    folder = tmp_path / kind
    if kind == "dicom":
        write_slices(folder)
    elif kind == "numbered":
        folder.mkdir()
        for z, plane in enumerate(VOLUME):
            np.save(folder / f"z{z}.npy", plane)
    else:
        ne.write_stack(folder, ne.Stack(VOLUME, "ZYX"))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(folder))
    widget = make(DenoiseWidget, empty_viewer)
    widget.opener.folder_action.trigger()
    settle(widget)
    (layer,) = empty_viewer.layers
    np.testing.assert_array_equal(layer.data, VOLUME)


@pytest.fixture
def scan(noisy):
    return (noisy[:48, :48] + 500).astype("u2")


def assert_names_no_patient(*paths):
    for path in paths:
        assert b"Doe" not in re.sub(rb"base64,[\w+/=]*", b"", path.read_bytes().replace(b"\0", b""))


@pytest.mark.parametrize("way", ["button", "reader", "napari", "duplicate"])
def test_no_way_of_opening_dicom_puts_its_file_s_name_in_a_result(
    empty_viewer, make, settle, model_path, scan, tmp_path, monkeypatch, way
):
    monkeypatch.setattr(files, "current_viewer", lambda: empty_viewer)
    path = write(tmp_path / "Doe.dcm", scan, InstanceNumber=1, **placed(0))
    widget = make(ApplyWidget, empty_viewer)
    widget.model.setText(str(model_path))
    if way == "button":
        widget.opener.open(path)
        settle(widget)
    elif way == "napari":
        empty_viewer.open(str(path), plugin="napari")
    else:
        ((data, look, _),) = files.read_layers(str(path))
        empty_viewer.add_image(data.copy() if way == "duplicate" else data, **look)
    assert empty_viewer.layers[0].name == "Doe"
    for action in (
        widget.apply,
        lambda: widget.save_result_button.save(tmp_path / "a.ome.tif"),
        lambda: widget.save_report(tmp_path / "a.html"),
    ):
        action()
        settle(widget)
    empty_viewer.layers.save(str(tmp_path / "both.ome.tif"), plugin="napari-esure")
    assert b"DICOM series 1" in (tmp_path / "a.ome.tif").read_bytes()
    assert_names_no_patient(tmp_path / "a.ome.tif", tmp_path / "a.html", tmp_path / "both.ome.tif")


def test_dicom_that_napari_has_stacked_names_no_patient(empty_viewer, scan, tmp_path):
    paths = [str(write(tmp_path / f"Doe{z}.dcm", scan, InstanceNumber=z, **placed(z))) for z in range(2)]
    (layer,) = empty_viewer.open(paths, stack=True, plugin="napari")
    assert Snapshot.from_layer(layer).to_stack().name == "DICOM image"


def test_dicom_as_a_channel_names_no_patient(empty_viewer, make, settle, scan, tmp_path):
    empty_viewer.add_image(scan.T, name="other", colormap="green", blending="additive")
    ((data, look, _),) = files.read_layers(str(write(tmp_path / "Doe.dcm", scan)))
    empty_viewer.add_image(data, colormap="red", blending="additive", **look)
    widget = make(DenoiseWidget, empty_viewer, steps=1)
    for action in (widget.start, lambda: widget.save_result_button.save(tmp_path / "a.ome.tif")):
        action()
        settle(widget)
    assert ne.open_stack(tmp_path / "a.ome.tif").channels == ("other", "DICOM series 1")
    assert_names_no_patient(tmp_path / "a.ome.tif")


def test_a_reconstruction_of_dicom_names_no_patient(empty_viewer, make, settle, scan, tmp_path):
    widget = make(ReconstructWidget, empty_viewer, steps=1)
    widget.opener.open(write(tmp_path / "Doe.dcm", scan, **placed(0)))
    settle(widget)
    widget.job.setCurrentText(JOB_LABELS["psf"])
    widget.operator.choose(empty_viewer.add_image(np.ones((3, 3))))
    widget.source.choose(empty_viewer.layers["Doe"])
    widget.start()
    settle(widget)
    result = Snapshot.from_layer(empty_viewer.layers["Doe reconstructed"]).to_stack()
    assert json.loads(result.extras["record"])["source"] == "DICOM series 1"


def test_work_never_turns_napari_s_spinner(train, settle, monkeypatch):
    """Under software OpenGL it would take the processor from the work."""
    minutes = itertools.count(step=60.0)
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: next(minutes)))
    activities = []

    def work():
        for step in range(20):
            yield Progress("Training", step / 20)

    monkeypatch.setattr(progress._all_instances, "add", activities.append)
    train.runner.start(work())
    settle(train)
    assert train.runner.bar.value() > 0
    assert activities == []
