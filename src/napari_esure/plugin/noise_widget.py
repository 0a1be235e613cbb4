"""The Noise widget: what noise a layer has, and the values that Denoise is to use."""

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
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import crop_region
from napari_esure.noise.model import NoiseModel
from napari_esure.plugin.controls import LayerChoice, Plot, Text, button, form, parse_number, row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import EDITS, Snapshot
from napari_esure.plugin.shapes import Outline, covered
from napari_esure.plugin.work import Job, show_stack
from napari_esure.settings import Family, NoiseSettings

ROWS = {
    "noise": ("Type", f"One of {', '.join(get_args(Family))}."),
    "sigma_mad": ("σ by wavelet MAD", "The classic estimate, which presumes white Gaussian noise."),
    "sigma": ("σ fitted", "Standard deviation of the noise at the mean brightness."),
    "gain": ("Gain", "Variance = gain × brightness + intercept."),
    "intercept": ("Intercept", "Variance = gain × brightness + intercept."),
    "looks": ("Looks", "Of speckle."),
    "Y": ("Correlation Y", "Between the noise of a pixel and of the one below it."),
    "X": ("Correlation X", "Between the noise of a pixel and of the one beside it."),
}
OF_ONE_FAMILY = {"gain": "photon", "intercept": "photon", "looks": "speckle"}
ROW_HEIGHT, TABLE_MARGIN = 20, 55  # pixels


def _values(model: NoiseModel) -> dict[str, Any]:
    names = ("sigma_mad", "sigma", *model.parameter_names)
    return {"noise": model.model, **{name: float(getattr(model, name)) for name in names}, **model.correlation}


class NoiseWidget(Dock):
    NAME = "Noise"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.region = LayerChoice(Shapes, "Measure only inside the shapes of this layer.", "the whole image")
        self.measure_button = self.starter("Measure the noise", "Estimate the noise from the data alone.", self.measure)
        self.mad_text = Text()
        self.mad_button = button("Use the MAD", "Have Denoise train with this σ, as the papers do.", self.use_mad)
        self.summary = Text()
        self.table = QTableWidget(len(ROWS), 0)
        self.table.setToolTip("Double-click a value to change it; Denoise then uses it.")
        self.table.setVerticalHeaderLabels([label for label, _ in ROWS.values()])
        self.table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)  # type: ignore[union-attr]
        self.table.horizontalHeader().setMinimumSectionSize(70)  # type: ignore[union-attr]
        self.table.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)  # type: ignore[union-attr]
        self.table.hide()
        self.table.itemChanged.connect(self._edit)
        self.table.currentCellChanged.connect(self._draw)
        self.plot = Plot(
            "brightness", "variance", "Dots are measured and the line is the model. Click a channel to see it."
        )
        self.spectrum = Plot("cycles a pixel", "noise power", "The line is along Y, and the dots are along X.")
        self.map_button = button("σ map", "Show σ at each pixel, for the mean brightness.", self.show_sigma_map)
        self.outliers_button = button("Outliers", "Show the hot, dead and struck pixels.", self.show_outliers)
        self.found = row(self.map_button, self.outliers_button)
        self.plot.hide()
        self.spectrum.hide()
        self.mad: MadEstimate | None = None
        self.estimate: NoiseEstimate | None = None
        self._layer: Any = None
        self._measured: Snapshot | None = None
        self._edits: list[dict[str, Any]] = []
        self._in_region = False
        self._uses_mad = False
        rows = form({"Layer": self.source_row, "Region": self.region})
        self.build(
            rows,
            self.decibels,
            row(self.measure_button, self.stop_button),
            self.runner,
            row(self.mad_text, self.mad_button),
            self.summary,
            self.table,
            self.found,
            self.plot,
            self.spectrum,
        )

    def refresh(self) -> None:
        super().refresh()
        self.mad_button.setVisible(self.mad is not None)
        self.found.setVisible(self.estimate is not None and not self._in_region)
        self.found.setEnabled(not self.runner.busy)

    def use_mad(self) -> None:
        """Have Denoise take the noise as white and Gaussian, with the wavelet MAD's σ."""
        assert self.mad is not None
        if self._in_region:  # Denoise would measure the whole image
            chosen = [{"noise": "gaussian", "sigma": sigma, "correlation": [0, 0]} for sigma in self.mad.sigmas]
        else:
            chosen = [{"noise": "gaussian", "sigma": "mad"} for _ in self.mad.sigmas]
        # A channel whose noise changes between planes has several columns.
        columns = 0 if self.estimate is None else len(self.estimate.channels)
        self._edits = chosen + [{} for _ in range(len(chosen), columns)]
        self._uses_mad = True
        self._publish()

    def show_sigma_map(self) -> None:
        self.launch(lambda: self._showing("σ", NoiseEstimate.sigma_map))

    def show_outliers(self) -> None:
        self.launch(lambda: self._showing("outliers", NoiseEstimate.outliers))

    def _showing(self, suffix: str, part: Callable[[NoiseEstimate], Stack]) -> Job:
        assert self.estimate is not None
        assert self._measured is not None
        yield from show_stack(self._measured, suffix, part(self.estimate), linked=False, is_result=False)

    def measure(self) -> None:
        self.launch(self._prepare)

    def _prepare(self) -> Job:
        (snapshot,) = self.results.begin_run([[self.source.require_layer()]])
        shapes = self.region.layer
        outlines = None if shapes is None else _outlines(shapes, self.source.layer)
        self._layer = self.source.layer
        self._in_region = shapes is not None
        self._forget_estimate()
        return _measuring(snapshot, outlines)

    def _forget_estimate(self) -> None:
        """Hide the last figures, which may be another layer's."""
        self.mad = None
        self.estimate = None
        self._uses_mad = False
        for text in (self.mad_text, self.summary):
            text.setText("")
        for part in (self.table, self.plot, self.spectrum):
            part.hide()

    def receive(self, event: Any) -> None:
        if isinstance(event, MadEstimate):
            self.mad = event
            self.mad_text.setText(str(event))
            self.refresh()
        elif isinstance(event, NoiseEstimate):
            self._show_estimate(event)
        else:
            super().receive(event)

    def _show_estimate(self, event: NoiseEstimate) -> None:
        self._measured = self.results.sources[0]
        self.estimate = event
        chosen = self._edits if self._uses_mad else []  # the MAD can be chosen while the analysis runs
        self._edits = chosen + [self._as_settings(model) for model in event.channels[len(chosen) :]]
        self.table.blockSignals(True)
        self.table.setColumnCount(len(event.channels))
        self.table.setHorizontalHeaderLabels([name or "Value" for name in event.names])
        for column, model in enumerate(event.channels):
            for place, (name, (_, tooltip)) in enumerate(ROWS.items()):
                value = _values(model).get(name, "")
                item = QTableWidgetItem(value if isinstance(value, str) else f"{value:.4g}")
                item.setToolTip(tooltip)
                if name == "sigma_mad":
                    item.setFlags(item.flags() & ~Qt.ItemFlag.ItemIsEditable)
                self.table.setItem(place, column, item)
        self.table.blockSignals(False)
        self.table.show()
        self.plot.show()
        self._publish()
        self._draw()

    def _as_settings(self, model: NoiseModel) -> dict[str, Any]:
        """Denoise measures the whole image itself, so it is told only what a region showed."""
        if not self._in_region:
            return {}
        given = {name: _values(model)[name] for name in ("noise", *model.parameter_names)}
        return given | {"correlation": [min(model.correlation[axis], 0.95) for axis in "YX"]}

    def _edit(self, item: QTableWidgetItem) -> None:
        assert self.estimate is not None
        name, column, text = list(ROWS)[item.row()], item.column(), item.text().strip().lower()
        given, model = dict(self._edits[column]), self.estimate.channels[column]
        try:
            if name == "noise":
                given = {"noise": text or "auto"}
            elif name in "YX":
                given["correlation"] = list(given.get("correlation", model.correlation.values()))
                given["correlation"]["YX".index(name)] = parse_number(text or "0", ROWS[name][0])
            else:
                kind = (
                    given.get("noise", model.model) if name == "sigma" else "speckle" if name == "looks" else "photon"
                )
                given = {**(given if given.get("noise", kind) == kind else {}), "noise": kind}
                given.pop({"sigma": "intercept", "intercept": "sigma"}.get(name, ""), None)
                given[name] = parse_number(text, ROWS[name][0]) if text else None
            NoiseSettings(**given)
        except InputError as error:
            self.runner.fail(f"{error} Denoise does not use this value.")
            return
        self._edits[column] = given
        self._uses_mad = False
        self._publish()

    def _publish(self) -> None:
        """Leave the edits with the layer, where Denoise and Apply find them."""
        self._layer.metadata.pop(EDITS, None)
        self.runner.status.setText("")
        if any(self._edits):
            self._layer.metadata[EDITS] = json.dumps(self._edits)
            used = "the MAD" if self._uses_mad else "these values"
            self.runner.status.setText(f"Denoise uses {used}. Measure the whole image again to undo that.")
        if self.estimate is not None:
            self._hide_unused_rows(self.estimate)

    def _hide_unused_rows(self, estimate: NoiseEstimate) -> None:
        kinds = {each.get("noise", model.model) for each, model in zip(self._edits, estimate.channels, strict=True)}
        hidden = {name for name, kind in OF_ONE_FAMILY.items() if kind not in kinds}
        for place, name in enumerate(ROWS):
            self.table.setRowHidden(place, name in hidden)
        self.table.setFixedHeight(TABLE_MARGIN + ROW_HEIGHT * (len(ROWS) - len(hidden)))

    def _draw(self) -> None:
        if self.estimate is not None:
            column = max(self.table.currentColumn(), 0)
            model, name = self.estimate.channels[column], self.estimate.names[column]
            brightness, variance = np.reshape(model.points, (-1, 2)).T
            self.plot.dots.setData(brightness, variance)
            self.plot.line.setData(brightness, model.variance(brightness))
            power = model.profiles()
            self.spectrum.line.setData(power["frequency"], power["Y"])
            self.spectrum.dots.setData(power["frequency"], power["X"])
            self.spectrum.setVisible(any(model.correlation.values()))
            found = "; ".join([f"{model}{f' in {name}' * bool(name)}", *self.estimate.findings[column]])
            self.summary.setText(reword_for_napari(f"Found {found}. {self.estimate.advice}", self.NAME))


def _outlines(shapes: Any, image: Any) -> list[Outline]:
    if not shapes.nshapes:
        raise InputError(f"{shapes.name} is empty. Draw a rectangle, ellipse or polygon in it.")
    return [Outline.of(shapes, number, image) for number in range(shapes.nshapes)]


def _measuring(snapshot: Snapshot, outlines: list[Outline] | None) -> Job:
    stack = snapshot.stack()
    if outlines is not None:
        stack = _inside(stack, outlines)
    yield measure_mad(stack)
    yield (yield from measure_noise(stack, NoiseSettings()))


def _inside(stack: Stack, outlines: list[Outline]) -> Stack:
    """The stack cropped to the shapes, with NaN outside them."""
    (rows, columns), mask = covered(outlines, (stack.size("Y"), stack.size("X")))
    if min(mask.shape) < 16:
        raise InputError("The region must cover at least 16 × 16 pixels of the image.")
    part = crop_region(stack, rows.start, rows.stop, columns.start, columns.stop)
    inside = np.broadcast_to(mask.reshape([part.size(axis) if axis in "YX" else 1 for axis in part.axes]), part.shape)

    def read(key: Key) -> Array:
        return np.where(inside[key], part.read(key), np.nan)

    return replace(part, data=LazyArray(part.shape, np.result_type(part.dtype, float), read))
