"""The controls of the napari widgets that open files as layers, and that choose how complex data are shown.

Each control hands its work to `launch`, which runs it in the background, and the widget passes the new pixels back to
the control. A layer cannot hold complex values, so it shows their magnitude or phase. The values themselves are in the
layer's backing: the stack that the plugin keeps in its metadata.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from napari.layers import Image
from qtpy.QtWidgets import QCheckBox, QPushButton

from napari_esure.data.display import MAX_COMPOSITE_CHANNELS
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import Menu
from napari_esure.plugin.dialogs import ask_for_folder, ask_to_open
from napari_esure.plugin.layers import BACKING_KEY
from napari_esure.plugin.sources import SourceChoice
from napari_esure.plugin.work import Launch


class OpenMenu(Menu):
    """The menu that opens a file or a folder with the package's own readers, in the background."""

    def __init__(self, comparison: Comparison, launch: Launch) -> None:
        super().__init__("Open…", "Open anything that the command line reads, complex data too.")
        self._comparison = comparison
        self._launch = launch
        self.file_action = self.add_entry("File…", "Open one image file.", self._ask_for_file)
        self.folder_action = self.add_entry(
            "Folder…", "Open a DICOM series, numbered files or a Zarr as one image.", self._ask_for_folder
        )

    def open(self, path: Path) -> None:
        """Begin to read a file or a folder. Its layers come to `add_layers`."""
        self._launch(lambda: work.open_file(path))

    def add_layers(self, opened: work.NewLayers) -> None:
        """Add the layers that were read, and hide any other images, which would cover them or show through."""
        viewer = self._comparison.viewer
        if opened.in_place_of in viewer.layers:
            viewer.layers.remove(opened.in_place_of)
        added = []
        for data, layer_kwargs, _ in opened.layers:
            # A layer has a membership if it shows one channel of a stack, which is `membership.whole`.
            membership = layer_kwargs["metadata"][BACKING_KEY].membership
            if membership and layer_kwargs["name"] in viewer.layers:  # another file has a channel of this name
                layer_kwargs["name"] += f" ({membership.whole.name})"
            added.append(viewer.add_image(data, **layer_kwargs))
        if any(isinstance(layer, Image) and layer not in added for layer in viewer.layers):
            self._comparison.show_alone([layer for layer in added if layer.visible])

    def _ask_for_file(self) -> None:
        if path := ask_to_open(self, "Open an image"):
            self.open(path)

    def _ask_for_folder(self) -> None:
        if path := ask_for_folder(self, "Open a folder as one image"):
            self.open(path)


class ReopenButton(QPushButton):
    """The button that replaces a layer from another reader by a composite: a layer for each channel of its file."""

    def __init__(self, source: SourceChoice, launch: Launch) -> None:
        super().__init__("Reopen as a composite")
        self._source = source
        self._launch = launch
        self.setToolTip("Replace this layer by its file's channels, each in its colour.")
        self.clicked.connect(self._reopen)

    def refresh(self) -> None:
        """Show the button if the chosen layer may hold channels."""
        self.setVisible(_may_hold_channels(self._source.layer))

    def _reopen(self) -> None:
        layer = self._source.layer
        self._launch(lambda: work.open_file(Path(layer.source.path), in_place_of=layer))


def _may_hold_channels(layer: Any) -> bool:
    """Return whether another reader made this layer from a file, with an axis short enough to be channels."""
    if layer is None or not layer.source.path or layer.metadata.get(BACKING_KEY) or layer.ndim <= 2:
        return False
    # The last axis counts too: napari shows channels that are stored pixel by pixel as a narrow strip.
    return any(1 < size <= MAX_COMPOSITE_CHANNELS for size in layer.data.shape[: layer.ndim])


class DecibelsBox(QCheckBox):
    """The check box for showing the magnitude of all complex layers in decibels. It shows only for such data."""

    def __init__(self, source: SourceChoice, launch: Launch) -> None:
        super().__init__("Show magnitude in dB")
        self._source = source
        self._launch = launch
        self.setToolTip("How complex data are shown. The work is done on the complex values.")
        self.clicked.connect(self._rescale_layers)

    def refresh(self) -> None:
        """Show the box if the chosen layer is complex, and tick it if that layer is in decibels."""
        layer = self._source.layer
        backing = None if layer is None else layer.metadata.get(BACKING_KEY)
        self.setVisible(backing is not None and backing.stack.dtype.kind == "c")
        self.setChecked(backing is not None and backing.decibels)

    @staticmethod
    def show_magnitude(rescaled: work.NewMagnitude) -> None:
        """Give a layer its magnitudes on the new scale."""
        rescaled.layer.data = rescaled.backing.shown
        rescaled.layer.metadata[BACKING_KEY] = rescaled.backing
        rescaled.layer.contrast_limits_range = rescaled.contrast_limits
        rescaled.layer.contrast_limits = rescaled.contrast_limits

    def _rescale_layers(self) -> None:
        """Begin to compute each magnitude on the chosen scale. The new values come to `show_magnitude`."""
        magnitudes = []
        for layer in self._source.viewer.layers:
            backing = layer.metadata.get(BACKING_KEY)
            if backing is not None and backing.stack.dtype.kind == "c" and not backing.is_phase:
                magnitudes.append((layer, replace(backing, decibels=self.isChecked())))
        self._launch(lambda: work.rescale_magnitudes(magnitudes))
