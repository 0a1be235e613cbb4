"""The background work of the Reconstruct widget."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_esure.data.optics import optics_of, stated_scale
from napari_esure.errors import InputError
from napari_esure.plugin import work
from napari_esure.plugin.layers import Snapshot, magnitude
from napari_esure.plugin.preview import Preview, PreviewFrame
from napari_esure.plugin.work import Job
from napari_esure.settings import OPTICS, ReconstructionSettings

if TYPE_CHECKING:
    from napari_esure.reconstruction.job import Reconstruction

# A preview comes at most so often, in seconds, and takes at most a share of the time.
PREVIEW_INTERVAL, PREVIEW_SHARE = 0.5, 0.1


@dataclass(frozen=True)
class Psf:
    frame: PreviewFrame
    source: Snapshot
    centre: list[int]  # an index in the source


@dataclass(frozen=True)
class Request:
    source: Snapshot
    axes: str | None
    settings: ReconstructionSettings
    kernels: dict[str, Snapshot]

    def solving(self, preview: Preview) -> Job:
        job, due = self._job(), 0.0
        for event in work.show_stack(self.source, "reconstructed", (yield from job.prepare()), linked=False):
            yield event
            if (began := time.monotonic()) > due and (
                latest := job.preview(self.source.key_in_stack(preview.key))
            ) is not None:
                pixels, origin = latest
                backing = self.source.backing
                yield PreviewFrame(
                    magnitude(pixels, bool(backing and backing.decibels)) if pixels.dtype.kind == "c" else pixels,
                    origin,
                )
                due = began + max((time.monotonic() - began) / PREVIEW_SHARE, PREVIEW_INTERVAL)

    def showing_psf(self) -> Job:
        """On the source's own grid, as the image of a point at its centre."""
        job = self._job()
        psf, axes = job.psf(), job.stack.axes.replace("S", "")
        starts = {axis: job.stack.size(axis) // 2 - psf.size(axis) // 2 for axis in psf.axes if axis != "C"}
        seen = {axis: slice(max(-start, 0), job.stack.size(axis) - start) for axis, start in starts.items()}
        kept = "".join(axis for axis in psf.axes if axis in axes)  # the first colour stands for all
        data = psf.read(tuple(seen.get(axis, slice(None) if axis in axes else 0) for axis in psf.axes))
        data = data.transpose([kept.index(axis) for axis in axes if axis in kept])
        data = np.expand_dims(data, [place for place, axis in enumerate(axes) if axis not in kept])
        origin = tuple(max(starts.get(axis, 0), 0) for axis in axes)
        yield Psf(
            PreviewFrame(data, origin), self.source, [job.stack.size(axis) // 2 * (axis in starts) for axis in axes]
        )

    def _job(self) -> Reconstruction:
        from napari_esure.reconstruction.choice import choose_reconstruction

        kernels = {kind: layer.stack() for kind, layer in self.kernels.items()}
        return choose_reconstruction(self.source.stack(self.axes), self.settings, **kernels)


def stated_by_file(source: Snapshot) -> tuple[Any, dict[str, str]]:
    """The layer's data, and the settings that its file gives, as they would be typed."""
    try:
        stack = source.stack()
    except InputError:  # the run will say why
        return source.data, {}
    channels = optics_of(stack)
    values = {name: [getattr(optics, name) for optics in channels] for name in OPTICS}
    values = {name: each if name in ("wavelength", "excitation") else each[:1] for name, each in values.items()}
    values |= {"pixel_size": [stack.scale.get("X")], "z_step": [stated_scale(stack).get("Z")]}
    return source.data, {
        name: " ".join(value if isinstance(value, str) else f"{value:.4g}" for value in each)
        for name, each in values.items()
        if any(each)
    }
