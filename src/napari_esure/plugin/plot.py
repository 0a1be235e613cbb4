"""The small plot in which the plugin's widgets show the training curve, the noise and intensity profiles."""

import pyqtgraph
from napari.utils.theme import get_theme
from qtpy.QtCore import QSize

# The two colours of curves, which show on both of napari's themes.
BLUE = "#3a9bdc"
ORANGE = "#e8790c"

PLOT_HEIGHT = 140  # screen pixels; low, because the plot shares the dock with the controls
UNLIMITED_HEIGHT = 2**24 - 1  # screen pixels; the largest that Qt allows a widget
PLOT_MARGINS = (2, 8, 8, 8)  # screen pixels at the left, top, right and bottom
LINE_WIDTH = 2  # screen pixels
DOT_SIZE = 5  # screen pixels


class Plot(pyqtgraph.PlotWidget):  # type: ignore[misc]
    """A plot without zooming or menus.

    Attributes
    ----------
    line, dots : pyqtgraph.PlotDataItem
        A blue line and a series of orange dots. They are empty until their `setData` is called.
    """

    def __init__(self, x_label: str, y_label: str, tooltip: str) -> None:
        super().__init__(enableMenu=False)
        self.setFixedHeight(PLOT_HEIGHT)
        self.setToolTip(tooltip)
        self.setMouseEnabled(x=False, y=False)
        self.hideButtons()
        self.getPlotItem().setContentsMargins(*PLOT_MARGINS)
        for side, label in (("bottom", x_label), ("left", y_label)):
            self.getAxis(side).enableAutoSIPrefix(False)
            self.setLabel(side, label)
        self.line = self.plot(pen=pyqtgraph.mkPen(BLUE, width=LINE_WIDTH))
        self.dots = self.plot(pen=None, symbol="o", symbolSize=DOT_SIZE, symbolPen=None, symbolBrush=ORANGE)

    def let_grow(self) -> None:
        """Allow the plot to be taller than its usual height."""
        self.setMaximumHeight(UNLIMITED_HEIGHT)

    def sizeHint(self) -> QSize:
        """Ask Qt for no more than the least height, so that the dock scrolls only if it must."""
        return QSize(super().sizeHint().width(), PLOT_HEIGHT)

    def match_theme(self, name: str) -> None:
        """Give the background and the axes the colours of the napari theme with this name."""
        theme = get_theme(name)
        text_colour = theme.text.as_hex()
        self.setBackground(theme.background.as_hex())
        for side in ("bottom", "left"):
            self.getAxis(side).setPen(text_colour)
            self.getAxis(side).setTextPen(text_colour)
