"""The raw and the restored values under the shape that was last drawn, as it is moved."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from napari.layers import Shapes
from napari.qt.threading import create_worker
from pyqtgraph import mkColor, mkPen
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QGridLayout, QLabel, QVBoxLayout, QWidget

from napari_esure.errors import InputError
from napari_esure.plugin.channels import colour_of
from napari_esure.plugin.controls import BLUE, ORANGE, Plot, Text, button, laid_out, row
from napari_esure.plugin.layers import Snapshot
from napari_esure.plugin.profiles import Curves, measure_curves
from napari_esure.plugin.shapes import Outline

LAYER_NAME, MARK = "profile", "napari_esure_profile"  # the second is in the metadata of that layer
PAUSE_MS = 40  # between plots, while a shape is dragged
RAW_OPACITY, DARKER_ON_LIGHT = 0.6, 160  # the latter in percent, so that yellow and cyan show on white


class ProfilePlot(QWidget):
    def __init__(self, viewer: Any, *others: QWidget) -> None:
        """The `others` share the row of its buttons."""
        super().__init__()
        self.viewer = viewer
        self.curves: Curves | None = None
        self._raw: list[Any] = []
        self._restored: list[Any] = []
        self._shapes: Any = None
        self._worker: Any = None
        self._asked: Any = None  # what is plotted, since napari signals far more often than that changes
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._measure)
        self.line_button = button("Profile", "Drag a line on the image, to plot it before and after.", self._line)
        self.region_button = button("Trace", "Drag an ellipse on the image, to plot its mean over time.", self._region)
        self.copy_button = button("Copy CSV", "Copy the plotted values, for a spreadsheet.", self.copy)
        self.plot, self.hint = Plot("", "intensity", "Thin lines are raw, and bold ones are restored."), Text()
        corner = QGridLayout(self.plot)  # a row of its own would push Save off a small screen
        corner.setContentsMargins(0, 0, 0, 0)
        corner.addWidget(self.copy_button, 0, 0, Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignRight)
        corner.addWidget(legend := QLabel("thin: raw"), 0, 0, Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignLeft)
        legend.setStyleSheet("background: transparent")
        laid_out(self, QVBoxLayout(), row(*others, self.line_button, self.region_button), self.hint, self.plot)
        self._show("")

    def compare(self, raw: Sequence[Any], restored: Sequence[Any]) -> None:
        self._raw, self._restored = [*raw], [*restored]
        self.region_button.setVisible(restored[0].ndim > 2)
        self.update_soon()

    def follow(self, _: Any = None) -> None:
        """Any Shapes layer serves, once it is selected."""
        if isinstance(active := self.viewer.layers.selection.active, Shapes) and active is not self._shapes:
            self.detach()
            self._shapes = active
            active.events.set_data.connect(self.update_soon)
            active.events.highlight.connect(self.update_soon)
            self.update_soon()

    def detach(self) -> None:
        self._timer.stop()
        if self._shapes is not None:
            self._shapes.events.set_data.disconnect(self.update_soon)
            self._shapes.events.highlight.disconnect(self.update_soon)
            self._shapes = None

    def update_soon(self, _: Any = None) -> None:
        if not self._timer.isActive():
            self._timer.start(PAUSE_MS)

    def redraw(self, _: Any = None) -> None:
        self._asked = None
        self.update_soon()

    def copy(self) -> None:
        if self.curves is not None:
            QApplication.clipboard().setText(self.curves.as_csv())  # type: ignore[union-attr]

    @property
    def _layers(self) -> list[Any]:
        shape = self._restored and self._restored[0].data.shape
        return [each for each in self._raw + self._restored if each in self.viewer.layers and each.data.shape == shape]

    def _line(self) -> None:
        self._start_drawing("add_line", "Drag a line on the image.")

    def _region(self) -> None:
        self._start_drawing("add_ellipse", "Drag an ellipse on the image.")

    def _start_drawing(self, mode: str, hint: str) -> None:
        layers = self.viewer.layers
        if not self._layers:
            return
        if (shapes := next((each for each in layers if MARK in each.metadata), None)) is None:
            # In two dimensions, so that a shape stays in view from frame to frame.
            place = {name: getattr(self._layers[0], name)[-2:] for name in ("scale", "translate", "units")}
            look = {"edge_color": "orange", "face_color": "transparent", "metadata": {MARK: True}}
            shapes = self.viewer.add_shapes(name=LAYER_NAME, ndim=2, **place, **look)
        layers.selection.active, shapes.visible, shapes.mode = shapes, True, mode
        self.hint.setText(hint)

    def _measure(self) -> None:
        shapes, layers = self._shapes, self._layers
        if self._worker is not None:
            return self.update_soon()
        if shapes not in self.viewer.layers or not shapes.nshapes or not layers:
            return self._show(self.hint.text() * (self.curves is None))
        image = layers[0]
        outline = Outline.of(shapes, max(shapes.selected_data, default=shapes.nshapes - 1), image)
        place = np.round(image.world_to_data(self.viewer.dims.point[-image.ndim :])[:-2])
        plane = np.clip(place, 0, np.subtract(image.data.shape[: image.ndim - 2], 1)).astype(int).tolist()
        snapshots = [Snapshot.from_layer(layer) for layer in layers]
        asked = outline.kind, outline.vertices.tolist(), plane, [(id(each.data), each.name) for each in snapshots]
        if asked != self._asked:
            self._asked, self._worker = asked, create_worker(_measuring, snapshots, outline, plane, _start_thread=False)
            self._worker.returned.connect(self._show)
            self._worker.finished.connect(self._on_finished)
            self._worker.start()

    def _on_finished(self) -> None:
        self._worker = None

    def _show(self, found: Curves | str) -> None:
        """Or why there is nothing to show."""
        self.curves, hint = (None, found) if isinstance(found, str) else (found, "")
        self._asked = self._asked if self.curves else None
        self.hint.setText(hint)
        self.plot.setVisible(self.curves is not None)
        self.plot.clear()
        for layer in self._layers if self.curves else ():
            if self.curves and layer.name in self.curves.by_name:
                self.plot.setLabel("bottom", self.curves.label)
                self.plot.plot(self.curves.x, self.curves.by_name[layer.name], pen=self._pen(layer), connect="finite")

    def _pen(self, layer: Any) -> Any:
        colour = mkColor(colour_of(layer.colormap))
        if not colour.saturation():
            colour = mkColor(ORANGE if layer in self._raw else BLUE)
        elif self.viewer.theme == "light":
            colour = colour.darker(DARKER_ON_LIGHT)
        colour.setAlphaF(RAW_OPACITY if layer in self._raw else 1.0)
        return mkPen(colour, width=1 if layer in self._raw else 2)


def _measuring(
    snapshots: Sequence[Snapshot], outline: Outline, plane: list[int]
) -> Generator[None, None, Curves | str]:
    try:
        stacks = [replace(each.stack(), name=each.name) for each in snapshots]  # a curve is found by its layer's name
        return (yield from measure_curves(stacks, outline, plane))
    except InputError as error:
        return str(error)
