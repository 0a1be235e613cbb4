"""The Apply widget: a trained model on layers or on a folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtWidgets import QLineEdit

from napari_esure.errors import InputError
from napari_esure.events import Notice
from napari_esure.io.guard import Guard
from napari_esure.plugin import work
from napari_esure.plugin.checking import CheckingDock
from napari_esure.plugin.controls import SettingsForm, ask_for_folder, ask_to_open, button, folded, form, row
from napari_esure.plugin.labels import APPLY_SETTINGS
from napari_esure.plugin.layers import Snapshot
from napari_esure.plugin.work import Job
from napari_esure.settings import NoiseSettings, Settings
from napari_esure.workflows.sources import ReadOptions

if TYPE_CHECKING:
    from napari_esure.denoiser import Denoiser


class ApplyWidget(CheckingDock):
    NAME = "Apply"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.model = QLineEdit()
        self.model.setPlaceholderText("the one just trained")
        self.model.setToolTip("A model file from Denoise or from the command line.")
        self.advanced = SettingsForm(Settings, APPLY_SETTINGS)
        self.apply_button = self.starter("Apply", "Restore the layer, and show the result beside it.", self.apply)
        self.folder_button = self.starter(
            "To a folder…", "Restore every image in a folder, into another.", self._ask_for_folders
        )
        model = row(self.model, button("Browse…", "Choose a model file.", self._browse))
        self.build(
            form({"Model": model, "Layer": self.source_row}),
            self.all_channels,
            self.with_selected,
            self.reopen_button,
            self.decibels,
            folded("Advanced", form({"Axes": self.axes, **self.advanced.rows})),
            row(self.apply_button, self.folder_button, self.stop_button),
            self.runner,
            self.comparison_buttons,
            self.checks,
            self.keeping,
        )

    def refresh(self) -> None:
        super().refresh()
        self.keeping.setVisible(self.results.has_layers)

    def apply(self) -> None:
        self.launch(self._applying)

    def apply_to_folder(self, source: Path, output: Path) -> None:
        self.launch(lambda: _on_folder(*self._choices(), source, output))

    def _applying(self) -> Job:
        job = _on_layers(*self._choices(), self.begin_run())
        self.forget_outcomes()
        return job

    def _choices(self) -> tuple[Path | Denoiser, str, str | None, NoiseSettings]:
        model = self._choose_model()
        values = self.advanced.values()
        device = values.pop("device", "auto")
        return model, device, self.axes.given, NoiseSettings(**values)

    def _choose_model(self) -> Path | Denoiser:
        """Return the file that is named, or else the model that was trained last."""
        path = self.model.text().strip()
        if path:
            return Path(path).expanduser()
        if work.just_trained.denoiser is None:
            raise InputError("There is no model yet. Denoise an image first, or choose a model file.")
        return work.just_trained.denoiser

    def _browse(self) -> None:
        if path := ask_to_open(self, "Choose a model", "Models (*.safetensors)"):
            self.model.setText(str(path))

    def _ask_for_folders(self) -> None:
        if (source := ask_for_folder(self, "Images to restore")) and (
            output := ask_for_folder(self, "Folder for the results")
        ):
            self.apply_to_folder(source, output)


def _loaded(model: Path | Denoiser) -> Denoiser:
    from napari_esure.denoiser import Denoiser

    return Denoiser.load(model, device="cpu") if isinstance(model, Path) else model


def _on_layers(
    model: Path | Denoiser, device: str, axes: str | None, noise: NoiseSettings, sources: Sequence[Snapshot]
) -> Job:
    stacks = [source.stack(axes) for source in sources]
    denoiser = _loaded(model).on_device_for(device, stacks)
    for source, stack in reversed(list(zip(sources, stacks, strict=True))):  # the first is shown last
        settings = replace(noise, by_channel=source.edits)
        restoration = yield from denoiser.prepare(stack, settings)
        yield from work.restore_layer(restoration, source)


def _on_folder(
    model: Path | Denoiser, device: str, axes: str | None, noise: NoiseSettings, source: Path, output: Path
) -> Job:
    from napari_esure.workflows.apply_options import ApplyOptions
    from napari_esure.workflows.folder import Folder

    reading, denoiser = ReadOptions(axes), _loaded(model)
    folder = Folder(output, reading, ApplyOptions(noise), Guard(denoiser.inputs))
    yield from folder.list_inputs(reading.expand([source]))
    yield from folder.restore(denoiser.on_device(device, folder.pixels, folder.passes))
    yield Notice(f"{len(folder.outputs)} results are in {output}.")
