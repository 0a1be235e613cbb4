"""What every widget has: a viewer, a choice of layer, a runner, and a way to show results."""

from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari.experimental import link_layers
from napari.layers import Image
from qtpy.QtCore import QEvent, QSize, Qt
from qtpy.QtWidgets import QCheckBox, QComboBox, QFrame, QLineEdit, QPushButton, QScrollArea, QVBoxLayout, QWidget

from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import LayerChoice, Plot, ask_to_open, ask_to_save, button, laid_out, row
from napari_esure.plugin.layers import BACKING, Snapshot, full_resolution
from napari_esure.plugin.runner import Runner

WIDTH = 350  # pixels; room for the controls, and still for the canvas on a small screen


class Dock(QScrollArea):
    def __init__(self, viewer: Any) -> None:
        super().__init__()
        self.viewer = getattr(viewer, "__wrapped__", viewer)  # a proxy would wrap every layer anew
        self.source = LayerChoice(Image, "The image layer to work on.")
        opener = button("Open…", "Open any file that the command line reads, complex data too.", self._ask_to_open)
        self.source_row = row(self.source, opener)
        self.source_row.layout().setStretch(0, 1)  # type: ignore[union-attr]
        self.axes = QLineEdit()
        self.axes.setPlaceholderText("from the layer or its file")
        self.axes.setToolTip("A letter for each axis, as in TZCYX. S is RGB; Q is unrelated images.")
        self.decibels = QCheckBox("Show magnitude in dB")
        self.decibels.setToolTip("How complex data are shown. The work is done on the complex values.")
        self.runner, self.comparison = Runner(), Comparison(self.viewer)
        self.stop_button = button("Stop", "Stop the work.", self.runner.stop)
        self.save_result_button = button(
            "Save result…", "Save each result of the last run, with its axes and calibration.", self._ask_to_save
        )
        self._results: dict[int, Any] = {}  # the latest layer for each of the run's sources
        self._originals: list[tuple[Snapshot, Any]] = []
        events = self.viewer.layers.events
        self._links = [(emitter, self._offer_layers) for emitter in (events.inserted, events.removed, events.renamed)]
        self._links += [(self.viewer.layers.selection.events.active, self._follow_selection)]
        self._links += [(self.viewer.events.theme, self._match_theme)]
        self._starters: list[QWidget] = []

    def starter(self, text: str, tooltip: str, action: Callable[[], Any]) -> QPushButton:
        """A button that is enabled only while no work runs."""
        self._starters.append(made := button(text, tooltip, action))
        return made

    @property
    def given_axes(self) -> str | None:
        return self.axes.text().strip() or None

    def build(self, *parts: QWidget) -> None:
        content = laid_out(QWidget(), layout := QVBoxLayout(), *parts)
        layout.setContentsMargins(6, 4, 6, 4)
        layout.addStretch()
        for choice in content.findChildren(QComboBox):  # a long entry must not widen the dock
            choice.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
            choice.setMinimumWidth(90)
        self.setWidget(content)
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setMinimumWidth(WIDTH)
        for emitter, method in self._links:
            emitter.connect(method)
            method()
        self.runner.produced.connect(self.receive)
        self.runner.changed.connect(self.refresh)
        self.source.currentIndexChanged.connect(self.refresh)
        self.decibels.clicked.connect(self._show_decibels)
        self.refresh()

    @property
    def results(self) -> list[Any]:
        return [self._results[id(taken)] for taken, _ in self._originals if id(taken) in self._results]

    def sizeHint(self) -> QSize:
        return QSize(WIDTH, 500)

    def refresh(self) -> None:
        """Enable what can be done now."""
        self.stop_button.setEnabled(self.runner.busy)
        for control in self._starters:
            control.setEnabled(not self.runner.busy)
        self.save_result_button.setEnabled(bool(self.results) and not self.runner.busy)
        backing = self.source.layer and self.source.layer.metadata.get(BACKING)
        self.decibels.setVisible(bool(backing) and backing.stack.dtype.kind == "c")
        self.decibels.setChecked(bool(backing) and backing.decibels)

    def launch(self, prepare: Callable[[], Generator[Any, None, Any]]) -> None:
        """`prepare` reads the controls, and returns the work for the background."""
        if not self.runner.busy:
            earlier = self._originals, self._results
            try:
                self.runner.start(prepare())
            except InputError as error:
                self._originals, self._results = earlier  # the last run is still the last
                self.runner.fail(str(error))

    def snapshots(self, with_selected: bool = False) -> list[Snapshot]:
        if self.source.layer is None:
            raise InputError("There is no image layer. Open an image, or try File > Open Sample > eSURE denoiser.")
        selected = [layer for layer in self.viewer.layers if with_selected and layer in self.viewer.layers.selection]
        layers = dict.fromkeys([self.source.layer, *(layer for layer in selected if isinstance(layer, Image))])
        self._originals, self._results = [(Snapshot.of(layer), layer) for layer in layers], {}
        return [snapshot for snapshot, _ in self._originals]

    def original_of(self, snapshot: Snapshot | None) -> Any:
        """Its layer, unless that has since been deleted or given other data."""
        for taken, layer in self._originals:
            if taken is snapshot and layer in self.viewer.layers:
                return layer if full_resolution(layer.data, layer.multiscale) is taken.data else None
        return None

    def receive(self, event: Any) -> None:
        if isinstance(event, work.NewLayers):
            selected, source = list(self.viewer.layers.selection), self.source.layer
            added = [self.viewer.add_image(data, **look) for data, look, _ in event.layers][-1]
            if event.source is not None:
                if event.is_result:
                    self._results[id(event.source)] = added
                    self.show_beside(self.original_of(event.source), added, event.linked)
                else:
                    self.comparison.show_pair(self.original_of(event.source), added)
                self.viewer.layers.selection = [layer for layer in selected if layer in self.viewer.layers] or [added]
                self.source.choose(source)
        elif isinstance(event, work.NewView):
            event.layer.data, event.layer.metadata[BACKING] = event.backing.shown, event.backing
            event.layer.contrast_limits_range = event.layer.contrast_limits = event.limits

    def show_beside(self, original: Any, result: Any, linked: bool) -> None:
        if original is not None and linked:
            result.contrast_limits_range = original.contrast_limits_range
            result.contrast_limits = original.contrast_limits  # linking copies only later changes
            link_layers([original, result], ("contrast_limits", "gamma"))
        self.comparison.compare(original, result)

    def open(self, path: Path) -> None:
        self.launch(lambda: work.opening(path))

    def save_result(self, path: Path) -> None:
        self.launch(lambda: work.saving([Snapshot.of(layer) for layer in self.results], path, len(self._originals)))

    def changeEvent(self, event: QEvent | None) -> None:
        # napari removes a dock by taking the widget's parent away; no close event comes.
        if event is not None and event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.detach()
        super().changeEvent(event)

    def detach(self) -> None:
        self.runner.abandon()
        for emitter, method in self._links:
            emitter.disconnect(method)

    def _offer_layers(self, _: Any = None) -> None:
        for choice in self.findChildren(LayerChoice):
            choice.offer([layer for layer in self.viewer.layers if work.PREVIEW not in layer.metadata])

    def _follow_selection(self, _: Any = None) -> None:
        self.source.choose(self.viewer.layers.selection.active)

    def _match_theme(self, _: Any = None) -> None:
        for plot in self.findChildren(Plot):
            plot.match_theme(self.viewer.theme)

    def _show_decibels(self) -> None:
        backing = [(layer, layer.metadata[BACKING]) for layer in self.viewer.layers if BACKING in layer.metadata]
        backing = [(layer, old) for layer, old in backing if old.stack.dtype.kind == "c" and not old.is_phase]
        wanted = self.decibels.isChecked()
        self.launch(lambda: work.viewing([(layer, replace(old, decibels=wanted)) for layer, old in backing]))

    def _ask_to_open(self) -> None:
        if path := ask_to_open(self, "Open an image"):
            self.open(path)

    def _ask_to_save(self) -> None:
        kinds = "TIFF (*.tif);;OME-TIFF (*.ome.tif);;OME-Zarr (*.ome.zarr);;NumPy (*.npy);;MRC (*.mrc)"
        if path := ask_to_save(self, "Save the result", "restored.tif", kinds):
            self.save_result(path)
