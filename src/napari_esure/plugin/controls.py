"""Small controls that the widgets share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import pyqtgraph
from magicgui import widgets
from napari.utils.theme import get_theme
from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QMenu,
    QPushButton,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

from napari_esure.errors import InputError
from napari_esure.io import registry

BLUE, ORANGE = "#3a9bdc", "#e8790c"


class Text(QLabel):
    """Shows names from files as they are, never as markup; and takes no room while it is empty."""

    def __init__(self) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setMinimumWidth(1)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.hide()

    def setText(self, text: str | None) -> None:
        super().setText(text)
        self.setVisible(bool(text))


def button(text: str, tooltip: str, action: Callable[[], Any]) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(tooltip)
    made.clicked.connect(action)
    return made


def laid_out(widget: QWidget, layout: QBoxLayout, *parts: QWidget) -> QWidget:
    widget.setLayout(layout)
    layout.setContentsMargins(0, 0, 0, 0)
    for part in parts:
        layout.addWidget(part)
    return widget


def row(*parts: QWidget) -> QWidget:
    return laid_out(QWidget(), QHBoxLayout(), *parts)


def form(rows: dict[str, QWidget]) -> QWidget:
    made = QWidget()
    layout = QFormLayout(made)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    for label, field in rows.items():
        layout.addRow(label, field)
    return made


def show_row(field: QWidget, shown: bool) -> None:
    """Of a `form`."""
    for part in (field, field.parent().layout().labelForField(field)):  # type: ignore[union-attr]
        part.setVisible(shown)


def group(title: str | QLabel, *parts: QWidget) -> QWidget:
    """A step of the work."""
    heading = QLabel(title) if isinstance(title, str) else title
    heading.setStyleSheet("font-weight: bold; margin-top: 4px")
    return laid_out(QWidget(), QVBoxLayout(), heading, *parts)


class Menu(QPushButton):
    """For what is needed less often."""

    def __init__(self, text: str, tooltip: str) -> None:
        super().__init__(text)
        self.setToolTip(tooltip)
        self._menu = QMenu(self)
        self._menu.setToolTipsVisible(True)
        self.setMenu(self._menu)

    def offer(self, text: str, tooltip: str, action: Callable[[], Any]) -> Any:
        made: Any = self._menu.addAction(text)
        made.setToolTip(tooltip)
        made.triggered.connect(action)
        return made


def folded(title: str, *parts: QWidget) -> QCollapsible:
    made = QCollapsible(title)
    made.setDuration(0)
    made.layout().setContentsMargins(0, 0, 0, 0)  # type: ignore[union-attr]
    for part in parts:
        made.addWidget(part)
    return made


def ask_to_open(parent: QWidget, title: str, kinds: str = "") -> Path | None:
    name = QFileDialog.getOpenFileName(parent, title, "", kinds)[0]
    return Path(name) if name else None


def ask_to_save(parent: QWidget, title: str, suggestion: str, kinds: str) -> Path | None:
    """Qt's own dialog leaves the name as typed, whatever type is chosen. A suffix overrules only the first type."""
    name, kind = QFileDialog.getSaveFileName(parent, title, suggestion, kinds)
    if not name:
        return None
    path, suffixes = Path(name), tuple(re.findall(r"\*([.\w]+)", kind or kinds))
    has_suffix = registry.writer_of(path) is not None
    if name.lower().endswith(suffixes) or (has_suffix and kinds.startswith(kind)):
        return path
    path = path.with_name((registry.stem(path) if has_suffix else path.name) + suffixes[0])
    if path.exists():  # nobody was asked about replacing it
        return ask_to_save(parent, title, str(path), kinds)
    return path


def ask_for_folder(parent: QWidget, title: str) -> Path | None:
    name = QFileDialog.getExistingDirectory(parent, title)
    return Path(name) if name else None


class LayerChoice(QComboBox):
    """The viewer's layers of one type. With `nothing`, that text is the first choice."""

    def __init__(self, kind: type, tooltip: str, nothing: str | None = None) -> None:
        super().__init__()
        self.kind, self.nothing = kind, nothing
        self._layers: list[Any] = []
        self.setToolTip(tooltip)

    @property
    def layer(self) -> Any:
        return self._layers[self.currentIndex()] if self.currentIndex() >= 0 else None

    def choose(self, layer: Any) -> None:
        if layer in self._layers:
            self.setCurrentIndex(self._layers.index(layer))

    def offer(self, layers: Sequence[Any]) -> None:
        chosen = self.layer
        self.blockSignals(True)
        self.clear()
        self._layers = [None] * bool(self.nothing) + [layer for layer in layers if isinstance(layer, self.kind)]
        self.addItems([self.nothing or "" if layer is None else layer.name for layer in self._layers])
        self.choose(chosen)
        self.blockSignals(False)
        if self.layer is not chosen:
            self.currentIndexChanged.emit(self.currentIndex())


class SettingsForm:
    """A control for each named field of a settings class. An empty box means the default."""

    def __init__(self, kind: Any, names: Sequence[str]) -> None:
        hints, defined = get_type_hints(kind), {field.name: field for field in fields(kind)}
        self._fields = {name: defined[name] for name in names}
        self.controls: dict[str, Any] = {}
        self._applies: dict[str, bool] = {}
        for name, field in self._fields.items():
            if get_origin(hints[name]) is Literal:
                control: Any = widgets.ComboBox(choices=get_args(hints[name]), value=field.default)
            elif hints[name] is bool:
                control = widgets.CheckBox(value=bool(field.default))
            else:
                control = widgets.LineEdit()
                control.native.setPlaceholderText("default" if field.default is None else str(field.default))
            control.tooltip = field.metadata["help"]
            self.controls[name] = control
        self.rows = {self._fields[name].metadata["label"]: control.native for name, control in self.controls.items()}

    def show_only_if(self, **applies: bool) -> None:
        """A setting that is hidden has its default."""
        self._applies |= applies
        for name, shown in applies.items():
            show_row(self.controls[name].native, shown)

    def values(self) -> dict[str, Any]:
        values = {}
        for name, control in self.controls.items():
            if not self._applies.get(name, True):
                continue
            value, field = control.value, self._fields[name]
            if field.metadata["least"] is not None and value.strip():
                numbers = tuple(parse_number(part, field.metadata["label"]) for part in value.split())
                value = numbers if len(numbers) > 1 else numbers[0]
            if not isinstance(value, str):
                values[name] = value
            elif value.strip():
                values[name] = value.strip()
        return values


def parse_number(text: str, label: str) -> float:
    try:
        return float(text.replace("−", "-").rstrip(","))
    except ValueError:
        raise InputError(f"{label} is {text!r}; type a number, with a point for decimals.") from None


class Plot(pyqtgraph.PlotWidget):  # type: ignore[misc]
    def __init__(self, x_label: str, y_label: str, tooltip: str) -> None:
        super().__init__(enableMenu=False)
        self.setFixedHeight(140)
        self.setToolTip(tooltip)
        self.setMouseEnabled(x=False, y=False)
        self.hideButtons()
        self.getPlotItem().setContentsMargins(2, 8, 8, 8)
        for side, label in (("bottom", x_label), ("left", y_label)):
            self.getAxis(side).enableAutoSIPrefix(False)
            self.setLabel(side, label)
        self.line = self.plot(pen=pyqtgraph.mkPen(BLUE, width=2))
        self.dots = self.plot(pen=None, symbol="o", symbolSize=5, symbolPen=None, symbolBrush=ORANGE)

    def match_theme(self, name: str) -> None:
        colour = get_theme(name).text.as_hex()
        self.setBackground(get_theme(name).background.as_hex())
        for side in ("bottom", "left"):
            self.getAxis(side).setPen(colour)
            self.getAxis(side).setTextPen(colour)
