"""napari's Reconstruct widget, which deconvolves a layer, or makes an image from undersampled MRI k-space.

The user chooses a job. Three jobs deconvolve, with a point spread function (PSF) that is computed from the optics,
measured from an image of a bead, or given as a layer. The fourth fills in k-space, whose sampling mask is a layer. The
work itself is in `reconstructing.py`.

That second layer is called the `operator`, since it defines the linear operator that blurred or sampled the image. A
snapshot is an image's layers as they were when work began, with one of its `parts` for each channel.
"""

from pathlib import Path
from typing import Any

from napari.layers import Image
from napari.qt.threading import create_worker
from qtpy.QtWidgets import QApplication, QComboBox

from napari_esure.errors import InputError
from napari_esure.plugin.batch_table import BatchTable, OpenedPair, Summarised
from napari_esure.plugin.commands import describe_copying
from napari_esure.plugin.comparison import ComparisonButtons
from napari_esure.plugin.controls import LayerChoice, Menu, Text, make_collapsible, make_form, make_group, make_row
from napari_esure.plugin.dialogs import ask_for_batch, ask_to_save
from napari_esure.plugin.dock import Dock
from napari_esure.plugin.labels import reword_for_napari
from napari_esure.plugin.layers import estimate_contrast_limits
from napari_esure.plugin.origin import OriginText
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.profile_plot import ProfilePlot
from napari_esure.plugin.reconstructing import Psf, Reconstructed, Request, read_stated_optics, reconstruct_folder
from napari_esure.plugin.saving import SaveResultButton
from napari_esure.plugin.settings_form import SettingsForm
from napari_esure.plugin.side_view import SideViewButton
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.sources import AllChannelsBox, AxesEdit
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import SPECIMEN_SETTINGS, ReconstructionSettings

# The entries of the Job list. Each job but "optics" takes a second layer, and is named after what that layer holds.
JOB_LABELS = {
    "optics": "Deconvolve by the optics",
    "bead": "Deconvolve by a bead",
    "psf": "Deconvolve by a PSF",
    "mask": "Fill in k-space",
}

# The settings that are shown only for one job.
SETTINGS_BY_JOB = {
    "optics": ("microscope", "na", "immersion", "wavelength", "pixel_size", "z_step"),
    "mask": ("coils",),
}
# The microscopes whose PSF depends on the excitation too, and the settings that are shown only for them.
SCANNING_MICROSCOPES = ("confocal", "two-photon")
SCANNING_SETTINGS = ("excitation", "pinhole")
# The settings under Advanced, for all jobs.
ADVANCED_SETTINGS = (
    "offset",
    "iterations",
    "sigma",
    "ignore",
    "remove",
    "regulariser",
    "time",
    "steps",
    "seed",
    "device",
)

PSF_GAMMA = 0.4  # the display gamma of the layer that shows a PSF; it is below 1 so that the faint rings show


class ReconstructWidget(Dock):
    """The widget that solves an inverse problem from the measurements in a layer."""

    NAME = "Reconstruct"

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self._stated_microscope = ""  # the type of microscope that the layer's file names, if any
        self.latest: Reconstructed | None = None
        self.origin = OriginText(self.source)
        self.all_channels = AllChannelsBox(self.source)
        self.axes = AxesEdit()
        self.save_result_button = SaveResultButton(self.results, self.launch)
        self.job = QComboBox()
        self.job.addItems(JOB_LABELS.values())
        self.job.setToolTip("Where the point spread function comes from; or centred k-space, with its sampling mask.")
        self.operator = LayerChoice(Image, "The bead, the point spread function, or the mask.", "choose a layer")
        self.forms = {job: SettingsForm(ReconstructionSettings, names) for job, names in SETTINGS_BY_JOB.items()}
        self.scanning = SettingsForm(ReconstructionSettings, SCANNING_SETTINGS)
        self.advanced = SettingsForm(ReconstructionSettings, (*SPECIMEN_SETTINGS, *ADVANCED_SETTINGS))
        self._rows_by_job = {
            "optics": make_form(self.forms["optics"].rows | self.scanning.rows),
            "mask": make_form(self.forms["mask"].rows),
        }
        self._operator_row = make_form({"Its layer": self.operator})
        self.start_button = self.make_start_button(
            "Reconstruct", "Solve from the measurements alone, and show it.", self.start
        )
        self.psf_button = self.make_start_button("Show PSF", "Add the point spread function as a layer.", self.show_psf)
        self.folder_button = self.make_start_button(
            "Folder…", "Reconstruct every image in a folder, into another.", self._ask_for_folders
        )
        self.batch_table = BatchTable(self.comparison, self.runner, self.launch)
        self._make_checking_controls()
        for choice in (self.job, self.forms["optics"].controls["microscope"].native):
            choice.currentIndexChanged.connect(self.refresh)
        self.source.currentIndexChanged.connect(self._start_reading_optics)
        self.build(
            make_form({"Layer": self.source_row, "Job": self.job}),
            self.origin,
            self.all_channels,
            self._operator_row,
            *self._rows_by_job.values(),
            self.decibels,
            make_collapsible("Advanced", make_form({"Axes": self.axes, **self.advanced.rows})),
            make_row(self.start_button, self.stop_button, self.psf_button, self.folder_button),
            self.runner,
            ComparisonButtons(self.comparison),
            self.batch_table,
            self.check_group,
            footer=self.keep_row,
        )

    def _make_checking_controls(self) -> None:
        """Make the controls that show once there is a result."""
        self.residual_button = self.make_start_button(
            "Residual", "Show the input less the result, blurred again. It should look like noise.", self.show_residual
        )
        self.side_view_button = SideViewButton(self.viewer)
        self.profile = ProfilePlot(self.viewer, self.residual_button, self.side_view_button)
        self.profile.appeared.connect(self.scroll_to)
        self.details_text = Text()
        more = Menu("More", "The report, and the command.")
        self.report_action = more.add_entry("Report…", "Save one HTML page about this run.", self._ask_for_report)
        more.add_entry("Copy command", "The line that repeats this run.", self.copy_command)
        self.check_group = make_group("Result", make_collapsible("Details", self.details_text), self.profile)
        self.keep_row = make_row(self.save_result_button, more)
        self.follow(self.viewer.layers.selection.events.active, self.profile.follow_selection)
        self.follow(self.viewer.dims.events.point, self.profile.update_soon)
        self.follow(self.viewer.dims.events.order, self._follow_view)
        self.follow(self.viewer.events.theme, self.profile.redraw)

    @property
    def chosen_job(self) -> str:
        """The job that is chosen, as a key of `JOB_LABELS`."""
        return list(JOB_LABELS)[self.job.currentIndex()]

    @property
    def _is_scanning(self) -> bool:
        """Whether the PSF is to be computed for a scanning microscope."""
        microscope = self.forms["optics"].controls["microscope"].value
        if microscope == "auto":
            microscope = self._stated_microscope
        return self.chosen_job == "optics" and microscope in SCANNING_MICROSCOPES

    def refresh(self) -> None:
        """Show the controls of the chosen job, and remove the preview once the work has ended."""
        super().refresh()
        self.all_channels.refresh()
        self.save_result_button.refresh(is_idle=not self.runner.busy)
        for job, rows in self._rows_by_job.items():
            rows.setVisible(job == self.chosen_job)
        self._operator_row.setVisible(self.chosen_job != "optics")
        self.scanning.show_only_if(**dict.fromkeys(SCANNING_SETTINGS, self._is_scanning))
        self.psf_button.setVisible(self.chosen_job != "mask")
        has_optics = self.chosen_job == "optics"
        self.advanced.show_only_if(**dict.fromkeys(SPECIMEN_SETTINGS, has_optics))
        if not self.results.has_layers:
            self.latest = None
        has_residual = self.latest is not None and self.latest.residual is not None
        self.check_group.setVisible(self.latest is not None)
        self.keep_row.setVisible(self.latest is not None)
        self.residual_button.setVisible(has_residual)
        self.report_action.setEnabled(has_residual and not self.runner.busy)
        if not self.runner.busy:
            self.results.close_preview()

    def start(self) -> None:
        """Begin to reconstruct the chosen layer."""
        self.launch(self._prepare_reconstruction)

    def show_psf(self) -> None:
        """Begin to compute the PSF that the chosen job would use, and show it as a layer."""
        self.launch(lambda: self._read_request(self._snapshot_source()).compute_psf())

    def reconstruct_folder(self, source: Path, output: Path) -> None:
        """Begin to reconstruct each image in the folder `source` into the folder `output`."""
        self.launch(lambda: reconstruct_folder(source, output, self.axes.given, *self._read_controls()))

    def show_residual(self) -> None:
        """Show what the latest result fails to explain, as a layer."""
        self.launch(self._latest.show_residual)

    def save_report(self, path: Path) -> None:
        """Begin to write an HTML report about the latest result."""
        self.launch(lambda: self._latest.write_report(path))

    def copy_command(self) -> None:
        """Put the command line that repeats the latest run on the clipboard."""
        request = self._latest.request
        QApplication.clipboard().setText(request.to_command())  # type: ignore[union-attr]
        self.runner.status.setText(describe_copying([request.source, *request.operator_images.values()], request.axes))

    def detach(self) -> None:
        """Stop the work, and stop following the viewer and its shapes."""
        super().detach()
        self.profile.detach()

    def receive(self, event: Any) -> None:
        """Pass what the work has yielded to the part that shows it."""
        if isinstance(event, Psf):
            self._add_psf(event)
        elif isinstance(event, PreviewFrame):
            self._show_frame(event)
        elif isinstance(event, Reconstructed):
            self._offer_checks(event)
        elif isinstance(event, Summarised):
            self.batch_table.show_summary(event.summary)
        elif isinstance(event, OpenedPair):
            self.batch_table.show_pair(event)
        else:
            super().receive(event)

    @property
    def _latest(self) -> Reconstructed:
        """The latest result, for the actions that are offered only once there is one."""
        assert self.latest is not None
        return self.latest

    def _offer_checks(self, reconstructed: Reconstructed) -> None:
        """Leave only the warnings in view, and put all else that the run has said under Details."""
        self.latest = reconstructed
        self.runner.keep_only_warnings()
        self.details_text.setText(reword_for_napari("\n".join(reconstructed.remarks), self.NAME))
        source = reconstructed.request.source
        result_layers = self.results.get_result_layers(source)
        if result_layers:
            self.profile.compare(self.results.get_original_layers(source), result_layers)
        axes = reconstructed.result.axes
        self.side_view_button.offer_for(axes.replace("C", "") if len(source.parts) > 1 else axes)
        self.refresh()

    def _follow_view(self, _: Any = None) -> None:
        """Offer and show shapes only from above, since they lie in the plane of Y and X."""
        self.side_view_button.refresh()
        self.profile.set_drawing_allowed(not self.side_view_button.is_side_view)

    def _ask_for_report(self) -> None:
        if path := ask_to_save(self, "Save the report", "report.html", "Web pages (*.html)"):
            self.save_report(path)

    def _ask_for_folders(self) -> None:
        if folders := ask_for_batch(self):
            self.reconstruct_folder(*folders)

    def _snapshot_source(self) -> Snapshot:
        if self.source.layer is None:
            raise InputError("There is no image layer. Open an image first.")
        return self.all_channels.snapshot_image(self.source.layer)

    def _read_request(self, source: Snapshot) -> Request:
        return Request(source, self.axes.given, *self._read_controls())

    def _read_controls(self) -> tuple[ReconstructionSettings, dict[str, Snapshot]]:
        """Return the settings, and any image that defines the measurement. Hidden controls do not count."""
        job = self.chosen_job
        values = self.advanced.read_values()
        if job in self.forms:
            values |= self.forms[job].read_values()
        values |= self.scanning.read_values()
        settings = ReconstructionSettings(**values)

        operator_images = {}
        if job != "optics":
            if self.operator.layer is not None:
                operator_images[job] = self.all_channels.snapshot_image(self.operator.layer)
            elif not settings.coils:  # k-space with an axis of coils may come without a mask
                raise InputError(f"Choose the layer that holds the {job.replace('psf', 'PSF')}.")
        return settings, operator_images

    def _prepare_reconstruction(self) -> WidgetTask:
        channels = self.all_channels.find_image_layers(self.source.require_layer())
        (source,) = self.results.begin_run([channels])
        request = self._read_request(source)
        self.latest = None
        self.results.preview = Preview(self.viewer, self.source.layer, source)
        return request.solve(self.results.preview)

    def _show_frame(self, frame: PreviewFrame) -> None:
        preview = self.results.preview
        if preview is None:
            return
        has_added_layer = preview.show(frame)
        if has_added_layer:
            self.results.show_beside(preview.snapshot, list(preview.layers.values()), linked=False)
        for layer in preview.layers.values():
            layer.contrast_limits = estimate_contrast_limits(layer.data)  # its peaks grow as it sharpens

    def _add_psf(self, psf: Psf) -> None:
        """Show the PSF of each channel beside the source, and move the sliders to the plane of its centre."""
        source_layer = self.source.layer
        psf_layers = []
        for index, pixels, layer_kwargs in psf.frame.split_into_layers(psf.source):
            layer_kwargs |= {"gamma": PSF_GAMMA, "rgb": False, "contrast_limits": (0, float(pixels.max()))}
            if len(psf.source.parts) == 1:  # several channels keep their own colours
                layer_kwargs["colormap"] = "inferno"
            name = f"{psf.source.parts[index].name} PSF"
            psf_layers.append(self.viewer.add_image(pixels, name=name, **layer_kwargs))
        self.viewer.layers.selection.active = source_layer
        self.comparison.show_pair(self.all_channels.find_image_layers(source_layer), psf_layers)

        # `split_block` turns an index in the stack into one in its layers, which is the same for all of them.
        blocks = psf.source.split_block(psf.frame.pixels, psf.centre)
        _, centre = next(iter(blocks.values()))
        dims = self.viewer.dims
        dims.set_point(range(dims.ndim - len(centre), dims.ndim), source_layer.data_to_world(centre))

    def _start_reading_optics(self) -> None:
        """Clear the optics that were shown for the previous layer, and read the new layer's in the background."""
        self._show_stated_optics({})
        if self.source.layer is not None:
            create_worker(read_stated_optics, self._snapshot_source(), _connect={"returned": self._on_optics_read})

    def _on_optics_read(self, answer: tuple[Any, dict[str, str]]) -> None:
        data, stated = answer
        is_still_chosen = self.source.layer is not None and data is self._snapshot_source().data
        if is_still_chosen:
            self._show_stated_optics(stated)

    def _show_stated_optics(self, stated: dict[str, str]) -> None:
        """Show the file's values as placeholder text.

        They are not entered as values, so they neither replace what the user typed nor carry over to another file.
        """
        self._stated_microscope = stated.get("microscope", "")
        for name, control in (self.forms["optics"].controls | self.scanning.controls).items():
            if name in stated:
                text = f"{stated[name]} (file)"
            elif name == "microscope":
                text = "auto: widefield"
            elif name in SCANNING_SETTINGS:
                text = "as usual"
            else:
                text = "not in the file"
            if name == "microscope":
                control.native.setItemText(0, text)  # the entry for "auto"
            else:
                control.native.setPlaceholderText(text)
        self.refresh()
