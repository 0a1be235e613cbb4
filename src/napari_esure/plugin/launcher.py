"""Two shortcuts into the plugin's widgets.

The command `napari-esure gui` opens napari with the widgets docked. The entry Layers > Filter > Denoise in napari's
menu starts the Denoise widget on the selected layers.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import napari

from napari_esure.errors import InputError
from napari_esure.plugin.files import cells, read_layers
from napari_esure.workflows.sources import ReadOptions

PLUGIN_NAME = "napari-esure"  # as in napari.yaml
DOCKED_WIDGETS = (
    "Noise",
    "Denoise",
    "Apply",
    "Measure",
    "Reconstruct",
)  # the tabs that the `gui` command opens, in their order
DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")  # on Linux, Qt aborts if none of these is set


def open_viewer(inputs: Sequence[Path]) -> napari.Viewer:
    """Open a viewer with these images, or else with a sample, and with the Denoise widget in front."""
    layers = []
    for path in ReadOptions().expand(inputs):
        layers += read_layers(str(path))
    if not layers:
        layers = cells()
    viewer = napari.Viewer()
    for data, layer_kwargs, _ in layers:
        viewer.add_image(data, **layer_kwargs)
    docks = {}
    for name in DOCKED_WIDGETS:
        dock, _ = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, name, tabify=True)
        docks[name] = dock
    docks["Denoise"].raise_()
    return viewer


def launch(inputs: Sequence[Path]) -> None:
    """Open a viewer with these images, and return when the user closes it."""
    if sys.platform == "linux" and not any(os.environ.get(name) for name in DISPLAY_VARIABLES):
        raise InputError("There is no display to open napari on. The other commands need none.")
    open_viewer(inputs)
    napari.run()


def denoise_selected(viewer: napari.Viewer) -> None:
    """Bring the Denoise widget to the front, and have it denoise the selected layers."""
    # napari adds the widget only if it is not open yet. Otherwise it returns the open one, with the user's settings.
    dock, widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Denoise", tabify=True)
    dock.show()
    dock.raise_()
    widget.denoise_selected()
