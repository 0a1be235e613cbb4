import numpy as np
import pytest
from napari.components import ViewerModel
from qtpy.QtCore import Qt
from qtpy.QtGui import QDesktopServices
from scenes import blobs, camera

import napari_esure as ne
from napari_esure.plugin.apply_widget import ApplyWidget


def make_field(photons):
    return camera(3 + photons * blobs((64, 64))).astype(np.float32)


@pytest.fixture
def widget(make, settle, model_path, tmp_path):
    """The Apply widget after a batch with a file that fails, an empty field, and two channels in a subfolder."""
    (tmp_path / "in/day2").mkdir(parents=True)
    np.save(tmp_path / "in/a.npy", make_field(60))
    np.save(tmp_path / "in/b &amp; c.npy", make_field(0))
    (tmp_path / "in/broken.npy").write_bytes(b"")
    composite = ne.Stack(np.stack([make_field(60), make_field(40)]), "CYX", channels=("GFP", "<b>DAPI</b>"))
    ne.write_stack(tmp_path / "in/day2/d.ome.tif", composite)
    widget = make(ApplyWidget, ViewerModel())
    widget.model.setText(str(model_path))
    widget.subfolders.setChecked(True)
    assert widget.batch_table.isHidden()
    widget.apply_to_folder(tmp_path / "in", tmp_path / "out")
    settle(widget)
    return widget


def click(qtbot, widget, row):
    view = widget.batch_table.view
    middle = view.visualRect(view.model().index(row, 0)).center()
    qtbot.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=middle)


def test_the_table_shows_a_batch_even_if_a_file_failed(widget, monkeypatch, tmp_path):
    model = widget.batch_table.view.model()
    assert [[model.index(row, column).data() for column in range(3)] for row in range(model.rowCount())] == [
        ["broken.npy", "failed", ""],
        ["b &amp; c.npy", "empty", ""],
        ["a.npy", "", ""],
        ["day2/d.ome.tif", "", "GFP"],
        ["day2/d.ome.tif", "", "<b>DAPI</b>"],
    ]
    assert (widget.batch_table.isHidden(), widget.batch_table.heading.text()) == (False, "Check 2 of 4 images")
    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", opened.append)
    widget.batch_table.page_button.click()
    assert opened[0].toLocalFile() == (tmp_path / "out/summary.html").as_posix()


def test_a_click_shows_the_input_beside_its_result_in_place_of_the_last(widget, qtbot, settle, tmp_path):
    click(qtbot, widget, 1)
    settle(widget)
    original, result = widget.viewer.layers
    np.testing.assert_array_equal(original.data, make_field(0))
    np.testing.assert_array_equal(result.data, np.load(tmp_path / "out/b &amp; c.npy"))
    assert (result.contrast_limits, widget.viewer.grid.enabled) == (original.contrast_limits, True)
    assert widget.batch_table.details.text() == "b &amp; c.npy: No specimen shows above the noise."

    click(qtbot, widget, 2)
    click(qtbot, widget, 3)  # while the other is still being read
    settle(widget)
    assert [layer.name for layer in widget.viewer.layers][::2] == [
        "GFP (day2/d.ome.tif)",
        "GFP (day2/d.ome.tif result)",
    ]


def test_a_result_opens_although_its_input_has_gone(widget, qtbot, settle, tmp_path):
    (tmp_path / "in/a.npy").unlink()
    click(qtbot, widget, 2)
    settle(widget)
    assert [layer.name for layer in widget.viewer.layers] == ["a.npy result"]
    assert "does not exist" in widget.runner.status.text()
