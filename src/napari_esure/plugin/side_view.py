"""The button that turns the viewer to show a stack from the side, as Z against X."""

from typing import Any

from qtpy.QtWidgets import QPushButton


class SideViewButton(QPushButton):
    """A button that switches between XY and XZ. It is hidden unless it has been given a stack."""

    def __init__(self, viewer: Any) -> None:
        super().__init__("XZ")
        self._viewer = viewer
        self._z_axis: int | None = None  # counted from the viewer's last axis, so it is negative
        self.setToolTip("Show the stack from the side, or from above again. The slider then moves along Y.")
        self.clicked.connect(self._switch)
        self.hide()

    @property
    def is_side_view(self) -> bool:
        """Whether the viewer shows anything else than the last two axes, which are Y and X."""
        dims = self._viewer.dims
        return tuple(dims.order[-2:]) != (dims.ndim - 2, dims.ndim - 1)

    def offer_for(self, layer_axes: str) -> None:
        """Show the button if a layer with these axes has Z."""
        axes = layer_axes.removesuffix("S")  # napari does not count the axis of RGB
        self._z_axis = axes.index("Z") - len(axes) if "Z" in axes else None
        self.setVisible(self._z_axis is not None)

    def refresh(self) -> None:
        """Name the view that a click gives."""
        self.setText("XY" if self.is_side_view else "XZ")

    def _switch(self) -> None:
        dims = self._viewer.dims
        order = list(range(dims.ndim))
        if not self.is_side_view and self._z_axis is not None:
            order[-2], order[self._z_axis] = order[self._z_axis], order[-2]
        dims.order = order
        self._viewer.fit_to_view()
