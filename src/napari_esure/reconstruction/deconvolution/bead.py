"""A PSF from the image of a bead, which has a background and noise, and lies anywhere."""

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.reconstruction.deconvolution.convolution import OUTER_PLANES
from napari_esure.reconstruction.deconvolution.diffraction import MAX_PIXELS, MAX_PLANES, normalise_planes

# Empirical choices. Light counts where it stands so many standard errors above the background, under the least of
# these blurs that shows it. Clipping alone would keep half of the noise, which outweighs a bead in a large field.
MIN_ERRORS, BLURS = 3.0, (0, 1, 2, 4)
# Where its peak has fallen to the first share, a widefield PSF keeps more light than the second, and a confocal less.
DEFOCUSED_PEAK, WIDEFIELD_LIGHT = 0.1, 0.6
FAINTEST_PEAK = 10  # σ
RIVAL_SHARE = 0.3  # of the peak; no ring of a PSF is as bright


def psf_from_bead(image: Array, name: str, zoom: Array) -> Array:
    """`zoom` is the bead's voxels to one of the stack's, along each axis."""
    if image.ndim not in (2, 3) or image.dtype.kind not in "iuf" or not np.isfinite(image).all():
        raise InputError(f"A bead is a finite, real 2D or 3D image; {name} has shape {image.shape} and {image.dtype}.")
    lateral = (1, 3, 3)[-image.ndim :]
    steady = ndimage.uniform_filter(ndimage.median_filter(values := image.astype(float), lateral), 3)  # no hot pixel
    peak = np.unravel_index(steady.argmax(), image.shape)
    focus = values[peak[:-2]]  # its rim has the least of the bead's light
    rim = np.concatenate([focus[:2].ravel(), focus[-2:].ravel(), focus[:, :2].ravel(), focus[:, -2:].ravel()])
    middle = np.median(rim)
    sigma = max(np.median(np.abs(rim - middle)) / NORMAL_MAD, float(np.minimum(rim - middle, 0).std()))
    background = rim[np.abs(rim - middle) <= MIN_ERRORS * sigma].mean()
    values, steady = values - background, steady - background
    if not values[peak] > FAINTEST_PEAK * sigma:
        raise InputError(f"No bead stands out of the background of {name}.")
    light = _above_noise(values, sigma)
    regions = ndimage.label(light > 0, np.ones((3,) * image.ndim))[0]
    light *= regions == regions[peak]
    if ndimage.label((steady > RIVAL_SHARE * steady[peak]).any(tuple(range(image.ndim - 2))) & _seen(light))[1] > 1:
        raise InputError(f"{name} shows several beads whose light overlaps. Crop it around one that lies alone.")
    centre = np.array(ndimage.center_of_mass((light - RIVAL_SHARE * values[peak]).clip(0) ** 2))
    room = np.array([np.abs(places - at).max() for places, at in zip(np.nonzero(light), centre, strict=True)])
    if (np.minimum(centre, np.subtract(image.shape, 1) - centre) < 1).any():
        raise InputError(f"The bead of {name} lies at its edge, so a part of it is missing.")
    return _resampled(light, centre, np.floor(room / zoom).astype(int), zoom)


def with_lost_haze(psf: Array, shape: tuple[int, ...]) -> Array:
    """A widefield PSF has the same light in every plane. What the noise hid, or was not recorded, is spread evenly.

    Without it the PSF would seem to section, and the solver would make bands along Z. Any other PSF is left as it is.
    """
    light, peaks = psf.sum((1, 2)), psf.max((1, 2))
    if light[peaks < DEFOCUSED_PEAK * peaks.max()].max(initial=0) < WIDEFIELD_LIGHT * light[peaks.argmax()]:
        return psf
    halves = min(shape[0] - 1 + OUTER_PLANES, MAX_PLANES), *(min(side - 1, MAX_PIXELS // 2) for side in shape[1:])
    psf = np.pad(psf, [(max(half - size // 2, 0),) * 2 for half, size in zip(halves, psf.shape, strict=True)])
    return normalise_planes(psf)


def _seen(light: Array) -> Array:
    return np.asarray((light > 0).any(tuple(range(light.ndim - 2))))


def _above_noise(values: Array, sigma: float) -> Array:
    """What one blur finds is left out of the next, which would spread it over the dark."""
    light = np.zeros(values.shape)
    for width in BLURS:
        rest = light == 0
        sums, shares = (ndimage.gaussian_filter(each * rest, width, axes=(-2, -1)) for each in (values, 1.0))
        errors = sigma * np.sqrt(shares) / max(np.sqrt(4 * np.pi) * width, 1)
        light = np.where(rest & (sums > MIN_ERRORS * errors), sums / shares.clip(1e-9), light)
    return light


def _resampled(light: Array, centre: Array, halves: Array, zoom: Array) -> Array:
    """A larger voxel is the mean over the smaller ones, here as a Gaussian of the same variance."""
    light = ndimage.gaussian_filter(light, np.sqrt((zoom**2 - 1).clip(0) / 12), mode="constant")
    shape = tuple(2 * halves + 1)
    psf = ndimage.affine_transform(
        light, np.diag(zoom), centre - halves * zoom, shape, order=5, mode="grid-constant"
    ).clip(0)
    return (psf / psf.sum()).astype(np.float32)
