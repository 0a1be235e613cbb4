"""The controls that open files as layers, and that choose how complex data are shown."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from napari.layers import Image
from qtpy.QtWidgets import QCheckBox, QPushButton

from napari_esure.data.display import MAX_CHANNELS
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import Menu, ask_for_folder, ask_to_open
from napari_esure.plugin.layers import BACKING
from napari_esure.plugin.sources import SourceChoice
from napari_esure.plugin.work import Launch


class OpenMenu(Menu):
    """Opens a file or a folder with the package's own readers, in the background."""

    def __init__(self, comparison: Comparison, launch: Launch) -> None:
        super().__init__("Open…", "Open anything that the command line reads, complex data too.")
        self._comparison = comparison
        self._launch = launch
        self.file_action = self.offer("File…", "Open one image file.", self._ask_for_file)
        self.folder_action = self.offer(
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
        for data, look, _ in opened.layers:
            member = look["metadata"][BACKING].member
            if member and look["name"] in viewer.layers:  # another file has a channel of this name
                look["name"] += f" ({member.whole.name})"
            added.append(viewer.add_image(data, **look))
        if any(isinstance(layer, Image) and layer not in added for layer in viewer.layers):
            self._comparison.show_alone([layer for layer in added if layer.visible])

    def _ask_for_file(self) -> None:
        if path := ask_to_open(self, "Open an image"):
            self.open(path)

    def _ask_for_folder(self) -> None:
        if path := ask_for_folder(self, "Open a folder as one image"):
            self.open(path)


class ReopenButton(QPushButton):
    """Replaces a layer that another reader made by the channels of its file."""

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
    if layer is None or not layer.source.path or layer.metadata.get(BACKING) or layer.ndim <= 2:
        return False
    shortest_axis = min(layer.data.shape[: layer.ndim - 2])
    return bool(1 < shortest_axis <= MAX_CHANNELS)


class DecibelsBox(QCheckBox):
    """Whether all layers of complex data show their magnitude in decibels. It shows only for such a source."""

    def __init__(self, source: SourceChoice, launch: Launch) -> None:
        super().__init__("Show magnitude in dB")
        self._source = source
        self._launch = launch
        self.setToolTip("How complex data are shown. The work is done on the complex values.")
        self.clicked.connect(self._rescale_layers)

    def refresh(self) -> None:
        """Say how the chosen layer is shown now."""
        layer = self._source.layer
        backing = None if layer is None else layer.metadata.get(BACKING)
        self.setVisible(backing is not None and backing.stack.dtype.kind == "c")
        self.setChecked(backing is not None and backing.decibels)

    @staticmethod
    def show_view(view: work.NewView) -> None:
        """Give a layer its magnitudes on the new scale."""
        view.layer.data = view.backing.shown
        view.layer.metadata[BACKING] = view.backing
        view.layer.contrast_limits_range = view.limits
        view.layer.contrast_limits = view.limits

    def _rescale_layers(self) -> None:
        magnitudes = []
        for layer in self._source.viewer.layers:
            backing = layer.metadata.get(BACKING)
            if backing is not None and backing.stack.dtype.kind == "c" and not backing.is_phase:
                magnitudes.append((layer, replace(backing, decibels=self.isChecked())))
        self._launch(lambda: work.change_view(magnitudes))
