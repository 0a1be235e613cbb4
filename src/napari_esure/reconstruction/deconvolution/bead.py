"""Extract a point spread function (PSF) from the raw image of one fluorescent bead.

The image has a background and noise, and the bead may lie anywhere in it. The PSF has neither, is centred, and has the
voxel size of the stack that is to be deconvolved.
"""

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.reconstruction.deconvolution.convolution import OUTER_PLANES
from napari_esure.reconstruction.deconvolution.diffraction import MAX_PSF_HALF_DEPTH, MAX_PSF_RADIUS, normalise_planes
from napari_esure.reconstruction.deconvolution.resampling import CORE_LEVEL, DESPECKLE_SIDE, find_centre, resample

# The values are empirical.

# Finding the bead.
BACKGROUND_RIM = 2  # pixels at each edge of the plane in focus, which have the least of the bead's light
# The bead's peak must lie this far above the background, in units of the noise's standard deviation σ.
MIN_BEAD_PEAK = 10
MAX_BACKGROUND_DEVIATION = 3.0  # in units of σ; rim pixels further from their median are left out of the background

# Telling a saturated bead. Its highest value must be held by more pixels than the next lower one is.
MIN_SATURATED_PIXELS = 4  # with fewer, the tie may be chance
MIN_FULL_SCALE_PIXELS = 2  # fewer are enough at the top of a camera's range
FULL_SCALES = tuple(2**bits - 1 for bits in (8, 10, 11, 12, 14, 16))

# Telling its light from noise. Clipping at 0 would keep half of the noise, which outweighs a bead in a large field.
MIN_LIGHT_Z_SCORE = 3.0  # standard errors by which light must differ from the background
DETECTION_SIGMAS = (0, 1, 2, 4)  # pixels, of the Gaussian blurs under which ever fainter light is sought

# Telling a widefield PSF, whose defocused planes keep their flux, from a confocal one, whose planes lose it.
DEFOCUSED_PEAK = 0.1  # of the highest peak; a plane whose own peak is lower is out of focus
MIN_WIDEFIELD_FLUX = 0.6  # of the flux in focus; a widefield PSF has a defocused plane with at least this

MIN_BLUR_WEIGHT = 1e-9  # only prevents a division by zero


def extract_psf(image: Array, name: str, voxel_ratios: Array) -> Array:
    """Return the PSF that the image of a bead shows.

    Parameters
    ----------
    image : ndarray
        The raw image, as (z, y, x) or (y, x).
    name : str
        What to call it in an error.
    voxel_ratios : ndarray
        The voxel size that the PSF is to have over that of the image, along each axis.

    Returns
    -------
    ndarray of float32
        The PSF, with odd sides and the bead's centre in the middle. It sums to 1.
    """
    if not np.isfinite(image).all():
        raise InputError(f"A bead must be finite, and {name} is not.")
    values = image.astype(float)
    within_plane = (1, DESPECKLE_SIDE, DESPECKLE_SIDE)[-image.ndim :]
    smooth = ndimage.uniform_filter(ndimage.median_filter(values, within_plane), DESPECKLE_SIDE)
    peak = np.unravel_index(smooth.argmax(), image.shape)

    background, sigma = _measure_background(values[peak[:-2]])
    values -= background
    smooth -= background
    if not values[peak] > MIN_BEAD_PEAK * sigma:
        raise InputError(f"No bead stands out of the background of {name}.")

    light = _keep_significant_light(values, sigma)
    regions, _ = ndimage.label(light > 0, structure=np.ones((3,) * image.ndim))
    light *= regions == regions[peak]
    cores = _project_along_z(smooth > CORE_LEVEL * smooth[peak]) & _project_along_z(light > 0)
    _, bead_count = ndimage.label(cores)
    if bead_count > 1:
        raise InputError(f"{name} shows several beads whose light overlaps. Crop it around one that lies alone.")
    _check_unsaturated(image[light > 0], name)

    centre = find_centre(light.clip(max=values[peak]))  # a hot pixel may be brighter than the bead
    radii = np.array([np.abs(lit - middle).max() for lit, middle in zip(np.nonzero(light), centre, strict=True)])
    distances_to_edge = np.minimum(centre, np.subtract(image.shape, 1) - centre)
    if (distances_to_edge < 1).any():
        raise InputError(f"The bead of {name} lies at its edge, so a part of it is missing.")
    half_sides = np.floor(radii / voxel_ratios).astype(int)
    return resample(light, centre, half_sides, voxel_ratios)


def add_lost_haze(psf: Array, stack_shape: tuple[int, ...]) -> Array:
    """Give a measured widefield PSF the same flux in every plane, as far as a stack of (z, y, x) can show it.

    Light that the noise hid, or that was not recorded, is added as an even haze. Without it the PSF would seem to
    section optically, and the solver would make bands along Z. Any other kind of PSF is returned as it is.
    """
    fluxes = psf.sum((1, 2))
    peaks = psf.max((1, 2))
    is_defocused = peaks < DEFOCUSED_PEAK * peaks.max()
    if fluxes[is_defocused].max(initial=0) < MIN_WIDEFIELD_FLUX * fluxes[peaks.argmax()]:
        return psf

    depth, height, width = stack_shape
    # The haze is padded to half of the radius that a computed PSF may have. That is a judgement: a wider PSF spreads
    # the haze further, and is slower to apply.
    half_sides = (
        min(depth - 1 + OUTER_PLANES, MAX_PSF_HALF_DEPTH),
        min(height - 1, MAX_PSF_RADIUS // 2),
        min(width - 1, MAX_PSF_RADIUS // 2),
    )
    margins = [max(half - size // 2, 0) for half, size in zip(half_sides, psf.shape, strict=True)]
    return normalise_planes(np.pad(psf, [(margin, margin) for margin in margins]))


def _check_unsaturated(raw: Array, name: str) -> None:
    """Raise an InputError if the raw values of a bead pile up at their maximum."""
    levels, counts = np.unique(raw, return_counts=True)
    min_count = MIN_FULL_SCALE_PIXELS if levels[-1] in FULL_SCALES else MIN_SATURATED_PIXELS
    if counts[-1] >= min_count and counts[-1] > counts[-2:-1].sum():
        raise InputError(
            f"The bead of {name} is saturated: {counts[-1]} pixels have its highest value, {levels[-1]:g}. "
            "That makes the PSF too wide. Record it with less light."
        )


def _measure_background(plane: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation of the rim of a plane, robustly."""
    width = BACKGROUND_RIM
    edges = (plane[:width], plane[-width:], plane[:, :width], plane[:, -width:])
    rim = np.concatenate([edge.ravel() for edge in edges])
    deviations = rim - np.median(rim)
    # The median absolute deviation is 0 if most pixels have one value. Those below the median still show some noise.
    sigma = max(np.median(np.abs(deviations)) / NORMAL_MAD, float(np.minimum(deviations, 0).std()))
    return rim[np.abs(deviations) <= MAX_BACKGROUND_DEVIATION * sigma].mean(), sigma


def _project_along_z(mask: Array) -> Array:
    """Return the (y, x) mask of the pixels that are set in any plane."""
    return np.asarray(mask.any(axis=0)) if mask.ndim == 3 else mask


def _keep_significant_light(values: Array, sigma: float) -> Array:
    """Return each pixel under the narrowest blur that lifts it out of the noise, or 0 if none does.

    Light that one blur has found is left out of the next, wider blur, which would otherwise spread it over dark pixels.
    """
    light = np.zeros(values.shape)
    for width in DETECTION_SIGMAS:
        is_dark = light == 0
        sums = ndimage.gaussian_filter(values * is_dark, width, axes=(-2, -1))
        weights = ndimage.gaussian_filter(is_dark.astype(float), width, axes=(-2, -1))
        noise_reduction = max(np.sqrt(4 * np.pi) * width, 1)  # a 2D Gaussian averages 4π width² pixels
        standard_errors = sigma * np.sqrt(weights) / noise_reduction
        is_found = is_dark & (sums > MIN_LIGHT_Z_SCORE * standard_errors)
        light = np.where(is_found, sums / weights.clip(MIN_BLUR_WEIGHT), light)
    return light
