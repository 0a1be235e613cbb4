"""The Train widget: one button from a noisy layer to its restoration."""

from pathlib import Path
from typing import Any

from napari.layers import Image
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QApplication, QCheckBox, QComboBox, QVBoxLayout, QWidget

from napari_esure import settings
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint
from napari_esure.plugin import controls
from napari_esure.plugin.controls import LayerChoice, Plot, SettingsForm, button, folded, form, laid_out, row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.layers import Snapshot
from napari_esure.plugin.noise_widget import EDITS
from napari_esure.plugin.preview import Frame, Preview
from napari_esure.plugin.session import Session, Verdict
from napari_esure.plugin.work import Job, NewLayers
from napari_esure.settings import Settings

METHODS = {"auto": "Automatic", **settings.METHODS}
OF_THE_DATA = ("noise", "speckle_scale", "keep_outliers", "ignore", "context", "register", "repeats", "merge", "blind")
OF_THE_RUN = ("time", "steps", "seed", "device", "network", "from_scratch")
MODELS = "Models (*.safetensors)"


class TrainWidget(Dock):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.session: Session | None = None
        self.preview: Preview | None = None
        self._start_from: Path | None = None
        self._curve: list[CurvePoint] = []
        self.pair = LayerChoice(Image, "Another exposure of the same scene. It helps, but is not needed.", "none")
        self.recording = LayerChoice(Image, "A recording of the noise alone, for its spectrum.", "none")
        self.dark = LayerChoice(Image, "Dark frames, for each pixel's offset and read noise.", "none")
        self.noise_map = LayerChoice(Image, "σ for each pixel, or a g-factor map.", "measured")
        self.method = QComboBox()
        self.method.addItems(METHODS.values())
        self.method.setToolTip("Automatic picks the method that suits the data.")
        self.with_selected = QCheckBox("Also the other selected layers")
        self.with_selected.setToolTip("Train one model on all of them, and restore each.")
        self.advanced = SettingsForm(Settings, OF_THE_DATA + OF_THE_RUN)
        self.start_button = self.starter("Denoise", "Train on the layer, and show the result beside it.", self.start)
        self.continue_button = button("Continue", "Train the same model further.", self.carry_on)
        self.restore_button = button("Restore with the model so far", "Use the best weights so far.", self.restore)
        self.stop_button.setToolTip("Stop, and keep the best model so far.")
        self.plot = Plot("step", "estimated error", "RMSE on pixels that training does not count, in the data's units.")
        self.plot.hide()
        self.verdict = controls.text_label()
        self.save_button = button(
            "Save model…", "Keep the model, for Apply or the command line.", self._ask_to_save_model
        )
        self.load_button = self.starter("Load model…", "Start the next training from a saved model.", self._ask_to_load)
        self.extras = self._extras()
        self.pair.currentIndexChanged.connect(self.refresh)
        for name in ("repeats", "blind"):
            self.advanced.controls[name].native.textChanged.connect(self.refresh)
        recorded = {"Noise alone": self.recording, "Dark frames": self.dark, "Noise map": self.noise_map}
        advanced = form({"Axes": self.axes, **recorded, **self.advanced.rows})
        self.build(
            form({"Layer": self.source_row, "Second exposure": self.pair, "Method": self.method}),
            self.with_selected,
            self.decibels,
            folded("Advanced", advanced),
            row(self.start_button, self.stop_button, self.continue_button),
            self.restore_button,
            self.runner,
            self.plot,
            self.verdict,
            self.comparison,
            self.extras,
            row(self.save_button, self.load_button),
        )

    def _extras(self) -> QWidget:
        residual = button("Residual", "Show what was removed, and check that it looks like noise.", self.show_residual)
        error = button("Error map", "Show where the result is least certain.", self.show_error_map)
        report = button("Report…", "Save one HTML page about this run.", self._ask_for_report)
        command = button("Copy command", "Copy the napari-esure line that repeats this run.", self.copy_command)
        return laid_out(QWidget(), QVBoxLayout(), row(residual, error, report), row(self.save_result_button, command))

    def refresh(self) -> None:
        super().refresh()
        idle, trained = not self.runner.busy, self.session is not None and self.session.denoiser is not None
        restored = self.session is not None and bool(self.session.outcomes)
        begun = self.session is not None and self.session.fit is not None and self.session.fit.denoiser is not None
        self.continue_button.setEnabled(idle and begun)
        self.save_button.setEnabled(idle and trained)
        self.restore_button.setVisible(idle and trained and not restored)
        self.extras.setVisible(restored)
        self.extras.setEnabled(idle)
        paired = self.pair.layer is not None or any(self.advanced.controls[name].value for name in ("repeats", "blind"))
        item = self.method.model().item(list(METHODS).index("n2n"))  # type: ignore[union-attr]
        item.setEnabled(paired)
        item.setText(METHODS["n2n"] + " (needs a second exposure)" * (not paired))
        if not paired and self.method.currentIndex() == item.row():
            self.method.setCurrentIndex(0)

    def denoise_selected(self) -> None:
        selected = [layer for layer in self.viewer.layers.selection if isinstance(layer, Image)]
        if not selected:
            self.runner.fail("Select an image layer first.")
            return
        self.source.choose(selected[0])
        self.with_selected.setChecked(len(selected) > 1)
        self.start()

    def start(self) -> None:
        self.launch(self._new_session)

    def carry_on(self) -> None:
        self.launch(self._training)

    def restore(self) -> None:
        self.launch(self._session.restoring)

    def show_residual(self) -> None:
        self.launch(self._session.showing_residuals)

    def show_error_map(self) -> None:
        self.launch(self._session.showing_errors)

    def save_report(self, path: Path) -> None:
        self.launch(lambda: self._session.reporting(path))

    def save_model(self, path: Path) -> None:
        self.launch(lambda: self._session.saving(path))

    def load_model(self, path: Path) -> None:
        self._start_from = path.absolute()
        self.runner.status.setText(f"The next training starts from {path.name}. To use it as it is, open Apply.")

    def copy_command(self) -> None:
        QApplication.clipboard().setText(self._session.command())  # type: ignore[union-attr]
        unsaved = any(source.file is None for source in self._session.sources)
        self.runner.status.setText(
            "Copied." + " The layer has no file: save it under the name in the command." * unsaved
        )

    def receive(self, event: Any) -> None:
        if isinstance(event, CurvePoint):
            self._draw(event)
        elif isinstance(event, Frame):
            if self.preview is not None and self.preview.show(event):
                # napari is slow to split its canvas, so the preview is drawn in place first.
                QTimer.singleShot(50, self._move_preview_aside)
        elif isinstance(event, Verdict):
            self.verdict.setText(event.text)
        else:
            super().receive(event)
            if isinstance(event, NewLayers) and event.source is not None:
                self._close_preview()

    def detach(self) -> None:
        super().detach()
        self._close_preview()

    @property
    def _session(self) -> Session:
        assert self.session is not None
        return self.session

    def _new_session(self) -> Job:
        if self.pair.layer is not None and self.with_selected.isChecked():
            raise InputError("A second exposure belongs to one layer. Untick the other selected layers.")
        values: dict[str, Any] = self.advanced.values() | {"method": list(METHODS)[self.method.currentIndex()]}
        sources = self.snapshots(self.with_selected.isChecked())
        edits = [source.state["metadata"].get(EDITS) for source in sources]
        if len(set(edits)) > 1:
            raise InputError("Noise values were edited for only some of these layers. Denoise those one at a time.")
        choices = self.pair, self.recording, self.dark, self.noise_map
        pair, *recorded = (choice.layer and Snapshot.of(choice.layer) for choice in choices)
        chosen, axes = Settings(**values, by_channel=edits[0]), self.given_axes
        self.session = Session(sources, chosen, axes, pair, recorded, self._start_from)
        self._start_from, self._curve = None, []
        return self._training()

    def _training(self) -> Job:
        self._close_preview()
        self.verdict.clear()
        session, source = self._session, self._session.sources[0]
        session.outcomes = []
        loses_an_axis = session.settings.merge and session.settings.repeats
        if (layer := self.original_of(source)) is not None and not loses_an_axis:
            self.preview = Preview(self.viewer, layer, source)
        return session.training(self.preview)

    def _draw(self, point: CurvePoint) -> None:
        self._curve.append(point)
        self.plot.show()
        estimated = all(each.estimated_rmse for each in self._curve)
        steps = [each.step for each in self._curve]
        errors = [each.estimated_rmse if estimated else each.loss for each in self._curve]
        self.plot.setLabel("left", "estimated error" if estimated else "held-out loss")
        self.plot.line.setData(steps, errors)
        self.plot.dots.setData(steps, errors)

    def _move_preview_aside(self) -> None:
        if self.preview is not None and self.preview.layer in self.viewer.layers:
            self.show_beside(self.original_of(self.preview.snapshot), self.preview.layer, linked=True)

    def _close_preview(self) -> None:
        if self.preview is not None:
            self.preview.close()
            self.preview = None

    def _ask_to_save_model(self) -> None:
        if path := controls.ask_to_save(self, "Save the model", "model.safetensors", MODELS):
            self.save_model(path)

    def _ask_to_load(self) -> None:
        if path := controls.ask_to_open(self, "Load a model", MODELS):
            self.load_model(path)

    def _ask_for_report(self) -> None:
        if path := controls.ask_to_save(self, "Save the report", "report.html", "Web pages (*.html)"):
            self.save_report(path)
