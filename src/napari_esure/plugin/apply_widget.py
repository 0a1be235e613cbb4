"""napari's Apply widget, which restores layers or a folder of files with a model that is already trained.

The model is a saved file, or the one that the Denoise widget trained last. The noise of each image is measured anew.
The work runs in the background on snapshots, which are the layers as they were when the button was clicked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QCheckBox, QLineEdit

from napari_esure.errors import InputError
from napari_esure.events import Notice
from napari_esure.io.guard import Guard
from napari_esure.plugin import work
from napari_esure.plugin.batch_table import BatchTable, OpenedPair, Summarised
from napari_esure.plugin.checking import CheckingDock
from napari_esure.plugin.controls import make_button, make_collapsible, make_form, make_row
from napari_esure.plugin.dialogs import MODEL_FILE_TYPES, ask_for_batch, ask_to_open
from napari_esure.plugin.labels import APPLY_SETTINGS
from napari_esure.plugin.settings_form import SettingsForm
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import NoiseSettings, Settings
from napari_esure.workflows.sources import ReadOptions

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser


@dataclass(frozen=True)
class _Choices:
    """What the widget's controls said when the work began.

    Attributes
    ----------
    model : Path or Denoiser
        A model file, or a model in memory.
    device : str
        The device to compute on, such as "auto" or "cpu".
    axes : str or None
        The axes that the user typed, if any.
    noise : NoiseSettings
        How the noise is to be measured and treated.
    recursive : bool
        Whether the subfolders of a folder are restored too.
    """

    model: Path | Denoiser
    device: str
    axes: str | None
    noise: NoiseSettings
    recursive: bool


class ApplyWidget(CheckingDock):
    """The widget that applies a trained model."""

    NAME = "Apply"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.model = QLineEdit()
        self.model.setPlaceholderText("the one just trained")
        self.model.setToolTip("A model file from Denoise or from the command line.")
        self.advanced = SettingsForm(Settings, APPLY_SETTINGS)
        self.apply_button = self.make_start_button(
            "Apply", "Restore the layer, and show the result beside it.", self.apply
        )
        self.folder_button = self.make_start_button(
            "To a folder…", "Restore every image in a folder, into another.", self._ask_for_folders
        )
        self.subfolders = QCheckBox("With subfolders")
        self.subfolders.setToolTip("Restore a folder's subfolders too, into subfolders of the same names.")
        self.batch_table = BatchTable(self.comparison, self.runner, self.launch)
        model_row = make_row(self.model, make_button("Browse…", "Choose a model file.", self._ask_for_model))
        self.build(
            make_form({"Model": model_row, "Layer": self.source_row}),
            self.origin,
            self.all_channels,
            self.with_selected,
            self.reopen_button,
            self.decibels,
            make_collapsible("Advanced", make_form({"Axes": self.axes, **self.advanced.rows})),
            make_row(self.apply_button, self.folder_button, self.stop_button),
            self.subfolders,
            self.runner,
            self.comparison_buttons,
            self.batch_table,
            self.check_group,
            footer=self.keep_row,
        )

    def refresh(self) -> None:
        """Show and enable the controls that can be used now."""
        super().refresh()
        self.keep_row.setVisible(self.results.has_layers)

    def receive(self, event: Any) -> None:
        """Pass what the work has yielded to the part that shows it."""
        if isinstance(event, Summarised):
            self.batch_table.show_summary(event.summary)
        elif isinstance(event, OpenedPair):
            self.batch_table.show_pair(event)
        else:
            super().receive(event)

    def apply(self) -> None:
        """Begin to restore the chosen layers."""
        self.launch(self._prepare_layers)

    def apply_to_folder(self, source: Path, output: Path) -> None:
        """Begin to restore each image in the folder `source` into the folder `output`."""
        self.launch(lambda: _restore_folder(self._read_choices(), source, output))

    def _prepare_layers(self) -> WidgetTask:
        choices = self._read_choices()
        sources = self.begin_run()
        self.forget_outcomes()  # the last results are no longer the ones that are checked
        return _restore_layers(choices, sources)

    def _read_choices(self) -> _Choices:
        model = self._choose_model()
        values = self.advanced.read_values()
        device = values.pop("device", "auto")
        return _Choices(model, device, self.axes.given, NoiseSettings(**values), self.subfolders.isChecked())

    def _choose_model(self) -> Path | Denoiser:
        """Return the file that is named, or else the model that was trained last."""
        path = self.model.text().strip()
        if path:
            return Path(path).expanduser()
        if work.just_trained.denoiser is None:
            raise InputError("There is no model yet. Denoise an image first, or choose a model file.")
        return work.just_trained.denoiser

    def _ask_for_model(self) -> None:
        if path := ask_to_open(self, "Choose a model", MODEL_FILE_TYPES):
            self.model.setText(str(path))

    def _ask_for_folders(self) -> None:
        if folders := ask_for_batch(self):
            self.apply_to_folder(*folders)


# The functions below run in the worker thread, and so may import torch.


def _load_model(model: Path | Denoiser) -> Denoiser:
    from napari_esure.denoiser import Denoiser

    return Denoiser.load(model, device="cpu") if isinstance(model, Path) else model


def _restore_layers(choices: _Choices, sources: Sequence[Snapshot]) -> WidgetTask:
    stacks = [source.to_stack(choices.axes) for source in sources]
    denoiser = _load_model(choices.model).to_device_for(choices.device, stacks)
    # The first image comes last, so that it stays in view.
    for source, stack in zip(reversed(sources), reversed(stacks), strict=True):
        # `noise_edits` are any values that the user gave for this image in the Noise widget.
        settings = replace(choices.noise, by_channel=source.noise_edits)
        restoration = yield from denoiser.prepare(stack, settings)
        yield from work.restore_layer(restoration, source)


def _restore_folder(choices: _Choices, source: Path, output: Path) -> WidgetTask:
    from napari_esure.workflows.apply_options import ApplyOptions
    from napari_esure.workflows.folder import Folder

    read_options = ReadOptions(choices.axes, recursive=choices.recursive)
    denoiser = _load_model(choices.model)
    folder = Folder(output, read_options, ApplyOptions(choices.noise), Guard(denoiser.inputs))
    yield from folder.list_inputs([source])
    failure = None
    try:
        yield from folder.restore(denoiser.to_device(choices.device, folder.pixels, folder.passes))
    except InputError as error:  # it lists the files that failed, and the table is shown all the same
        failure = error
    if folder.summary is not None:
        yield Summarised(folder.summary)
    if failure is not None:
        raise failure
    yield Notice(f"{len(folder.outputs)} results are in {output}.")
