"""The plot of the recovery curves: how much of a faint spot's or transient's intensity the result keeps."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from napari.utils.theme import get_theme
from pyqtgraph import mkPen
from qtpy.QtCore import Qt

from napari_esure.plugin.plot import BLUE, LINE_WIDTH, ORANGE, Plot
from napari_esure.quality.recovery.curve import RELIABLE_FRACTION

if TYPE_CHECKING:
    from napari_esure.quality.verdict import Verdict

COLOURS = (BLUE, ORANGE, "#2ea04f", "#c45fc4")  # one for each curve; more curves would crowd the plot
LEGEND_OFFSET = (-1, -1)  # screen pixels; negative ones count from the lower right corner, which the curves leave free
LEGEND_SPACING = -8  # screen pixels between its rows; negative, since each has a wide margin of its own
MAX_PERCENT = 105  # the top of the plot, a little over a target that is kept whole


class RecoveryPlot(Plot):
    """A curve for each channel and kind of target, and a dashed line at the fraction that counts as reliable.

    Attributes
    ----------
    curves : list of pyqtgraph.PlotDataItem
        The curves that are shown.
    """

    def __init__(self) -> None:
        super().__init__("peak above background", "% kept", "How much of a faint spot's intensity the result keeps.")
        self.curves: list[Any] = []
        self._legend = self.addLegend(offset=LEGEND_OFFSET, verSpacing=LEGEND_SPACING)
        self.addLine(y=100 * RELIABLE_FRACTION, pen=mkPen("gray", style=Qt.PenStyle.DashLine))
        self.setYRange(0, MAX_PERCENT, padding=0)

    def show_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        """Plot the first few curves of some verdicts, or hide the plot if they have none."""
        for curve in self.curves:
            self.removeItem(curve)
        named_curves = (
            (f"{verdict.name} {kind}" if len(verdicts) > 1 else kind, curve)
            for verdict in verdicts
            for kind, curve in verdict.recovery.items()
        )
        self.curves = [
            # pyqtgraph reads a name as HTML.
            self.plot(curve.amplitudes, 100 * curve.kept, pen=mkPen(colour, width=LINE_WIDTH), name=escape(name))
            for colour, (name, curve) in zip(COLOURS, named_curves, strict=False)
        ]
        self.setVisible(bool(self.curves))

    def match_theme(self, name: str) -> None:
        """Give the plot and its legend the colours of the napari theme with this name."""
        super().match_theme(name)
        text_colour = get_theme(name).text.as_hex()
        for _, label in self._legend.items:
            label.setText(label.text, color=text_colour)
