"""The background work of napari's Reconstruct widget, which deconvolves images and fills in undersampled k-space.

It solves the problem while it sends previews, computes the point spread function (PSF) for display, and reads the
optics that a file states. It runs in a worker thread, and touches neither Qt nor the viewer. It works on snapshots,
which are the layers as they were when the work began.
"""

from __future__ import annotations

import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.optics import get_optics, get_stated_scale
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Task, map_steps
from napari_esure.io.guard import Guard
from napari_esure.io.reading import open_stack
from napari_esure.plugin import commands, work
from napari_esure.plugin.batch_table import Summarised
from napari_esure.plugin.layers import magnitude
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import OPTICS_SETTINGS, ReconstructionSettings, as_options, to_option_words
from napari_esure.workflows.sources import ReadOptions

if TYPE_CHECKING:
    from napari_esure.reconstruction.job import Reconstruction

# These keep previews from slowing the solver much.
MIN_PREVIEW_INTERVAL = 0.5  # seconds from one preview to the next
MAX_PREVIEW_FRACTION = 0.1  # the largest fraction of the running time that previews may take

PER_CHANNEL_OPTICS = ("wavelength", "excitation")  # these settings take a value for each channel; the others take one


@dataclass(frozen=True)
class Psf:
    """The event that brings a PSF to show, as the image of a point at the centre of the source.

    Attributes
    ----------
    frame : PreviewFrame
        The PSF's pixels, and where they lie in the source's stack.
    source : Snapshot
        The image that the PSF belongs to.
    centre : list of int
        The index of the point in the source's stack.
    """

    frame: PreviewFrame
    source: Snapshot
    centre: list[int]


@dataclass(frozen=True)
class Reconstructed:
    """The event that says that an image has been reconstructed. The layers of its result came before.

    Attributes
    ----------
    request : Request
        What was asked for.
    raw, result : Stack
        The image as the job took it, and its result with the record of how that was made.
    residual : Stack or None
        The input less the result, blurred again. k-space has none.
    remarks : list of str
        What the run has said, besides its warnings.
    """

    request: Request
    raw: Stack
    result: Stack
    residual: Stack | None
    remarks: list[str]

    def show_residual(self) -> WidgetTask:
        """Yield the layers of the residual."""
        assert self.residual is not None
        yield work.make_layers_like(self.request.source, self.residual, "residual", linked=False, is_result=False)

    def write_report(self, path: Path) -> WidgetTask:
        """Write the report on a deconvolution."""
        from napari_esure.workflows.deconvolution_report import write_deconvolution_report

        assert self.residual is not None
        guard = Guard(self.result.inputs, overwrite=True)  # the dialog has asked about replacing the file
        write_deconvolution_report(guard.claim(path), self.raw, self.result, self.residual)
        yield Notice(f"Saved {path}.")


@dataclass(frozen=True)
class Request:
    """What the widget's controls said when the work began.

    Attributes
    ----------
    source : Snapshot
        The blurred image, or the k-space.
    axes : str or None
        The axes that the user typed, if any.
    settings : ReconstructionSettings
        The optics, and the options of the solver.
    operator_images : dict
        The image that defines the measurement, if there is one, under the key "bead", "psf" or "mask".
    """

    source: Snapshot
    axes: str | None
    settings: ReconstructionSettings
    operator_images: dict[str, Snapshot]

    def solve(self, preview: Preview) -> WidgetTask:
        """Reconstruct the image, and yield its layers. Meanwhile yield frames of the plane in view, now and then."""
        from napari_esure.reconstruction.deconvolution.job import Deconvolution

        reconstruction = self._make_reconstruction()
        residual = None
        if isinstance(reconstruction, Deconvolution):
            reconstruction.keep_residual()
            residual = reconstruction.residual
        remarks = []

        def note_remarks(task: Task[Stack]) -> Event:
            event = next(task)
            if isinstance(event, Notice) and not event.warning:
                remarks.append(event.text)
            return event

        lazy_result = yield from map_steps(reconstruction.prepare(), note_remarks)
        result = yield from self._solve_with_previews(reconstruction, lazy_result, preview)
        yield Reconstructed(self, reconstruction.stack, result, residual, remarks)

    def to_command(self) -> str:
        """Return the command line that repeats this run, quoted for the platform's shell."""
        words = commands.begin_command("reconstruct", [self.source], self.axes, "reconstructed")
        words += to_option_words({kind: commands.choose_path(each) for kind, each in self.operator_images.items()})
        return commands.quote(words + as_options(self._with_layer_scale()))

    def _with_layer_scale(self) -> ReconstructionSettings:
        """Return the settings with the layer's voxel size, where that is not its file's."""
        layer_scale = get_stated_scale(self.source.to_stack(self.axes))
        file = commands.find_file(self.source, self.axes)
        file_scale = get_stated_scale(open_stack(file)) if file else {}
        steps = {axis: step for axis, step in layer_scale.items() if not np.isclose(step, file_scale.get(axis, 0))}
        settings = self.settings
        return replace(
            settings, pixel_size=settings.pixel_size or steps.get("X"), z_step=settings.z_step or steps.get("Z")
        )

    def _solve_with_previews(
        self, reconstruction: Reconstruction, lazy_result: Stack, preview: Preview
    ) -> Generator[Any, None, Stack]:
        next_preview_time = 0.0

        def advance(task: Task[Stack]) -> Any:
            """Return a frame of the preview if one is due, and else the task's next event."""
            nonlocal next_preview_time
            began = time.monotonic()
            frame = self._render_frame(reconstruction, preview) if began > next_preview_time else None
            if frame is None:
                return next(task)
            ended = time.monotonic()
            next_preview_time = ended + max((ended - began) / MAX_PREVIEW_FRACTION, MIN_PREVIEW_INTERVAL)
            return frame

        return map_steps(work.show_stack(self.source, "reconstructed", lazy_result, linked=False), advance)

    def compute_psf(self) -> WidgetTask:
        """Yield the PSF on the source's own grid, centred on the source and cropped to it."""
        reconstruction = self._make_reconstruction()
        psf = reconstruction.psf()
        image = reconstruction.stack
        axes = image.axes.replace("S", "")  # S is the axis of RGB, and the PSF is shown in one colour
        # Where the PSF begins in the image. That is negative along an axis on which the PSF is the larger.
        starts = {axis: image.size(axis) // 2 - psf.size(axis) // 2 for axis in psf.axes if axis != "C"}
        pixels = _crop_psf(psf, image, axes, starts)
        origin = tuple(max(starts.get(axis, 0), 0) for axis in axes)
        centre = [image.size(axis) // 2 if axis in starts else 0 for axis in axes]
        yield Psf(PreviewFrame(pixels, origin), self.source, centre)

    def _render_frame(self, reconstruction: Reconstruction, preview: Preview) -> PreviewFrame | None:
        """Return the solver's present estimate of the plane nearest to the one in view, or None if it has none."""
        latest = reconstruction.preview(self.source.to_stack_key(preview.key))
        if latest is None:
            return None
        pixels, origin = latest
        if pixels.dtype.kind == "c":
            backing = self.source.backing
            pixels = magnitude(pixels, decibels=backing is not None and backing.decibels)
        return PreviewFrame(pixels, origin)

    def _make_reconstruction(self) -> Reconstruction:
        from napari_esure.reconstruction.choice import choose_reconstruction

        operator_stacks = {name: snapshot.to_stack() for name, snapshot in self.operator_images.items()}
        return choose_reconstruction(self.source.to_stack(self.axes), self.settings, **operator_stacks)


def reconstruct_folder(
    source: Path, output: Path, axes: str | None, settings: ReconstructionSettings, operator_images: dict[str, Snapshot]
) -> WidgetTask:
    """Reconstruct each image in the folder `source` into the folder `output`, and yield the table of the batch."""
    from napari_esure.workflows.reconstructing import ReconstructionRun

    files = {}
    for kind, snapshot in operator_images.items():
        file = commands.find_file(snapshot)
        if file is None:  # the batch tells by that file's contents whether it may go on after an interruption
            raise InputError(f"For a folder, {snapshot.name} must be a file. Save the layer, and open that file.")
        files[kind] = file
    run = ReconstructionRun(ReadOptions(axes), settings, files)
    try:
        outputs = yield from run.run([source], output, {}, overwrite=False)
    except InputError:  # it lists the files that failed, and the table is shown all the same
        if run.table is not None:
            yield Summarised(run.table)
        raise
    if run.table is not None:
        yield Summarised(run.table)
    yield Notice(f"{len(outputs)} results are in {output}.")


def _crop_psf(psf: Stack, image: Stack, axes: str, starts: dict[str, int]) -> Array:
    """Read the part of a PSF that lies inside the image when it begins at `starts`, as an array with these axes."""
    key: list[int | slice] = []
    for axis in psf.axes:
        if axis in starts:
            key.append(slice(max(-starts[axis], 0), image.size(axis) - starts[axis]))
        elif axis in axes:
            key.append(slice(None))
        else:
            key.append(0)  # the image has no channels, so the PSF of the first colour stands for all
    pixels = psf.read(tuple(key))
    shared_axes = [axis for axis in psf.axes if axis in axes]
    pixels = pixels.transpose([shared_axes.index(axis) for axis in axes if axis in shared_axes])
    return np.expand_dims(pixels, [index for index, axis in enumerate(axes) if axis not in shared_axes])


def read_stated_optics(source: Snapshot) -> tuple[Any, dict[str, str]]:
    """Read the optics and the voxel size that a layer or its file states.

    Returns
    -------
    data : array
        The layer's data, by which the widget tells whether the answer is still about the chosen layer.
    stated : dict
        The values as a user would type them, by the names of their settings.
    """
    try:
        stack = source.to_stack()
    except InputError:  # the user is told why when the work is started
        return source.data, {}
    optics_by_channel = get_optics(stack)
    values_by_name = {}
    for name in OPTICS_SETTINGS:
        values = [getattr(optics, name) for optics in optics_by_channel]
        values_by_name[name] = values if name in PER_CHANNEL_OPTICS else values[:1]
    values_by_name["pixel_size"] = [stack.scale.get("X")]
    values_by_name["z_step"] = [get_stated_scale(stack).get("Z")]

    stated = {}
    for name, values in values_by_name.items():
        if any(values):
            stated[name] = " ".join(value if isinstance(value, str) else f"{value:.4g}" for value in values)
    return source.data, stated
