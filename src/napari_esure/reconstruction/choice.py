"""The one way to a job, for the script, the widget and the library."""

from dataclasses import replace
from typing import Any

from napari_esure.data.optics import stated_scale
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.reconstruction.deconvolution.job import Deconvolution
from napari_esure.reconstruction.deconvolution.psfs import psfs_for
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.kspace.job import KSpace
from napari_esure.settings import OPTICS, ReconstructionSettings


def check_one_kind(settings: ReconstructionSettings, **given: Any) -> None:
    """With none, the optics are the file's."""
    kinds = [name for name, value in given.items() if value is not None]
    kinds += ["coils"] * bool(settings.coils and "mask" not in kinds)
    kinds += ["the optics"] * any(getattr(settings, name) not in (None, "auto") for name in OPTICS)
    if len(kinds) > 1:
        raise InputError(f"Give only one of {' and '.join(kinds)}.")


def choose_reconstruction(
    stack: Stack, settings: ReconstructionSettings, psf: Any = None, bead: Any = None, mask: Any = None
) -> Reconstruction:
    check_one_kind(settings, psf=psf, bead=bead, mask=mask)
    if mask is not None or settings.coils:
        return KSpace(stack, settings, mask)
    steps = {"Z": settings.z_step, "Y": settings.pixel_size, "X": settings.pixel_size}
    scale = stated_scale(stack) | {axis: step for axis, step in steps.items() if step}
    stack = replace(stack, scale=scale, extras={**stack.extras, "default_steps": {}})
    return Deconvolution(stack, settings, psfs_for(stack, settings, psf, bead))
