"""Settle the optics from which a channel's point spread function (PSF) is computed.

The user's settings override the file's metadata. If something is still missing, or the microscope is of a kind that
`diffraction.py` cannot model, the error says what to give.
"""

from collections.abc import Sequence
from dataclasses import replace

from napari_esure.data.channel import Channel
from napari_esure.data.microscopes import (
    CONFOCAL,
    MIN_TWO_PHOTON_LASER,
    TIRF,
    TWO_PHOTON,
    UNDETERMINED,
    WIDEFIELD,
    is_anti_stokes,
)
from napari_esure.data.optics import Optics
from napari_esure.errors import InputError
from napari_esure.settings import ReconstructionSettings


def resolve_optics(
    stated: Optics, settings: ReconstructionSettings, channel: Channel, channel_count: int, also_missing: Sequence[str]
) -> Optics | None:
    """Return the complete optics of a channel, given those `stated` in its file.

    Return None if the user has given it a wavelength of 0, which asks that it be left as it is. `also_missing`
    are options that the caller needs, which an error about missing optics names too.
    """
    wavelength = settings.for_each_channel("wavelength", channel_count, channel.stack.name)[channel.position]
    excitation = settings.for_each_channel("excitation", channel_count, channel.stack.name)[channel.position]
    if wavelength == 0:
        return None
    optics = _override(stated, settings, wavelength, excitation)
    if optics.microscope == TIRF and channel.stack.size("Z") == 1:  # in focus, only the emission shapes the PSF
        optics = replace(optics, microscope=WIDEFIELD)

    title = ", ".join(name for name in (channel.stack.name, channel.name) if name)
    _check_microscope(optics, title)
    _check_complete(optics, channel, title, also_missing, is_mismatched=bool(settings.depth))
    is_scanning = optics.microscope in (CONFOCAL, TWO_PHOTON)
    if (settings.pinhole or settings.excitation) and settings.microscope == "auto" and not is_scanning:
        raise InputError("A pinhole or a laser belongs to a scanning microscope. Give --microscope too.")
    if optics.immersion and optics.na >= optics.immersion:
        raise InputError(f"An NA of {optics.na:g} is not possible in a medium of index {optics.immersion:g}.")
    return optics.with_usual_values()


def _override(
    stated: Optics, settings: ReconstructionSettings, wavelength: float | None, excitation: float | None
) -> Optics:
    """Return the file's optics, with each value that the user has given in place of the file's."""
    optics = replace(
        stated,
        na=settings.na or stated.na,
        immersion=settings.refractive_index or stated.immersion,
        wavelength=wavelength or stated.wavelength,
        excitation=excitation or stated.excitation,
    )
    optics = (
        optics.with_microscope_kind()
        if settings.microscope == "auto"
        else replace(optics, microscope=settings.microscope)
    )
    if settings.pinhole:
        # The user's pinhole is in Airy units of the emission, which a `pinhole_wavelength` of 0 stands for.
        optics = replace(optics, pinhole=settings.pinhole, pinhole_wavelength=0.0)
    if optics.microscope == CONFOCAL and not excitation and is_anti_stokes(optics.excitation, optics.wavelength):
        optics = replace(optics, excitation=0.0)  # a laser of longer wavelength than the emission is another channel's
    return optics


def _check_microscope(optics: Optics, title: str) -> None:
    """Raise an InputError unless a PSF can be computed for this kind of microscope. An unnamed kind is widefield."""
    if optics.microscope in ("", WIDEFIELD, CONFOCAL, TWO_PHOTON):
        return
    evidence = [text for text in (optics.mode, optics.illumination, optics.contrast) if text]
    if optics.excitation:
        evidence.append(f"excitation at {optics.excitation:.4g} nm")
    if optics.wavelength:
        evidence.append(f"emission at {optics.wavelength:.4g} nm")
    stated = ", ".join(evidence)
    advice = "Give --bead or --psf, or give this channel a --wavelength of 0 to leave it as it is"
    if optics.microscope == UNDETERMINED:
        raise InputError(
            f"The metadata of {title} ({stated}) do not settle the kind of microscope. {advice}; or give --microscope."
        )
    raise InputError(
        f"No PSF can be computed for {title}, which is from {optics.microscope} microscopy ({stated}). "
        f"{advice}; or give --microscope if that is wrong."
    )


def _check_complete(
    optics: Optics, channel: Channel, title: str, also_missing: Sequence[str], *, is_mismatched: bool
) -> None:
    """Raise an InputError that names any values which the PSF needs, and which have no default."""
    needed = ["na"]
    is_laser_enough = optics.microscope == TWO_PHOTON and optics.excitation >= MIN_TWO_PHOTON_LASER
    if not is_laser_enough:
        needed.append("wavelength")
    if channel.stack.size("Z") > 1 or is_mismatched:
        needed.append("immersion")  # the medium's refractive index
    missing = [f"--{name}" for name in needed if not getattr(optics, name)]
    if not missing:
        return
    advice = "Or give --psf, --bead, or for k-space --mask or --coils"
    if optics.facts and channel.name:
        advice = "A wavelength of 0 leaves a channel as it is"
    *others, last = [*missing, *also_missing]
    listed = f"{', '.join(others)} and {last}" if others else last
    raise InputError(f"The optics of {title} are not known: give {listed}. {advice}.")
