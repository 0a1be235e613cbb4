"""Compute the point spread function (PSF) of a widefield, confocal or two-photon microscope from its optics.

The model is scalar diffraction by an objective that is perfect but for an `Aberration`. Its PSF is round, so it is
computed along one radius for each depth, and then integrated over each pixel. Lengths are in micrometres, but `Optics`
gives wavelengths in nanometres.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from napari_esure.data.array_types import Array
from napari_esure.data.optics import Optics
from napari_esure.reconstruction.deconvolution.aberration import NO_ABERRATION, Aberration
from napari_esure.reconstruction.deconvolution.convolution import OUTER_PLANES

AIRY_RADIUS = 0.61  # of the first dark ring, in units of the wavelength over the numerical aperture (NA)
NM_PER_UM = 1000

# The extent of the PSF. These values are judgements: a larger PSF misses less light, and takes longer.
WIDEFIELD_FOCUS_RADIUS = 12  # Airy radii, in focus; out of focus the cone of light is added
SCANNING_RADIUS = 8  # Airy radii, of a confocal or two-photon PSF
MAX_PSF_RADIUS = 192  # pixels from the centre
MAX_PSF_HALF_DEPTH = 128  # planes from the centre
MIN_PLANE_FLUX = 0.002  # of the brightest plane's; a confocal or two-photon PSF ends where a plane has less

# Its sampling. These are judgements too: finer is more accurate, and takes longer.
RADIAL_STEP = 1 / 24  # Airy radii, between the points of the radial profile
MAX_SUBPIXEL_STEP = 1 / 6  # Airy radii, between the points that are averaged within a pixel
MIN_QUADRATURE_NODES = 32  # of the integral over the pupil
NODES_PER_CYCLE = 3  # further nodes, for each oscillation of the integrand
FOCUS_POINTS = 401  # along the axis, among which the brightest is taken for the focus
MIN_PINHOLE_STEPS = 4  # radial steps in the pinhole's radius; a smaller pinhole is taken as a point

MIN_DISTANCE = 1e-9  # µm; only prevents a division by zero


def compute_psf(
    optics: Optics, steps: Sequence[float], shape: Sequence[int], aberration: Aberration = NO_ABERRATION
) -> Array:
    """Compute the PSF of a microscope by scalar diffraction [1]_.

    With I the intensity around the focus, the PSF is I at the emission wavelength for widefield, and I² at the laser's
    for two-photon. For confocal it is I at the laser's, times I at the emission's summed over the pinhole.

    Parameters
    ----------
    optics : Optics
        The microscope, with nothing left unknown that its kind needs.
    steps : sequence of float
        The voxel size in µm, as (z, y, x) or (y, x).
    shape : sequence of int
        The shape of the images, along the same axes. The PSF is no larger than they can show.
    aberration : Aberration
        How the light departs from that of a perfect objective.

    Returns
    -------
    ndarray of float32
        The PSF, with odd sides and its peak in the middle. It sums to 1. A 2D PSF is the plane in focus.

    References
    ----------
    .. [1] Born and Wolf, Principles of Optics, section 8.8.
    """
    assert optics.na
    assert optics.wavelength
    is_widefield = optics.microscope == "widefield"
    is_3d = len(shape) == 3
    pixel_size = steps[-2:]
    wavelength = optics.excitation if optics.microscope == "two-photon" else optics.wavelength
    airy_radius = AIRY_RADIUS * wavelength / NM_PER_UM / optics.na
    # `immersion` is the medium's refractive index. It may be unknown only for a 2D PSF, on which it has no effect, so
    # any index above the NA will do.
    refractive_index = optics.immersion or 2 * optics.na

    # Of a PSF that is symmetric about the focus, only one side is computed.
    depths: Array = np.zeros(1)
    if is_3d:
        half_depth = min(shape[0] - 1 + OUTER_PLANES, MAX_PSF_HALF_DEPTH)
        depths = np.arange(0 if aberration.is_symmetric else -half_depth, half_depth + 1) * steps[0]
    if is_widefield:
        cone_radius = depths[-1] * math.tan(math.asin(aberration.limit_na(optics.na) / refractive_index))
        radius = WIDEFIELD_FOCUS_RADIUS * airy_radius + cone_radius
    else:
        radius = SCANNING_RADIUS * airy_radius
    half_sides = [
        min(math.ceil(radius / step), side - 1, MAX_PSF_RADIUS)
        for step, side in zip(pixel_size, shape[-2:], strict=True)
    ]
    corner_distance = math.hypot(*np.multiply(np.add(half_sides, 1), pixel_size))
    # The profile runs a little past the farthest corner, so that every pixel can be interpolated from it.
    radii = np.arange(0, corner_distance + 2 * airy_radius, RADIAL_STEP * airy_radius)

    pupil = _Pupil(aberration.limit_na(optics.na), refractive_index, aberration)
    focus = pupil.find_focus(wavelength / NM_PER_UM)
    profiles = _compute_profiles(optics, pupil, radii, depths + focus, airy_radius)
    planes = _integrate_over_pixels(profiles, radii, pixel_size, half_sides, MAX_SUBPIXEL_STEP * airy_radius)
    if aberration.is_symmetric:
        planes = np.concatenate([planes[:0:-1], planes])
    planes = normalise_planes(planes) if is_widefield else _drop_faint_planes(planes)
    psf = planes if is_3d else planes[0]
    return (psf / psf.sum()).astype(np.float32)


def normalise_planes(planes: Array) -> Array:
    """Give every plane of (z, y, x) the same flux, as a widefield PSF has.

    What a plane lacks has fallen beyond its edges, and is added as an even haze.
    """
    fluxes = planes.sum((1, 2), keepdims=True)
    return planes + (fluxes.max() - fluxes) / planes[0].size


def _drop_faint_planes(planes: Array) -> Array:
    """Drop as many faint planes from each end as both ends have, so that the focus stays in the middle."""
    fluxes = planes.sum((1, 2))
    is_bright = fluxes > MIN_PLANE_FLUX * fluxes.max()
    faint_count = np.argmax(is_bright | is_bright[::-1])
    return planes[faint_count : len(planes) - faint_count]


@dataclass(frozen=True)
class _Pupil:
    """The plane waves that an objective passes. Its methods take a wavelength in µm."""

    na: float
    immersion: float
    aberration: Aberration

    @property
    def max_angle(self) -> float:
        return math.asin(self.na / self.immersion)

    def compute_intensity(self, radii: Array, depths: Array, wavelength: float) -> Array:
        """Return the intensity around a focus as (depth, radius), by summing the plane waves.

        With f the frequency of the light in the medium, in cycles per µm, and W the aberration's delay, the amplitude
        is the integral of ``sin(2θ) J0(2π f r sin θ) exp(2πi (f z cos θ + W))`` over the angle θ, by Gauss-Legendre
        quadrature.
        """
        frequency = self.immersion / wavelength
        farthest = np.abs(depths).max() + np.abs(self._find_ray_foci(wavelength)).max()
        cycles = radii[-1] * self.na / wavelength + farthest * frequency * (1 - math.cos(self.max_angle))
        nodes, weights = special.roots_legendre(MIN_QUADRATURE_NODES + math.ceil(NODES_PER_CYCLE * cycles))
        angles = (nodes + 1) * self.max_angle / 2
        delay = self.aberration.compute_delay(angles, self.max_angle, self.immersion, wavelength)
        phases = 2 * np.pi * (frequency * np.outer(depths, np.cos(angles)) + delay)
        axial = weights * np.sin(2 * angles) * np.exp(1j * phases)
        lateral = special.j0(2 * np.pi * frequency * np.outer(np.sin(angles), radii))
        return np.asarray((axial.real @ lateral) ** 2 + (axial.imag @ lateral) ** 2)

    def find_focus(self, wavelength: float) -> float:
        """Return the depth of the brightest point. It becomes the PSF's centre, so that the result does not move."""
        if self.aberration.is_symmetric:
            return 0.0
        ray_foci = self._find_ray_foci(wavelength)
        depths = np.linspace(ray_foci.min(), ray_foci.max(), FOCUS_POINTS)
        intensities = self.compute_intensity(np.zeros(1), depths, wavelength)[:, 0]
        return float(depths[intensities.argmax()])

    def _find_ray_foci(self, wavelength: float) -> Array:
        """Return the depth at which the rays of each of some angles meet, which is where their phase is stationary."""
        angles = np.linspace(0, self.max_angle, MIN_QUADRATURE_NODES)
        delay = self.aberration.compute_delay(angles, self.max_angle, self.immersion, wavelength)
        return np.asarray(-np.diff(delay) / np.diff(np.cos(angles)) * wavelength / self.immersion)


def _compute_profiles(optics: Optics, pupil: _Pupil, radii: Array, depths: Array, airy_radius: float) -> Array:
    """Return the PSF as (depth, radius), for the kind of microscope."""

    def intensity_at(wavelength: float) -> Array:
        return pupil.compute_intensity(radii, depths, wavelength / NM_PER_UM)

    if optics.microscope == "two-photon":
        return intensity_at(optics.excitation) ** 2
    emission = intensity_at(optics.wavelength)
    if optics.microscope == "confocal":
        # The pinhole is a diameter in Airy units, which is also its radius in Airy radii.
        return intensity_at(optics.excitation) * _sum_over_pinhole(emission, radii, optics.pinhole * airy_radius)
    return emission


def _sum_over_pinhole(profiles: Array, radii: Array, pinhole_radius: float) -> Array:
    """Convolve radial profiles with a disc.

    A disc at some distance from the centre covers an arc of each ring around the centre. The law of cosines gives the
    angle of that arc.
    """
    radial_step = radii[1]
    if pinhole_radius <= MIN_PINHOLE_STEPS * radial_step:
        return profiles
    rings = radii.clip(MIN_DISTANCE)
    distances = rings[:, None]
    cosines = (distances**2 + rings**2 - pinhole_radius**2) / (2 * distances * rings)
    arc_lengths = np.arccos(cosines.clip(-1, 1)) * rings
    return profiles @ arc_lengths.T


def _integrate_over_pixels(
    profiles: Array, radii: Array, pixel_size: Sequence[float], half_sides: Sequence[int], max_step: float
) -> Array:
    """Turn radial profiles into planes, in which each pixel is the mean over a grid of points within it.

    One quadrant is computed, and mirrored.
    """
    half_height, half_width = half_sides
    pixel_height, pixel_width = pixel_size
    rows = _subpixel_positions(half_height + 1, pixel_height, max_step)
    columns = _subpixel_positions(half_width + 1, pixel_width, max_step)
    distances = np.hypot(rows[:, :, None, None], columns)
    # Every plane is interpolated at the same radii, so one sparse matrix of (pixel, radius) serves them all.
    quadrant_shape = (len(rows), len(columns))
    pixels = np.broadcast_to(np.arange(math.prod(quadrant_shape)).reshape(len(rows), 1, -1, 1), distances.shape).ravel()
    below, fractions = np.divmod(distances.ravel() / radii[1], 1)
    places = (np.tile(pixels, 2), np.concatenate([below, below + 1]).astype(int))
    weights = np.concatenate([1 - fractions, fractions]) / (rows.shape[1] * columns.shape[1])
    interpolation = sparse.csr_array((weights, places), shape=(math.prod(quadrant_shape), len(radii)))
    quadrants = (interpolation @ profiles.T).T.reshape(-1, *quadrant_shape)
    return np.pad(quadrants, [(0, 0), (half_height, 0), (half_width, 0)], mode="reflect")


def _subpixel_positions(pixel_count: int, pixel_size: float, max_step: float) -> Array:
    """Return evenly spaced positions in µm, as (pixel, point). The first pixel is centred on 0."""
    point_count = math.ceil(pixel_size / max_step)
    return (np.arange(pixel_count)[:, None] + (np.arange(point_count) + 0.5) / point_count - 0.5) * pixel_size
