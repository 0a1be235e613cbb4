"""Small scenes and noises for the tests."""

import numpy as np
from scipy import ndimage

# The shipped weights denoise well untrained, so a test of what training learns starts from random ones.
FROM_SCRATCH = {"from_scratch": True, "steps": 30, "batch": 1}


def blobs(shape=(128, 128), seed=0, width=4):
    """Smooth, between 0 and 1."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), width, mode="wrap")
    return 0.5 + 0.5 * np.tanh(1.5 * field / field.std())


def spots(shape, places, width=1.5):
    """Gaussian ones, with a peak of 1."""
    y, x = np.indices(shape)
    return sum(np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * width**2)) for row, column in places)


def squares(shape, side):
    """Labels that tile a plane, counted from 1 in reading order."""
    rows, columns = np.indices(shape) // side
    return rows * (columns.max() + 1) + columns + 1


def moving(scene, shifts, side):
    """The middle of a larger scene, displaced by each of the shifts."""
    start = (len(scene) - side) // 2
    return np.stack([ndimage.shift(scene, shift)[start : start + side, start : start + side] for shift in shifts])


def white(clean, sigma, seed=1):
    return np.random.default_rng(seed).normal(clean, sigma)


def coloured(shape, widths, seed=1):
    """With unit variance."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), widths, mode="wrap")
    return noise / noise.std()


def camera(photons, gain=2.0, offset=100.0, read=3.0, seed=1):
    rng = np.random.default_rng(seed)
    return rng.normal(gain * rng.poisson(photons) + offset, read)


def rmse(a, b):
    return float(np.sqrt(np.mean(np.abs(np.asarray(a) - b) ** 2)))


def complex_noise(shape, seed=1):
    return white(np.zeros(shape), 1, seed) + 1j * white(np.zeros(shape), 1, seed + 1000)


def blurred(image, psf):
    """Mirrored at the borders."""
    return ndimage.convolve(np.asarray(image, float), psf / psf.sum(), mode="reflect")


def gaussian_psf(widths, radius=5):
    return ndimage.gaussian_filter(np.pad(np.ones((1,) * len(widths)), radius), widths, mode="constant")
