"""Showing a table of measurements, whose cells are formatted only as they come into view."""

import math
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QAbstractItemView, QTableView

from napari_esure.data.array_types import Array
from napari_esure.measurement.table import Table

MAX_SHOWN_ROWS = 100_000  # Qt keeps a record for each row, which stalls the window at millions
MIN_HEIGHT = 240  # screen pixels; about ten rows
ROW_HEIGHT = 20  # screen pixels
FITTED_ROWS = 50  # the columns are made wide enough for this many of the first rows
MEAN_DIGITS = 5  # significant ones, which show a 16-bit value whole
ERROR_DIGITS = 3  # significant ones, which is more than a standard error is known to
DISAGREEING_COLOUR = QColor(230, 120, 0, 90)  # a translucent orange, which suits both of napari's themes

# The headings of the columns that are always shown. They are short, so that the means fit into the dock.
HEADINGS = {
    "raw_mean": "raw",
    "raw_standard_error": "± error",
    "restored_mean": "restored",
    "disagrees": "disagrees",
    "pixels": "pixels",
}
# The headings of the columns that are shown only if they say something, before and after those above.
PLACE_HEADINGS = {"label": "label", "channel_name": "channel", "t": "t", "z": "z", "q": "q", "q1": "q1"}
REMARK_HEADINGS = {"detector_bias": "detector bias", "invalid_pixels": "invalid", "saturated_pixels": "saturated"}


class _Model(QAbstractTableModel):
    """Some rows of a table, as Qt asks for them."""

    def __init__(self, table: Table, rows: Array) -> None:
        super().__init__()
        self._table = table
        self._rows = rows
        headings = PLACE_HEADINGS | HEADINGS | REMARK_HEADINGS
        self._columns = [name for name in headings if name in HEADINGS or _says_something(table, name, rows)]
        self._headings = [headings[name] for name in self._columns]

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self._rows)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return len(self._columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if orientation == Qt.Orientation.Horizontal and role == Qt.ItemDataRole.DisplayRole:
            return self._headings[section]
        return None

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        row = self._rows[index.row()]
        if role == Qt.ItemDataRole.DisplayRole:
            name = self._columns[index.column()]
            digits = ERROR_DIGITS if name == "raw_standard_error" else MEAN_DIGITS
            return _format_cell(self._table[name].item(row), digits)
        if role == Qt.ItemDataRole.BackgroundRole and self._table["disagrees"][row]:
            return DISAGREEING_COLOUR
        return None


def _says_something(table: Table, name: str, rows: Array) -> bool:
    """Return whether the table has a column, with anything but zeros and empty text in these rows."""
    return name in table and bool(table[name][rows].any())


def _format_cell(value: object, digits: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.{digits}g}"
    return str(value)


class TableView(QTableView):
    """A table of measurements, with the rows that disagree in colour.

    Attributes
    ----------
    rows : array of int
        The rows of the table that are shown.
    """

    picked = Signal(int)  # carries the table's row that the user has clicked

    def __init__(self) -> None:
        super().__init__()
        self.rows: Array = np.arange(0)
        self._model: _Model | None = None  # Qt does not keep it alive
        self.setMinimumHeight(MIN_HEIGHT)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setToolTip("Click a row to go to its region.")
        row_header: Any = self.verticalHeader()
        row_header.hide()
        row_header.setDefaultSectionSize(ROW_HEIGHT)
        self.horizontalHeader().setResizeContentsPrecision(FITTED_ROWS)  # type: ignore[union-attr]
        self.clicked.connect(self._on_click)

    def show_rows(self, table: Table, rows: Array) -> None:
        """Show some rows of a table, or the first `MAX_SHOWN_ROWS` of them."""
        self.rows = rows[:MAX_SHOWN_ROWS]
        model = _Model(table, self.rows)
        self.setModel(model)
        self._model = model
        self.resizeColumnsToContents()

    def _on_click(self, index: QModelIndex) -> None:
        self.picked.emit(int(self.rows[index.row()]))
