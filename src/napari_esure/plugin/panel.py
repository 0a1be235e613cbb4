"""The scrolling panel that each of the plugin's widgets is, and its connections to the events of napari's viewer.

The viewer outlives a widget that the user closes, so the panel keeps a list of its connections and undoes them.
"""

from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QEvent, QSize, Qt
from qtpy.QtWidgets import QComboBox, QFrame, QScrollArea, QSizePolicy, QVBoxLayout, QWidget

from napari_esure.plugin.controls import lay_out
from napari_esure.plugin.plot import Plot

PANEL_WIDTH = 350  # screen pixels; room for the controls, and still for the canvas on a small screen
PREFERRED_HEIGHT = 500  # screen pixels; controls that do not fit are scrolled to
MIN_CHOICE_WIDTH = 90  # screen pixels; a drop-down list may shrink to this, so a long entry does not widen the dock
CONTENT_MARGINS = (6, 4, 6, 4)  # screen pixels at the left, top, right and bottom


class Panel(QWidget):
    """A column of controls, which follows the viewer's events until napari removes it.

    Attributes
    ----------
    scroll_area : QScrollArea
        Holds the controls, but for any footer, which stays in view under it.
    """

    def __init__(self, viewer: Any) -> None:
        super().__init__()
        # napari gives plugins a proxy of the viewer, which would wrap every layer anew, so that `is` would fail.
        self.viewer = getattr(viewer, "__wrapped__", viewer)
        self.scroll_area = QScrollArea()
        self.scroll_area.setWidgetResizable(True)
        self.scroll_area.setFrameShape(QFrame.Shape.NoFrame)
        self.scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._links: list[tuple[Any, Callable[..., None]]] = []
        self.follow(self.viewer.events.theme, self._match_theme)

    def follow(self, emitter: Any, method: Callable[..., None]) -> None:
        """Have `method` called once by `build`, and from then on at each event of one of the viewer's emitters."""
        self._links.append((emitter, method))

    def build(self, *parts: QWidget, footer: QWidget | None = None) -> None:
        """Lay the parts out from top to bottom, and begin to follow the viewer."""
        layout = QVBoxLayout()
        content = lay_out(QWidget(), layout, *parts)
        layout.setContentsMargins(*CONTENT_MARGINS)
        layout.addStretch()
        for choice in content.findChildren(QComboBox):
            choice.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
            choice.setMinimumWidth(MIN_CHOICE_WIDTH)
        self.scroll_area.setWidget(content)
        column = QVBoxLayout()
        column.setSpacing(0)
        lay_out(self, column, self.scroll_area)
        if footer is not None:
            footer.layout().setContentsMargins(*CONTENT_MARGINS)  # type: ignore[union-attr]
            column.addWidget(footer)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setMinimumWidth(PANEL_WIDTH)
        for emitter, method in self._links:
            emitter.connect(method)
            method()

    def scroll_to(self, part: QWidget) -> None:
        """Scroll as little as is needed to bring a part into view."""
        self.scroll_area.ensureWidgetVisible(part, 0, 0)

    def detach(self) -> None:
        """Stop following the viewer."""
        for emitter, method in self._links:
            emitter.disconnect(method)

    def sizeHint(self) -> QSize:
        """Tell Qt the size that the panel would like."""
        return QSize(PANEL_WIDTH, PREFERRED_HEIGHT)

    def changeEvent(self, event: QEvent | None) -> None:
        """Detach when the panel loses its parent, which is how napari removes a dock. No close event comes."""
        if event is not None and event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.detach()
        super().changeEvent(event)

    def _match_theme(self, _: Any = None) -> None:
        for plot in self.findChildren(Plot):
            plot.match_theme(self.viewer.theme)
