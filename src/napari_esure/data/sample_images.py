"""Synthetic noisy images to try the program on, each with the clean image behind it.

napari offers them as sample data, and the tests use them too. Each has a fixed seed, so it is always the same. The
numbers here only shape the pictures: they are chosen to look plausible, and no analysis depends on them.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack

# The simulated camera.
CAMERA_GAIN = 2  # grey levels per photon
CAMERA_OFFSET = 100  # grey levels
CAMERA_READ_NOISE = 2  # standard deviation, in grey levels
CAMERA_MAXIMUM = 4095  # grey levels
VOXEL_SIZE = 0.2  # µm

# The simulated tissue. Lengths are in pixels, and a width is the standard deviation of a Gaussian.
PIXELS_PER_CELL = 3500  # in one plane
NUCLEUS_RADIUS = 12
VESICLE_PROBABILITY = 0.0012  # for each pixel
VESICLE_BRIGHTNESS = 7.0  # before the blur spreads it out
TISSUE_BACKGROUND = 0.04  # in the units of the stains' brightness
PSF_WIDTH = 1.2

# The simulated experiment of several fields, and the stack to deconvolve.
FIELD_BRIGHTNESSES = (12, 14, 0, 11, 4000, 13)  # photons
FIELD_BACKGROUND = 2  # photons
STACK_BRIGHTNESS = 400  # photons from a voxel of the nucleus
NUCLEUS_FLATTENING = 4  # its width in pixels over its height in planes

MRI_NOISE = 14  # the standard deviation of the real and of the imaginary part

# The simulated calcium movie.
PIXELS_PER_NEURON = 450
NEURON_RADIUS = 5  # pixels
SPIKE_PROBABILITY = 0.012  # for each neuron and frame
CALCIUM_DECAY = 0.9  # the fraction of a spike's fluorescence that is left one frame later
FRAME_INTERVAL = 1 / 30  # seconds
MOVIE_PIXEL_SIZE = 1.2  # µm

# The simulated spectral detector, and the dyes that it sees.
SPECTRAL_RANGE = (450, 698)  # nm; the centres of the first and the last channel, so that 32 channels are 8 nm apart
COMMON_DYE_PEAKS = (565, 490, 525)  # nm; in the membranes, the nuclei and the vesicles
COMMON_DYE_BRIGHTNESSES = (22, 9, 30)  # photons in the channel at the peak, before the blur spreads them out
RARE_DYE_PEAK = 650  # nm
RARE_DYE_BRIGHTNESS = 10  # photons in the channel at the peak, at the centre of a spot
RARE_SPOT_COUNT = 5
RARE_SPOT_WIDTH = 1.6  # pixels
RARE_SPOT_RANGE = (0.1, 0.9)  # fractions of the side between which the spots lie, so that no edge cuts one
SPECTRAL_BACKGROUND = 0.5  # photons in each pixel and channel, from stray light
EMISSION_BLUE_WIDTH = 16  # nm; an emission spectrum rises steeply to its peak
EMISSION_RED_WIDTH = 42  # nm; and it has a long tail towards the red


class SampleImage(NamedTuple):
    """A generated image.

    Attributes
    ----------
    noisy : Stack
        The image as it would be recorded.
    clean : array
        The same image without noise, in the same units.
    """

    noisy: Stack
    clean: Array


def _make_smooth_field(rng: np.random.Generator, shape: tuple[int, ...], width: float) -> Array:
    """Return white noise that is blurred by a Gaussian of this width, and scaled to a standard deviation of 1."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), width, mode="wrap")
    return np.asarray(field / field.std())


def _make_tissue(rng: np.random.Generator, shape: tuple[int, ...], stains: tuple[float, ...] = (1.2, 0.7, 1)) -> Array:
    """Return cells as a microscope blurs them. `stains` are the brightnesses of membranes, nuclei and vesicles."""
    # The cells are the Voronoi regions of random centres.
    cell_count = shape[-1] ** 2 // PIXELS_PER_CELL
    centres = rng.integers(0, shape, (cell_count, len(shape)))
    is_off_centre = np.ones(shape, bool)
    is_off_centre[tuple(centres.T)] = False
    distance, nearest_centre = ndimage.distance_transform_edt(is_off_centre, return_indices=True)
    cell_labels = np.ravel_multi_index(nearest_centre, shape)
    membranes = ndimage.morphological_gradient(cell_labels, size=2) > 0

    outline_wobble = 1.5 * _make_smooth_field(rng, shape, width=5)
    grain = np.exp(0.25 * _make_smooth_field(rng, shape, width=1.5))
    nuclei = (distance + outline_wobble < NUCLEUS_RADIUS) * grain
    vesicles = (rng.random(shape) < VESICLE_PROBABILITY) * VESICLE_BRIGHTNESS

    specimen = TISSUE_BACKGROUND + np.tensordot(stains, [membranes, nuclei, vesicles], axes=1)
    return np.asarray(ndimage.gaussian_filter(specimen, PSF_WIDTH))


def _record_with_camera(rng: np.random.Generator, photons: Array, axes: str, name: str) -> SampleImage:
    """Record the expected numbers of photons with Poisson-Gaussian noise, as 16-bit integers."""
    detected = CAMERA_GAIN * rng.poisson(photons) + CAMERA_OFFSET
    noisy = np.round(rng.normal(detected, CAMERA_READ_NOISE)).astype(np.uint16)
    scale = dict.fromkeys("XYZ", VOXEL_SIZE)
    return SampleImage(Stack(noisy, axes, scale, name=name), clean=CAMERA_GAIN * photons + CAMERA_OFFSET)


def make_cells(side: int = 384) -> SampleImage:
    """Generate one plane of fluorescent cells."""
    rng = np.random.default_rng(0)
    photons = 12 * _make_tissue(rng, (side, side))
    return _record_with_camera(rng, photons, "YX", "cells")


def make_fields(side: int = 256) -> list[SampleImage]:
    """Generate six fields of one experiment. One of them is empty, and one is overexposed."""
    fields = []
    for number, brightness in enumerate(FIELD_BRIGHTNESSES, start=1):
        rng = np.random.default_rng([10, number])
        photons = FIELD_BACKGROUND + brightness * _make_tissue(rng, (side, side))
        noisy, clean = _record_with_camera(rng, photons, "YX", f"field_{number}")
        fields.append(SampleImage(replace(noisy, data=np.minimum(noisy.data[:], CAMERA_MAXIMUM)), clean))
    return fields


def make_blurred_stack(psf: Array, shape: tuple[int, int, int]) -> SampleImage:
    """Generate a Z stack of vesicles around a nucleus, through a PSF. Its clean image is not blurred."""
    rng = np.random.default_rng(11)
    z, y, x = np.indices(shape) - np.reshape(shape, (3, 1, 1, 1)) / 2
    is_in_nucleus = np.hypot(NUCLEUS_FLATTENING * z, np.hypot(y, x)) < 2 * NUCLEUS_RADIUS
    chromatin = np.exp(0.6 * _make_smooth_field(rng, shape, width=1.5))
    has_vesicle = (rng.random(shape) < VESICLE_PROBABILITY) & ~is_in_nucleus & (np.abs(z) < shape[0] / 4)
    specimen = ndimage.gaussian_filter(STACK_BRIGHTNESS * (is_in_nucleus * chromatin + 80 * has_vesicle), (0.6, 1, 1))
    photons = FIELD_BACKGROUND + signal.fftconvolve(specimen, psf, "same").clip(0)
    noisy, _ = _record_with_camera(rng, photons, "ZYX", "widefield stack")
    return SampleImage(noisy, CAMERA_GAIN * specimen + CAMERA_OFFSET)


def make_two_stains(depth: int = 6, side: int = 192) -> SampleImage:
    """Generate a Z stack of cells, with membranes and vesicles in one channel and nuclei in the other."""
    shape = (depth, side, side)
    tissue_seed = 6  # the same for both channels, so that they show the same cells
    gfp = _make_tissue(np.random.default_rng(tissue_seed), shape, stains=(20, 0, 20))
    dapi = _make_tissue(np.random.default_rng(tissue_seed), shape, stains=(0, 14, 0))
    noisy, clean = _record_with_camera(np.random.default_rng(7), np.stack([gfp, dapi], axis=1), "ZCYX", "two stains")
    return SampleImage(replace(noisy, channels=("GFP", "DAPI")), clean)


def make_cell_stack(depth: int = 16, side: int = 160) -> SampleImage:
    """Generate a Z stack of fluorescent cells."""
    rng = np.random.default_rng(1)
    photons = 8 * _make_tissue(rng, (depth, side, side))
    return _record_with_camera(rng, photons, "ZYX", "cell stack")


def make_spectral(channel_count: int = 32, side: int = 256) -> SampleImage:
    """Generate a spectral confocal image of cells, in counted photons.

    Three dyes with overlapping spectra stain the membranes, the nuclei and the vesicles. A fourth, far-red dye is only
    in a few small spots.
    """
    rng = np.random.default_rng(8)
    shape = (side, side)
    tissue_seed = 9  # the same for all dyes, so that they show the same cells
    dye_images = [
        _make_tissue(np.random.default_rng(tissue_seed), shape, stains=tuple(stains))
        for stains in np.diag(COMMON_DYE_BRIGHTNESSES)
    ]
    dye_images.append(_make_rare_spots(rng, side))

    wavelengths = np.linspace(*SPECTRAL_RANGE, channel_count)
    spectra = [_make_emission_spectrum(wavelengths, peak) for peak in (*COMMON_DYE_PEAKS, RARE_DYE_PEAK)]
    photons = SPECTRAL_BACKGROUND + np.tensordot(spectra, dye_images, axes=(0, 0))

    noisy = rng.poisson(photons).astype(np.uint16)
    names = tuple(f"{wavelength:g} nm" for wavelength in wavelengths)
    return SampleImage(Stack(noisy, "CYX", dict.fromkeys("YX", VOXEL_SIZE), names, name="spectral"), photons)


def _make_rare_spots(rng: np.random.Generator, side: int) -> Array:
    """Return an image of a few Gaussian spots, in photons."""
    centres = side * rng.uniform(*RARE_SPOT_RANGE, (RARE_SPOT_COUNT, 2, 1, 1))
    offsets = np.indices((side, side)) - centres
    squared_distances = (offsets**2).sum(axis=1)
    spots = np.exp(-squared_distances / (2 * RARE_SPOT_WIDTH**2))
    return np.asarray(RARE_DYE_BRIGHTNESS * spots.sum(axis=0))


def _make_emission_spectrum(wavelengths: Array, peak: float) -> Array:
    """Return a dye's emission at these wavelengths. It is a lopsided Gaussian, which is 1 at its peak."""
    widths = np.where(wavelengths < peak, EMISSION_BLUE_WIDTH, EMISSION_RED_WIDTH)
    return np.asarray(np.exp(-0.5 * ((wavelengths - peak) / widths) ** 2))


def make_calcium_movie(frames: int = 200, side: int = 96, motion: float = 1.0) -> SampleImage:
    """Generate a movie of neurons that fire now and then, with pure Poisson noise.

    The animal moves by about `motion` pixels.
    """
    rng = np.random.default_rng(5)
    margin = math.ceil(5 * motion)  # so that the edge of the scene stays out of view
    scene_side = side + 2 * margin

    neurons = _make_neurons(rng, scene_side)
    traces = _make_calcium_traces(rng, frames, len(neurons))
    neuropil = 0.6 * np.exp(0.3 * _make_smooth_field(rng, (scene_side, scene_side), width=1.5))
    still = neuropil + np.tensordot(traces, neurons, axes=1)

    jitter = rng.normal(0, 2.3, (frames, 2))  # the smoothing leaves it a standard deviation of about 1
    shifts = motion * ndimage.gaussian_filter1d(jitter, sigma=1.5, axis=0)
    moved = np.array([ndimage.shift(frame, shift, mode="mirror") for frame, shift in zip(still, shifts, strict=True)])
    photons = moved[:, margin : margin + side, margin : margin + side].clip(0)

    noisy = rng.poisson(photons).astype(np.uint16)
    scale = {"T": FRAME_INTERVAL, "Y": MOVIE_PIXEL_SIZE, "X": MOVIE_PIXEL_SIZE}
    return SampleImage(Stack(noisy, "TYX", scale, name="calcium movie"), photons)


def _make_neurons(rng: np.random.Generator, side: int) -> Array:
    """Return an image of each neuron, as (neuron, y, x). It is an uneven disc with a dimmer nucleus."""
    centres = rng.uniform(0, side, (side**2 // PIXELS_PER_NEURON, 2, 1, 1))
    offsets = np.indices((side, side)) - centres
    outline_wobble = 0.6 * _make_smooth_field(rng, (side, side), width=3)
    distances = np.hypot(offsets[:, 0], offsets[:, 1]) + outline_wobble
    bodies = distances < NEURON_RADIUS
    nuclei = distances < NEURON_RADIUS / 2
    return ndimage.gaussian_filter(bodies - 0.6 * nuclei, sigma=(0, 0.8, 0.8))


def _make_calcium_traces(rng: np.random.Generator, frames: int, neuron_count: int) -> Array:
    """Return the brightness in photons, as (frame, neuron). It is a baseline, plus spikes that decay exponentially."""
    shape = (frames, neuron_count)
    is_spike = rng.random(shape) < SPIKE_PROBABILITY
    amplitudes = rng.uniform(0.6, 2.5, shape)
    baseline = 0.8
    return baseline + signal.lfilter([1], [1, -CALCIUM_DECAY], is_spike * amplitudes, axis=0)


def _make_farmland(side: int) -> Array:
    """Return a radar's view of fields of differing brightness, with dark roads between them."""
    rng = np.random.default_rng(2)
    y, x = np.indices((side, side)) / side
    # Oblique, positive coordinates in which each field is a unit square.
    u = 5 * (0.9 * x + 0.4 * y)
    v = 4 * (0.9 * y - 0.4 * x) + 2
    field_brightness = rng.uniform(0.3, 1, (8, 8))
    fields = field_brightness[u.astype(int), v.astype(int)]
    is_road = (u % 1 < 0.06) | (v % 1 < 0.05)
    return np.asarray(ndimage.gaussian_filter(fields * np.where(is_road, 0.2, 1), sigma=0.8))


def make_complex_rf(side: int = 256) -> SampleImage:
    """Generate a complex radio-frequency image, with thermal noise that a matched filter has made correlated."""
    rng = np.random.default_rng(3)
    shape = (side, side)
    magnitude = 100 * _make_farmland(side)
    phase = 1.5 * _make_smooth_field(rng, shape, width=30)  # radians
    clean = magnitude * np.exp(1j * phase)
    noise_std = 15
    real_noise = noise_std * _make_smooth_field(rng, shape, width=0.6)
    imaginary_noise = noise_std * _make_smooth_field(rng, shape, width=0.6)
    noisy = clean + real_noise + 1j * imaginary_noise
    return SampleImage(Stack(noisy.astype(np.complex64), "YX", name="complex RF"), clean)


def make_mri(side: int = 256) -> SampleImage:
    """Generate a magnitude MR image of a head, with the Rician noise of one coil."""
    rng = np.random.default_rng(12)
    y, x = 2 * np.indices((side, side)) / side - 1
    radius = np.hypot(y / 0.9, x / 0.72)
    folds = np.abs(_make_smooth_field(rng, (side, side), width=6))
    brain = np.select([folds < 0.12, folds < 0.7], [25, 65], 100)  # fluid, grey matter and white matter
    head = np.select([radius < 0.86, radius < 0.93, radius < 1], [brain, 10, 130], 0)  # brain, skull and scalp
    clean = ndimage.gaussian_filter(head.astype(float), 0.7)
    noisy = np.hypot(rng.normal(clean, MRI_NOISE), rng.normal(0, MRI_NOISE, clean.shape))
    return SampleImage(Stack(noisy.astype(np.float32), "YX", name="MRI"), clean)


def make_speckled_radar(side: int = 256) -> SampleImage:
    """Generate a radar intensity with the speckle of two looks, which is a gamma-distributed factor of mean 1."""
    looks = 2
    clean = _make_farmland(side) ** 2
    noisy = clean * np.random.default_rng(4).gamma(looks, 1 / looks, clean.shape)
    return SampleImage(Stack(noisy.astype(np.float32), "YX", name="speckled radar"), clean)
