"""The controls in which the user of a napari widget chooses its source: the image that it is to work on.

The source is one layer, or all layers of a composite, which are the channels of one image. Other selected layers can
be worked on in the same run, and the axes can be typed where they are wrong. Work is given a `Snapshot`: the image's
layers as they are at that moment.
"""

import html
from collections.abc import Sequence
from typing import Any

from napari.layers import Image
from qtpy.QtWidgets import QCheckBox, QLineEdit

from napari_esure.errors import InputError
from napari_esure.plugin.channels import join_snapshots
from napari_esure.plugin.controls import LayerChoice
from napari_esure.plugin.grouping import find_composite
from napari_esure.plugin.layers import PREVIEW_KEY
from napari_esure.plugin.snapshot import Snapshot


def list_usable_layers(viewer: Any) -> list[Any]:
    """Return the viewer's layers, less the previews."""
    return [layer for layer in viewer.layers if PREVIEW_KEY not in layer.metadata]


def take_snapshot(channels: Sequence[Any]) -> Snapshot:
    """Return one image, as it is now, from the layers that hold its channels."""
    return join_snapshots([Snapshot.from_layer(layer) for layer in channels])


class SourceChoice(LayerChoice):
    """The drop-down list of image layers, in which the user chooses the one that a widget works on."""

    def __init__(self, viewer: Any) -> None:
        super().__init__(Image, "The image layer to work on.")
        self.viewer = viewer

    def require_layer(self) -> Any:
        """Return the chosen layer, or tell the user how to get one."""
        if self.layer is None:
            raise InputError("There is no image layer. Open an image, or try File > Open Sample > eSURE denoiser.")
        return self.layer

    def find_channel_layers(self, layer: Any) -> list[Any]:
        """Return the layers of the composite that `layer` belongs to, itself included. None gives an empty list."""
        if layer is None:
            return []
        return find_composite(layer, list_usable_layers(self.viewer))

    def follow_selection(self, _: Any = None) -> None:
        """Choose the layer that is active in the viewer, if it is an image."""
        self.choose(self.viewer.layers.selection.active)


class AllChannelsBox(QCheckBox):
    """The check box for treating all channels of a composite as one image. It shows only for a composite."""

    def __init__(self, source: SourceChoice) -> None:
        super().__init__()
        self._source = source
        self.setChecked(True)

    def find_image_layers(self, layer: Any) -> list[Any]:
        """Return the layers that count as one image with `layer`, which is among them."""
        return self._source.find_channel_layers(layer) if self.isChecked() else [layer]

    def snapshot_image(self, layer: Any) -> Snapshot:
        """Return the image that `layer` belongs to, as it is now."""
        return take_snapshot(self.find_image_layers(layer))

    def refresh(self) -> None:
        """Describe the channels of the chosen layer."""
        channels = self._source.find_channel_layers(self._source.layer)
        names = ", ".join(channel.name for channel in channels)
        self.setText(f"All {len(channels)} channels")
        # Qt wraps a tooltip only if it is markup.
        self.setToolTip(f"<p>Work on these as one image: {html.escape(names)}")
        self.setVisible(len(channels) > 1)


class OtherLayersBox(QCheckBox):
    """The check box for working on the other selected images too. It shows only if there are any."""

    def __init__(self, source: SourceChoice) -> None:
        super().__init__("Also the other selected layers")
        self._source = source
        self.setToolTip("One model serves all of them, and each gets its own result.")

    def list_chosen_layers(self) -> list[Any]:
        """Return the selected image layers if the box is ticked, and otherwise none."""
        return self._list_selected_images() if self.isChecked() else []

    def refresh(self) -> None:
        """Show the box if an image is selected besides the chosen one and its channels."""
        channels = self._source.find_channel_layers(self._source.layer)
        self.setVisible(any(layer not in channels for layer in self._list_selected_images()))

    def _list_selected_images(self) -> list[Any]:
        viewer = self._source.viewer
        selected = [layer for layer in list_usable_layers(viewer) if layer in viewer.layers.selection]
        return [layer for layer in selected if isinstance(layer, Image)]


class AxesEdit(QLineEdit):
    """The text box for the axes of the source, for when those of the layer or its file are wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.setPlaceholderText("from the layer or its file")
        self.setToolTip("A letter for each axis, as in TZCYX. S is RGB; Q is unrelated images.")

    @property
    def given(self) -> str | None:
        """Return what was typed, or None if the box is empty."""
        return self.text().strip() or None
