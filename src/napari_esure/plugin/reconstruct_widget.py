"""The Reconstruct widget: deconvolution, and images from undersampled k-space."""

from typing import Any

from napari.layers import Image
from qtpy.QtWidgets import QComboBox

from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.controls import LayerChoice, SettingsForm, folded, form, row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.layers import Snapshot
from napari_esure.plugin.work import Job
from napari_esure.settings import ReconstructionSettings

JOBS = {"psf": "Undo a blur", "mask": "Fill in k-space"}


class ReconstructWidget(Dock):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.job = QComboBox()
        self.job.addItems(JOBS.values())
        self.job.setToolTip("A blur needs its point spread function; centred k-space needs its sampling mask.")
        self.operator = LayerChoice(Image, "The point spread function, or the sampling mask.", "choose a layer")
        self.advanced = SettingsForm(
            ReconstructionSettings, ("sigma", "regulariser", "time", "steps", "seed", "device")
        )
        self.start_button = self.starter(
            "Reconstruct", "Train by GSURE on the measurements alone, and show the image.", self.start
        )
        self.build(
            form({"Measurements": self.source_row, "Job": self.job, "PSF or mask": self.operator}),
            self.decibels,
            folded("Advanced", form({"Axes": self.axes, **self.advanced.rows})),
            row(self.start_button, self.stop_button),
            self.runner,
            self.comparison,
            self.save_result_button,
        )

    def start(self) -> None:
        self.launch(self._prepare)

    def _prepare(self) -> Job:
        (source,), settings = self.snapshots(), ReconstructionSettings(**self.advanced.values())
        if self.operator.layer is None:
            raise InputError("Choose the layer that holds the point spread function or the mask.")
        kind, axes = list(JOBS)[self.job.currentIndex()], self.given_axes
        return _reconstructing(source, axes, {kind: Snapshot.of(self.operator.layer)}, settings)


def _reconstructing(
    source: Snapshot, axes: str | None, given: dict[str, Snapshot], settings: ReconstructionSettings
) -> Job:
    from napari_esure.reconstruction.job import Reconstruction

    job = Reconstruction(source.stack(axes), settings, **{kind: layer.stack() for kind, layer in given.items()})
    yield from work.showing(source, "reconstructed", (yield from job.prepare()), linked="psf" in given)
