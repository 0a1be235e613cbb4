"""Centre a measured point spread function (PSF), and bring it to the voxels of the image.

A voxel ratio is the size of the image's voxel over that of the PSF's, along one axis.
"""

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array

CORE_LEVEL = 0.3  # of the peak; no ring of a PSF is as bright
SPLINE_ORDER = 5  # the highest that SciPy has
DESPECKLE_SIDE = 3  # voxels, of the filters that keep a hot pixel from passing for the peak

# Telling a spot from the trace of a motion.
MIN_CENTRE_LEVEL = 0.3  # of the core's height, at its centre
MAX_ELONGATION = 2.5  # of the core, within a plane

# A PSF is shifted by a fraction of a voxel only if it has little power at high frequencies.
HIGH_FREQUENCY = 0.4  # cycles a voxel
MAX_HIGH_POWER = 0.01  # of all power

# Resampling blurs a little, so these small departures are left as they are.
RATIO_TOLERANCE = 0.005  # relative; calibrations are rounded
CENTRE_TOLERANCE = 0.1  # voxels, from a whole one


def find_centre(psf: Array) -> Array:
    """Return the centroid of a PSF's bright core, which is squared so that its brightest voxels count most."""
    return np.array(ndimage.center_of_mass(_find_core(psf) ** 2))


def fit_to_image(psf: Array, voxel_ratios: Array) -> Array:
    """Return a finished PSF on the image's voxels, with odd sides and its centre in the middle."""
    psf = psf.astype(float)
    centre = _choose_centre(psf)
    is_on_grid = (np.abs(voxel_ratios - 1) < RATIO_TOLERANCE) & (np.abs(centre - centre.round()) < CENTRE_TOLERANCE)
    centre = np.where(is_on_grid, centre.round(), centre)
    voxel_ratios = np.where(is_on_grid, 1, voxel_ratios)
    radii = np.maximum(centre, np.subtract(psf.shape, 1) - centre)
    half_sides = np.ceil(radii / voxel_ratios).astype(int)
    if not is_on_grid.all():
        return resample(psf, centre, half_sides, voxel_ratios)
    before = half_sides - centre.astype(int)
    after = 2 * half_sides + 1 - before - psf.shape
    return np.pad(psf, list(zip(before, after, strict=True)))


def _choose_centre(psf: Array) -> Array:
    """Return the point of a finished PSF that is to be in the middle. It lies between voxels only if that is safe."""
    core = _find_core(psf)
    middle = np.array(psf.shape) // 2
    centre = find_centre(psf)
    is_odd = all(side % 2 for side in psf.shape)
    if (is_odd and core[tuple(middle)] == core.max()) or not _is_spot(core, centre):
        return middle
    return np.where([_is_smooth(psf, axis) for axis in range(psf.ndim)], centre, centre.round())


def _find_core(psf: Array) -> Array:
    """Return how far the voxels around the peak are above `CORE_LEVEL`. A hot pixel elsewhere is no peak."""
    smooth = ndimage.uniform_filter(psf, DESPECKLE_SIDE, mode="constant")
    regions, _ = ndimage.label(smooth > CORE_LEVEL * smooth.max())
    peak = psf * (regions == regions.flat[smooth.argmax()])
    return np.asarray((peak - CORE_LEVEL * peak.max()).clip(0))


def _is_spot(core: Array, centre: Array) -> bool:
    """Return whether a core is one round spot, as a microscope's is. The trace of a motion has no centre to go by."""
    index = tuple(centre.round().astype(int))
    plane = core[index[:-2]]
    if core[index] < MIN_CENTRE_LEVEL * core.max():
        return False
    places = np.indices(plane.shape).reshape(2, -1)
    covariance = np.cov(places, aweights=plane.ravel(), bias=True) + np.eye(2) / 12  # a pixel's own variance
    narrowest, widest = np.sqrt(np.linalg.eigvalsh(covariance))
    return bool(widest < MAX_ELONGATION * narrowest)


def _is_smooth(psf: Array, axis: int) -> bool:
    """Return whether a PSF is sampled finely enough along an axis to be interpolated."""
    power = np.abs(np.fft.rfft(psf, 2 * psf.shape[axis], axis)) ** 2
    is_high = np.fft.rfftfreq(2 * psf.shape[axis]) > HIGH_FREQUENCY
    return bool(power.compress(is_high, axis).sum() < MAX_HIGH_POWER * power.sum())


def resample(light: Array, centre: Array, half_sides: Array, voxel_ratios: Array) -> Array:
    """Resample a PSF on the new voxels, with `half_sides` of them on each side of its `centre`. It then sums to 1."""
    # A larger voxel is the mean over smaller ones. A Gaussian stands in for that box, whose variance is side² / 12.
    blur_sigmas = np.sqrt((voxel_ratios**2 - 1).clip(0) / 12)
    light = ndimage.gaussian_filter(light, blur_sigmas, mode="constant")
    psf = ndimage.affine_transform(
        light,
        np.diag(voxel_ratios),
        offset=centre - half_sides * voxel_ratios,
        output_shape=tuple(2 * half_sides + 1),
        order=SPLINE_ORDER,
        mode="grid-constant",
    )
    if light.min() >= 0:  # otherwise the negative values are noise, and without them the rest of it would be a pedestal
        psf = psf.clip(0)
    return (psf / psf.sum()).astype(np.float32)
