"""Showing a result next to its original, and giving the user's layout back."""

from collections.abc import Sequence
from typing import Any

from qtpy.QtWidgets import QHBoxLayout, QWidget

from napari_esure.plugin.controls import button, laid_out


class Comparison(QWidget):
    def __init__(self, viewer: Any) -> None:
        super().__init__()
        self.viewer = viewer
        self.pair: list[Any] = []
        self._own_grid: dict[str, Any] | None = None
        self._own_layers: list[tuple[Any, bool, bool]] = []
        beside = button("Side by side", "Show only the original and the result, next to each other.", self.side_by_side)
        flip = button("Flip", "Switch between the original and the result, in place.", self.flip)
        own = button("My layout", "Bring back the layers and the grid that you had.", self.restore_layout)
        laid_out(self, QHBoxLayout(), beside, flip, own)
        self.hide()

    def compare(self, original: Any, result: Any) -> None:
        self.pair = [original, result]
        self.show()
        self.side_by_side()

    def side_by_side(self) -> None:
        self.show_pair(*self.pair)

    def show_pair(self, *layers: Any) -> None:
        """Any two, such as a residual beside the original; the buttons stay with the result."""
        shown = self._present(layers)
        self._show_only(shown)
        if len(shown) == 2:
            order = [self.viewer.layers.index(layer) for layer in shown]
            self._set_grid({"shape": (1, 2), "stride": 1 if order[0] < order[1] else -1, "enabled": True})

    def flip(self) -> None:
        if shown := self._present(self.pair):
            self._show_only(shown[:1] if shown[-1].visible else shown[-1:])
            self._set_grid({"enabled": False})

    def restore_layout(self) -> None:
        if self._own_grid is not None:
            for layer, visible, named in self._own_layers:
                layer.visible, layer.name_overlay.visible = visible, named
            self._set_grid(self._own_grid)
        self._own_grid, self._own_layers = None, []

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

    def _present(self, layers: Sequence[Any]) -> list[Any]:
        return [layer for layer in layers if layer in self.viewer.layers]

    def _show_only(self, shown: list[Any]) -> None:
        grid = self.viewer.canvas.grid
        self._own_grid = self._own_grid or {name: getattr(grid, name) for name in ("shape", "stride", "enabled")}
        known = [layer for layer, *_ in self._own_layers]
        self._own_layers += [(a, a.visible, a.name_overlay.visible) for a in self.viewer.layers if a not in known]
        for layer in self.viewer.layers:
            layer.visible = layer in shown
        for layer in shown:
            layer.name_overlay.visible, layer.name_overlay.font_size = True, 10
