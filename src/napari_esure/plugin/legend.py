"""The legend of a plot, as a text above it, so that it covers no curve and wraps in a narrow dock."""

from collections.abc import Mapping
from html import escape

from qtpy.QtCore import Qt
from qtpy.QtGui import QPen
from qtpy.QtWidgets import QLabel

THIN_LINE = "──"
BOLD_LINE = "━━"
MAX_NAME_WIDTH = 260  # screen pixels; a longer name loses its middle, so that its entry fits across the dock


class Legend(QLabel):
    """The name of each curve, after a short line of its colour and weight."""

    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.RichText)
        self.setWordWrap(True)
        self.setMinimumWidth(1)  # so that a long name does not widen the dock

    def show_pens(self, pens: Mapping[str, QPen]) -> None:
        """List these curves, which are given as their pens by their names. With none, the legend is hidden."""
        entries = [self._format_entry(name, pen) for name, pen in pens.items()]
        self.setText("&nbsp; ".join(entries))
        self.setVisible(bool(entries))

    def _format_entry(self, name: str, pen: QPen) -> str:
        line = BOLD_LINE if pen.width() > 1 else THIN_LINE
        sample = f'<span style="color: {pen.color().name()}">{line}</span>'
        short_name = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideMiddle, MAX_NAME_WIDTH)
        return f'<span style="white-space: nowrap">{sample} {escape(short_name)}</span>'
