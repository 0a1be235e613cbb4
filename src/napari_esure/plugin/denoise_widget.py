"""The Denoise widget: one button from a noisy layer to its restoration."""

from pathlib import Path
from typing import Any

from napari.layers import Image
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QApplication, QComboBox

from napari_esure import settings
from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint
from napari_esure.plugin import controls
from napari_esure.plugin.checking import CheckingDock
from napari_esure.plugin.controls import LayerChoice, Plot, SettingsForm, button, folded, form, group, row, show_row
from napari_esure.plugin.labels import DENOISE_SETTINGS
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.session import Session
from napari_esure.plugin.work import Job
from napari_esure.settings import Settings

METHODS = {"auto": "Automatic", **settings.METHODS}
MODELS = "Models (*.safetensors)"


class DenoiseWidget(CheckingDock):
    NAME = "Denoise"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.session: Session | None = None
        self._start_from: Path | None = None
        self._curve: list[CurvePoint] = []
        self.pair = LayerChoice(Image, "Another exposure of the same scene. It helps, but is not needed.", "none")
        self.recording = LayerChoice(Image, "A recording of the noise alone, for its spectrum.", "none")
        self.dark = LayerChoice(Image, "Dark frames, for each pixel's offset and read noise.", "none")
        self.noise_map = LayerChoice(Image, "σ for each pixel, or a g-factor map.", "measured")
        self.method = QComboBox()
        self.method.addItems(METHODS.values())
        self.method.setToolTip("Automatic picks the method that suits the data.")
        self.advanced = SettingsForm(Settings, DENOISE_SETTINGS)
        self.start_button = self.starter("Denoise", "Train on the layer, and show the result beside it.", self.start)
        self.continue_button = button("Continue", "Train the same model further.", self.carry_on)
        self.restore_button = button("Use it so far", "Restore the image with the best model so far.", self.restore)
        self.stop_button.setToolTip("Stop, and keep the best model so far.")
        self.plot = Plot("step", "estimated error", "RMSE on pixels that training does not count, in the data's units.")
        self.details.addWidget(self.plot)
        self.save_action = self.more.offer("Save model…", "For Apply or the command line.", self._ask_to_save_model)
        self.command_action = self.more.offer("Copy command", "The line that repeats this run.", self.copy_command)
        self.load_button = self.starter("Start from a model…", "Train a saved model further.", self._ask_to_load)
        for choice in (self.pair, self.advanced.controls["noise"].native):
            choice.currentIndexChanged.connect(self.refresh)
        for name in ("repeats", "blind"):
            self.advanced.controls[name].native.textChanged.connect(self.refresh)
        recorded = {"Noise alone": self.recording, "Dark frames": self.dark, "Noise map": self.noise_map}
        choices = {"Axes": self.axes, "Second exposure": self.pair, "Method": self.method, **recorded}
        advanced = folded("Advanced", form({**choices, **self.advanced.rows}), self.load_button)
        which = self.all_channels, self.with_selected, self.reopen_button, self.decibels
        buttons = row(self.start_button, self.stop_button, self.continue_button, self.restore_button)
        self.build(
            group("Image", self.source_row, *which, advanced),
            buttons,
            self.runner,
            self.comparison_buttons,
            self.checks,
            self.keeping,
        )

    def refresh(self) -> None:
        super().refresh()
        idle, trained = not self.runner.busy, self.session is not None and self.session.denoiser is not None
        begun = self.session is not None and self.session.fit is not None and self.session.fit.denoiser is not None
        self.continue_button.setVisible(idle and begun)
        self.restore_button.setVisible(idle and trained and not self._restored)
        self.keeping.setVisible(trained)
        for action in (self.save_action, self.command_action):
            action.setEnabled(idle and trained)
        if idle and self.results.preview is not None:
            self.results.preview.pause()
        given, layer = self.advanced.controls, self.source.layer
        is_stack, has_pair = layer is not None and layer.ndim > 2, self.pair.layer is not None
        has_repeats = is_stack and bool(given["repeats"].value)
        self.advanced.show_only_if(context=is_stack, register=is_stack, repeats=is_stack, merge=has_pair or has_repeats)
        self.advanced.show_only_if(speckle_scale=given["noise"].value == "speckle")
        for choice in (self.pair, self.recording, self.dark, self.noise_map):
            show_row(choice, choice.count() > 1 + len(self.all_channels.layers_with(layer)) or choice.layer is not None)
        paired = has_pair or has_repeats or bool(given["blind"].value)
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
        self.launch(self._session.restore)

    def save_model(self, path: Path) -> None:
        self.launch(lambda: self._session.save_model(path))

    def load_model(self, path: Path) -> None:
        self._start_from = path.absolute()
        self.runner.status.setText(f"The next training starts from {path.name}. To use it as it is, open Apply.")

    def copy_command(self) -> None:
        QApplication.clipboard().setText(self._session.command(self.strength))  # type: ignore[union-attr]
        unsaved = not all(map(self._session.file_of, self._session.sources))
        self.runner.status.setText(
            "Copied." + " No file holds just these layers: save them under the name in the command." * unsaved
        )

    def receive(self, event: Any) -> None:
        if isinstance(event, CurvePoint):
            self._draw(event)
        elif isinstance(event, PreviewFrame):
            preview = self.results.preview
            if preview is not None and preview.show(event) and len(preview.layers) == len(preview.snapshot.parts):
                # napari is slow to split its canvas, so the preview is drawn in place first.
                QTimer.singleShot(50, self._move_preview_aside)
        else:
            super().receive(event)

    @property
    def _session(self) -> Session:
        assert self.session is not None
        return self.session

    def _new_session(self) -> Job:
        values: dict[str, Any] = self.advanced.values() | {"method": list(METHODS)[self.method.currentIndex()]}
        sources = self.begin_run()
        if self.pair.layer is not None and len(sources) > 1:
            raise InputError("A second exposure belongs to one layer. Untick the other selected layers.")
        edits = [source.edits for source in sources]
        if len(set(edits)) > 1:
            raise InputError("Noise values were edited for only some of these layers. Denoise those one at a time.")
        pair = None if self.pair.layer is None else self.all_channels.snapshot_of(self.pair.layer)
        calibration_layers = CalibrationImages(self.recording.layer, self.dark.layer, self.noise_map.layer)
        calibration = calibration_layers.map(self.all_channels.snapshot_of)
        chosen = Settings(**values, by_channel=edits[0])
        self.session = Session(sources, chosen, self.axes.given, pair, calibration, self._start_from)
        self._start_from, self._curve = None, []
        return self._training()

    def _training(self) -> Job:
        self.results.close_preview()
        self.forget_outcomes()
        session, source = self._session, self._session.sources[0]
        loses_an_axis = (session.settings.merge and session.settings.repeats) or "I" in (session.axes or "").upper()
        if (layers := self.results.original_of(source)) and not loses_an_axis:
            self.results.preview = Preview(self.viewer, layers[0], source)
        return session.train(self.results.preview)

    def _draw(self, point: CurvePoint) -> None:
        self._curve.append(point)
        estimated = all(each.estimated_rmse for each in self._curve)
        steps = [each.step for each in self._curve]
        errors = [each.estimated_rmse if estimated else each.loss for each in self._curve]
        self.plot.setLabel("left", "estimated error" if estimated else "held-out loss")
        self.plot.line.setData(steps, errors)
        self.plot.dots.setData(steps, errors)

    def _move_preview_aside(self) -> None:
        preview = self.results.preview
        if preview is not None and preview.layers:
            self.results.show_beside(preview.snapshot, [*preview.layers.values()], linked=True)

    def _ask_to_save_model(self) -> None:
        if path := controls.ask_to_save(self, "Save the model", "model.safetensors", MODELS):
            self.save_model(path)

    def _ask_to_load(self) -> None:
        if path := controls.ask_to_open(self, "Load a model", MODELS):
            self.load_model(path)
