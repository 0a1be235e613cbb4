import functools
import os
import shlex
import subprocess
import sys

import dask.array
import numpy as np
import pytest
import torch
from magicgui import magicgui
from napari.components import ViewerModel
from npe2 import PluginManifest
from npe2.manifest.utils import import_python_name
from qtpy.QtWidgets import QAbstractButton, QComboBox, QLineEdit
from scenes import blobs, rmse, white
from typer.testing import CliRunner

import napari_esure as ne
from napari_esure.cli import app
from napari_esure.data import sample_images
from napari_esure.optimisation.loop import TrainingLoop
from napari_esure.plugin import files
from napari_esure.plugin.apply_widget import ApplyWidget
from napari_esure.plugin.denoise_widget import DenoiseWidget
from napari_esure.plugin.layers import as_layers
from napari_esure.plugin.measure_widget import MeasureWidget
from napari_esure.plugin.noise_widget import TABLE_ROWS, NoiseWidget
from napari_esure.plugin.reconstruct_widget import ReconstructWidget
from napari_esure.plugin.session import Session
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.settings import FINDINGS, REMOVABLE


def names(viewer):
    return [layer.name for layer in viewer.layers]


def add(viewer, layers):
    return [viewer.add_image(data, **look) for data, look, _ in layers][-1]


def test_a_result_looks_like_its_source_and_overwrites_nothing(make, settle, noisy, restored_noisy):
    viewer = ViewerModel()
    geometry = {"scale": (2, 3), "translate": (5, 7), "rotate": 30, "shear": [0.2], "affine": np.diag([2, 1, 1])}
    look = {"units": "um", "axis_labels": ("a", "b"), "colormap": "magma", "blending": "additive"}
    original = viewer.add_image(noisy, name="noisy", **geometry, **look)
    train = make(DenoiseWidget, viewer)
    for _ in range(2):
        train.start()
        settle(train)
    assert names(viewer) == ["noisy", "noisy denoised", "noisy denoised [1]"]
    result = viewer.layers[-1]
    np.testing.assert_allclose(result.data, restored_noisy, atol=0.01)
    assert result.data_to_world((3, 4)) == pytest.approx(original.data_to_world((3, 4)))
    assert all(getattr(result, name) == getattr(original, name) for name in look)
    original.contrast_limits = (10, 20)
    assert list(result.contrast_limits) == [10, 20]


@pytest.mark.usefixtures("small_image")
def test_comparing_hides_other_layers_and_gives_them_back(viewer, train, settle, noisy):
    viewer.add_points([[1, 1]])
    viewer.add_labels(np.zeros(noisy.shape, int), visible=False)
    train.start()
    settle(train)

    def shown():
        return [layer.visible for layer in viewer.layers], viewer.canvas.grid.enabled

    assert shown() == ([True, False, False, True], True)
    train.comparison.flip()
    assert shown() == ([True, False, False, False], False)
    train.comparison.flip()
    assert shown() == ([False, False, False, True], False)
    train.comparison.restore_layout()
    assert shown() == ([True, True, False, True], False)


def test_the_preview_follows_the_slider_and_stop_keeps_the_model(make, qtbot, settle, tmp_path):
    viewer, clean = ViewerModel(), np.stack([100 * blobs((64, 64), seed) for seed in range(5)])
    viewer.add_image(white(clean, 10), scale=(3, 1, 1))
    train = make(DenoiseWidget, viewer, steps=100_000)
    train.start()
    qtbot.waitUntil(lambda: len(viewer.layers) == 2 and viewer.canvas.grid.enabled, timeout=60_000)
    qtbot.waitUntil(lambda: "Training" in train.runner.bar.format(), timeout=60_000)
    viewer.dims.set_point(0, 12)
    qtbot.waitUntil(lambda: viewer.layers[1].translate[0] == 12, timeout=60_000)
    assert rmse(viewer.layers[1].data, clean[4]) < 4
    qtbot.waitUntil(lambda: train.session.denoiser is not None, timeout=60_000)
    train.stop_button.click()
    settle(train)
    steps = train.session.denoiser.description.steps
    train.continue_button.click()
    qtbot.waitUntil(lambda: train.session.denoiser.description.steps > steps, timeout=60_000)
    train.stop_button.click()
    settle(train)
    train.save_model(tmp_path / "model.safetensors")
    settle(train)
    assert ne.Denoiser.load(tmp_path / "model.safetensors").description.steps > steps
    train.restore_button.click()
    settle(train)
    assert viewer.layers[1].data.shape == clean.shape


@pytest.mark.parametrize("change", ["delete", "rename", "replace"])
def test_the_layer_may_change_mid_run(viewer, train, settle, restored_noisy, errors, change):
    train.start()
    if change == "delete":
        viewer.layers.clear()
    elif change == "rename":
        viewer.layers[0].name = "other"
    else:
        viewer.layers[0].data = np.zeros((3, 20, 20))
    settle(train)
    np.testing.assert_allclose(viewer.layers["noisy denoised"].data, restored_noisy, atol=0.01)
    assert not errors()


@pytest.mark.parametrize(
    ("error", "advice"),
    [(RuntimeError("odd"), "Try again"), (torch.OutOfMemoryError("CUDA out of memory"), "not enough memory")],
)
@pytest.mark.usefixtures("small_image")
def test_a_failure_is_reported_and_the_widget_recovers(viewer, train, settle, errors, monkeypatch, error, advice):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "take_step", fail)
        train.start_button.click()
        settle(train)
    assert advice in errors()[0]
    train.start_button.click()
    settle(train)
    assert names(viewer) == ["noisy", "noisy denoised"]


@pytest.mark.usefixtures("small_image")
def test_starting_twice_runs_once_and_in_one_viewer(viewer, train, make, settle, noisy):
    other = ViewerModel()
    other.add_image(noisy.T[:48, :48], name="other")
    second = make(DenoiseWidget, other)
    for widget in (train, train, second):
        widget.start()
    settle(train)
    settle(second)
    assert (names(viewer), names(other)) == (["noisy", "noisy denoised"], ["other", "other denoised"])


@pytest.mark.parametrize("labels", [False, True])
def test_without_an_image_the_user_is_told_what_to_do(make, errors, labels):
    viewer = ViewerModel()
    if labels:
        viewer.add_labels(np.zeros((9, 9), int))
    make(DenoiseWidget, viewer).start_button.click()
    make(NoiseWidget, viewer).measure_button.click()
    assert ["Open an image" in message for message in errors()] == [True, True]


def test_noise2noise_is_offered_only_with_a_second_exposure(viewer, train, settle, clean, drawn):
    item = train.method.model().item(3)
    assert not item.isEnabled()
    assert "needs a second exposure" in item.text()
    train.pair.choose(viewer.add_image(white(clean, 10, 2)))
    train.source.choose(viewer.layers[0])
    train.method.setCurrentIndex(3)
    train.start()
    settle(train)
    assert train.session.denoiser.description.method == "n2n"
    assert rmse(drawn[0].target.cpu(), drawn[0].y.cpu().numpy()) == pytest.approx(2**0.5, rel=0.15)


def test_several_layers_share_one_training(viewer, train, settle, clean):
    bright = viewer.add_image(white(50 * clean[:70], 300), name="bright").data
    viewer.layers.select_all()
    train.denoise_selected()
    settle(train)
    expected = train.session.denoiser.apply(bright, passes=1)
    np.testing.assert_allclose(viewer.layers["bright denoised"].data, expected, atol=0.3)
    assert rmse(viewer.layers["noisy denoised"].data, clean) < 2.7
    assert rmse(viewer.layers["bright denoised"].data, 50 * clean[:70]) < 150


def test_merged_repeats_lose_their_axis(make, settle, clean):
    clean = clean[:48, :48]
    viewer = ViewerModel()
    viewer.add_image(white(np.stack([clean] * 3), 10), axis_labels=("t", "y", "x"), scale=(9, 2, 2))
    train = make(DenoiseWidget, viewer)
    train.advanced.controls["repeats"].value, train.advanced.controls["merge"].value = "T", True
    train.start()
    settle(train)
    assert (viewer.layers[-1].data.shape, list(viewer.layers[-1].scale)) == (clean.shape, [2, 2])


def test_residual_error_map_report_and_command(make, settle, noisy, tmp_path):
    ne.write_stack(path := tmp_path / "it's $a b.tif", ne.Stack(noisy, "YX"))
    viewer = ViewerModel()
    train = make(DenoiseWidget, viewer)
    train.advanced.controls["device"].value = "cpu"
    for action in (
        lambda: train.opener.open(path),
        train.start,
        train.show_residual,
        train.show_error_map,
        lambda: train.save_report(tmp_path / "r.html"),
    ):
        action()
        settle(train)
    original, result, residual, error = (layer.data for layer in viewer.layers)
    np.testing.assert_allclose(result + residual, original, atol=1e-3)
    assert 1.5 < error.mean() < 4
    assert "<svg" in (tmp_path / "r.html").read_text("utf-8")
    assert CliRunner().invoke(app, shlex.split(train.session.to_command())[1:]).exit_code == 0
    np.testing.assert_allclose(ne.open_stack(tmp_path / "it's $a b_denoised.tif").data[:], result, atol=1e-3)


def test_the_error_map_of_one_layer_with_channels_has_a_contrast_for_each(make, settle, clean):
    clean = clean[:48, :48]
    viewer = ViewerModel()
    viewer.add_image(white(np.stack([clean] * 2), np.array([3, 90])[:, None, None]), axis_labels=("c", "y", "x"))
    train = make(DenoiseWidget, viewer)
    for action in (train.start, train.show_error_map):
        action()
        settle(train)
    assert [line.partition(":")[0] for line in train.verdict.text().splitlines()] == ["channel 0", "channel 1"]
    for channel, error in enumerate(viewer.layers[-1].data):
        viewer.dims.set_current_step(0, channel)
        assert viewer.layers[-1].contrast_limits[1] == pytest.approx(error.max(), rel=0.01)


def test_controls_that_do_not_apply_are_hidden_and_count_for_nothing(viewer, train, make, settle, noisy):
    def shown():
        return {name for name, control in train.advanced.controls.items() if not control.native.isHidden()}

    train.advanced.controls["speckle_scale"].value = "db"
    assert not shown() & {"context", "register", "speckle_scale", "merge"}
    assert "speckle_scale" not in train.advanced.read_values()
    viewer.add_image(np.stack([noisy] * 5))
    train.advanced.controls["noise"].value = "speckle"
    assert shown() >= {"context", "register", "speckle_scale"}
    noise = make(NoiseWidget, viewer)
    noise.source.choose(viewer.layers[0])
    noise.measure()
    settle(noise)
    assert noise.table.isRowHidden(list(TABLE_ROWS).index("looks"))
    noise.table.item(0, 0).setText("speckle")
    assert not noise.table.isRowHidden(list(TABLE_ROWS).index("looks"))


@pytest.mark.usefixtures("small_image")
def test_apply_during_training_leaves_the_preview_in_view(viewer, make, qtbot, settle, model_path):
    points = viewer.add_points([[1, 1]])
    train, apply = make(DenoiseWidget, viewer, steps=100_000), make(ApplyWidget, viewer)
    train.start()
    qtbot.waitUntil(lambda: viewer.canvas.grid.enabled, timeout=60_000)
    apply.model.setText(str(model_path))
    apply.apply()
    settle(apply)
    assert [layer.name for layer in viewer.layers if layer.visible] == ["noisy", "noisy preview"]
    apply.comparison.show_side_by_side()
    apply.comparison.restore_layout()
    assert (points.visible, viewer.canvas.grid.enabled) == (True, False)


@pytest.mark.usefixtures("small_image")
def test_the_result_takes_the_preview_s_layer(viewer, train, settle, clean):
    removed = []
    viewer.layers.events.removed.connect(removed.append)
    train.start()
    settle(train)
    assert (names(viewer), removed) == (["noisy", "noisy denoised"], [])
    assert train.source.count() == 2


def test_the_manifest_offers_a_plain_function(noisy, clean, monkeypatch, qtbot):
    monkeypatch.setattr(ne, "denoise", functools.partial(ne.denoise, steps=1, passes=1))
    (offered,) = (
        each for each in PluginManifest.from_distribution("napari-esure").contributions.widgets if each.autogenerate
    )
    function = import_python_name("napari_esure.plugin.function:esure_denoise")
    assert offered.display_name.startswith("Filtering / noise removal > ")
    assert rmse(magicgui(function)(noisy, 0.5), clean) == pytest.approx(5.4, abs=0.4)


def test_a_region_and_edits_reach_training(viewer, train, make, settle, clean, errors):
    viewer.layers[0].data = white(clean, np.where(np.arange(128) < 64, 9, 11))
    noise = make(NoiseWidget, viewer)
    noise.region.choose(viewer.add_shapes([[0, 0], [127, 0], [127, 60], [0, 60]], shape_type="ellipse"))
    noise.measure()
    settle(noise)
    assert noise.estimate.channels[0].sigma == pytest.approx(9, rel=0.05)
    cell = noise.table.item(list(TABLE_ROWS).index("sigma"), 0)
    cell.setText("9.5")
    cell.setText("much")
    assert "type a number" in errors()[0]
    train.start()
    settle(train)
    assert train.session.fit.analyses[0][0].noise[0].sigma == 9.5


@pytest.mark.parametrize("while_measuring", [True, False])
def test_one_click_has_denoise_use_the_mad(viewer, train, make, settle, clean, while_measuring):
    viewer.layers[0].data = np.random.default_rng(0).poisson(clean + 5).astype(np.uint16)
    noise, shown = make(NoiseWidget, viewer), []
    noise.runner.produced.connect(lambda _: shown.append((noise.mad_text.text(), noise.estimate)))
    if while_measuring:
        noise.runner.produced.connect(lambda _: noise.estimate or noise.mad_button.click())
    noise.measure()
    settle(noise)
    assert shown[0] == (f"Wavelet MAD σ = {noise.estimate.channels[0].sigma_mad:.3g}.", None)
    if not while_measuring:
        noise.mad_button.click()
    train.start()
    settle(train)
    (used,) = train.session.fit.analyses[0][0].noise
    assert (used.model, used.sigma) == ("gaussian", used.sigma_mad)
    assert '"sigma": "mad"' in train.session.to_command()


@pytest.mark.parametrize("kind", [DenoiseWidget, ApplyWidget, MeasureWidget, ReconstructWidget])
def test_findings_are_ticked(viewer, make, kind):
    advanced = make(kind, viewer).advanced
    ignore = advanced.controls["ignore"].boxes
    remove = advanced.controls["remove"].boxes
    assert (tuple(ignore), tuple(remove)) == (FINDINGS, REMOVABLE)
    assert all(box.toolTip() for box in ignore.values())
    assert not {"ignore", "remove"} & set(advanced.read_values())
    for box in (ignore["jpeg"], ignore["offsets"], remove["ripple"]):
        box.click()
    values = advanced.read_values()
    assert (values["ignore"], values["remove"]) == ("offsets,jpeg", "ripple")


def test_the_noise_widget_shows_what_it_found(make, settle, clean):
    viewer, image = ViewerModel(), white(clean, np.where(np.arange(128) < 64, 5, 15))
    image[20, 30] += 900
    viewer.add_image(image, name="a")
    noise = make(NoiseWidget, viewer)
    for button in (noise.measure_button, noise.map_button, noise.outliers_button):
        button.click()
        settle(noise)
    assert "varies with position" in noise.summary.text()
    assert viewer.layers["a σ"].data[:, [20, 110]].mean(0) == pytest.approx([5, 15], rel=0.15)
    assert viewer.layers["a outliers"].data[20, 30] == 1


def test_dark_frames_reach_training_and_the_command(viewer, train, settle, noisy, clean):
    offsets = white(0 * clean, 20, 7)
    viewer.layers[0].data = noisy + offsets
    train.dark.choose(viewer.add_image(offsets, name="dark"))
    train.source.choose(viewer.layers[0])
    train.start()
    settle(train)
    expected = ne.denoise(noisy + offsets, dark=offsets, steps=3, passes=1, device="cpu")
    np.testing.assert_allclose(viewer.layers["noisy denoised"].data, expected, atol=0.01)
    assert rmse(expected, clean) < 2.7
    assert "--steps 3" in train.session.to_command()
    assert "--dark" in train.session.to_command()


def test_a_multiscale_layer_is_restored_at_full_resolution_on_disk(make, settle, model_path, noisy, restored_noisy):
    viewer, lazy = ViewerModel(), dask.array.from_array(noisy, 50)
    viewer.add_image([lazy, lazy[::2, ::2]], multiscale=True)
    apply = make(ApplyWidget, viewer)
    apply.model.setText(str(model_path))
    apply.apply_button.click()
    settle(apply)
    assert isinstance(viewer.layers[-1].data[0], np.memmap)
    np.testing.assert_allclose(viewer.layers[-1].data[0], restored_noisy, atol=0.01)


def test_the_model_just_trained_serves_a_folder(viewer, train, make, settle, errors, noisy, restored_noisy, tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/a.npy", noisy)
    apply = make(ApplyWidget, viewer)
    apply.apply()
    assert "no model yet" in errors()[0]
    train.start()
    settle(train)
    apply.apply_to_folder(tmp_path / "in", tmp_path / "out")
    settle(apply)
    np.testing.assert_allclose(np.load(tmp_path / "out/a.npy"), restored_noisy, atol=0.01)


def test_complex_values_stay_behind_their_magnitude(make, settle, tmp_path):
    viewer, (noisy, clean) = ViewerModel(), sample_images.make_complex_rf(96)
    np.save(tmp_path / "rf.npy", noisy.data)
    magnitude = add(viewer, files.read_layers(str(tmp_path / "rf.npy")))
    train = make(DenoiseWidget, viewer)
    for action in (train.decibels.click, train.start, lambda: train.save_result_button.save(tmp_path / "out.npy")):
        action()
        settle(train)
    np.testing.assert_allclose(magnitude.data, 20 * np.log10(abs(noisy.data)), atol=1e-3)
    assert names(viewer) == ["rf phase", "rf", "rf denoised", "rf denoised phase"]
    assert rmse(np.load(tmp_path / "out.npy"), clean) < 0.5 * rmse(noisy.data, clean)
    assert "phase kept" in train.verdict.text()
    train.slider.setValue(0)
    np.testing.assert_allclose(viewer.layers["rf denoised"].data, magnitude.data, atol=1e-3)


@pytest.mark.parametrize("kind", [NoiseWidget, DenoiseWidget, ApplyWidget, ReconstructWidget])
def test_every_control_has_a_tooltip(make, viewer, kind):
    widget = make(kind, viewer)
    controls = [control for of in (QAbstractButton, QComboBox, QLineEdit) for control in widget.findChildren(of)]
    bare = [c for c in controls if not c.toolTip() and type(c).__name__ != "QAbstractButton"]
    assert {control.text() for control in bare} <= {"Advanced", "Details"}


def test_opening_the_widgets_does_not_import_torch():
    script = """
import sys
from napari.components import ViewerModel
from qtpy.QtWidgets import QApplication
from napari_esure.plugin import apply_widget, launcher, noise_widget, reconstruct_widget, denoise_widget
application, viewer = QApplication([]), ViewerModel()
kinds = [apply_widget.ApplyWidget, noise_widget.NoiseWidget]
kinds += [reconstruct_widget.ReconstructWidget, denoise_widget.DenoiseWidget]
widgets = [kind(viewer) for kind in kinds]
print("torch" in sys.modules)
"""
    environment = {**os.environ, "QT_QPA_PLATFORM": "offscreen"}
    assert (
        subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
        == "False\n"
    )


def test_the_command_gives_the_steps_that_a_timed_run_took(train, settle, small_image):
    train.advanced.controls["steps"].value = ""
    train.advanced.controls["time"].value = "0.01"
    train.start()
    settle(train)
    assert f"--steps {train.session.denoiser.description.steps}" in train.session.to_command()
    assert "--time" not in train.session.to_command()


def test_the_command_reads_a_folder_as_one_stack(noisy, tmp_path):
    for number in range(2):
        np.save(tmp_path / f"z{number}.npy", noisy)
    layer = add(ViewerModel(), as_layers(ne.open_stack(tmp_path)))
    assert "--as-stack" in Session([Snapshot.from_layer(layer)], ne.Settings()).to_command()
