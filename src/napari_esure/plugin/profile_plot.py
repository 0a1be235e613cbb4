"""The plot of the raw and the restored intensities under a shape, which follows the shape as the user moves it.

It is part of Denoise, Apply and Reconstruct. A line gives a profile along it, and a region gives a trace of its mean
over time or depth, or its spectrum. `profiles.py` measures them, in the background.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
from napari.layers import Shapes
from napari.qt.threading import create_worker
from pyqtgraph import mkColor, mkPen
from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtWidgets import QApplication, QGridLayout, QVBoxLayout, QWidget

from napari_esure.data.lazy import transpose_lazily
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.plugin.channels import to_hex_colour
from napari_esure.plugin.controls import Text, give_spare_height, lay_out, make_button, make_row
from napari_esure.plugin.curve_axes import find_spectrum_axis, find_trace_axis
from napari_esure.plugin.legend import Legend
from napari_esure.plugin.plot import BLUE, ORANGE, Plot
from napari_esure.plugin.profiles import Curves, measure_curves
from napari_esure.plugin.shapes import Outline
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.sources import take_snapshot

SHAPES_LAYER_NAME = "profile"  # the name of the layer that the buttons add for the user to draw in
SHAPES_LAYER_KEY = "napari_esure_profile"  # in that layer's metadata, so that it is found again if it is renamed
UPDATE_DELAY_MS = 40  # the shortest time between two plots while a shape is dragged
LAYOUT_DELAY_MS = 50  # for Qt to make room for the plot, before it is scrolled to
BUTTON_SPACING = 2  # screen pixels; so that all five buttons of a spectral movie fit beside the dock's scroll bar

# A raw curve is thin and faint, so that the restored one shows through its noise.
RAW_LINE_WIDTH = 1  # screen pixels
RESTORED_LINE_WIDTH = 2  # screen pixels
RAW_OPACITY = 0.6  # where 1 is opaque
LIGHT_THEME_DARKENING = 160  # percent, for `QColor.darker`; so that yellow and cyan show on white


class ProfilePlot(QWidget):
    """The buttons that begin a line or a region, and the plot of what lies under it.

    Parameters
    ----------
    viewer : napari.Viewer
        The viewer in which the user draws.
    *other_buttons : QWidget
        Controls that are put in the same row as the plot's own buttons.

    Attributes
    ----------
    curves : Curves or None
        What is plotted now.
    """

    appeared = Signal(QWidget)  # the plot was hidden and is now shown; it carries this widget

    def __init__(self, viewer: Any, *other_buttons: QWidget) -> None:
        super().__init__()
        self.viewer = viewer
        self.curves: Curves | None = None
        self._raw_layers: list[Any] = []
        self._restored_layers: list[Any] = []
        self._trace_axis: int | None = None  # among the axes of a layer
        self._spectrum_axis: int | None = None  # among the axes of a layer, or of the joined layers if it spans them
        self._spectrum_spans_layers = False  # whether each of its channels is a layer of a composite
        self._wants_spectrum = True  # of a region, where it has a trace too
        self._shapes_layer: Any = None
        self._worker: Any = None
        self._pens: dict[str, Any] = {}  # for the curves that were last asked for, by their names
        self._last_request: Any = None  # what was last measured, since napari signals far more often than that changes
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._start_measuring)
        self._layout_timer = QTimer(self)
        self._layout_timer.setSingleShot(True)
        self._layout_timer.timeout.connect(self._announce_plot)

        self.line_button = make_button(
            "Profile", "Drag a line on the image, to plot it before and after.", self._start_line
        )
        self.region_button = make_button(
            "Trace", "Drag an ellipse on the image, to plot its mean over time.", self._start_trace
        )
        self.spectrum_button = make_button(
            "Spectrum", "Drag an ellipse on the image, to plot its mean in each channel.", self._start_spectrum
        )
        self.copy_button = make_button("Copy CSV", "Copy the plotted values, for a spreadsheet.", self.copy)
        self.plot = Plot("", "intensity", "Thin lines are raw, and bold ones are restored.")
        self.hint = Text()
        self.legend = Legend()
        self.plot.let_grow()

        # The button lies in the plot's corner, because a row of its own would take the plot's room on a small screen.
        corners = QGridLayout(self.plot)
        corners.setContentsMargins(0, 0, 0, 0)
        corners.addWidget(self.copy_button, 0, 0, Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignRight)
        buttons = make_row(*other_buttons, self.line_button, self.region_button, self.spectrum_button)
        buttons.layout().setSpacing(BUTTON_SPACING)  # type: ignore[union-attr]
        lay_out(self, QVBoxLayout(), buttons, self.hint, self.legend, self.plot)
        self._show("")

    def compare(self, raw_layers: Sequence[Any], restored_layers: Sequence[Any]) -> None:
        """Plot these layers from now on."""
        self._raw_layers = list(raw_layers)
        self._restored_layers = list(restored_layers)
        one_layer = _to_plotted_stack(take_snapshot(restored_layers[:1]))
        all_layers = _to_plotted_stack(take_snapshot(restored_layers))
        self._trace_axis = find_trace_axis(one_layer)
        self._spectrum_spans_layers = find_spectrum_axis(one_layer) is None
        self._spectrum_axis = find_spectrum_axis(all_layers if self._spectrum_spans_layers else one_layer)
        self.region_button.setVisible(self._trace_axis is not None)
        self.spectrum_button.setVisible(self._spectrum_axis is not None)
        self.update_soon()

    def follow_selection(self, _: Any = None) -> None:
        """Take the shapes from the viewer's active layer from now on, if that is a Shapes layer."""
        active = self.viewer.layers.selection.active
        if isinstance(active, Shapes) and active is not self._shapes_layer:
            self.detach()
            self._shapes_layer = active
            active.events.set_data.connect(self.update_soon)
            active.events.highlight.connect(self.update_soon)
            self.update_soon()

    def set_drawing_allowed(self, is_allowed: bool) -> None:
        """Enable or disable the buttons, and show or hide the shapes that were drawn with them."""
        if is_allowed == self.line_button.isEnabled():
            return
        for button in (self.line_button, self.region_button, self.spectrum_button):
            button.setEnabled(is_allowed)
        for layer in self.viewer.layers:
            if SHAPES_LAYER_KEY in layer.metadata:
                layer.visible = is_allowed

    def detach(self) -> None:
        """Stop following the Shapes layer."""
        self._timer.stop()
        if self._shapes_layer is not None:
            self._shapes_layer.events.set_data.disconnect(self.update_soon)
            self._shapes_layer.events.highlight.disconnect(self.update_soon)
            self._shapes_layer = None

    def update_soon(self, _: Any = None) -> None:
        """Measure again after a short delay, if the shape, the plane or the layers have changed."""
        if not self._timer.isActive():
            self._timer.start(UPDATE_DELAY_MS)

    def redraw(self, _: Any = None) -> None:
        """Measure and plot again even if nothing has moved, as is needed for the colours of a new theme."""
        self._last_request = None
        self.update_soon()

    def copy(self) -> None:
        """Put the plotted values on the clipboard, as CSV."""
        if self.curves is not None:
            QApplication.clipboard().setText(self.curves.as_csv())  # type: ignore[union-attr]

    @property
    def _plotted_layers(self) -> list[Any]:
        """The raw and the restored layers that are still in the viewer, and have the shape of the result."""
        if not self._restored_layers:
            return []
        shape = self._restored_layers[0].data.shape
        layers = self._raw_layers + self._restored_layers
        return [layer for layer in layers if layer in self.viewer.layers and layer.data.shape == shape]

    @property
    def _shows_spectrum(self) -> bool:
        """Whether a region gives its spectrum, and not its trace."""
        return self._spectrum_axis is not None and (self._wants_spectrum or self._trace_axis is None)

    def _start_line(self) -> None:
        self._start_drawing("add_line", "Drag a line on the image.")

    def _start_trace(self) -> None:
        self._wants_spectrum = False
        self._start_region()

    def _start_spectrum(self) -> None:
        self._wants_spectrum = True
        self._start_region()

    def _start_region(self) -> None:
        self._start_drawing("add_ellipse", "Drag an ellipse on the image.")
        self.update_soon()  # a region that is drawn already is plotted along the other axis

    def _start_drawing(self, mode: str, hint: str) -> None:
        """Select the plot's own Shapes layer, which is added if need be, and put it in one of napari's modes."""
        if not self._plotted_layers:
            return
        shapes = next((layer for layer in self.viewer.layers if SHAPES_LAYER_KEY in layer.metadata), None)
        if shapes is None:
            shapes = self._add_shapes_layer(self._plotted_layers[0])
        self.viewer.layers.selection.active = shapes
        shapes.visible = True
        shapes.mode = mode
        self.hint.setText(hint)

    def _add_shapes_layer(self, image: Any) -> Any:
        return self.viewer.add_shapes(
            name=SHAPES_LAYER_NAME,
            ndim=2,  # so that a shape stays in view from frame to frame
            scale=image.scale[-2:],
            translate=image.translate[-2:],
            units=image.units[-2:],
            edge_color="orange",
            face_color="transparent",
            metadata={SHAPES_LAYER_KEY: True},
        )

    def _start_measuring(self) -> None:
        """Measure in the background under the newest selected shape, or under the newest of all if none is selected."""
        if self._worker is not None:
            self.update_soon()
            return
        shapes = self._shapes_layer
        layers = self._plotted_layers
        if shapes not in self.viewer.layers or not shapes.nshapes or not layers:
            self._show(self.hint.text() if self.curves is None else "")
            return
        shape_index = max(shapes.selected_data, default=shapes.nshapes - 1)
        outline = Outline.from_shape(shapes, shape_index, layers[0])
        plane = self._find_plane_in_view(layers[0])
        images = [[layer] for layer in layers]  # the layers behind each curve
        axis = None
        if not outline.is_line:
            axis = self._spectrum_axis if self._shows_spectrum else self._trace_axis
        if axis is not None and self._shows_spectrum and self._spectrum_spans_layers:
            images = self._list_whole_composites()
            plane.insert(axis, 0)
        elif axis is not None:
            plane[axis] = 0  # all planes along the axis are read, so moving its slider changes nothing
        if images:
            self._start_worker(images, outline, plane, axis)
        else:
            self._show("A spectrum needs the layers of all channels.")

    def _start_worker(
        self, images: Sequence[Sequence[Any]], outline: Outline, plane: list[int], axis: int | None
    ) -> None:
        """Begin to measure a curve for each image, which is one or more layers, unless just that is plotted already."""
        snapshots = [take_snapshot(channels) for channels in images]
        contents = [(id(part.data), part.name) for snapshot in snapshots for part in snapshot.parts]
        request = (outline.shape_type, outline.vertices.tolist(), plane, axis, contents)
        if request == self._last_request:
            return
        self._worker = create_worker(_measure_or_explain, snapshots, outline, plane, axis, _start_thread=False)
        self._last_request = request
        self._pens = {
            snapshot.name: self._make_pen(channels) for snapshot, channels in zip(snapshots, images, strict=True)
        }
        self._worker.returned.connect(self._show)
        self._worker.finished.connect(self._on_finished)
        self._worker.start()

    def _list_whole_composites(self) -> list[list[Any]]:
        """Return the raw layers and the restored layers, but leave out a side that has lost a channel."""
        plotted = self._plotted_layers
        sides = [[layer for layer in side if layer in plotted] for side in (self._raw_layers, self._restored_layers)]
        return [side for side in sides if len(side) == len(self._restored_layers)]

    def _find_plane_in_view(self, image: Any) -> list[int]:
        """Return the index of the plane that the viewer shows, along each of the layer's axes but the last two."""
        position = image.world_to_data(self.viewer.dims.point[-image.ndim :])[:-2]
        last_indices = np.subtract(image.data.shape[: image.ndim - 2], 1)
        return np.clip(np.round(position), 0, last_indices).astype(int).tolist()

    def _announce_plot(self) -> None:
        self.appeared.emit(self)

    def _on_finished(self) -> None:
        self._worker = None

    def _show(self, curves_or_hint: Curves | str) -> None:
        """Plot the curves, or hide the plot and show a text that says why there are none."""
        self.plot.clear()
        if isinstance(curves_or_hint, str):
            self.curves = None
            self._last_request = None
            self.hint.setText(curves_or_hint)
            self.legend.show_pens({})
            self.plot.hide()
            give_spare_height(self.plot, is_wanted=False)
            return
        self.curves = curves_or_hint
        self.hint.setText("")
        self.legend.show_pens({name: self._pens[name] for name in self.curves.by_name})
        if self.plot.isHidden():
            self.plot.show()
            give_spare_height(self.plot)
            self._layout_timer.start(LAYOUT_DELAY_MS)
        self.plot.setLabel("bottom", escape(self.curves.label))  # pyqtgraph reads it as HTML
        for name, values in self.curves.by_name.items():
            self.plot.plot(self.curves.x, values, pen=self._pens[name], connect="finite")

    def _make_pen(self, layers: Sequence[Any]) -> Any:
        """Make a pen in a layer's colour. A grey layer, or several layers, get orange if raw and blue if restored."""
        is_raw = layers[0] in self._raw_layers
        colour = mkColor(to_hex_colour(layers[0].colormap))
        if colour.saturation() == 0 or len(layers) > 1:
            colour = mkColor(ORANGE if is_raw else BLUE)
        elif self.viewer.theme == "light":
            colour = colour.darker(LIGHT_THEME_DARKENING)
        colour.setAlphaF(RAW_OPACITY if is_raw else 1.0)
        return mkPen(colour, width=RAW_LINE_WIDTH if is_raw else RESTORED_LINE_WIDTH)


def _to_plotted_stack(snapshot: Snapshot) -> Stack:
    """Return a snapshot as a stack with the axes of its layer. Several layers are joined along a new first axis."""
    # `to_stack` replaces a name that may be a patient's. A curve is found by its layer's name, so that is put back.
    stack = replace(snapshot.to_stack(), name=snapshot.name)
    if len(snapshot.parts) == 1:
        return stack
    layer_axes = [axis for axis, letter in enumerate(stack.axes) if letter != "C"]
    return transpose_lazily(stack, [stack.axes.index("C"), *layer_axes])


def _measure_or_explain(
    snapshots: Sequence[Snapshot], outline: Outline, plane: list[int], axis: int | None
) -> Generator[None, None, Curves | str]:
    """Return the curves of the layers, or a text that says why they cannot be measured."""
    try:
        stacks = [_to_plotted_stack(snapshot) for snapshot in snapshots]
        return (yield from measure_curves(stacks, outline, plane, axis))
    except InputError as error:
        return str(error)
