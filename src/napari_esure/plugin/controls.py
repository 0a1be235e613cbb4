"""Small Qt controls that all of the plugin's widgets use, and helpers that arrange controls in rows and forms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qtpy.QtCore import QPoint, Qt
from qtpy.QtGui import QColor, QIcon, QPainter, QPixmap, QPolygon
from qtpy.QtWidgets import (
    QBoxLayout,
    QCheckBox,
    QComboBox,
    QFormLayout,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QMenu,
    QPushButton,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

WARNING_STYLE = "font-weight: bold; border-left: 4px solid #e69f00; padding-left: 4px"  # it suits both themes
CHECK_BOX_COLUMNS = 3  # as many of the findings' names as fit across a dock

# The arrow beside the title of a section that can be opened. Its corners are x and y in its icon.
ARROW_SIDE = 48  # pixels; more than is shown, so that it is sharp on any screen
ARROW_COLOUR = "#868e93"
CLOSED_ARROW = ((12, 8), (40, 24), (12, 40))
OPEN_ARROW = ((8, 12), (40, 12), (24, 40))


class Text(QLabel):
    """A label that takes no room while it is empty. It never reads its text as markup, which a file's name may hold."""

    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setMinimumWidth(1)  # so that a long word does not widen the dock
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.hide()

    def setText(self, text: str | None) -> None:
        """Show the text, or hide the label if there is none."""
        super().setText(text)
        if self.styleSheet() == WARNING_STYLE:  # any other style, such as a heading's, stays
            self.setStyleSheet("")
        self.setVisible(bool(text))

    def show_warning(self, text: str) -> None:
        """Show a text so that it stands out, until the next is set."""
        self.setText(text)
        self.setStyleSheet(WARNING_STYLE)


class Menu(QPushButton):
    """A button that opens a menu, for actions that are needed less often."""

    def __init__(self, text: str, tooltip: str) -> None:
        super().__init__(text)
        self.setToolTip(tooltip)
        self._menu = QMenu(self)
        self._menu.setToolTipsVisible(True)
        self.setMenu(self._menu)

    def add_entry(self, text: str, tooltip: str, action: Callable[[], Any]) -> Any:
        """Add an entry that calls `action`, and return its `QAction`."""
        entry: Any = self._menu.addAction(text)
        entry.setToolTip(tooltip)
        entry.triggered.connect(action)
        return entry


class EditableChoice(QComboBox):
    """A drop-down list of usual values, in which another can be typed. It is used as magicgui's controls are."""

    def __init__(self, choices: Sequence[str], tooltip: str) -> None:
        super().__init__()
        self.setEditable(True)
        self.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.addItems(["", *choices])
        self.lineEdit().setToolTip(tooltip)  # type: ignore[union-attr]
        self.setToolTip(tooltip)

    @property
    def native(self) -> "EditableChoice":
        """The Qt widget, which is this control itself."""
        return self

    @property
    def value(self) -> str:
        """The text that is chosen or typed."""
        return self.currentText()

    @value.setter
    def value(self, text: str) -> None:
        self.setCurrentText(text)

    def setPlaceholderText(self, text: str | None) -> None:
        """Show a text while nothing is chosen or typed."""
        self.lineEdit().setPlaceholderText(text)  # type: ignore[union-attr]


class CheckBoxes(QWidget):
    """A grid of check boxes, one for each name. It is used as magicgui's controls are.

    Attributes
    ----------
    boxes : dict
        The check boxes, by their names.
    """

    def __init__(self, tooltips: Mapping[str, str]) -> None:
        super().__init__()
        self.boxes = {name: QCheckBox(name) for name in tooltips}
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        for index, (name, box) in enumerate(self.boxes.items()):
            box.setToolTip(tooltips[name])
            row, column = divmod(index, CHECK_BOX_COLUMNS)
            grid.addWidget(box, row, column)
            grid.setColumnStretch(column, 1)

    @property
    def native(self) -> "CheckBoxes":
        """The Qt widget, which is this control itself."""
        return self

    @property
    def value(self) -> str:
        """The names that are ticked, with commas between them."""
        return ",".join(name for name, box in self.boxes.items() if box.isChecked())

    @value.setter
    def value(self, names: str) -> None:
        for name, box in self.boxes.items():
            box.setChecked(name in names.split(","))


class LayerChoice(QComboBox):
    """A drop-down list of the viewer's layers of one type.

    Parameters
    ----------
    layer_type : type or tuple of types
        The class of the layers that are listed, such as `napari.layers.Image`.
    tooltip : str
        What the layer is used for.
    none_text : str, optional
        The text of a first entry that stands for no layer. Without it there is no such entry.
    """

    def __init__(self, layer_type: type | tuple[type, ...], tooltip: str, none_text: str | None = None) -> None:
        super().__init__()
        self._layer_type = layer_type
        self._none_text = none_text
        self._layers: list[Any] = []
        self.setToolTip(tooltip)

    @property
    def layer(self) -> Any:
        """The layer that is chosen, or None."""
        return self._layers[self.currentIndex()] if self.currentIndex() >= 0 else None

    def choose(self, layer: Any) -> None:
        """Choose a layer, if it is in the list."""
        if layer in self._layers:
            self.setCurrentIndex(self._layers.index(layer))

    def offer(self, layers: Sequence[Any]) -> None:
        """List those of `layers` that are of the right type. Signal a change only if the choice could not be kept."""
        chosen = self.layer
        self.blockSignals(True)
        self.clear()
        self._layers = [layer for layer in layers if isinstance(layer, self._layer_type)]
        names = [layer.name for layer in self._layers]
        if self._none_text:
            self._layers.insert(0, None)
            names.insert(0, self._none_text)
        self.addItems(names)
        self.choose(chosen)
        self.blockSignals(False)
        if self.layer is not chosen:
            self.currentIndexChanged.emit(self.currentIndex())


def make_button(text: str, tooltip: str, action: Callable[[], Any]) -> QPushButton:
    """Make a button that calls `action`."""
    button = QPushButton(text)
    button.setToolTip(tooltip)
    button.clicked.connect(action)
    return button


def lay_out(widget: QWidget, layout: QBoxLayout, *parts: QWidget) -> QWidget:
    """Give `widget` a layout without margins that holds the parts, and return the widget."""
    widget.setLayout(layout)
    layout.setContentsMargins(0, 0, 0, 0)
    for part in parts:
        layout.addWidget(part)
    return widget


def make_row(*parts: QWidget) -> QWidget:
    """Make a widget that holds the parts from left to right."""
    return lay_out(QWidget(), QHBoxLayout(), *parts)


def make_group(title: str | QLabel, *parts: QWidget) -> QWidget:
    """Make a widget that holds the parts from top to bottom, under a bold heading."""
    heading = QLabel(title) if isinstance(title, str) else title
    heading.setStyleSheet("font-weight: bold; margin-top: 4px")
    return lay_out(QWidget(), QVBoxLayout(), heading, *parts)


def give_spare_height(part: QWidget, *, is_wanted: bool = True) -> None:
    """Have a part take the spare height of the columns that it is nested in, or have it give that height back."""
    while (parent := part.parentWidget()) is not None and isinstance(column := parent.layout(), QVBoxLayout):
        column.setStretchFactor(part, int(is_wanted))
        part = parent


def make_collapsible(title: str, *parts: QWidget) -> QCollapsible:
    """Make a section whose parts are hidden until the user clicks its title."""
    section = QCollapsible(title, expandedIcon=_draw_arrow(OPEN_ARROW), collapsedIcon=_draw_arrow(CLOSED_ARROW))
    section.setDuration(0)  # no animation
    section.layout().setContentsMargins(0, 0, 0, 0)  # type: ignore[union-attr]
    for part in parts:
        section.addWidget(part)
    return section


def _draw_arrow(corners: Sequence[tuple[int, int]]) -> QIcon:
    """Draw a grey triangle, which shows in both themes. The section's own is black."""
    pixmap = QPixmap(ARROW_SIDE, ARROW_SIDE)
    pixmap.fill(Qt.GlobalColor.transparent)
    painter = QPainter(pixmap)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(QColor(ARROW_COLOUR))
    painter.drawPolygon(QPolygon([QPoint(x, y) for x, y in corners]))
    painter.end()
    return QIcon(pixmap)


def make_form(rows: dict[str, QWidget]) -> QWidget:
    """Make a form with a row for each label and its control."""
    form = QWidget()
    layout = QFormLayout(form)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for label, control in rows.items():
        if isinstance(control, CheckBoxes):  # they need the form's whole width, so their label goes above them
            layout.addRow(QLabel(label))
            layout.addRow(control)
        else:
            layout.addRow(label, control)
    return form


def set_row_visible(control: QWidget, is_visible: bool) -> None:
    """Show or hide a control of a form, together with its label."""
    label = control.parent().layout().labelForField(control)  # type: ignore[union-attr]
    control.setVisible(is_visible)
    label.setVisible(is_visible)
