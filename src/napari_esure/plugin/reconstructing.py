"""The background work of the Reconstruct widget."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from napari_esure.data.optics import optics_of
from napari_esure.errors import InputError
from napari_esure.events import Notice
from napari_esure.plugin import work
from napari_esure.plugin.layers import Snapshot, as_layers, magnitude
from napari_esure.plugin.preview import Frame, Preview
from napari_esure.plugin.work import Job
from napari_esure.settings import OPTICS, ReconstructionSettings

if TYPE_CHECKING:
    from napari_esure.reconstruction.job import Reconstruction

# A preview comes at most so often, in seconds, and takes at most a share of the time.
PREVIEW_INTERVAL, PREVIEW_SHARE = 0.5, 0.1
PSF_GAMMA = 0.4  # shows the rings


@dataclass(frozen=True)
class Request:
    source: Snapshot
    axes: str | None
    settings: ReconstructionSettings
    kernels: dict[str, Snapshot]

    def solving(self, preview: Preview) -> Job:
        job, due = self._job(), 0.0
        for event in work.showing(self.source, "reconstructed", (yield from job.prepare()), linked=False):
            yield event
            if (began := time.monotonic()) > due and (latest := job.preview(preview.key)) is not None:
                pixels, origin = latest
                backing = self.source.backing
                yield Frame(
                    magnitude(pixels, bool(backing and backing.decibels)) if pixels.dtype.kind == "c" else pixels,
                    origin,
                )
                due = began + max((time.monotonic() - began) / PREVIEW_SHARE, PREVIEW_INTERVAL)

    def showing_psf(self) -> Job:
        psf = replace(self._job().psf(), name=f"{self.source.name} PSF")
        ((data, look, kind),) = as_layers(psf)
        look |= {"gamma": PSF_GAMMA, "contrast_limits": (0, float(data.max())), "colormap": "inferno"}
        # Its centre lies on the image's, so that it is in view.
        stack, own = self.source.stack(self.axes), dict(zip(psf.axes, look["scale"], strict=True))
        look["translate"] = [(stack.size(axis) // 2 - psf.size(axis) // 2) * own[axis] for axis in psf.axes]
        yield work.NewLayers([(data, look, kind)])
        yield Notice(f"The PSF has {' × '.join(map(str, psf.shape))} values.")

    def _job(self) -> Reconstruction:
        from napari_esure.reconstruction.choice import reconstruction_of

        kernels = {kind: layer.stack() for kind, layer in self.kernels.items()}
        return reconstruction_of(self.source.stack(self.axes), self.settings, **kernels)


def stated_by_file(source: Snapshot) -> tuple[Any, dict[str, str]]:
    """The layer's data, and the settings that its file gives, as they would be typed."""
    try:
        stack = source.stack()
    except InputError:  # the run will say why
        return source.data, {}
    channels = optics_of(stack)
    values = {name: [getattr(optics, name) for optics in channels] for name in OPTICS}
    values = {name: each if name in ("wavelength", "excitation") else each[:1] for name, each in values.items()}
    values |= {"pixel_size": [stack.scale.get("X")], "z_step": [stack.scale.get("Z")]}
    return source.data, {
        name: " ".join(value if isinstance(value, str) else f"{value:.4g}" for value in each)
        for name, each in values.items()
        if any(each)
    }
