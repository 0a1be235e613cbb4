"""Get the point spread function (PSF) of each channel of a stack that is to be deconvolved.

It is given by the user, extracted from the image of a bead (`bead.py`), or computed from the optics (`optics.py` and
`diffraction.py`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, list_channels
from napari_esure.data.optics import Optics, get_optics, get_stated_scale
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.reconstruction.deconvolution.aberration import Aberration
from napari_esure.reconstruction.deconvolution.bead import add_lost_haze, extract_psf
from napari_esure.reconstruction.deconvolution.diffraction import NM_PER_UM
from napari_esure.reconstruction.deconvolution.optics import resolve_optics
from napari_esure.reconstruction.deconvolution.psf_model import PsfModel
from napari_esure.reconstruction.deconvolution.resampling import RATIO_TOLERANCE, fit_to_image
from napari_esure.reconstruction.job import read_kernels
from napari_esure.settings import ReconstructionSettings

# The pixel sizes that a microscope may have, in units of the wavelength over the numerical aperture. Any other is a
# false calibration, such as the 72 pixels an inch that programs write by default.
MIN_RELATIVE_PIXEL_SIZE = 0.01
MAX_RELATIVE_PIXEL_SIZE = 10

# The image's voxel size over that of a bead or a PSF. Beyond these bounds, one of the calibrations is taken for wrong.
MIN_VOXEL_RATIO = 0.1
MAX_VOXEL_RATIO = 20
MAX_PLACEHOLDER_RATIO = 3  # either way, if one of the pixel sizes is exactly 1 µm


@dataclass(frozen=True)
class Psfs:
    """The PSF of each channel. Red, green and blue count as channels of their own.

    Attributes
    ----------
    kernels : list of ndarray or None
        The PSFs, as (z, y, x) or (y, x). A channel with None is left as it is.
    descriptions : list of str
        Where each came from, in words for the user.
    files : tuple of Path
        The files that they were read from.
    are_of_light : bool
        Whether they are known to be a microscope's, so that the image cannot be negative. That is so if they were
        computed or taken from a bead, but not if they were given.
    models : dict
        By the numbers of their channels, the models of the computed ones.
    """

    kernels: list[Array | None]
    descriptions: list[str]
    files: tuple[Path, ...] = ()
    are_of_light: bool = True
    models: Mapping[int, PsfModel] = field(default_factory=dict)

    def with_fitted(self, number: int, model: PsfModel, shape: Sequence[int]) -> "Psfs":
        """Return the PSFs with that of one channel computed anew, from a model that needs no more fitting."""
        kernels = list(self.kernels)
        kernels[number] = model.compute(shape)
        descriptions = list(self.descriptions)
        descriptions[number] = str(model)
        models = {other: each for other, each in self.models.items() if other != number}
        return replace(self, kernels=kernels, descriptions=descriptions, models=models)

    def as_stack(self, like: Stack) -> Stack:
        """Return the PSFs as a stack to show or to save, with the voxel size and channel names of `like`.

        Each sums to 1, and is centred in the size of the largest. A channel without a PSF gets a single point.
        """
        shape = np.max([kernel.shape for kernel in self.kernels if kernel is not None], axis=0)
        values = np.zeros((len(self.kernels), *shape), np.float32)
        for channel, kernel in zip(values, self.kernels, strict=True):
            psf = np.ones((1,) * len(shape)) if kernel is None else kernel / kernel.sum(dtype=float)
            starts = shape // 2 - np.array(psf.shape) // 2
            middle = tuple(slice(start, start + size) for start, size in zip(starts, psf.shape, strict=True))
            channel[middle] = psf

        axes = "ZYX"[-len(shape) :]
        if len(values) > 1:
            axes = "C" + axes
        else:
            values = values[0]
        return Stack(values, axes, like.scale, like.channels, "PSF", derived_from=(*like.inputs, *self.files))


def make_psfs(stack: Stack, settings: ReconstructionSettings, psf: Any = None, bead: Any = None) -> Psfs:
    """Return the PSFs of a stack: the given `psf`, or that of the `bead`, or else those of its optics."""
    channels = [colour for channel in list_channels(stack) for colour in channel.separate_colours()]
    if psf is None and bead is None:
        return _from_optics(stack, channels, settings)

    is_bead = psf is None
    kernels, source = read_kernels(bead if is_bead else psf, stack, len(channels))
    name = source.name if source else "the array"
    files = source.inputs if source else ()
    _check_type(kernels[0], "bead" if is_bead else "PSF")  # all have one shape and type
    voxel_ratios = _find_voxel_ratios(source, stack, kernels[0].ndim)
    if is_bead:
        kernels = [_from_bead(image, name, voxel_ratios, stack) for image in kernels]
        description = f"the PSF of the bead in {name}"
    else:
        _check_given_psfs(kernels, voxel_ratios, stack)
        kernels = [_crop_to_reach(fit_to_image(kernel, voxel_ratios), stack) for kernel in kernels]
        description = f"the PSF in {name}"
    if (np.abs(voxel_ratios - 1) >= RATIO_TOLERANCE).any():
        description += ", resampled to the image's voxels"
    if len(kernels) == 1:
        kernels = kernels * len(channels)
    return Psfs(list(kernels), [description] * len(channels), files, are_of_light=is_bead)


def _check_type(image: Array, kind: str) -> None:
    if image.ndim not in (2, 3) or image.dtype.kind not in "iuf":
        raise InputError(f"A {kind} is a real 2D or 3D image; this one has shape {image.shape} and type {image.dtype}.")


def _check_given_psfs(kernels: list[Array], voxel_ratios: Array, stack: Stack) -> None:
    """Raise an InputError unless the user's PSFs are finite, positive in sum and not too wide."""
    psf = kernels[0]
    if not all(np.isfinite(kernel).all() and kernel.sum(dtype=float) > 0 for kernel in kernels):
        raise InputError("A PSF must be finite and have a positive sum.")
    shape = tuple(stack.size(axis) for axis in "ZYX"[-psf.ndim :])
    # A PSF of over twice the image's side reaches further than any two pixels lie apart.
    if (psf.shape / voxel_ratios > np.multiply(2, shape))[-2:].any():
        raise InputError(f"The PSF has shape {psf.shape}, which does not fit images of shape {shape}.")


def _find_voxel_ratios(source: Stack | None, stack: Stack, ndim: int) -> Array:
    """Return the stack's voxel size over that of a PSF or a bead, along each axis. It is 1 unless both state one."""
    own_scale = get_stated_scale(source) if source else {}
    calibrated = own_scale.keys() & stack.scale.keys()
    ratios = np.array([stack.scale[axis] / own_scale[axis] if axis in calibrated else 1 for axis in "ZYX"[-ndim:]])
    is_plausible = ((ratios > MIN_VOXEL_RATIO) & (ratios < MAX_VOXEL_RATIO)).all()
    # Programs write a pixel size of exactly 1 where they know none.
    has_placeholder = "X" in calibrated and 1 in (own_scale["X"], stack.scale["X"])
    is_far = not 1 / MAX_PLACEHOLDER_RATIO < ratios[-1] < MAX_PLACEHOLDER_RATIO
    if source and (not is_plausible or (has_placeholder and is_far)):
        raise InputError(
            f"The voxels of {source.name}, {dict(own_scale)}, are too unlike the image's, {dict(stack.scale)}. "
            "Correct the calibration that is wrong; --pixel-size and --z-step set the image's."
        )
    return ratios


def _from_bead(image: Array, name: str, voxel_ratios: Array, stack: Stack) -> Array:
    """Return the PSF of a bead on the stack's voxels. For a stack of a single plane, it is the plane of focus."""
    psf = extract_psf(image, name, voxel_ratios)
    if psf.ndim == 3 and stack.size("Z") == 1:
        psf = psf[len(psf) // 2]
    elif psf.ndim == 3:
        psf = add_lost_haze(psf, tuple(stack.size(axis) for axis in "ZYX"))
    return _crop_to_reach(psf, stack)


def _crop_to_reach(psf: Array, stack: Stack) -> Array:
    # No two pixels of the image are further apart than its side, so more of the PSF would have no effect.
    rows, columns = (
        slice(max(psf_side // 2 + 1 - stack.size(axis), 0), psf_side // 2 + stack.size(axis))
        for psf_side, axis in zip(psf.shape[-2:], "YX", strict=True)
    )
    return psf[..., rows, columns]


def _from_optics(stack: Stack, channels: list[Channel], settings: ReconstructionSettings) -> Psfs:
    """Compute the PSFs: in 3D if the stack has several planes along Z, and else in focus."""
    if stack.extras.get("is_line_scan"):
        raise InputError(f"{stack.name} is a scan of one line, whose PSF cannot be computed. Give a PSF or a bead.")
    axes = "ZYX" if stack.size("Z") > 1 else "YX"
    missing_steps = _list_missing_steps(stack, axes)
    stated = get_optics(stack)
    all_optics = [
        resolve_optics(stated[channel.number], settings, channel, len(channels), missing_steps) for channel in channels
    ]
    if not any(all_optics):
        raise InputError("Every wavelength is 0, so there is nothing to deconvolve.")
    if missing_steps:
        hint = " If it is a movie, name its axes." if "--z-step" in missing_steps and stack.guessed else ""
        raise InputError(f"{stack.name} does not give its voxel size. Give {' and '.join(missing_steps)}, in µm.{hint}")

    steps = [stack.scale[axis] for axis in axes]
    shape = [stack.size(axis) for axis in axes]
    aberration = Aberration(settings.sample_index or 0.0, settings.depth or 0.0)

    kernels: list[Array | None] = []
    descriptions = []
    models = {}
    for number, optics in enumerate(all_optics):
        _check_pixel_size(steps[-2:], optics)
        if optics:
            models[number] = PsfModel(optics, steps, aberration, is_depth_given=settings.depth is not None)
            kernels.append(models[number].compute(shape))
            descriptions.append(str(models[number]))
        else:
            kernels.append(None)
            descriptions.append("no PSF, so it is left as it is")
    return Psfs(kernels, descriptions, models=models)


def _list_missing_steps(stack: Stack, axes: str) -> list[str]:
    """Return the options that would give the stack a step along each of these axes."""
    missing = []
    if "Y" not in stack.scale or "X" not in stack.scale:
        missing.append("--pixel-size")
    if "Z" in axes and "Z" not in stack.scale:
        missing.append("--z-step")
    return missing


def _check_pixel_size(pixel_size: list[float], optics: Optics | None) -> None:
    """Raise an InputError if no microscope with these optics has pixels of this height and width, in µm.

    With `optics` of None, for a channel that gets no PSF, only the ratio of height to width is checked.
    """
    _, width = pixel_size
    resolution = optics.wavelength / NM_PER_UM / optics.na if optics else width
    if not all(MIN_RELATIVE_PIXEL_SIZE < step / resolution < MAX_RELATIVE_PIXEL_SIZE for step in pixel_size):
        raise InputError(f"Pixels of {width:g} µm do not suit {optics}. Check these, or give --pixel-size.")
