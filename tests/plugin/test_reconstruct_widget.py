import shlex

import numpy as np
import pytest
from napari.components import ViewerModel
from qtpy.QtWidgets import QApplication
from scenes import blobs, blurred, camera, gaussian_psf, rmse, white
from script import run

import napari_esure as ne
from napari_esure.data.optics import Optics, with_optics
from napari_esure.plugin import reconstructing, work
from napari_esure.plugin.layers import as_layers
from napari_esure.plugin.reconstruct_widget import JOB_LABELS, ReconstructWidget

PHOTONS = blurred(200.0 * (blobs((6, 40, 40), width=2) > 0.8), gaussian_psf((1, 1, 1)))


@pytest.fixture
def widget(make):
    stack = ne.Stack(camera(PHOTONS), "ZYX", {"Z": 0.3, "Y": 0.08, "X": 0.08}, name="cells")
    ((data, look, _),), viewer = as_layers(with_optics(stack, [Optics(1.2, 520, 1.333, "confocal")])), ViewerModel()
    viewer.add_image(data, **look)
    return make(ReconstructWidget, viewer)


def test_a_psf_layer_undoes_a_blur(make, settle):
    viewer, clean, psf = ViewerModel(), 100.0 * (blobs((64, 64)) > 0.5), np.ones((5, 5))
    widget, soft = make(ReconstructWidget, viewer), blurred(clean, psf)
    widget.job.setCurrentText(JOB_LABELS["psf"])
    widget.operator.choose(viewer.add_image(psf))
    viewer.add_image(white(soft, 2), name="blurred")
    widget.start()
    settle(widget)
    assert rmse(viewer.layers["blurred reconstructed"].data, clean) < 0.8 * rmse(soft, clean)


def test_the_optics_are_offered_from_the_file_and_what_is_typed_wins(widget, qtbot, settle):
    na, layers = widget.forms["optics"].controls["na"], widget.viewer.layers
    qtbot.waitUntil(lambda: na.native.placeholderText() == "1.2 (file)")
    for typed in ("", "0.6"):
        na.value = typed
        widget.source.choose(layers["cells"])
        widget.show_psf()
        settle(widget)
    assert layers[1].data.max() > 4 * layers[2].data.max()
    assert layers[1].data_to_world(np.unravel_index(layers[1].data.argmax(), layers[1].data.shape)) == pytest.approx(
        (0.9, 1.6, 1.6)
    )
    assert widget.source.layer == layers["cells"]
    widget.viewer.add_image(np.zeros((9, 9)))
    assert na.native.placeholderText() == "not in the file"


def test_it_previews_the_plane_in_view_and_can_be_stopped(widget, qtbot, settle, monkeypatch):
    monkeypatch.setattr(reconstructing, "MIN_PREVIEW_INTERVAL", 0)
    widget.advanced.controls["iterations"].value = "300"
    widget.viewer.dims.set_current_step(0, 4)
    widget.start()
    qtbot.waitUntil(lambda: "cells preview" in widget.viewer.layers, timeout=120_000)
    preview = widget.viewer.layers["cells preview"]
    assert (preview.data.shape, preview.translate[0]) == ((1, 40, 40), pytest.approx(4 * 0.3))
    widget.stop_button.click()
    settle(widget)
    assert [layer.name for layer in widget.viewer.layers] == ["cells"]


@pytest.fixture
def done(widget, settle, tmp_path):
    """The widget, once it has deconvolved a file."""
    stack = ne.Stack(camera(PHOTONS).astype("f4"), "ZYX", {"Z": 0.3, "Y": 0.08, "X": 0.08})
    (tmp_path / "in").mkdir()
    ne.write_stack(
        tmp_path / "in/a.ome.tif", with_optics(stack, [Optics(1.2, 520, 1.333, mode="LaserScanningConfocalMicroscopy")])
    )
    widget.viewer.layers.clear()
    widget.launch(lambda: work.open_file(tmp_path / "in/a.ome.tif"))
    settle(widget)
    widget.advanced.controls["iterations"].value = "8"
    widget.forms["optics"].controls["immersion"].value = "oil"
    widget.start()
    settle(widget)
    return widget


def test_the_copied_command_repeats_the_run_with_the_layer_s_scale(done, settle, tmp_path):
    done.viewer.layers["a"].scale = (0.3, 0.1, 0.1)
    done.source.choose(done.viewer.layers["a"])
    done.start()
    settle(done)
    done.copy_command()
    assert run(*shlex.split(QApplication.clipboard().text())[1:]).exit_code == 0
    repeated = ne.open_stack(tmp_path / "in/a_reconstructed.tif").data[:]
    np.testing.assert_allclose(repeated, done.latest.result.data, rtol=1e-3)


def test_a_result_has_a_residual_a_report_and_a_profile(done, settle, qtbot, tmp_path):
    done.profile.line_button.click()
    done.viewer.layers[-1].add_lines([[1.6, 0.1], [1.6, 3.0]] / np.array(0.08))
    qtbot.waitUntil(lambda: done.profile.curves is not None)
    assert list(done.profile.curves.by_name) == ["a", "a reconstructed"]
    done.residual_button.click()
    settle(done)
    assert 0.7 < np.std(done.viewer.layers["a residual"].data / np.sqrt(4 * PHOTONS + 9)) < 3
    done.save_report(tmp_path / "report.html")
    settle(done)
    assert "After, XZ" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_it_shows_the_stack_from_the_side_and_from_above_again(done):
    done.side_view_button.click()
    assert (done.viewer.dims.displayed, done.profile.line_button.isEnabled()) == ((0, 2), False)
    done.side_view_button.click()
    assert (done.viewer.dims.displayed, done.profile.line_button.isEnabled()) == ((1, 2), True)


def test_only_warnings_stay_in_view_and_they_stand_out(done, settle):
    assert done.runner.status.text() == ""
    assert "stops after 8 iterations" in done.details_text.text()
    done.viewer.add_image(camera(PHOTONS[0]).clip(0, 200).round())
    done.start()
    assert not done.runner.status.styleSheet()
    settle(done)
    assert '"NA", "Emission (nm)" and "Pixel size (µm)"' in done.runner.status.text()
    done.forms["optics"].controls["na"].value = "1.2"
    done.forms["optics"].controls["wavelength"].value = "520"
    done.forms["optics"].controls["pixel_size"].value = "0.08"
    done.start()
    settle(done)
    assert "saturated" in done.runner.status.text()
    assert "bold" in done.runner.status.styleSheet()


def test_a_folder_is_reconstructed_with_the_same_settings(done, settle, tmp_path):
    done.reconstruct_folder(tmp_path / "in", tmp_path / "out")
    settle(done)
    np.testing.assert_allclose(ne.open_stack(tmp_path / "out/a.ome.tif").data[:], done.latest.result.data, rtol=1e-3)
    assert not done.batch_table.isHidden()


def test_a_denoised_layer_is_traced_to_its_raw_one(make, train, settle, small_image):
    train.start()
    settle(train)
    widget = make(ReconstructWidget, train.viewer)
    widget.source.choose(train.viewer.layers["noisy denoised"])
    widget.start()
    settle(widget)
    assert "was denoised from noisy" in widget.runner.status.text()


def test_a_profile_s_line_is_hidden_from_the_side(done):
    done.profile.line_button.click()
    shapes = done.viewer.layers[-1]
    done.side_view_button.click()
    assert not shapes.visible
    done.side_view_button.click()
    assert shapes.visible
