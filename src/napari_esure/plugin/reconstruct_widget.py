"""The Reconstruct widget: deconvolution, and images from undersampled k-space."""

from typing import Any

from napari.layers import Image
from napari.qt.threading import create_worker
from qtpy.QtWidgets import QComboBox

from napari_esure.errors import InputError
from napari_esure.plugin import reconstructing
from napari_esure.plugin.comparison import ComparisonButtons
from napari_esure.plugin.controls import LayerChoice, SettingsForm, folded, form, row
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.layers import Snapshot, contrast_of
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.reconstructing import Psf, Request
from napari_esure.plugin.saving import SaveResultButton
from napari_esure.plugin.sources import AllChannelsBox, AxesEdit
from napari_esure.plugin.work import Job
from napari_esure.settings import ReconstructionSettings

JOBS = {
    "optics": "Deconvolve by the optics",
    "bead": "Deconvolve by a bead",
    "psf": "Deconvolve by a PSF",
    "mask": "Fill in k-space",
}
# The settings that are in view, for the jobs that have any.
OF_THE_JOB = {"optics": ("microscope", "na", "immersion", "wavelength", "pixel_size", "z_step"), "mask": ("coils",)}
PSF_LOOK = {"gamma": 0.4, "rgb": False}  # which shows the rings
OF_SCANNING = ("excitation", "pinhole")
ADVANCED = ("offset", "iterations", "sigma", "ignore", "remove", "regulariser", "time", "steps", "seed", "device")


class ReconstructWidget(Dock):
    NAME = "Reconstruct"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.all_channels = AllChannelsBox(self.source)
        self.axes = AxesEdit()
        self.save_result_button = SaveResultButton(self.results, self.launch)
        self.job = QComboBox()
        self.job.addItems(JOBS.values())
        self.job.setToolTip("Where the point spread function comes from; or centred k-space, with its sampling mask.")
        self.operator = LayerChoice(Image, "The bead, the point spread function, or the mask.", "choose a layer")
        self.forms = {kind: SettingsForm(ReconstructionSettings, names) for kind, names in OF_THE_JOB.items()}
        self.scanning, self.advanced = (
            SettingsForm(ReconstructionSettings, names) for names in (OF_SCANNING, ADVANCED)
        )
        self._panels = {kind: form(each.rows) for kind, each in self.forms.items()}
        self._operator_row, self._scanning_rows = form({"Its layer": self.operator}), form(self.scanning.rows)
        self._stated_microscope = ""
        self.start_button = self.starter("Reconstruct", "Solve from the measurements alone, and show it.", self.start)
        self.psf_button = self.starter("Show PSF", "Add the point spread function as a layer.", self.show_psf)
        for choice in (self.job, self.forms["optics"].controls["microscope"].native):
            choice.currentIndexChanged.connect(self.refresh)
        self.source.currentIndexChanged.connect(self._ask_the_file)
        self.build(
            form({"Layer": self.source_row, "Job": self.job}),
            self.all_channels,
            self._operator_row,
            *self._panels.values(),
            self._scanning_rows,
            self.decibels,
            folded("Advanced", form({"Axes": self.axes, **self.advanced.rows})),
            row(self.start_button, self.stop_button, self.psf_button),
            self.runner,
            ComparisonButtons(self.comparison),
            self.save_result_button,
        )

    @property
    def kind(self) -> str:
        return list(JOBS)[self.job.currentIndex()]

    @property
    def _is_scanning(self) -> bool:
        chosen = self.forms["optics"].controls["microscope"].value
        return self.kind == "optics" and (self._stated_microscope if chosen == "auto" else chosen) in (
            "confocal",
            "two-photon",
        )

    def refresh(self) -> None:
        super().refresh()
        self.all_channels.refresh()
        self.save_result_button.refresh(is_idle=not self.runner.busy)
        for kind, panel in self._panels.items():
            panel.setVisible(kind == self.kind)
        self._operator_row.setVisible(self.kind != "optics")
        self._scanning_rows.setVisible(self._is_scanning)
        self.psf_button.setVisible(self.kind != "mask")
        if not self.runner.busy:
            self.results.close_preview()

    def start(self) -> None:
        self.launch(self._solving)

    def show_psf(self) -> None:
        self.launch(lambda: self._request(self._snapshot()).showing_psf())

    def receive(self, event: Any) -> None:
        if isinstance(event, Psf):
            self._add_psf(event)
        elif isinstance(event, PreviewFrame):
            self._show_frame(event)
        else:
            super().receive(event)

    def _show_frame(self, frame: PreviewFrame) -> None:
        preview = self.results.preview
        if preview is None:
            return
        if preview.show(frame):
            self.results.show_beside(preview.snapshot, [*preview.layers.values()], linked=False)
        for layer in preview.layers.values():
            layer.contrast_limits = contrast_of(layer.data)  # its peaks grow as it sharpens

    def _snapshot(self) -> Snapshot:
        if self.source.layer is None:
            raise InputError("There is no image layer. Open an image first.")
        return self.all_channels.snapshot_of(self.source.layer)

    def _request(self, source: Snapshot) -> Request:
        shown = [self.advanced, *filter(None, [self.forms.get(self.kind)]), *[self.scanning] * self._is_scanning]
        settings = ReconstructionSettings(**{name: value for each in shown for name, value in each.values().items()})
        layer = None if self.kind == "optics" else self.operator.layer
        if layer is None and self.kind != "optics" and not settings.coils:
            raise InputError(f"Choose the layer that holds the {self.kind.replace('psf', 'PSF')}.")
        kernels = {} if layer is None else {self.kind: self.all_channels.snapshot_of(layer)}
        return Request(source, self.axes.given, settings, kernels)

    def _solving(self) -> Job:
        channels = self.all_channels.layers_with(self.source.require_layer())
        (source,) = self.results.begin_run([channels])
        request = self._request(source)
        self.results.preview = Preview(self.viewer, self.source.layer, source)
        return request.solving(self.results.preview)

    def _add_psf(self, psf: Psf) -> None:
        source, layers = self.source.layer, []
        for number, pixels, look in psf.frame.layers(psf.source):
            look |= PSF_LOOK | {"contrast_limits": (0, float(pixels.max()))}
            look |= {"colormap": "inferno"} if len(psf.source.parts) == 1 else {}
            layers.append(self.viewer.add_image(pixels, name=f"{psf.source.parts[number].name} PSF", **look))
        self.viewer.layers.selection.active = source
        self.comparison.show_pair(self.all_channels.layers_with(source), layers)
        (_, centre), *_ = psf.source.frames(psf.frame.pixels, psf.centre).values()
        dims = self.viewer.dims
        dims.set_point(range(dims.ndim - len(centre), dims.ndim), source.data_to_world(centre))

    def _ask_the_file(self) -> None:
        self._offer((None, {}))
        if self.source.layer is not None:
            create_worker(reconstructing.stated_by_file, self._snapshot(), _connect={"returned": self._offer})

    def _offer(self, answer: tuple[Any, dict[str, str]]) -> None:
        """As the text of empty boxes, so that what the user typed stays, and no other file's figures do."""
        data, stated = answer
        if data is None or (self.source.layer is not None and data is self._snapshot().data):
            self._stated_microscope = stated.get("microscope", "")
            for name, control in (self.forms["optics"].controls | self.scanning.controls).items():
                if name == "microscope":
                    control.native.setItemText(0, f"{stated[name]} (file)" if name in stated else "auto: widefield")
                else:
                    absent = "as usual" if name in OF_SCANNING else "not in the file"
                    control.native.setPlaceholderText(f"{stated[name]} (file)" if name in stated else absent)
            self.refresh()
