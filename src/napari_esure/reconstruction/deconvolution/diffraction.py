"""The PSF of a perfect objective in one medium, by scalar diffraction (Born and Wolf, Principles of Optics, 8.8).

It is round, so it is computed along one radius for each depth. Lengths are in micrometres.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics
from napari_esure.reconstruction.deconvolution.convolution import OUTER_PLANES

AIRY_RADIUS = 0.61  # times the wavelength over the NA
# Judgements between accuracy and time. In Airy radii: how far a plane in focus reaches, the step along a radius, and
# the widest step within a pixel. Then the most pixels and planes from the centre.
FOCUS_REACH, RADIAL_STEP, SUBPIXEL_STEP, MAX_PIXELS, MAX_PLANES = 12, 1 / 24, 1 / 6, 192, 128
FAINTEST_PLANE = 0.002  # of the light of the plane in focus; a scanning microscope's PSF ends where it has less
SCANNED_REACH = 8  # Airy radii


def diffraction_psf(optics: Optics, steps: Sequence[float], shape: Sequence[int]) -> Array:
    """As pixels of these steps gather it, and no larger than images of this shape can show. It sums to 1."""
    assert optics.na
    assert optics.wavelength
    is_widefield, volume = optics.microscope == "widefield", len(shape) == 3
    airy = AIRY_RADIUS * (optics.excitation if optics.microscope == "two-photon" else optics.wavelength) / 1000
    airy, index = airy / optics.na, optics.immersion or 2 * optics.na  # in focus, the medium plays no part
    depths = np.arange(min(shape[0] + OUTER_PLANES, MAX_PLANES + 1)) * steps[0] if volume else np.zeros(1)
    reach = SCANNED_REACH * airy
    if is_widefield:
        reach = FOCUS_REACH * airy + depths[-1] * math.tan(math.asin(optics.na / index))
    halves = [
        min(math.ceil(reach / step), side - 1, MAX_PIXELS) for step, side in zip(steps[-2:], shape[-2:], strict=True)
    ]
    radii = np.arange(0, math.hypot(*np.multiply(np.add(halves, 1), steps[-2:])) + 2 * airy, RADIAL_STEP * airy)

    def focus(nanometres: float) -> Array:
        return _intensity(radii, depths, optics.na / nanometres * 1000, index / nanometres * 1000)

    if optics.microscope == "two-photon":
        profiles = focus(optics.excitation) ** 2
    elif optics.microscope == "confocal":
        profiles = focus(optics.excitation) * _through_pinhole(focus(optics.wavelength), radii, optics.pinhole * airy)
    else:
        profiles = focus(optics.wavelength)
    planes = _gathered(profiles, radii, steps[-2:], halves, SUBPIXEL_STEP * airy)
    if is_widefield:
        planes = normalise_planes(planes)
    else:
        light = planes.sum((1, 2))
        planes = planes[: 1 + np.flatnonzero(light > FAINTEST_PLANE * light.max())[-1]]
    psf = np.concatenate([planes[:0:-1], planes]) if volume else planes[0]
    return (psf / psf.sum()).astype(np.float32)


def normalise_planes(planes: Array) -> Array:
    """With the same light in every plane. What one lacks has fallen beyond it, and is added as an even haze."""
    light = planes.sum((1, 2), keepdims=True)
    return planes + (light.max() - light) / planes[0].size


def _intensity(radii: Array, depths: Array, aperture: float, medium: float) -> Array:
    """(depth, radius), from the plane waves that the pupil passes. The last two are frequencies."""
    widest = math.asin(aperture / medium)
    turns = radii[-1] * aperture + depths[-1] * medium * (1 - math.cos(widest))
    nodes, weights = special.roots_legendre(32 + math.ceil(3 * turns))
    angles = (nodes + 1) * widest / 2
    waves = weights * np.sin(2 * angles) * np.exp(2j * np.pi * medium * np.outer(depths, np.cos(angles)))
    return np.abs(waves @ special.j0(2 * np.pi * medium * np.outer(np.sin(angles), radii))) ** 2


def _through_pinhole(profiles: Array, radii: Array, radius: float) -> Array:
    """Summed over a disc. Of a ring around the centre, a disc at a distance covers an angle."""
    distances, rings = radii[:, None].clip(1e-9), radii.clip(1e-9)
    angles = np.arccos(((distances**2 + rings**2 - radius**2) / (2 * distances * rings)).clip(-1, 1))
    return profiles @ (angles * rings).T if radius > 4 * radii[1] else profiles


def _gathered(profiles: Array, radii: Array, steps: Sequence[float], halves: Sequence[int], finest: float) -> Array:
    """Each pixel is the mean over a grid within it. One quarter is computed, and mirrored."""
    counts = [math.ceil(step / finest) for step in steps]
    rows, columns = (
        (np.arange(half + 1)[:, None] + (np.arange(count) + 0.5) / count - 0.5) * step
        for half, count, step in zip(halves, counts, steps, strict=True)
    )
    distances = np.hypot(rows[:, :, None, None], columns)
    quarters = np.stack([np.interp(distances, radii, profile).mean((1, 3)) for profile in profiles])
    return np.pad(quarters, [(0, 0), *((half, 0) for half in halves)], "reflect")
