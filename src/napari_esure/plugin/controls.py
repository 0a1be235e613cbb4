"""Small Qt controls that all of the plugin's widgets use, and helpers that arrange controls in rows and forms."""

from collections.abc import Callable, Sequence
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QMenu,
    QPushButton,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

WARNING_STYLE = "font-weight: bold; border-left: 4px solid #e69f00; padding-left: 4px"  # it suits both themes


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


def make_collapsible(title: str, *parts: QWidget) -> QCollapsible:
    """Make a section whose parts are hidden until the user clicks its title."""
    section = QCollapsible(title)
    section.setDuration(0)  # no animation
    section.layout().setContentsMargins(0, 0, 0, 0)  # type: ignore[union-attr]
    for part in parts:
        section.addWidget(part)
    return section


def make_form(rows: dict[str, QWidget]) -> QWidget:
    """Make a form with a row for each label and its control."""
    form = QWidget()
    layout = QFormLayout(form)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for label, control in rows.items():
        layout.addRow(label, control)
    return form


def set_row_visible(control: QWidget, is_visible: bool) -> None:
    """Show or hide a control of a form, together with its label."""
    label = control.parent().layout().labelForField(control)  # type: ignore[union-attr]
    control.setVisible(is_visible)
    label.setVisible(is_visible)
