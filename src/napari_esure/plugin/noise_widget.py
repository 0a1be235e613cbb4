"""napari's Noise widget, which measures the noise of a layer, and lets the user overrule the values.

It first shows the classic estimate of σ, from the median absolute deviation (MAD) of the finest wavelet coefficients.
Then it shows the fitted noise model, as a table with a column for each channel, and as plots. Values that the user
edits are stored in the layer's metadata, where the Denoise and Apply widgets find them.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from napari.layers import Shapes
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QHeaderView, QTableWidget, QTableWidgetItem

from napari_esure.analysis.estimate import MadEstimate, NoiseEstimate, measure_mad, measure_noise
from napari_esure.data.array_types import Array, Key
from napari_esure.data.display import MAX_COMPOSITE_CHANNELS
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import crop_region
from napari_esure.noise.model import NoiseModel
from napari_esure.plugin.controls import LayerChoice, Text, make_button, make_form, make_row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import NOISE_EDITS_KEY
from napari_esure.plugin.plot import Plot
from napari_esure.plugin.settings_form import parse_number
from napari_esure.plugin.shapes import Outline, rasterise
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.work import WidgetTask, show_stack
from napari_esure.settings import CORRELATION_RANGE, Family, NoiseSettings

# The label and the tooltip of each row of the table, by the name of its value.
TABLE_ROWS = {
    "noise": ("Type", f"One of {', '.join(get_args(Family))}."),
    "sigma_mad": ("σ by wavelet MAD", "The classic estimate, which presumes white Gaussian noise."),
    "sigma": ("σ fitted", "Standard deviation of the noise at the mean brightness."),
    "gain": ("Gain", "Variance = gain × brightness + intercept."),
    "intercept": ("Intercept", "Variance = gain × brightness + intercept."),
    "looks": ("Looks", "Of speckle."),
    "Y": ("Correlation Y", "Between the noise of a pixel and of the one below it."),
    "X": ("Correlation X", "Between the noise of a pixel and of the one beside it."),
}
# The rows that belong to one family of noise, and are hidden for the others. "photon" is Poisson-Gaussian noise.
FAMILY_BY_ROW = {"gain": "photon", "intercept": "photon", "looks": "speckle"}

ROW_HEIGHT = 20  # screen pixels
TABLE_MARGIN = 55  # screen pixels of the table's height besides its rows, for the header and a scroll bar
MIN_COLUMN_WIDTH = 70  # screen pixels; with many channels the table scrolls, so that the numbers stay legible

MIN_REGION_SIDE = 16  # pixels; a narrower region is refused as too small to measure noise in


class NoiseWidget(Dock):
    """The widget that measures and edits the noise of a layer.

    Attributes
    ----------
    mad : MadEstimate or None
        The wavelet estimate of the latest measurement, which arrives first.
    estimate : NoiseEstimate or None
        The noise models that the latest measurement has fitted.
    """

    NAME = "Noise"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.mad: MadEstimate | None = None
        self.estimate: NoiseEstimate | None = None
        self._measured_layer: Any = None
        self._measured_snapshot: Snapshot | None = None
        self._edits: list[dict[str, Any]] = []  # for each column of the table, keyword arguments of `NoiseSettings`
        self._is_of_region = False
        self._uses_mad = False

        self.region = LayerChoice(Shapes, "Measure only inside the shapes of this layer.", "the whole image")
        self.measure_button = self.make_start_button(
            "Measure the noise", "Estimate the noise from the data alone.", self.measure
        )
        self.mad_text = Text()
        self.mad_button = make_button("Use the MAD", "Have Denoise train with this σ, as the papers do.", self.use_mad)
        self.summary = Text()
        self.table = _make_table()
        self.table.itemChanged.connect(self._on_cell_edited)
        self.table.currentCellChanged.connect(self._show_current_channel)
        self.plot = Plot(
            "brightness", "variance", "Dots are measured and the line is the model. Click a channel to see it."
        )
        self.plot.hide()
        self.spectrum = Plot("cycles a pixel", "noise power", "The line is along Y, and the dots are along X.")
        self.spectrum.hide()
        self.map_button = make_button("σ map", "Show σ at each pixel, for the mean brightness.", self.show_sigma_map)
        self.outliers_button = make_button("Outliers", "Show the hot, dead and struck pixels.", self.show_outliers)
        self.map_buttons = make_row(self.map_button, self.outliers_button)
        self.build(
            make_form({"Layer": self.source_row, "Region": self.region}),
            self.decibels,
            make_row(self.measure_button, self.stop_button),
            self.runner,
            make_row(self.mad_text, self.mad_button),
            self.summary,
            self.table,
            self.map_buttons,
            self.plot,
            self.spectrum,
        )

    def refresh(self) -> None:
        """Offer what can be done now."""
        super().refresh()
        self.mad_button.setVisible(self.mad is not None)
        self.map_buttons.setVisible(self.estimate is not None and not self._is_of_region)
        self.map_buttons.setEnabled(not self.runner.busy)

    def measure(self) -> None:
        """Begin to measure the noise of the chosen layer, or of the chosen region of it."""
        self.launch(self._prepare_measurement)

    def use_mad(self) -> None:
        """Have Denoise take the noise as white and Gaussian, with the wavelet MAD's σ."""
        assert self.mad is not None
        if self._is_of_region:  # the numbers are given, since Denoise would measure the whole image
            chosen = [{"noise": "gaussian", "sigma": sigma, "correlation": [0, 0]} for sigma in self.mad.sigmas]
        else:
            chosen = [{"noise": "gaussian", "sigma": "mad"} for _ in self.mad.sigmas]
        # A channel whose noise changes between planes has several columns.
        column_count = 0 if self.estimate is None else len(self.estimate.channels)
        self._edits = chosen + [{} for _ in range(len(chosen), column_count)]
        self._uses_mad = True
        self._store_edits()

    def show_sigma_map(self) -> None:
        """Begin to compute σ at each pixel, and show it as a layer."""
        self.launch(lambda: self._show_map("σ", NoiseEstimate.sigma_map))

    def show_outliers(self) -> None:
        """Begin to mark hot and dead pixels and cosmic-ray hits, and show them as a layer."""
        self.launch(lambda: self._show_map("outliers", NoiseEstimate.outliers))

    def receive(self, event: Any) -> None:
        """Show an estimate of the noise, and pass other events on."""
        if isinstance(event, MadEstimate):
            self.mad = event
            self.mad_text.setText(_describe_mad(event))
            self.refresh()
        elif isinstance(event, NoiseEstimate):
            self._show_estimate(event)
        else:
            super().receive(event)

    def _show_map(self, suffix: str, make_map: Callable[[NoiseEstimate], Stack]) -> WidgetTask:
        assert self.estimate is not None
        assert self._measured_snapshot is not None
        yield from show_stack(self._measured_snapshot, suffix, make_map(self.estimate), linked=False, is_result=False)

    def _prepare_measurement(self) -> WidgetTask:
        layer = self.source.require_layer()
        (snapshot,) = self.results.begin_run([[layer]])
        shapes = self.region.layer
        outlines = None if shapes is None else _list_outlines(shapes, layer)
        self._measured_layer = layer
        self._is_of_region = shapes is not None
        self._forget_estimate()
        return _measure(snapshot, outlines)

    def _forget_estimate(self) -> None:
        """Hide the last values, which may be another layer's."""
        self.mad = None
        self.estimate = None
        self._uses_mad = False
        for text in (self.mad_text, self.summary):
            text.setText("")
        for part in (self.table, self.plot, self.spectrum):
            part.hide()

    def _show_estimate(self, estimate: NoiseEstimate) -> None:
        self._measured_snapshot = self.results.sources[0]
        self.estimate = estimate
        chosen = self._edits if self._uses_mad else []  # the MAD can be chosen while the analysis runs
        self._edits = chosen + [self._make_initial_edits(model) for model in estimate.channels[len(chosen) :]]
        self._fill_table(estimate)
        self.table.show()
        self.plot.show()
        self._store_edits()
        self._show_current_channel()

    def _make_initial_edits(self, model: NoiseModel) -> dict[str, Any]:
        """Return a region's values as settings. Those of the whole image need none, as Denoise measures them again."""
        if not self._is_of_region:
            return {}
        values = _tabulate(model)
        edits = {name: values[name] for name in ("noise", *model.parameter_names)}
        lowest, highest = CORRELATION_RANGE  # the settings accept no other
        edits["correlation"] = [min(max(model.correlation[axis], lowest), highest) for axis in "YX"]
        return edits

    def _fill_table(self, estimate: NoiseEstimate) -> None:
        self.table.blockSignals(True)  # these are not the user's edits
        self.table.setColumnCount(len(estimate.channels))
        self.table.setHorizontalHeaderLabels([name or "Value" for name in estimate.names])
        for column, model in enumerate(estimate.channels):
            values = _tabulate(model)
            for row, (name, (_, tooltip)) in enumerate(TABLE_ROWS.items()):
                value = values.get(name, "")
                cell = QTableWidgetItem(value if isinstance(value, str) else f"{value:z.4g}")
                cell.setToolTip(tooltip)
                if name == "sigma_mad":
                    cell.setFlags(cell.flags() & ~Qt.ItemFlag.ItemIsEditable)
                self.table.setItem(row, column, cell)
        self.table.blockSignals(False)

    def _on_cell_edited(self, cell: QTableWidgetItem) -> None:
        assert self.estimate is not None
        name = list(TABLE_ROWS)[cell.row()]
        column = cell.column()
        text = cell.text().strip().lower()
        try:
            edits = _add_edit(self._edits[column], self.estimate.channels[column], name, text)
            NoiseSettings(**edits)  # only to have them checked
        except InputError as error:
            self.runner.show_failure(f"{error} Denoise does not use this value.")
            return
        self._edits[column] = edits
        self._uses_mad = False
        self._store_edits()

    def _store_edits(self) -> None:
        """Leave the edits with the layer, where Denoise and Apply find them."""
        self._measured_layer.metadata.pop(NOISE_EDITS_KEY, None)
        self.runner.status.setText("")
        if any(self._edits):
            self._measured_layer.metadata[NOISE_EDITS_KEY] = json.dumps(self._edits)
            used = "the MAD" if self._uses_mad else "these values"
            self.runner.status.setText(f"Denoise uses {used}. Measure the whole image again to undo that.")
        if self.estimate is not None:
            self._hide_unused_rows(self.estimate)

    def _hide_unused_rows(self, estimate: NoiseEstimate) -> None:
        columns = zip(self._edits, estimate.channels, strict=True)
        families = {edits.get("noise", model.model) for edits, model in columns}
        hidden = {name for name, family in FAMILY_BY_ROW.items() if family not in families}
        for row, name in enumerate(TABLE_ROWS):
            self.table.setRowHidden(row, name in hidden)
        self.table.setFixedHeight(TABLE_MARGIN + ROW_HEIGHT * (len(TABLE_ROWS) - len(hidden)))

    def _show_current_channel(self) -> None:
        """Plot and describe the noise of the table's current column, or else of its first."""
        if self.estimate is None:
            return
        column = max(self.table.currentColumn(), 0)
        model = self.estimate.channels[column]

        brightness, variance = np.reshape(model.points, (-1, 2)).T
        self.plot.dots.setData(brightness, variance)
        self.plot.line.setData(brightness, model.variance(brightness))

        power = model.spectrum_by_axis()
        self.spectrum.line.setData(power["frequency"], power["Y"])
        self.spectrum.dots.setData(power["frequency"], power["X"])
        self.spectrum.setVisible(any(model.correlation.values()))  # that of white noise is flat

        name = self.estimate.names[column]
        description = f"{model} in {name}" if name else f"{model}"
        findings = "; ".join([description, *self.estimate.findings[column]])
        self.summary.setText(reword_for_napari(f"Found {findings}. {self.estimate.advice}", self.NAME))


def _make_table() -> QTableWidget:
    """Make a hidden table that has its rows, but no columns yet."""
    table = QTableWidget(len(TABLE_ROWS), 0)
    table.setToolTip("Double-click a value to change it; Denoise then uses it.")
    table.setVerticalHeaderLabels([label for label, _ in TABLE_ROWS.values()])
    table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)  # type: ignore[union-attr]
    table.horizontalHeader().setMinimumSectionSize(MIN_COLUMN_WIDTH)  # type: ignore[union-attr]
    table.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)  # type: ignore[union-attr]
    table.hide()
    return table


def _describe_mad(mad: MadEstimate) -> str:
    """Return each channel's σ, or only their range if there are too many to list. The table has them all."""
    if len(mad.sigmas) <= MAX_COMPOSITE_CHANNELS:
        return str(mad)
    return f"Wavelet MAD σ = {min(mad.sigmas):.3g} to {max(mad.sigmas):.3g} in {len(mad.sigmas)} channels."


def _tabulate(model: NoiseModel) -> dict[str, Any]:
    """Return the values of a noise model, under the names that `TABLE_ROWS` has for them."""
    numbers = {name: float(getattr(model, name)) for name in ("sigma_mad", "sigma", *model.parameter_names)}
    return {"noise": model.model, **numbers, **model.correlation}


def _add_edit(earlier: dict[str, Any], model: NoiseModel, name: str, text: str) -> dict[str, Any]:
    """Return a channel's edits after `text` was typed in the row `name`. Earlier ones that contradict it are dropped.

    `model` is the channel's measured noise, which supplies what the user has not typed.
    """
    if name == "noise":
        return {"noise": text or "auto"}
    label, _ = TABLE_ROWS[name]
    if name in ("Y", "X"):
        correlation = list(earlier.get("correlation", model.correlation.values()))
        correlation["YX".index(name)] = parse_number(text or "0", label)
        return {**earlier, "correlation": correlation}

    # Every family has σ, but any other parameter implies its own family.
    family = earlier.get("noise", model.model) if name == "sigma" else FAMILY_BY_ROW[name]
    edits = dict(earlier) if earlier.get("noise", family) == family else {}
    edits["noise"] = family
    # Given the gain, σ and the intercept determine each other.
    if name == "sigma":
        edits.pop("intercept", None)
    elif name == "intercept":
        edits.pop("sigma", None)
    edits[name] = parse_number(text, label) if text else None
    return edits


def _list_outlines(shapes: Any, image: Any) -> list[Outline]:
    if not shapes.nshapes:
        raise InputError(f"{shapes.name} is empty. Draw a rectangle, ellipse or polygon in it.")
    return [Outline.from_shape(shapes, index, image) for index in range(shapes.nshapes)]


def _measure(snapshot: Snapshot, outlines: list[Outline] | None) -> WidgetTask:
    """Yield the wavelet estimate, which is quick, and then the full one. This runs in the worker thread."""
    stack = snapshot.to_stack()
    if outlines is not None:
        stack = _crop_to_outlines(stack, outlines)
    yield measure_mad(stack)
    estimate = yield from measure_noise(stack, NoiseSettings())
    yield estimate


def _crop_to_outlines(stack: Stack, outlines: list[Outline]) -> Stack:
    """Return the stack cropped to the box around the outlines, with NaN outside them, which the analysis ignores."""
    (rows, columns), mask = rasterise(outlines, (stack.size("Y"), stack.size("X")))
    if min(mask.shape) < MIN_REGION_SIDE:
        raise InputError(f"The region must cover at least {MIN_REGION_SIDE} × {MIN_REGION_SIDE} pixels of the image.")
    cropped = crop_region(stack, rows.start, rows.stop, columns.start, columns.stop)
    mask_shape = [cropped.size(axis) if axis in "YX" else 1 for axis in cropped.axes]
    is_inside = np.broadcast_to(mask.reshape(mask_shape), cropped.shape)

    def read(key: Key) -> Array:
        return np.where(is_inside[key], cropped.read(key), np.nan)

    return replace(cropped, data=LazyArray(cropped.shape, np.result_type(cropped.dtype, float), read))
