"""Showing a result next to its original, and giving the user's layout back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from napari.components.grid import GridCanvas
from napari.layers import Image, Shapes
from qtpy.QtCore import QObject, QTimer, Signal
from qtpy.QtWidgets import QHBoxLayout, QWidget

from napari_esure.plugin.controls import button, laid_out
from napari_esure.plugin.work import PREVIEW

PAUSE_MS = 30  # in which the window is drawn
GRID = "shape", "stride", "enabled"


@dataclass
class _Layout:
    """As the user had it: the grid, and whether each layer was visible and showed its name."""

    grid: dict[str, Any]
    layers: WeakKeyDictionary[Any, tuple[bool, bool]] = field(default_factory=WeakKeyDictionary)


_own: WeakKeyDictionary[Any, _Layout] = WeakKeyDictionary()  # by viewer, since all widgets change the same one


class Comparison(QObject):
    """Arranges two sides in the viewer. Each side is a layer, or the layers of a composite."""

    has_sides_changed = Signal(bool)  # whether there is anything to compare

    def __init__(self, viewer: Any, parent: QObject) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self.sides: list[Sequence[Any]] = []
        self._unnamed: list[Any] = []
        self._arrivals = QTimer(self)  # runs out once all of a file's channels have come
        self._arrivals.setSingleShot(True)
        self._arrivals.timeout.connect(self._make_way)

    def compare(self, original: Sequence[Any], result: Sequence[Any], at_once: bool = True) -> None:
        was_previewed = self.sides == [original, result]  # and the user may have flipped to it since
        self.sides = [original, result]
        self.has_sides_changed.emit(True)
        if was_previewed:
            return
        if at_once:
            self.side_by_side()
        else:
            self._note_layout()
            for layer in result:
                layer.visible = False

    def side_by_side(self) -> None:
        self.show_pair(*self.sides)

    def show_pair(self, *sides: Sequence[Any]) -> None:
        """Any two, such as a residual beside the original; the buttons stay with the result."""
        shown = self._present(sides)
        self._show_only([layer for side in shown for layer in side])
        if len(shown) == 2 and (stride := self._stride_between(*shown)):
            self._set_grid({"shape": (1, 2), "stride": stride, "enabled": True})
        elif len(shown) == 2:  # they are mixed up in the list of layers
            self._show_in_place(shown[1])

    def show_alone(self, layers: Sequence[Any]) -> None:
        self._show_in_place(layers)
        # napari 0.10 fails to fit layers that lack some of the viewer's axes.
        self.viewer.fit_to_view(layers=layers if layers[0].ndim == self.viewer.dims.ndim else None)

    def follow_layers(self, _: Any = None) -> None:
        self.has_sides_changed.emit(bool(self._present(self.sides)))
        self._arrivals.start(0)

    def flip(self) -> None:
        if shown := self._present(self.sides):
            self._show_in_place(shown[0] if any(layer.visible for layer in shown[-1]) else shown[-1])

    def restore_layout(self) -> None:
        if own := _own.pop(self.viewer, None):
            for layer, (visible, named) in own.layers.items():
                layer.visible, layer.name_overlay.visible = visible, named
            self._set_grid(own.grid)

    def _make_way(self) -> None:
        """An image that the user adds would lie in one of the panes, under another's name."""
        if own := _own.get(self.viewer):
            images = (layer for layer in self.viewer.layers if isinstance(layer, Image) and layer.visible)
            if new := [layer for layer in images if layer not in own.layers and PREVIEW not in layer.metadata]:
                self.show_alone(new)

    def _stride_between(self, left: Sequence[Any], right: Sequence[Any]) -> int | None:
        """napari fills each cell with so many layers of its list, hidden ones too."""
        layers = self.viewer.layers
        wanted = {layers.index(layer): (0, column) for column, side in enumerate((left, right)) for layer in side}
        for stride in (sign * count for count in range(1, len(layers)) for sign in (1, -1)):
            grid = GridCanvas(shape=(1, 2), stride=stride, enabled=True)
            if all(grid.position(index, layers) == cell for index, cell in wanted.items()):
                return stride
        return None

    def _show_in_place(self, layers: Sequence[Any]) -> None:
        self._show_only(layers)
        self._set_grid({"enabled": False})

    def _set_grid(self, state: dict[str, Any]) -> None:
        """Each cell goes on showing as much of the image as the canvas did."""
        grid, camera = self.viewer.canvas.grid, self.viewer.scene.camera
        if any(getattr(grid, name) != value for name, value in state.items()):
            zoom, centre = camera.zoom, camera.center
            self.viewer.fit_to_view()
            closeness = zoom / camera.zoom
            grid.update(state)
            self.viewer.fit_to_view()
            camera.zoom, camera.center = camera.zoom * closeness, centre

    def _present(self, sides: Sequence[Sequence[Any]]) -> list[list[Any]]:
        return [*filter(None, ([layer for layer in side if layer in self.viewer.layers] for side in sides))]

    def _note_layout(self) -> None:
        own = _own.setdefault(self.viewer, _Layout({name: getattr(self.viewer.canvas.grid, name) for name in GRID}))
        for layer in self.viewer.layers:
            own.layers.setdefault(layer, (layer.visible, layer.name_overlay.visible))

    def _show_only(self, shown: Sequence[Any]) -> None:
        self._note_layout()
        for layer in self.viewer.layers:
            if not isinstance(layer, Shapes) and layer.visible != (layer in shown):
                layer.visible = layer in shown
        self._unnamed = [*shown]
        QTimer.singleShot(PAUSE_MS, self._name_the_next)

    def _name_the_next(self) -> None:
        """One at a time, since each label stalls the window."""
        if self._unnamed and self.viewer in _own:
            overlay = self._unnamed.pop(0).name_overlay
            overlay.font_size, overlay.visible = 10, True
            QTimer.singleShot(PAUSE_MS, self._name_the_next)


class ComparisonButtons(QWidget):
    """The row of buttons that steer a `Comparison`. It shows only while there is something to compare."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        beside = button(
            "Side by side", "Show only the original and the result, next to each other.", comparison.side_by_side
        )
        flip = button("Flip", "Switch between the original and the result, in place.", comparison.flip)
        own = button("My layout", "Bring back the layers and the grid that you had.", comparison.restore_layout)
        laid_out(self, QHBoxLayout(), beside, flip, own)
        self.hide()
        comparison.has_sides_changed.connect(self.setVisible)
