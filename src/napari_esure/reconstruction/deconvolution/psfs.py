"""Each channel's PSF: as it was given, from a bead, or from the optics."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, list_channels
from napari_esure.data.microscopes import (
    CONFOCAL,
    MIN_TWO_PHOTON_LASER,
    TIRF,
    TWO_PHOTON,
    UNDETERMINED,
    WIDEFIELD,
    is_anti_stokes,
)
from napari_esure.data.optics import Optics, optics_of, stated_scale
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.reconstruction.deconvolution.bead import psf_from_bead, with_lost_haze
from napari_esure.reconstruction.deconvolution.diffraction import diffraction_psf
from napari_esure.reconstruction.job import read_kernels
from napari_esure.settings import ReconstructionSettings

# Pixels, in wavelengths over the NA, that no microscope has; such as the 72 an inch that programs write by default.
FINEST_PIXEL, COARSEST_PIXEL = 0.01, 10


@dataclass(frozen=True)
class Psfs:
    """One for each channel, with red, green and blue apart. A channel without one is left as it is."""

    kernels: list[Array | None]
    descriptions: list[str]
    files: tuple[Path, ...] = ()
    are_of_light: bool = True  # so that the image cannot be negative

    def as_stack(self, like: Stack) -> Stack:
        """To show or to save. Each is centred in the size of the largest."""
        shape = np.max([kernel.shape for kernel in self.kernels if kernel is not None], 0)
        values = np.zeros((len(self.kernels), *shape), np.float32)
        for channel, kernel in zip(values, self.kernels, strict=True):
            kernel = np.ones((1,) * len(shape)) if kernel is None else kernel / kernel.sum(dtype=float)
            starts = shape // 2 - np.array(kernel.shape) // 2
            channel[*map(slice, starts, starts + kernel.shape)] = kernel
        axes, data = ("C" + "ZYX"[-len(shape) :], values) if len(values) > 1 else ("ZYX"[-len(shape) :], values[0])
        return Stack(data, axes, like.scale, like.channels, "PSF", derived_from=(*like.inputs, *self.files))


def psfs_for(stack: Stack, settings: ReconstructionSettings, psf: Any = None, bead: Any = None) -> Psfs:
    channels = [part for whole in list_channels(stack) for part in whole.separate_colours()]
    if psf is None and bead is None:
        return _from_optics(stack, channels, settings)
    kernels, source = read_kernels(bead if psf is None else psf, stack, len(channels))
    name, files = (source.name, source.inputs) if source else ("the array", ())
    if psf is None:
        kernels = [_from_bead(kernel, name, source, stack) for kernel in kernels]
    else:
        _check(kernels, stack)
    description = f"the PSF {'of the bead ' * (psf is None)}in {name}"
    return Psfs([*kernels] * (len(channels) // len(kernels)), [description] * len(channels), files, psf is None)


def _check(kernels: list[Array], stack: Stack) -> None:
    if (psf := kernels[0]).ndim not in (2, 3) or psf.dtype.kind not in "iuf":
        raise InputError(f"A PSF is a real 2D or 3D image; this one has shape {psf.shape} and type {psf.dtype}.")
    if not all(np.isfinite(each).all() and each.sum(dtype=float) > 0 for each in kernels):
        raise InputError("A PSF must be finite and have a positive sum.")
    shape = tuple(map(stack.size, "ZYX"[-psf.ndim :]))
    if any(size > 2 * side for size, side in zip(psf.shape[-2:], shape[-2:], strict=True)):
        raise InputError(f"The PSF has shape {psf.shape}, which does not fit images of shape {shape}.")


def _from_bead(image: Array, name: str, source: Stack | None, stack: Stack) -> Array:
    """On the stack's voxels, if both are calibrated. A single plane takes the bead's plane of focus."""
    axes, scale = "ZYX"[-image.ndim :], stated_scale(source) if source else {}
    zoom = np.array([stack.scale[axis] / scale[axis] if axis in scale and axis in stack.scale else 1 for axis in axes])
    if not ((zoom > 0.1) & (zoom < 20)).all():
        raise InputError(f"The voxels of {name}, {dict(scale)}, are too unlike the image's, {dict(stack.scale)}.")
    psf = psf_from_bead(image, name, zoom)
    if psf.ndim == 3:
        psf = psf[len(psf) // 2] if stack.size("Z") == 1 else with_lost_haze(psf, (*map(stack.size, "ZYX"),))
    rows, columns = (
        slice(max(n // 2 + 1 - stack.size(a), 0), n // 2 + stack.size(a))
        for n, a in zip(psf.shape[-2:], "YX", strict=True)
    )
    return psf[..., rows, columns]


def _from_optics(stack: Stack, channels: list[Channel], settings: ReconstructionSettings) -> Psfs:
    if stack.extras.get("is_line_scan"):
        raise InputError(f"{stack.name} is a scan of one line, whose PSF cannot be computed. Give a PSF or a bead.")
    stated, axes = optics_of(stack), "ZYX" if stack.size("Z") > 1 else "YX"
    each = [_optics(stated[channel.number], settings, channel, len(channels)) for channel in channels]
    if not any(each):
        raise InputError("Every wavelength is 0, so there is nothing to deconvolve.")
    if missing := [
        option for option, own in (("--pixel-size", "YX"), ("--z-step", axes[:-2])) if {*own} - {*stack.scale}
    ]:
        movie = " If it is a movie, name its axes." * (stack.guessed and "--z-step" in missing)
        raise InputError(f"{stack.name} does not give its voxel size. Give {' and '.join(missing)}, in µm.{movie}")
    steps, kernels = [stack.scale[axis] for axis in axes], []
    for optics in each:
        resolution = optics.wavelength / 1000 / optics.na if optics else steps[-1]
        if not all(FINEST_PIXEL < step / resolution < COARSEST_PIXEL for step in steps[-2:]):
            raise InputError(f"Pixels of {steps[-1]:g} µm do not suit {optics}. Check these, or give --pixel-size.")
        kernels.append(diffraction_psf(optics, steps, [stack.size(axis) for axis in axes]) if optics else None)
    voxel = f"at {' × '.join(f'{step * 1000:.4g}' for step in reversed(steps))} nm"
    return Psfs(
        kernels, [f"the PSF of {optics}, {voxel}" if optics else "no PSF, so it is left as it is" for optics in each]
    )


def _optics(stated: Optics, settings: ReconstructionSettings, channel: Channel, count: int) -> Optics | None:
    """Return the optics for a channel's PSF, or None if the channel is to be left as it is."""
    wavelength = settings.for_each_channel("wavelength", count, channel.stack.name)[channel.place]
    excitation = settings.for_each_channel("excitation", count, channel.stack.name)[channel.place]
    if wavelength == 0:
        return None
    optics = _override(stated, settings, wavelength, excitation)
    if optics.microscope == TIRF and channel.stack.size("Z") == 1:  # in focus, only the emission shapes the PSF
        optics = replace(optics, microscope=WIDEFIELD)
    title = ", ".join(filter(None, (channel.stack.name, channel.name)))
    _check_microscope(optics, title)
    _check_known(optics, channel, title)
    is_scanning = optics.microscope in (CONFOCAL, TWO_PHOTON)
    if (settings.pinhole or settings.excitation) and settings.microscope == "auto" and not is_scanning:
        raise InputError("A pinhole or a laser belongs to a scanning microscope. Give --microscope too.")
    if optics.immersion and optics.na >= optics.immersion:
        raise InputError(f"An NA of {optics.na:g} is not possible in a medium of index {optics.immersion:g}.")
    return optics.completed()


def _override(
    stated: Optics, settings: ReconstructionSettings, wavelength: float | None, excitation: float | None
) -> Optics:
    """Lay the settings over what the file says."""
    optics = replace(
        stated,
        na=settings.na or stated.na,
        immersion=settings.refractive_index or stated.immersion,
        wavelength=wavelength or stated.wavelength,
        excitation=excitation or stated.excitation,
    )
    optics = optics.identified() if settings.microscope == "auto" else replace(optics, microscope=settings.microscope)
    if settings.pinhole:
        optics = replace(optics, pinhole=settings.pinhole, pinhole_wavelength=0.0)
    if optics.microscope == CONFOCAL and not excitation and is_anti_stokes(optics.excitation, optics.wavelength):
        optics = replace(optics, excitation=0.0)  # the file's laser cannot be this channel's
    return optics


def _check_microscope(optics: Optics, title: str) -> None:
    if optics.microscope in ("", WIDEFIELD, CONFOCAL, TWO_PHOTON):
        return
    figures = {"excitation": optics.excitation, "emission": optics.wavelength}
    evidence = [optics.mode, optics.illumination, optics.contrast]
    evidence += [f"{name} at {figure:.4g} nm" for name, figure in figures.items() if figure]
    stated = ", ".join(filter(None, evidence))
    others = "Give --bead or --psf, or give this channel a --wavelength of 0 to leave it as it is"
    if optics.microscope == UNDETERMINED:
        raise InputError(
            f"The metadata of {title} ({stated}) do not settle the kind of microscope. {others}; or give --microscope."
        )
    raise InputError(
        f"No PSF can be computed for {title}, which is from {optics.microscope} microscopy ({stated}). "
        f"{others}; or give --microscope if that is wrong."
    )


def _check_known(optics: Optics, channel: Channel, title: str) -> None:
    needed = ["na"]
    if optics.microscope != TWO_PHOTON or optics.excitation < MIN_TWO_PHOTON_LASER:  # else the laser is enough
        needed.append("wavelength")
    if channel.stack.size("Z") > 1:
        needed.append("immersion")
    missing = [f"--{name}" for name in needed if not getattr(optics, name)]
    if not missing:
        return
    other = "Or give --psf, --bead, or for k-space --mask or --coils"
    if optics.facts and channel.name:
        other = "A wavelength of 0 leaves a channel as it is"
    raise InputError(f"The optics of {title} are not known: give {' and '.join(missing)}. {other}.")
