"""napari's Denoise widget, whose one button trains a network on a noisy layer and restores the layer with it.

While the network trains, the widget shows a preview and the training curve. Training can be stopped and continued.
The work itself is in `session.py`, and the controls for checking a result are in `checking.py`. A session is one
model's training, on snapshots of some layers: the layers as they were when the button was clicked.
"""

from pathlib import Path
from typing import Any

from napari.layers import Image
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QApplication, QComboBox

from napari_esure import settings
from napari_esure.analysis.calibration import CalibrationImages
from napari_esure.errors import InputError
from napari_esure.events import CurvePoint
from napari_esure.plugin.checking import CheckingDock
from napari_esure.plugin.commands import describe_copying
from napari_esure.plugin.controls import (
    LayerChoice,
    make_button,
    make_collapsible,
    make_form,
    make_group,
    make_row,
    set_row_visible,
)
from napari_esure.plugin.dialogs import MODEL_FILE_TYPES, ask_to_open, ask_to_save
from napari_esure.plugin.labels import DENOISE_SETTINGS
from napari_esure.plugin.plot import Plot
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.session import Session
from napari_esure.plugin.settings_form import SettingsForm
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import Settings

METHOD_LABELS = {"auto": "Automatic", **settings.METHOD_NAMES}  # the entries of the Method list, by the setting's value

# napari is slow to split its canvas, so the first preview is drawn over the original and moved aside after this delay.
SIDE_BY_SIDE_DELAY_MS = 50


class DenoiseWidget(CheckingDock):
    """The widget that trains a model on the chosen layers and restores them.

    Attributes
    ----------
    session : Session or None
        The latest training, which can be continued, saved and used.
    """

    NAME = "Denoise"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.session: Session | None = None
        self._start_from: Path | None = None
        self._curve: list[CurvePoint] = []

        # The options.
        self.pair = LayerChoice(Image, "Another exposure of the same scene. It helps, but is not needed.", "none")
        self.recording = LayerChoice(Image, "A recording of the noise alone, for its spectrum.", "none")
        self.dark = LayerChoice(Image, "Dark frames, for each pixel's offset and read noise.", "none")
        self.noise_map = LayerChoice(Image, "σ for each pixel, or a g-factor map.", "measured")
        self.method = QComboBox()
        self.method.addItems(METHOD_LABELS.values())
        self.method.setToolTip("Automatic picks the method that suits the data.")
        self.advanced = SettingsForm(Settings, DENOISE_SETTINGS)
        for choice in (self.pair, self.advanced.controls["noise"].native):
            choice.currentIndexChanged.connect(self.refresh)
        for name in ("repeats", "blind"):
            self.advanced.controls[name].native.textChanged.connect(self.refresh)

        # The actions.
        self.start_button = self.make_start_button(
            "Denoise", "Train on the layer, and show the result beside it.", self.start
        )
        self.continue_button = make_button("Continue", "Train the same model further.", self.continue_training)
        self.restore_button = make_button(
            "Use it so far", "Restore the image with the best model so far.", self.restore
        )
        self.stop_button.setToolTip("Stop, and keep the best model so far.")
        self.load_button = self.make_start_button(
            "Start from a model…", "Train a saved model further.", self._ask_to_load_model
        )
        self.save_action = self.more.add_entry("Save model…", "For Apply or the command line.", self._ask_to_save_model)
        self.command_action = self.more.add_entry("Copy command", "The line that repeats this run.", self.copy_command)

        self.plot = Plot("step", "estimated error", "RMSE on pixels that training does not count, in the data's units.")
        self.details.addWidget(self.plot)
        self._lay_out_controls()

    def _lay_out_controls(self) -> None:
        options = make_form(
            {
                "Axes": self.axes,
                "Second exposure": self.pair,
                "Method": self.method,
                "Noise alone": self.recording,
                "Dark frames": self.dark,
                "Noise map": self.noise_map,
                **self.advanced.rows,
            }
        )
        image_group = make_group(
            "Image",
            self.source_row,
            self.origin,
            self.all_channels,
            self.with_selected,
            self.reopen_button,
            self.decibels,
            make_collapsible("Advanced", options, self.load_button),
        )
        buttons = make_row(self.start_button, self.stop_button, self.continue_button, self.restore_button)
        self.build(image_group, buttons, self.runner, self.comparison_buttons, self.check_group, footer=self.keep_row)

    def refresh(self) -> None:
        """Offer the actions that can be taken now, and the options that apply to the chosen layer."""
        super().refresh()
        self._refresh_actions()
        if not self.runner.busy and self.results.preview is not None:
            self.results.preview.pause()
        self._refresh_options()

    def denoise_selected(self) -> None:
        """Begin to denoise the image layers that are selected in the viewer, as napari's Layers menu asks."""
        selected = [layer for layer in self.viewer.layers.selection if isinstance(layer, Image)]
        if not selected:
            self.runner.show_failure("Select an image layer first.")
            return
        self.source.choose(selected[0])
        self.with_selected.setChecked(len(selected) > 1)
        self.start()

    def start(self) -> None:
        """Begin to train a new model on the chosen layers, and then to restore them."""
        self.launch(self._prepare_new_session)

    def continue_training(self) -> None:
        """Begin to train the latest model further, and then to restore its layers."""
        self.launch(self._prepare_training)

    def restore(self) -> None:
        """Begin to restore the layers with the best model of a training that was stopped."""
        self.launch(self._session.restore)

    def save_model(self, path: Path) -> None:
        """Begin to write the trained model to a file."""
        self.launch(lambda: self._session.save_model(path))

    def load_model(self, path: Path) -> None:
        """Have the next training start from the weights in a model file."""
        self._start_from = path.absolute()
        self.runner.status.setText(f"The next training starts from {path.name}. To use it as it is, open Apply.")

    def copy_command(self) -> None:
        """Put the command line that repeats the latest run on the clipboard."""
        session = self._session
        QApplication.clipboard().setText(session.to_command(self.strength))  # type: ignore[union-attr]
        self.runner.status.setText(describe_copying(session.sources, session.axes))

    def receive(self, event: Any) -> None:
        """Show a point of the training curve or a frame of the preview, and pass other events on."""
        if isinstance(event, CurvePoint):
            self._extend_curve(event)
        elif isinstance(event, PreviewFrame):
            self._show_frame(event)
        else:
            super().receive(event)

    @property
    def _session(self) -> Session:
        """The session, for the actions that are offered only once there is one."""
        assert self.session is not None
        return self.session

    def _refresh_actions(self) -> None:
        session = self.session
        is_idle = not self.runner.busy
        # `fit.denoiser` exists once there are starting weights, and `session.denoiser` once they have been trained.
        has_begun = session is not None and session.fit is not None and session.fit.denoiser is not None
        is_trained = session is not None and session.denoiser is not None
        self.continue_button.setVisible(is_idle and has_begun)
        self.restore_button.setVisible(is_idle and is_trained and not self._restored)
        self.keep_row.setVisible(is_trained)
        for action in (self.save_action, self.command_action):
            action.setEnabled(is_idle and is_trained)

    def _refresh_options(self) -> None:
        controls = self.advanced.controls
        layer = self.source.layer
        is_stack = layer is not None and layer.ndim > 2
        has_repeats = is_stack and bool(controls["repeats"].value)
        has_second_exposure = self.pair.layer is not None or has_repeats
        self.advanced.show_only_if(
            context=is_stack,
            register=is_stack,
            repeats=is_stack,
            merge=has_second_exposure,
            speckle_scale=controls["noise"].value == "speckle",
        )
        # The lists of further images are shown only if the viewer has image layers besides the source's own.
        source_layer_count = len(self.all_channels.find_image_layers(layer))
        for choice in (self.pair, self.recording, self.dark, self.noise_map):
            layer_count = choice.count() - 1  # the first entry stands for no layer
            set_row_visible(choice, layer_count > source_layer_count or choice.layer is not None)
        # Noise2Noise needs two noisy copies. Blind training makes its own, by adding noise to low-noise images.
        self._offer_noise2noise(is_possible=has_second_exposure or bool(controls["blind"].value))

    def _offer_noise2noise(self, *, is_possible: bool) -> None:
        """Enable Noise2Noise in the Method list, or disable it and say what it needs."""
        entry = self.method.model().item(list(METHOD_LABELS).index("n2n"))  # type: ignore[union-attr]
        entry.setEnabled(is_possible)
        if is_possible:
            entry.setText(METHOD_LABELS["n2n"])
            return
        entry.setText(f"{METHOD_LABELS['n2n']} (needs a second exposure)")
        if self.method.currentIndex() == entry.row():
            self.method.setCurrentIndex(0)

    def _prepare_new_session(self) -> WidgetTask:
        """Make a session from what the controls say, and return its training."""
        values = self.advanced.read_values()
        values["method"] = list(METHOD_LABELS)[self.method.currentIndex()]
        sources = self.begin_run()
        if self.pair.layer is not None and len(sources) > 1:
            raise InputError("A second exposure belongs to one layer. Untick the other selected layers.")
        # These are any values that the user gave in the Noise widget. One training can take only one set of them.
        noise_edits = [source.noise_edits for source in sources]
        if len(set(noise_edits)) > 1:
            raise InputError("Noise values were edited for only some of these layers. Denoise those one at a time.")
        pair = None if self.pair.layer is None else self.all_channels.snapshot_image(self.pair.layer)
        calibration_layers = CalibrationImages(self.recording.layer, self.dark.layer, self.noise_map.layer)
        calibration = calibration_layers.map(self.all_channels.snapshot_image)
        chosen_settings = Settings(**values, by_channel=noise_edits[0])
        self.session = Session(sources, chosen_settings, self.axes.given, pair, calibration, self._start_from)
        self._start_from = None
        self._curve = []
        return self._prepare_training()

    def _prepare_training(self) -> WidgetTask:
        """Return the session's training, with a preview of its first image if that can have one."""
        self.results.close_preview()
        self.forget_outcomes()
        session = self._session
        source = session.sources[0]
        # A preview lies over the source's pixels, so the result must keep all of the source's axes.
        merges_repeats = session.settings.merge and session.settings.repeats
        joins_complex_parts = "I" in (session.axes or "").upper()  # the axis I holds the real and imaginary parts
        layers = self.results.get_original_layers(source)
        if layers and not merges_repeats and not joins_complex_parts:
            self.results.preview = Preview(self.viewer, layers[0], source)
        return session.train(self.results.preview)

    def _extend_curve(self, new_point: CurvePoint) -> None:
        """Add a point to the training curve, which is of the estimated error if there is one, and else of the loss."""
        self._curve.append(new_point)
        has_estimates = all(point.estimated_rmse for point in self._curve)
        steps = [point.step for point in self._curve]
        errors = [point.estimated_rmse if has_estimates else point.loss for point in self._curve]
        self.plot.setLabel("left", "estimated error" if has_estimates else "held-out loss")
        self.plot.line.setData(steps, errors)
        self.plot.dots.setData(steps, errors)

    def _show_frame(self, frame: PreviewFrame) -> None:
        preview = self.results.preview
        if preview is None:
            return
        has_added_layer = preview.show(frame)
        has_all_channels = len(preview.layers) == len(preview.snapshot.parts)
        if has_added_layer and has_all_channels:
            QTimer.singleShot(SIDE_BY_SIDE_DELAY_MS, self._move_preview_aside)

    def _move_preview_aside(self) -> None:
        preview = self.results.preview
        if preview is not None and preview.layers:
            self.results.show_beside(preview.snapshot, list(preview.layers.values()), linked=True)

    def _ask_to_save_model(self) -> None:
        if path := ask_to_save(self, "Save the model", "model.safetensors", MODEL_FILE_TYPES):
            self.save_model(path)

    def _ask_to_load_model(self) -> None:
        if path := ask_to_open(self, "Load a model", MODEL_FILE_TYPES):
            self.load_model(path)
