"""In a real viewer, which needs a display."""

import napari
import numpy as np
import pytest
import tifffile
from qtpy.QtCore import QPoint, QRect, QThreadPool
from qtpy.QtWidgets import QTabBar
from scenes import blobs, blurred, camera, gaussian_psf, rmse

import napari_esure as ne
from napari_esure.data import sample_images
from napari_esure.data.optics import Optics, with_optics
from napari_esure.plugin.launcher import DOCKED_WIDGETS, PLUGIN_NAME, open_viewer
from napari_esure.plugin.plot import PLOT_HEIGHT


def open_widget(viewer, name, steps=None):
    widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, name)[1]
    if steps:
        widget.advanced.controls["steps"].value = str(steps)
    return widget


@pytest.fixture
def viewer(qtbot):
    viewer = napari.Viewer()
    window = viewer.window
    yield viewer
    if hasattr(window, "_qt_window"):  # a test may have closed it
        viewer.close()


def test_the_menu_denoises_a_sample(viewer, settle):
    from napari._app_model import get_app_model

    (original,) = viewer.open_sample(PLUGIN_NAME, "cells")
    noise, train = open_widget(viewer, "Noise"), open_widget(viewer, "Denoise", steps=3)
    noise.measure_button.click()
    settle(noise)
    assert "photon noise" in noise.summary.text()
    assert "napari-esure.denoise" in [
        item.command.id for item in get_app_model().menus.get_menu("napari/layers/filter") if hasattr(item, "command")
    ]
    get_app_model().commands.execute_command("napari-esure.denoise").result()
    settle(train)
    clean = sample_images.make_cells().clean
    assert rmse(viewer.layers["cells denoised"].data, clean) < 0.4 * rmse(original.data, clean)
    assert viewer.canvas.grid.enabled
    assert "cells: noise fell from" in train.verdict.text()
    assert "95% interval" in train.details_text.text()
    percent_kept = train.recovery_plot.curves[0].yData
    assert percent_kept[0] < 90 < percent_kept[-1]
    for widget in (noise, train):
        content = widget.scroll_area.widget()
        assert content.minimumSizeHint().width() < widget.minimumWidth() - 15  # room for a scroll bar


def test_saving_a_result_keeps_what_napari_dropped(viewer, settle, model_path, noisy, tmp_path):
    stack = np.stack([noisy, noisy.T, noisy[::-1], noisy[:, ::-1], noisy.T[::-1]])
    tifffile.imwrite(
        tmp_path / "in.tif",
        stack,
        imagej=True,
        resolution=(4, 4),
        metadata={"axes": "TYX", "unit": "um", "finterval": 2},
    )
    viewer.open(tmp_path / "in.tif", plugin=None)
    apply = open_widget(viewer, "Apply")
    apply.model.setText(str(model_path))
    apply.apply()
    settle(apply)
    apply.save_result_button.save(tmp_path / "button.tif")
    settle(apply)
    viewer.layers[-1].save(str(tmp_path / "menu.tif"), plugin=PLUGIN_NAME)
    for name in ("button.tif", "menu.tif"):
        saved = ne.open_stack(tmp_path / name)
        assert (saved.axes, saved.scale) == ("TYX", {"X": 0.25, "Y": 0.25, "T": 2})


@pytest.fixture
def small_window(qtbot, tmp_path):
    """The window of `napari-esure gui` on a small screen, with two channels."""
    channels = camera(blurred(200.0 * blobs((48, 48)), gaussian_psf((1, 1))))
    stack = ne.Stack(np.stack([channels, channels.T]), "CYX", {"Y": 0.08, "X": 0.08}, ("GFP", "RFP"))
    ne.write_stack(tmp_path / "two.ome.tif", with_optics(stack, [Optics(1.2, 520, 1.333, "confocal")] * 2))
    viewer = open_viewer([tmp_path / "two.ome.tif"])
    viewer.window.resize(1280, 720)
    yield viewer
    viewer.close()


def is_wholly_in_view(part):
    return part.visibleRegion().boundingRect() == QRect(QPoint(0, 0), part.size())


def test_the_tabs_names_fit(small_window, qtbot):
    bars = small_window.window._qt_window.findChildren(QTabBar)
    (bar,) = (bar for bar in bars if bar.isVisible() and bar.count() == len(DOCKED_WIDGETS))
    assert tuple(bar.tabText(index) for index in range(bar.count())) == DOCKED_WIDGETS
    qtbot.waitUntil(lambda: bar.sizeHint().width() <= bar.width())


@pytest.mark.parametrize("name", ["Denoise", "Apply", "Reconstruct"])
def test_save_stays_in_view_and_the_plot_takes_spare_room(small_window, qtbot, settle, model_path, name):
    dock, widget = small_window.window.add_plugin_dock_widget(PLUGIN_NAME, name)
    dock.raise_()
    if name == "Apply":
        widget.model.setText(str(model_path))
        widget.apply()
    else:
        widget.advanced.controls["steps"].value = "1"
        widget.start()
    settle(widget)
    widget.profile.line_button.click()
    small_window.layers[-1].add_lines([[20, 2], [20, 44]])
    plot = widget.profile.plot
    qtbot.waitUntil(lambda: plot.isVisible() and is_wholly_in_view(plot))
    widget.scroll_area.verticalScrollBar().setValue(0)
    assert is_wholly_in_view(widget.save_result_button)
    assert small_window.window._qt_window.height() == 720

    widget.runner.status.setText("")  # any warnings would take the room
    small_window.window.resize(1280, 980)
    qtbot.waitUntil(lambda: plot.height() > 1.5 * PLOT_HEIGHT)


def test_closing_the_dock_stops_the_work(viewer, qtbot, settle, noisy):
    viewer.add_image(noisy)
    train = open_widget(viewer, "Denoise", steps=100_000)
    train.start()
    qtbot.waitUntil(lambda: len(viewer.layers) == 2, timeout=60_000)
    viewer.window.remove_dock_widget(train)
    settle(train)
    assert len(viewer.layers) == 1


def test_closing_the_viewer_stops_the_work(viewer, qtbot, noisy):
    viewer.add_image(noisy)
    open_widget(viewer, "Denoise", steps=100_000).start()
    qtbot.waitUntil(lambda: len(viewer.layers) == 2, timeout=60_000)
    viewer.close()
    qtbot.waitUntil(lambda: QThreadPool.globalInstance().activeThreadCount() == 0, timeout=20_000)
