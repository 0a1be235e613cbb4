"""Showing a result next to its original in the napari viewer, and giving the user's own layout back afterwards.

The two are put side by side with napari's grid mode, and all other layers but shapes are hidden. Each side is a list
of layers: a single one, or one for each channel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from napari.components.grid import GridCanvas
from napari.layers import Image, Shapes
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QHBoxLayout, QWidget

from napari_esure.plugin.controls import lay_out, make_button
from napari_esure.plugin.layers import PREVIEW_KEY

SIDE_BY_SIDE_SHAPE = (1, 2)  # rows and columns of napari's grid
GRID_PROPERTIES = ("shape", "stride", "enabled")  # those that a comparison changes, and so must put back
NAME_DELAY_MS = 30  # before each layer's name is put on the canvas, so that the window is drawn in between
NAME_FONT_SIZE = 10  # points; the size of the layers' names on the canvas


@dataclass
class _Layout:
    """The viewer as the user had it before a comparison.

    Attributes
    ----------
    grid : dict
        The values of `GRID_PROPERTIES`.
    layers : mapping
        For each layer, whether it was visible, and whether its name was shown on the canvas.
    """

    grid: dict[str, Any]
    layers: WeakKeyDictionary[Any, tuple[bool, bool]] = field(default_factory=WeakKeyDictionary)


# There is one layout for each viewer, not for each widget, since all of a viewer's widgets rearrange the same canvas.
_user_layouts: WeakKeyDictionary[Any, _Layout] = WeakKeyDictionary()


class Comparison(QObject):
    """The arrangement of an original and its result in a viewer.

    Attributes
    ----------
    sides : list
        The layers of the original and those of the result. It is empty until `compare` is called.
    """

    has_sides_changed = Signal(bool)  # carries whether there is anything to compare

    def __init__(self, viewer: Any, parent: QObject) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.sides: list[Sequence[Any]] = []
        self._layers_to_name: list[Any] = []
        self._new_layers_timer = QTimer(self)  # runs out once all of a file's channels have been added
        self._new_layers_timer.setSingleShot(True)
        self._new_layers_timer.timeout.connect(self._show_new_images_alone)

    def compare(self, original: Sequence[Any], result: Sequence[Any], *, at_once: bool = True) -> None:
        """Make these the two sides, and show them. If `at_once` is false, hide the result until the user asks."""
        # A result takes over the layers of its preview, and the user may have flipped to those since.
        is_compared_already = self.sides == [original, result]
        self.sides = [original, result]
        self.has_sides_changed.emit(True)
        if is_compared_already:
            return
        if at_once:
            self.show_side_by_side()
        else:
            self._remember_layout()
            for layer in result:
                layer.visible = False

    def show_side_by_side(self) -> None:
        """Show only the original and the result, next to each other."""
        self.show_pair(*self.sides)

    def show_pair(self, *sides: Sequence[Any]) -> None:
        """Show any two sides next to each other, such as an original and its residual. `self.sides` is kept."""
        shown = self._drop_deleted(sides)
        self._show_only([layer for side in shown for layer in side])
        if len(shown) != 2:
            return
        left, right = shown
        stride = self._find_stride(left, right)
        if stride is None:  # the two sides are mixed up in the list of layers
            self._show_without_grid(right)
        else:
            self._set_grid({"shape": SIDE_BY_SIDE_SHAPE, "stride": stride, "enabled": True})

    def show_alone(self, layers: Sequence[Any]) -> None:
        """Show only these layers, and fit the view to them."""
        self._show_without_grid(layers)
        # napari 0.10 fails to fit layers that lack some of the viewer's axes.
        self.viewer.fit_to_view(layers=layers if layers[0].ndim == self.viewer.dims.ndim else None)

    def follow_layers(self, _: Any = None) -> None:
        """Take note that a layer was added to the viewer or removed from it."""
        self.has_sides_changed.emit(bool(self._drop_deleted(self.sides)))
        self._new_layers_timer.start(0)

    def flip(self) -> None:
        """Show the original alone if the result is visible, and else the result alone."""
        sides = self._drop_deleted(self.sides)
        if not sides:
            return
        is_result_visible = any(layer.visible for layer in sides[-1])
        self._show_without_grid(sides[0] if is_result_visible else sides[-1])

    def restore_layout(self) -> None:
        """Bring back the grid and the visible layers that the user had before any comparison."""
        layout = _user_layouts.pop(self.viewer, None)
        if layout is None:
            return
        for layer, (was_visible, was_named) in layout.layers.items():
            layer.visible = was_visible
            layer.name_overlay.visible = was_named
        self._set_grid(layout.grid)

    def _show_new_images_alone(self) -> None:
        """Show alone any images that were added during a comparison.

        Otherwise they would share a cell of the grid with one of the sides, and appear under that side's name.
        """
        layout = _user_layouts.get(self.viewer)
        if layout is None:
            return
        images = [layer for layer in self.viewer.layers if isinstance(layer, Image) and layer.visible]
        new_images = [layer for layer in images if layer not in layout.layers and PREVIEW_KEY not in layer.metadata]
        if new_images:
            self.show_alone(new_images)

    def _find_stride(self, left: Sequence[Any], right: Sequence[Any]) -> int | None:
        """Return a stride of the grid that puts each side in its own cell, or None if there is none.

        The stride is the number of consecutive layers, hidden ones too, with which napari fills each cell. Its sign
        says from which end of the list it begins.
        """
        layers = self.viewer.layers
        wanted_cells = {layers.index(layer): (0, 0) for layer in left}
        wanted_cells |= {layers.index(layer): (0, 1) for layer in right}
        for count in range(1, len(layers)):
            for stride in (count, -count):
                grid = GridCanvas(shape=SIDE_BY_SIDE_SHAPE, stride=stride, enabled=True)
                if all(grid.position(index, layers) == cell for index, cell in wanted_cells.items()):
                    return stride
        return None

    def _show_without_grid(self, layers: Sequence[Any]) -> None:
        self._show_only(layers)
        self._set_grid({"enabled": False})

    def _set_grid(self, properties: dict[str, Any]) -> None:
        """Change the grid, and zoom so that each cell shows as much of the image as the canvas did."""
        grid = self.viewer.canvas.grid
        if all(getattr(grid, name) == value for name, value in properties.items()):
            return
        camera = self.viewer.scene.camera
        zoom = camera.zoom
        centre = camera.center
        self.viewer.fit_to_view()
        relative_zoom = zoom / camera.zoom  # 1 if the whole image was in view
        grid.update(properties)
        self.viewer.fit_to_view()
        camera.zoom = camera.zoom * relative_zoom
        camera.center = centre

    def _drop_deleted(self, sides: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Return the sides without the layers that have left the viewer. A side with none left is dropped."""
        remaining = [[layer for layer in side if layer in self.viewer.layers] for side in sides]
        return [side for side in remaining if side]

    def _remember_layout(self) -> None:
        """Note the state of the grid and of each layer, unless it has been noted before."""
        grid = {name: getattr(self.viewer.canvas.grid, name) for name in GRID_PROPERTIES}
        layout = _user_layouts.setdefault(self.viewer, _Layout(grid))
        for layer in self.viewer.layers:
            layout.layers.setdefault(layer, (layer.visible, layer.name_overlay.visible))

    def _show_only(self, shown: Sequence[Any]) -> None:
        """Show these layers with their names, and hide the others. Shapes stay, since profiles are drawn with them."""
        self._remember_layout()
        for layer in self.viewer.layers:
            is_wanted = layer in shown
            if not isinstance(layer, Shapes) and layer.visible != is_wanted:
                layer.visible = is_wanted
        self._layers_to_name = list(shown)
        QTimer.singleShot(NAME_DELAY_MS, self._name_next_layer)

    def _name_next_layer(self) -> None:
        """Put one layer's name on the canvas, and schedule the next, since drawing each name stalls the window."""
        if self._layers_to_name and self.viewer in _user_layouts:
            overlay = self._layers_to_name.pop(0).name_overlay
            overlay.font_size = NAME_FONT_SIZE
            overlay.visible = True
            QTimer.singleShot(NAME_DELAY_MS, self._name_next_layer)


class ComparisonButtons(QWidget):
    """The row of buttons that steer a `Comparison`. It shows only while there is something to compare."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        side_by_side = make_button(
            "Side by side", "Show only the original and the result, next to each other.", comparison.show_side_by_side
        )
        flip = make_button("Flip", "Switch between the original and the result, in place.", comparison.flip)
        own = make_button("My layout", "Bring back the layers and the grid that you had.", comparison.restore_layout)
        lay_out(self, QHBoxLayout(), side_by_side, flip, own)
        self.hide()
        comparison.has_sides_changed.connect(self.setVisible)
