"""Ways in: the `gui` command, and Layers > Filter > Denoise."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import napari

from napari_esure.errors import InputError
from napari_esure.plugin.files import cells, read_layers
from napari_esure.workflows.sources import ReadOptions

PLUGIN = "napari-esure"


def open_viewer(inputs: Sequence[Path]) -> napari.Viewer:
    layers = [layer for path in ReadOptions().expand(inputs) for layer in read_layers(str(path))] or cells()
    viewer = napari.Viewer()
    for data, look, _ in layers:
        viewer.add_image(data, **look)
    docks = [
        viewer.window.add_plugin_dock_widget(PLUGIN, name, tabify=True)[0] for name in ("Noise", "Denoise", "Apply")
    ]
    docks[1].raise_()
    return viewer


def launch(inputs: Sequence[Path]) -> None:
    displays = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(map(os.environ.get, displays)):  # Qt would abort the process
        raise InputError("There is no display to open napari on. The other commands need none.")
    open_viewer(inputs)
    napari.run()


def denoise_selected(viewer: napari.Viewer) -> None:
    dock, widget = viewer.window.add_plugin_dock_widget(PLUGIN, "Denoise", tabify=True)
    dock.show()
    dock.raise_()
    widget.denoise_selected()
