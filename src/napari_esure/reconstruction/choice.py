"""Choose between deconvolution and k-space reconstruction, by what the user has given.

The script, the widget and the library all get their job here.
"""

from dataclasses import replace
from typing import Any

from napari_esure.data.optics import get_stated_scale
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.io.records import read_record
from napari_esure.reconstruction.deconvolution.job import Deconvolution
from napari_esure.reconstruction.deconvolution.psfs import make_psfs
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.kspace.job import KSpaceReconstruction
from napari_esure.settings import OPTICS_SETTINGS, SPECIMEN_SETTINGS, ReconstructionSettings


def check_one_kind(settings: ReconstructionSettings, **given: Any) -> None:
    """Raise an InputError if the measurement is described in more than one way, such as by a PSF and by a mask.

    `given` holds the descriptions that are not settings, with None for one that is absent. It is no error to give
    none at all, since the optics may be in the file's metadata.
    """
    kinds = [name for name, value in given.items() if value is not None]
    if settings.coils and "mask" not in kinds:
        kinds.append("coils")
    if any(getattr(settings, name) not in (None, "auto") for name in (*OPTICS_SETTINGS, *SPECIMEN_SETTINGS)):
        kinds.append("the optics")
    if len(kinds) > 1:
        raise InputError(f"Give only one of {' and '.join(kinds)}.")


def choose_reconstruction(
    stack: Stack, settings: ReconstructionSettings, psf: Any = None, bead: Any = None, mask: Any = None
) -> Reconstruction:
    """Return the job that reconstructs a stack: from k-space if there is a mask or coils, and else by deconvolution.

    `psf`, `bead` and `mask` may each be an array, a `Stack` or a path.
    """
    check_one_kind(settings, psf=psf, bead=bead, mask=mask)
    if mask is not None or settings.coils:
        return KSpaceReconstruction(stack, settings, mask)
    if settings.sigma is None:
        _check_raw(stack)
    stack = _with_voxel_size(stack, settings)
    return Deconvolution(stack, settings, make_psfs(stack, settings, psf, bead))


def _check_raw(stack: Stack) -> None:
    """Raise an InputError if the stack's record says that it is a result. Its noise could then not be measured."""
    record = read_record(stack)
    job = record.get("job")
    if job in ("denoised", "deconvolved") and record.get("strength") != 0:
        raise InputError(
            f"{stack.name} was {job} from {record.get('source')}. Deconvolve that raw image instead: deconvolution "
            "denoises it too, and needs its noise to know where to stop."
        )


def _with_voxel_size(stack: Stack, settings: ReconstructionSettings) -> Stack:
    """Return the stack with only the voxel sizes that its file or the user has stated.

    The extra `default_steps` lists sizes that a reader filled in for want of a stated one. Those are dropped here, so
    the list is emptied.
    """
    given_steps = {"Z": settings.z_step, "Y": settings.pixel_size, "X": settings.pixel_size}
    scale = get_stated_scale(stack) | {axis: step for axis, step in given_steps.items() if step}
    return replace(stack, scale=scale, extras={**stack.extras, "default_steps": {}})
