"""What every widget has: a viewer, a choice of layer, a runner, and a way to show results."""

import html
import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari.experimental import link_layers, unlink_layers
from napari.layers import Image
from qtpy.QtCore import QEvent, QSize, Qt
from qtpy.QtWidgets import QCheckBox, QComboBox, QFrame, QLineEdit, QPushButton, QScrollArea, QVBoxLayout, QWidget

from napari_esure.data.display import MOST_CHANNELS
from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.channels import Composite, composite_with
from napari_esure.plugin.comparison import Comparison
from napari_esure.plugin.controls import (
    LayerChoice,
    Menu,
    Plot,
    ask_for_folder,
    ask_to_open,
    ask_to_save,
    button,
    laid_out,
    row,
)
from napari_esure.plugin.layers import BACKING, Snapshot, full_resolution
from napari_esure.plugin.preview import Preview
from napari_esure.plugin.runner import Runner

WIDTH = 350  # pixels; room for the controls, and still for the canvas on a small screen
RESULT_KINDS = (
    "TIFF (*.tif)",
    "OME-TIFF (*.ome.tif)",
    "OME-Zarr (*.ome.zarr)",
    "NumPy (*.npy)",
    "MRC (*.mrc)",
    "NIfTI (*.nii.gz *.nii)",
)


class Dock(QScrollArea):
    def __init__(self, viewer: Any) -> None:
        super().__init__()
        self.viewer = getattr(viewer, "__wrapped__", viewer)  # a proxy would wrap every layer anew
        self.source = LayerChoice(Image, "The image layer to work on.")
        opener = Menu("Open…", "Open anything that the command line reads, complex data too.")
        self.open_file_action = opener.offer("File…", "Open one image file.", self._ask_to_open)
        self.open_folder_action = opener.offer(
            "Folder…", "Open a DICOM series, numbered files or a Zarr as one image.", self._ask_to_open_folder
        )
        self.source_row = row(self.source, opener)
        self.source_row.layout().setStretch(0, 1)  # type: ignore[union-attr]
        self.axes = QLineEdit()
        self.axes.setPlaceholderText("from the layer or its file")
        self.axes.setToolTip("A letter for each axis, as in TZCYX. S is RGB; Q is unrelated images.")
        self.decibels = QCheckBox("Show magnitude in dB")
        self.decibels.setToolTip("How complex data are shown. The work is done on the complex values.")
        self.all_channels, self.with_selected = QCheckBox(), QCheckBox("Also the other selected layers")
        self.all_channels.setChecked(True)
        self.with_selected.setToolTip("One model serves all of them, and each gets its own result.")
        self.reopen_button = button(
            "Reopen as a composite", "Replace this layer by its file's channels, each in its colour.", self.reopen
        )
        self.preview: Preview | None = None
        self.runner, self.comparison = Runner(), Comparison(self.viewer)
        self.stop_button = button("Stop", "Stop the work.", self.runner.stop)
        self.save_result_button = button(
            "Save result…", "Save the result with all its channels, its axes and its calibration.", self._ask_to_save
        )
        self._results: dict[int, list[Any]] = {}  # the latest layers for each of the run's sources
        self._originals: list[tuple[Snapshot, list[Any]]] = []
        events = self.viewer.layers.events
        self._links = [(emitter, self._offer_layers) for emitter in (events.inserted, events.removed, events.renamed)]
        self._links += [(emitter, self.comparison.follow_layers) for emitter in (events.inserted, events.removed)]
        self._links += [(self.viewer.layers.selection.events.active, self._follow_selection)]
        self._links += [(self.viewer.layers.selection.events.changed, self._on_selection)]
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

    def _is_shown(self, control: QWidget) -> bool:
        """A widget leaves out the controls that it has no use for."""
        return self.isAncestorOf(control)

    def sizeHint(self) -> QSize:
        return QSize(WIDTH, 500)

    def refresh(self) -> None:
        """Offer what can be done now."""
        layer, idle = self.source.layer, not self.runner.busy
        self.stop_button.setVisible(not idle)
        for control in self._starters:
            control.setEnabled(idle)
        self._results = {key: kept for key, kept in self._results.items() if set(kept) & set(self.viewer.layers)}
        self.save_result_button.setEnabled(bool(self._results) and idle)
        backing, channels = layer and layer.metadata.get(BACKING), self._composite_with(layer)
        self.decibels.setVisible(bool(backing) and backing.stack.dtype.kind == "c")
        self.decibels.setChecked(bool(backing) and backing.decibels)
        self.all_channels.setText(f"All {len(channels)} channels")
        self.all_channels.setToolTip(
            f"<p>Work on these as one image: {html.escape(', '.join(c.name for c in channels))}"
        )
        others = [each for each in self._selected if each not in channels]
        may_hold_channels = layer and layer.source.path and not backing and layer.ndim > 2
        may_hold_channels = may_hold_channels and 1 < min(layer.data.shape[: layer.ndim - 2]) <= MOST_CHANNELS
        offered = {self.all_channels: channels[1:], self.with_selected: others, self.reopen_button: may_hold_channels}
        for control, applies in offered.items():
            if self._is_shown(control):
                control.setVisible(bool(applies))

    def launch(self, prepare: Callable[[], Generator[Any, None, Any]]) -> None:
        """`prepare` reads the controls, and returns the work for the background."""
        if not self.runner.busy:
            earlier = self._originals, self._results
            try:
                self.runner.start(prepare())
            except InputError as error:
                self._originals, self._results = earlier  # the last run is still the last
                self.runner.fail(str(error))

    def snapshots(self) -> list[Snapshot]:
        """Of the images that are chosen, with which a new run begins."""
        if self.source.layer is None:
            raise InputError("There is no image layer. Open an image, or try File > Open Sample > eSURE denoiser.")
        self._originals, self._results = [], {}
        for layer in [self.source.layer, *self._selected * self.with_selected.isChecked()]:
            if not any(layer in layers for _, layers in self._originals):
                self._originals.append((self.snapshot_of(layer), self.layers_with(layer)))
        return [snapshot for snapshot, _ in self._originals]

    def snapshot_of(self, layer: Any) -> Snapshot:
        return Composite.of_all([Snapshot.of(each) for each in self.layers_with(layer)])

    def layers_with(self, layer: Any) -> list[Any]:
        is_whole = self._is_shown(self.all_channels) and self.all_channels.isChecked()
        return self._composite_with(layer) if is_whole else [layer]

    def original_of(self, snapshot: Snapshot | None) -> list[Any]:
        """Its layers, less those that have since been deleted or given other data."""
        pairs = (zip(taken.parts, layers, strict=True) for taken, layers in self._originals if taken is snapshot)
        return [
            layer
            for part, layer in next(pairs, ())
            if layer in self.viewer.layers and full_resolution(layer.data, layer.multiscale) is part.data
        ]

    def result_of(self, snapshot: Snapshot) -> list[Any]:
        return [layer for layer in self._results.get(id(snapshot), ()) if not _is_phase(layer.metadata)]

    def receive(self, event: Any) -> None:
        if isinstance(event, work.NewLayers):
            self._add(event)
        elif isinstance(event, work.NewView):
            event.layer.data, event.layer.metadata[BACKING] = event.backing.shown, event.backing
            event.layer.contrast_limits_range = event.layer.contrast_limits = event.limits

    def show_beside(self, source: Snapshot, results: Sequence[Any], linked: bool) -> None:
        originals, own = self.original_of(source), self.preview.layers.values() if self.preview else ()
        for original, result in (
            zip(originals, results, strict=True) if linked and len(originals) == len(results) else ()
        ):
            result.contrast_limits_range = original.contrast_limits_range
            result.contrast_limits = original.contrast_limits  # linking copies only later changes
            link_layers([original, result], ("contrast_limits", "gamma"))
        is_watched = any(layer.metadata.get(work.PREVIEW) and layer not in own for layer in self.viewer.layers)
        self.comparison.compare(originals, results, at_once=not is_watched)

    def close_preview(self) -> None:
        preview, self.preview = self.preview, None
        if preview is not None:
            preview.close()

    def open(self, path: Path) -> None:
        self.launch(lambda: work.opening(path))

    def reopen(self) -> None:
        self.launch(lambda: work.opening(Path(self.source.layer.source.path), self.source.layer))

    def save_result(self, path: Path) -> None:
        layers = [*filter(None, (self.result_of(source) for source, _ in self._originals))]
        results = [Composite.of_all([Snapshot.of(layer) for layer in each]) for each in layers]
        self.launch(lambda: work.saving(results, path, len(self._originals)))

    def changeEvent(self, event: QEvent | None) -> None:
        # napari removes a dock by taking the widget's parent away; no close event comes.
        if event is not None and event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.detach()
        super().changeEvent(event)

    def detach(self) -> None:
        self.runner.stop()
        self.close_preview()
        for emitter, method in self._links:
            emitter.disconnect(method)

    @property
    def _selected(self) -> list[Any]:
        return [layer for layer in self._layers if isinstance(layer, Image) and layer in self.viewer.layers.selection]

    @property
    def _layers(self) -> list[Any]:
        return [layer for layer in self.viewer.layers if work.PREVIEW not in layer.metadata]

    def _composite_with(self, layer: Any) -> list[Any]:
        return composite_with(layer, self._layers) if layer is not None else []

    def _add(self, event: work.NewLayers) -> None:
        if (source := event.source) is None:
            return self._add_opened(event)
        selected, chosen = list(self.viewer.layers.selection), self.source.layer
        preview = self.preview if event.is_result and self.preview and self.preview.snapshot is source else None
        added, shown = [], list[Any]()
        for data, look, _ in event.layers:
            fits = not (_is_phase(look["metadata"]) or look.get("multiscale"))
            if preview and fits and (layer := preview.take(len(shown))) is not None:
                replace_contents(layer, data, look)
                for name in look.keys() & {"name", "translate", "axis_labels", "auto_contrast"}:
                    setattr(layer, name, look[name])
                if not event.linked:
                    unlink_layers([layer])
                    layer.contrast_limits_range = layer.contrast_limits = look["contrast_limits"]
            else:  # a map is hidden in the user's own layout
                layer = self.viewer.add_image(data, **{"visible": event.is_result, **look})
            added.append(layer)
            shown += [layer] * (not _is_phase(layer.metadata))
        if preview:
            self.close_preview()
        if event.is_result:
            self._results[id(source)] = added
            self.show_beside(source, shown, event.linked)
        else:
            self.comparison.show_pair(self.original_of(source), shown)
            for layer in shown:
                layer.colorbar.update({"position": "bottom_left", "visible": True})
        self.viewer.layers.selection = [layer for layer in selected if layer in self.viewer.layers] or shown
        self.source.choose(chosen)

    def _add_opened(self, event: work.NewLayers) -> None:
        layers, added = self.viewer.layers, []
        if event.in_place_of in layers:
            layers.remove(event.in_place_of)
        for data, look, _ in event.layers:
            if (member := look["metadata"][BACKING].member) and look["name"] in layers:
                look["name"] += f" ({member.whole.name})"
            added.append(self.viewer.add_image(data, **look))
        if any(isinstance(layer, Image) and layer not in added for layer in layers):
            self.comparison.show_alone([layer for layer in added if layer.visible])

    def _offer_layers(self, _: Any = None) -> None:
        for choice in self.findChildren(LayerChoice):
            choice.offer(self._layers)
        self.refresh()

    def _on_selection(self, _: Any = None) -> None:
        self.refresh()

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

    def _ask_to_open_folder(self) -> None:
        if path := ask_for_folder(self, "Open a folder as one image"):
            self.open(path)

    def _ask_to_save(self) -> None:
        kinds = ";;".join(RESULT_KINDS)
        name = self._originals[0][0].name
        if path := ask_to_save(self, "Save the result", f"{re.sub(work.UNSAFE, '_', name)}_restored.tif", kinds):
            self.save_result(path)


def replace_contents(layer: Any, data: Any, look: dict[str, Any]) -> None:
    layer.metadata.pop(work.PREVIEW, None)
    layer.data, layer.metadata[BACKING] = data, look["metadata"][BACKING]


def _is_phase(metadata: dict[str, Any]) -> bool:
    return bool(metadata[BACKING].is_phase)
