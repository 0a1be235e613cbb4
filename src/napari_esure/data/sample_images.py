"""Generated images to try things on, each with the clean image behind it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal

from napari_esure.data.array_types import Array
from napari_esure.data.stack import Stack


class SampleImage(NamedTuple):
    noisy: Stack
    clean: Array


def _smooth(rng: np.random.Generator, shape: tuple[int, ...], width: float) -> Array:
    field = ndimage.gaussian_filter(rng.normal(size=shape), width, mode="wrap")
    return np.asarray(field / field.std())


def _tissue(rng: np.random.Generator, shape: tuple[int, ...], stains: tuple[float, ...] = (1.2, 0.7, 1)) -> Array:
    """Cells with membranes, grainy nuclei and vesicles, through a microscope. `stains` are their brightnesses."""
    seeds = np.ones(shape, bool)
    seeds[tuple(rng.integers(0, shape, (shape[-1] ** 2 // 3500, len(shape))).T)] = False
    distance, nearest = ndimage.distance_transform_edt(seeds, return_indices=True)
    cell = np.ravel_multi_index(nearest, shape)
    membranes = ndimage.morphological_gradient(cell, 2) > 0
    nuclei = (distance + 1.5 * _smooth(rng, shape, 5) < 12) * np.exp(0.25 * _smooth(rng, shape, 1.5))
    vesicles = (rng.random(shape) < 0.0012) * 7.0
    return np.asarray(ndimage.gaussian_filter(0.04 + np.tensordot(stains, [membranes, nuclei, vesicles], 1), 1.2))


def _camera(rng: np.random.Generator, photons: Array, axes: str, name: str) -> SampleImage:
    noisy = np.round(rng.normal(2 * rng.poisson(photons) + 100, 2)).astype(np.uint16)
    return SampleImage(Stack(noisy, axes, {"X": 0.2, "Y": 0.2, "Z": 0.2}, name=name), 2 * photons + 100)


def cells(side: int = 384) -> SampleImage:
    rng = np.random.default_rng(0)
    return _camera(rng, 12 * _tissue(rng, (side, side)), "YX", "cells")


def two_stains(depth: int = 6, side: int = 192) -> SampleImage:
    channels = [_tissue(np.random.default_rng(6), (depth, side, side), stains) for stains in ((20, 0, 20), (0, 14, 0))]
    noisy, clean = _camera(np.random.default_rng(7), np.stack(channels, 1), "ZCYX", "two stains")
    return SampleImage(replace(noisy, channels=("GFP", "DAPI")), clean)


def cell_stack(depth: int = 16, side: int = 160) -> SampleImage:
    rng = np.random.default_rng(1)
    return _camera(rng, 8 * _tissue(rng, (depth, side, side)), "ZYX", "cell stack")


def calcium(frames: int = 200, side: int = 96, motion: float = 1.0) -> SampleImage:
    """Neurons that fire now and then, in an animal that moves by about `motion` pixels. The photons are counted."""
    rng, wide = np.random.default_rng(5), side + 2 * (margin := math.ceil(5 * motion))
    centres = rng.uniform(0, wide, (wide**2 // 450, 2, 1, 1))
    radii = np.hypot(*np.moveaxis(np.indices((wide, wide)) - centres, 1, 0)) + 0.6 * _smooth(rng, (wide, wide), 3)
    neurons = ndimage.gaussian_filter((radii < 5) - 0.6 * (radii < 2.5), (0, 0.8, 0.8))
    spikes = (rng.random((frames, len(neurons))) < 0.012) * rng.uniform(0.6, 2.5, (frames, len(neurons)))
    traces = 0.8 + signal.lfilter([1], [1, -0.9], spikes, 0)
    still = 0.6 * np.exp(0.3 * _smooth(rng, (wide, wide), 1.5)) + np.tensordot(traces, neurons, 1)
    shifts = motion * ndimage.gaussian_filter1d(rng.normal(0, 2.3, (frames, 2)), 1.5, 0)
    moved = np.array([ndimage.shift(frame, shift, mode="mirror") for frame, shift in zip(still, shifts, strict=True)])
    photons = moved[:, margin : margin + side, margin : margin + side].clip(0)
    noisy = rng.poisson(photons).astype(np.uint16)
    return SampleImage(Stack(noisy, "TYX", {"T": 1 / 30, "Y": 1.2, "X": 1.2}, name="calcium movie"), photons)


def _scene(side: int) -> Array:
    """Fields of differing brightness, crossed by roads."""
    rng = np.random.default_rng(2)
    y, x = np.indices((side, side)) / side
    u, v = 5 * (0.9 * x + 0.4 * y), 4 * (0.9 * y - 0.4 * x) + 2
    fields = rng.uniform(0.3, 1, (8, 8))[u.astype(int), v.astype(int)]
    return np.asarray(ndimage.gaussian_filter(fields * np.where((u % 1 < 0.06) | (v % 1 < 0.05), 0.2, 1), 0.8))


def complex_rf(side: int = 256) -> SampleImage:
    """A complex image with thermal noise that a matched filter has coloured."""
    rng = np.random.default_rng(3)
    clean = 100 * _scene(side) * np.exp(1.5j * _smooth(rng, (side, side), 30))
    real, imaginary = (15 * _smooth(rng, (side, side), 0.6) for _ in range(2))
    return SampleImage(Stack((clean + real + 1j * imaginary).astype(np.complex64), "YX", name="complex RF"), clean)


def speckled(side: int = 256) -> SampleImage:
    """A two-look radar intensity."""
    clean = _scene(side) ** 2
    noisy = clean * np.random.default_rng(4).gamma(2, 1 / 2, clean.shape)
    return SampleImage(Stack(noisy.astype(np.float32), "YX", name="speckled radar"), clean)
