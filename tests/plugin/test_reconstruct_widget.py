import numpy as np
import pytest
from napari.components import ViewerModel
from scenes import blobs, blurred, camera, gaussian_psf, rmse, white

import napari_esure as ne
from napari_esure.data.optics import Optics, with_optics
from napari_esure.plugin import reconstructing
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
