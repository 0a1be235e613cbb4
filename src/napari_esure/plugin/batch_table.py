"""The Apply widget's table of a batch, with the doubtful files first. A click shows a file beside its result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QTableView, QVBoxLayout, QWidget

from napari_esure.data.stack import Stack, to_printable
from napari_esure.errors import InputError
from napari_esure.events import Notice
from napari_esure.io.reading import open_stack
from napari_esure.plugin.channels import as_channel_layers
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import Text, lay_out, make_button, make_group
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import BACKING_KEY, LayerData
from napari_esure.plugin.results import share_contrast
from napari_esure.plugin.runner import Runner
from napari_esure.plugin.work import Launch, WidgetTask

if TYPE_CHECKING:
    from napari_esure.workflows.summary.table import BatchSummary, Record, Row

HEADINGS = ("File", "Check", "Channel", "Noise", "Error", "Reliable above", "Saturated")
TABLE_HEIGHT = 240  # screen pixels; about eight rows
MAX_COLUMN_WIDTH = 150  # screen pixels, so that a long name does not push the flags out of sight


@dataclass(frozen=True)
class Summarised:
    """The event that brings the table of a batch."""

    summary: BatchSummary


@dataclass(frozen=True)
class OpenedPair:
    """The event that brings the layers of an input and of its result. Either list may be empty."""

    original: list[LayerData]
    result: list[LayerData]


class BatchTable(QWidget):
    """The table, the details of its chosen row, and a button that opens summary.html. It is hidden while empty."""

    def __init__(self, comparison: Comparison, runner: Runner, launch: Launch) -> None:
        super().__init__()
        self._comparison = comparison
        self._runner = runner
        self._launch = launch
        self._summary: BatchSummary | None = None
        self._waiting: Row | None = None  # the row that was clicked while other work ran
        self._layers: list[Any] = []  # those of the last click

        self.heading = Text()
        self.view = QTableView()
        self.view.setFixedHeight(TABLE_HEIGHT)
        self.view.setWordWrap(False)
        self.view.setTextElideMode(Qt.TextElideMode.ElideMiddle)  # the names of a plate differ at their ends
        self.view.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.view.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.view.verticalHeader().hide()  # type: ignore[union-attr]
        self.view.horizontalHeader().setMaximumSectionSize(MAX_COLUMN_WIDTH)  # type: ignore[union-attr]
        self.view.clicked.connect(self._choose)
        self.details = Text()
        self.page_button = make_button("Open in a browser", "Show the table with thumbnails.", self._open_page)
        lay_out(self, QVBoxLayout(), make_group(self.heading, self.view, self.details, self.page_button))
        self.hide()
        runner.changed.connect(self._open_waiting)

    def show_summary(self, summary: BatchSummary) -> None:
        """Fill the table."""
        self._summary = summary
        self._waiting = None
        self.heading.setText(summary.headline)
        self._model = _RowModel(summary)
        self.view.setModel(self._model)
        self.view.resizeColumnsToContents()
        self.details.setText("Click a row to see that file beside its result.")
        self.page_button.setEnabled(summary.html is not None)
        self.show()

    def show_pair(self, pair: OpenedPair) -> None:
        """Show an input beside its result, in place of the pair that was opened before."""
        viewer = self._comparison.viewer
        for layer in self._layers:
            if layer in viewer.layers:
                viewer.layers.remove(layer)
        original = [viewer.add_image(data, **layer_kwargs) for data, layer_kwargs, _ in pair.original]
        result = [viewer.add_image(data, **layer_kwargs) for data, layer_kwargs, _ in pair.result]
        self._layers = [*original, *result]

        # The phase of complex data has a layer too, which stays hidden.
        original = [layer for layer in original if not layer.metadata[BACKING_KEY].is_phase]
        result = [layer for layer in result if not layer.metadata[BACKING_KEY].is_phase]
        self._comparison.show_alone(original or result)
        if original and result:
            share_contrast(original, result)
            self._comparison.compare(original, result)

    def _choose(self, index: QModelIndex) -> None:
        assert self._summary is not None
        row = self._summary.rows[index.row()]
        sentences = [*row.reasons, *row.warnings] or ["Nothing is flagged."]
        if row.channel is not None and row.channel["corrections"]:
            sentences.append(f"Found: {'; '.join(row.channel['corrections'])}.")
        title = ", ".join(filter(None, (to_printable(row.name), row.channel_name)))
        self.details.setText(f"{title}: {reword_for_napari(' '.join(sentences), 'Apply')}")
        self._waiting = row
        self._open_waiting()

    def _open_waiting(self) -> None:
        if self._summary is None or self._waiting is None or self._runner.busy:
            return
        task = _open_pair(self._waiting.record, self._summary.folder)
        self._waiting = None
        self._launch(lambda: task)

    def _open_page(self) -> None:
        if self._summary is not None and self._summary.html is not None:
            QDesktopServices.openUrl(QUrl.fromLocalFile(str(self._summary.html.absolute())))


class _RowModel(QAbstractTableModel):
    """The rows as Qt asks for them. Cells are plain text; there are no tooltips, which Qt would read as markup."""

    def __init__(self, summary: BatchSummary) -> None:
        super().__init__()
        self._rows = summary.rows

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        """Return the number of rows."""
        return len(self._rows)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        """Return the number of columns."""
        return len(HEADINGS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        """Return a column's heading."""
        is_heading = orientation == Qt.Orientation.Horizontal and role == Qt.ItemDataRole.DisplayRole
        return HEADINGS[section] if is_heading else None

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        """Return a cell's text."""
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        return _format_cells(self._rows[index.row()]).get(HEADINGS[index.column()], "")


def _format_cells(row: Row) -> dict[str, str]:
    from napari_esure.noise.model import format_number  # it imports torch, which a batch has loaded by now

    cells = {"File": to_printable(row.name), "Check": ", ".join(row.concerns), "Channel": row.channel_name}
    channel = row.channel
    if channel is None:
        return cells
    cells["Noise"] = format_number(channel["noise"])
    cells["Saturated"] = f"{format_number(100 * channel['saturated'])}%"
    if channel["error"] is not None:
        cells["Error"] = format_number(channel["error"]["value"])
    phrases = []
    for kind, amplitude in channel["reliable_above"].items():
        phrases.append(f"{kind} always dimmed" if amplitude is None else f"{format_number(amplitude)} ({kind})")
    cells["Reliable above"] = ", ".join(phrases)
    return cells


def _open_pair(record: Record, folder: Path) -> WidgetTask:
    """Read an input and its result in the worker thread. If one cannot be read, the other is still shown."""
    from napari_esure.workflows.summary.records import open_source

    name = to_printable(record.source["name"])
    original: list[LayerData] = []
    result: list[LayerData] = []
    try:
        original = _make_layers(open_source(record.source), name)
    except InputError as error:
        yield Notice(str(error), warning=True)
    if record.result is not None:
        try:
            result = _make_layers(open_stack(folder / record.result, image=record.result_image), f"{name} result")
        except InputError as error:
            yield Notice(str(error), warning=True)
    if original or result:
        yield OpenedPair(original, result)


def _make_layers(stack: Stack, name: str) -> list[LayerData]:
    layers = as_channel_layers(replace(stack, name=name))
    for _, layer_kwargs, _ in layers:
        if layer_kwargs["metadata"][BACKING_KEY].membership:  # the layer is named after its channel
            layer_kwargs["name"] += f" ({name})"
    return layers
