"""The background work of the Measure widget. It runs in the worker thread, and touches neither Qt nor the viewer."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.data.stack import Stack
from napari_esure.events import Notice
from napari_esure.io.guard import Guard
from napari_esure.measurement.labels import LabelImage
from napari_esure.measurement.masks import Masks
from napari_esure.measurement.measuring import measure_into_memory
from napari_esure.measurement.pairing import as_result
from napari_esure.measurement.regions import Regions
from napari_esure.measurement.saving import claim_csv, save_csv
from napari_esure.measurement.summary import summarise_by_label
from napari_esure.measurement.table import Table, Tally
from napari_esure.plugin.shapes import Outline, rasterise
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import NoiseSettings


@dataclass(frozen=True)
class PaintedLabels:
    """A Labels layer as it was when work began. Its pixels lie on the image's, whatever the layers' scales are.

    Attributes
    ----------
    snapshot : Snapshot
        The layer.
    plane : tuple of int
        The index of the one plane whose labels serve all planes, or () to use them all.
    """

    snapshot: Snapshot
    plane: tuple[int, ...] = ()

    def to_regions(self, raw: Stack) -> Regions:
        """Return the labels, matched to the axes of the raw stack."""
        data = self.snapshot.data[self.plane] if self.plane else self.snapshot.data
        if type(data) is np.ndarray:  # the user may go on painting
            data = data.copy()
        axes = "YX".rjust(len(data.shape), "Q")  # the others are matched by their sizes
        return LabelImage.fit_to(Stack(data, axes, name=self.snapshot.name, guessed=True), raw)

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The files that the labels were read from."""
        return self.snapshot.inputs


@dataclass(frozen=True)
class DrawnShapes:
    """A Shapes layer as it was when work began. Each shape serves every plane, and their labels count from 1.

    Attributes
    ----------
    outlines : list of Outline
        The shapes, in the image's pixels.
    name : str
        The layer's name.
    """

    outlines: list[Outline]
    name: str
    inputs: tuple[Path, ...] = ()

    def to_regions(self, raw: Stack) -> Regions:
        """Return a mask for each shape. That of a line is empty, so it gets no row."""
        plane_shape = (raw.size("Y"), raw.size("X"))
        masks = []
        for outline in self.outlines:
            box, mask = rasterise([outline], plane_shape)
            masks.append((box, np.zeros_like(mask) if outline.is_line else mask))
        return Masks(masks, self.name)


class Measured(NamedTuple):
    """The event that brings a finished measurement.

    Attributes
    ----------
    table : Table
        A row for each region, channel and time point.
    tally : Tally
        The counts of those rows.
    by_label : Table
        A row for each region, for the features of its layer.
    inputs : tuple of Path
        The files that were measured, which the table must not replace.
    layer_axes : str
        The letters of the axes of a raw layer.
    """

    table: Table
    tally: Tally
    by_label: Table
    inputs: tuple[Path, ...]
    layer_axes: str


def measure_layers(
    raw: Snapshot,
    result: Snapshot,
    drawing: PaintedLabels | DrawnShapes,
    axes: str | None,
    settings: NoiseSettings,
    calibration_images: CalibrationImages[Snapshot],
) -> WidgetTask:
    """Measure the regions of a layer in an image and its result, and yield the table."""
    raw_stack = raw.to_stack(axes)
    result_stack = as_result(result.to_stack(axes), raw_stack)
    regions = drawing.to_regions(raw_stack)
    calibration = calibration_images.map(lambda snapshot: snapshot.to_stack()).open_for(raw_stack)
    table, tally = yield from measure_into_memory(raw_stack, result_stack, regions, settings, calibration)
    inputs = (*raw_stack.inputs, *result_stack.inputs, *drawing.inputs, *calibration.inputs)
    layer_axes = raw_stack.axes.replace("C", "") if len(raw.parts) > 1 else raw_stack.axes
    yield Measured(table, tally, summarise_by_label(table), inputs, layer_axes)


def save_table(measured: Measured, path: Path) -> WidgetTask:
    """Write the table to a CSV file."""
    guard = Guard(measured.inputs, overwrite=True)  # the dialog has asked about replacing the file
    yield from save_csv(claim_csv(guard, path), measured.table)
    yield Notice(f"Saved {path}.")
