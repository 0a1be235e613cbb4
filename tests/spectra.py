"""Scenes with many channels that are mixtures of a few things."""

import numpy as np
from scenes import blobs


def emission(channels, middle, width=0.14):
    return np.exp(-(((np.linspace(0, 1, channels) - middle) / width) ** 2) / 2)


def dyes(channels=16, shape=(96, 96), seed=0):
    """Three dyes with overlapping spectra, and a mean of 1."""
    images = np.stack([blobs(shape, seed + dye, width=2 + dye) ** 2 for dye in range(3)])
    spectra = np.stack([0.05 + emission(channels, middle) for middle in (0.15, 0.4, 0.65)], axis=1)
    mixed = np.tensordot(spectra, images, axes=1)
    return mixed / mixed.mean()


def counted(photons, seed=1):
    return np.random.default_rng(seed).poisson(photons).astype(np.uint16)
