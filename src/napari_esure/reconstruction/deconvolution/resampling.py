"""Centre a measured point spread function (PSF), and bring it to the voxels of the image.

A voxel ratio is the size of the image's voxel over that of the PSF's, along one axis.
"""

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array

CORE_LEVEL = 0.3  # of the peak; no ring of a PSF is as bright
SPLINE_ORDER = 5  # the highest that SciPy has

# Resampling blurs a little, so these small departures are left as they are.
RATIO_TOLERANCE = 0.005  # relative; calibrations are rounded
CENTRE_TOLERANCE = 0.1  # voxels, from a whole one


def find_centre(psf: Array) -> Array:
    """Return the centroid of a PSF's bright core, which is squared so that its brightest voxels count most."""
    core = (psf - CORE_LEVEL * psf.max()).clip(0)
    return np.array(ndimage.center_of_mass(core**2))


def fit_to_image(psf: Array, voxel_ratios: Array) -> Array:
    """Return a finished PSF on the image's voxels, with odd sides and its centre in the middle."""
    psf = psf.astype(float)
    centre = find_centre(psf)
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
    ).clip(0)
    return (psf / psf.sum()).astype(np.float32)
