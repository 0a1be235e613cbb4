"""napari's Measure widget, which measures the regions of a Labels or Shapes layer on the raw image.

It shows each region's raw mean, with its standard error, beside its mean in the result. The table can be saved, and a
summary of it goes into the features of the regions' layer.
"""

from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Shapes
from qtpy.QtWidgets import QCheckBox

from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.errors import InputError
from napari_esure.plugin import dialogs, work
from napari_esure.plugin.controls import LayerChoice, Text, give_spare_height, make_collapsible, make_form, make_row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.features import merge_features
from napari_esure.plugin.labels import LABELS, MEASURE_SETTINGS
from napari_esure.plugin.measuring import DrawnShapes, Measured, PaintedLabels, measure_layers, save_table
from napari_esure.plugin.origin import OriginText
from napari_esure.plugin.pairs import list_pairs
from napari_esure.plugin.settings_form import SettingsForm
from napari_esure.plugin.shapes import Outline
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.sources import AllChannelsBox, AxesEdit, list_usable_layers, take_snapshot
from napari_esure.plugin.table_view import TableView
from napari_esure.settings import NoiseSettings


class MeasureWidget(Dock):
    """The widget that measures regions on the raw image, and compares them with the result.

    Attributes
    ----------
    measured : Measured or None
        The latest measurement.
    """

    NAME = "Measure"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.measured: Measured | None = None
        self._regions_layer: Any = None  # the layers of the latest measurement
        self._raw_layer: Any = None
        self._shapes: list[Any] = []  # the vertices that a Shapes layer had then

        self.source.setToolTip("The image as it was recorded.")
        self.result = LayerChoice(Image, "Its restoration.", "choose…")
        self.origin = OriginText(self.result)
        self.regions = LayerChoice((Labels, Shapes), "The regions to measure. Shapes serve every plane.")
        self.all_channels = AllChannelsBox(self.source)
        self.one_plane = QCheckBox("Use the labels in view for every plane")
        self.one_plane.setToolTip("For labels that were painted on one frame of a movie.")
        self.follow_motion = QCheckBox(LABELS[self.NAME]["register"])
        self.follow_motion.setToolTip("Move the regions with the specimen. They always do if the result is registered.")
        self.axes = AxesEdit()
        self.recording = LayerChoice(Image, "A recording of the noise alone, for its spectrum.", "none")
        self.dark = LayerChoice(Image, "Dark frames, for each pixel's offset and read noise.", "none")
        self.noise_map = LayerChoice(Image, "σ for each pixel, or a g-factor map.", "measured")
        self.advanced = SettingsForm(NoiseSettings, MEASURE_SETTINGS)

        self.measure_button = self.make_start_button("Measure", "Measure each region in both images.", self.measure)
        self.save_button = self.make_start_button("Save CSV…", "Save the whole table.", self._ask_to_save)
        self.summary = Text()
        self.only_disagreeing = QCheckBox("Show only rows that disagree")
        self.table = TableView()

        self.only_disagreeing.toggled.connect(self._show_table)
        self.table.picked.connect(self._go_to_row)
        self.regions.currentIndexChanged.connect(self.refresh)
        self.source.currentIndexChanged.connect(self._choose_pair)
        self.follow(self.viewer.layers.events.renamed, self._choose_pair)  # as when a preview becomes a result
        self.follow(self.viewer.layers.events.inserted, self._choose_pair)
        self.follow(self.viewer.layers.selection.events.active, self._follow_selection)
        self._lay_out_controls()

    def _lay_out_controls(self) -> None:
        options = {
            "Axes": self.axes,
            "Noise alone": self.recording,
            "Dark frames": self.dark,
            "Noise map": self.noise_map,
            **self.advanced.rows,
        }
        self.build(
            make_form({"Raw": self.source_row, "Result": self.result, "Regions": self.regions}),
            self.origin,
            self.all_channels,
            self.decibels,
            self.one_plane,
            self.follow_motion,
            make_collapsible("Advanced", make_form(options)),
            make_row(self.measure_button, self.stop_button, self.save_button),
            self.runner,
            self.summary,
            self.only_disagreeing,
            self.table,
        )
        give_spare_height(self.table)

    def refresh(self) -> None:
        """Offer what can be done now."""
        super().refresh()
        self.all_channels.refresh()
        self.one_plane.setVisible(isinstance(self.regions.layer, Labels) and self.regions.layer.ndim > 2)
        self.follow_motion.setVisible(self._has_planes)
        for part in (self.save_button, self.only_disagreeing, self.table):
            part.setVisible(self.measured is not None)

    def measure(self) -> None:
        """Begin to measure the chosen regions."""
        self.launch(self._prepare_measurement)

    def save(self, path: Path) -> None:
        """Begin to write the table to a CSV file."""
        measured = self.measured
        assert measured is not None
        self.launch(lambda: save_table(measured, path))

    def receive(self, event: Any) -> None:
        """Show a measurement, and pass other events on."""
        if not isinstance(event, Measured):
            super().receive(event)
            return
        self.measured = event
        self.runner.keep_only_warnings()
        self._show_table()
        layer = self._regions_layer
        if isinstance(layer, Shapes) and not _are_same_shapes(layer.data, self._shapes):
            self.runner.show_failure("The shapes changed during the work, so their features were left as they were.")
        else:
            merge_features(layer, event.by_label)

    @property
    def _has_planes(self) -> bool:
        return self.source.layer is not None and self.source.layer.ndim > 2

    def _choose_pair(self, _: Any = None) -> None:
        """Choose the raw image and the result of which the chosen layer is one, or else the newest pair."""
        pairs = list_pairs(list_usable_layers(self.viewer))
        own = [pair for pair in pairs if self.source.layer in pair]
        if own or (pairs and self.result.layer is None):
            raw, result = (own or pairs)[-1]
            self.source.choose(raw)
            self.result.choose(result)

    def _follow_selection(self, _: Any = None) -> None:
        self.regions.choose(self.viewer.layers.selection.active)

    def _prepare_measurement(self) -> work.WidgetTask:
        raw_layer = self.source.require_layer()
        if self.result.layer is None:
            raise InputError('Choose the restored image under "Result". The Denoise widget makes one.')
        if self.regions.layer is None:
            raise InputError("There are no regions. Add a Labels or a Shapes layer, and mark them on the result.")
        raw = self.all_channels.snapshot_image(raw_layer)
        result_layers = self.all_channels.find_image_layers(self.result.layer)
        result = take_snapshot(result_layers if len(raw.parts) > 1 else [self.result.layer])
        register = self._has_planes and self.follow_motion.isChecked()
        settings = NoiseSettings(**self.advanced.read_values(), register=register, by_channel=raw.noise_edits)
        calibration = CalibrationImages(self.recording.layer, self.dark.layer, self.noise_map.layer)
        calibration = calibration.map(self.all_channels.snapshot_image)
        self._regions_layer = self.regions.layer
        self._raw_layer = raw_layer
        self.measured = None
        self.summary.setText("")
        return measure_layers(raw, result, self._take_regions(), self.axes.given, settings, calibration)

    def _take_regions(self) -> PaintedLabels | DrawnShapes:
        layer = self.regions.layer
        if isinstance(layer, Shapes):
            self._shapes = [vertices.copy() for vertices in layer.data]
            outlines = [Outline.from_shape(layer, index, self.result.layer) for index in range(layer.nshapes)]
            return DrawnShapes(outlines, layer.name)
        plane: tuple[int, ...] = ()
        if self.one_plane.isChecked():
            in_view = np.round(layer.world_to_data(self.viewer.dims.point[-layer.ndim :]))
            plane = tuple(np.clip(in_view, 0, np.array(layer.data.shape) - 1).astype(int).tolist()[:-2])
        return PaintedLabels(Snapshot.from_layer(layer), plane)

    def _show_table(self, _: Any = None) -> None:
        if self.measured is None:
            return
        table = self.measured.table
        is_filtered = self.only_disagreeing.isChecked()
        rows = np.flatnonzero(table["disagrees"]) if is_filtered else np.arange(len(table["label"]))
        self.table.show_rows(table, rows)
        text = str(self.measured.tally)
        if len(self.table.rows) < len(rows):
            text += f" The first {len(self.table.rows)} rows are shown; the CSV has all."
        self.summary.setText(text)
        self.refresh()

    def _go_to_row(self, row: int) -> None:
        """Select a row's region, and move the sliders to its plane."""
        assert self.measured is not None
        table = self.measured.table
        label = table["label"].item(row)
        layer = self._regions_layer
        if isinstance(layer, Labels):
            layer.selected_label = label
        elif label <= layer.nshapes:
            layer.selected_data = {label - 1}
        raw = self._raw_layer
        for axis, letter in enumerate(self.measured.layer_axes[: raw.ndim]):
            if letter.lower() in table:
                position = raw.data_to_world([table[letter.lower()].item(row)] * raw.ndim)[axis]
                self.viewer.dims.set_point(axis - raw.ndim, position)

    def _ask_to_save(self) -> None:
        suggestion = f"{work.to_safe_file_name(self._raw_layer.name)}_measurements.csv"
        path = dialogs.ask_to_save(self, "Save the table", suggestion, "CSV (*.csv)")
        if path is not None:
            self.save(path)


def _are_same_shapes(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))
