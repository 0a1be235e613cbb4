"""The background work of napari's Reconstruct widget, which deconvolves images and fills in undersampled k-space.

It solves the problem while it sends previews, computes the point spread function (PSF) for display, and reads the
optics that a file states. It runs in a worker thread, and touches neither Qt nor the viewer. It works on snapshots,
which are the layers as they were when the work began.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.optics import get_optics, get_stated_scale
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.layers import magnitude
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.snapshot import Snapshot
from napari_esure.plugin.work import WidgetTask
from napari_esure.settings import OPTICS_SETTINGS, ReconstructionSettings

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
        reconstruction = self._make_reconstruction()
        lazy_result = yield from reconstruction.prepare()
        next_preview_time = 0.0
        for event in work.show_stack(self.source, "reconstructed", lazy_result, linked=False):
            yield event
            began = time.monotonic()
            if began <= next_preview_time:
                continue
            frame = self._render_frame(reconstruction, preview)
            if frame is not None:
                yield frame
                seconds_spent = time.monotonic() - began
                next_preview_time = began + max(seconds_spent / MAX_PREVIEW_FRACTION, MIN_PREVIEW_INTERVAL)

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
