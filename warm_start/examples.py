"""Noisy and clean pairs, cut from the generated scenes."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from scenes import field, log_uniform
from scipy import ndimage, signal

from napari_esure.noise.model import WHITE, NoiseModel, as_lags
from napari_esure.noise.photon import Photon
from napari_esure.noise.speckle import Speckle

Example = tuple[np.ndarray, np.ndarray, list[NoiseModel]]  # noisy and clean, in standard units


def crop(rng: Generator, scene: np.ndarray, size: int) -> np.ndarray:
    y, x = rng.integers(0, scene.shape[-1] - size + 1, 2)
    patch = scene[:, y : y + size, x : x + size].astype(np.float32)
    return np.rot90(patch[..., :: rng.choice([1, -1])], rng.integers(4), (1, 2))


def one_of(rng: Generator, scenes: np.ndarray) -> np.ndarray:
    return scenes[rng.integers(len(scenes))]


def plane(rng: Generator, scenes: np.ndarray, size: int) -> np.ndarray:
    return crop(rng, one_of(rng, one_of(rng, scenes))[None], size) ** rng.uniform(0.75, 1.3)


def series(rng: Generator, pictures: np.ndarray, volumes: np.ndarray, size: int) -> np.ndarray:
    """Seven planes, the middle one first: through a volume, or of a scene that moves."""
    kind, start = rng.random(), rng.integers(4)
    planes = crop(rng, one_of(rng, volumes)[start : start + 7], size)
    if kind > 0.5:
        still = plane(rng, pictures, size) if kind > 0.92 else planes[3:4]
        planes = still + (planes - still) * (rng.uniform(0, 0.7) if kind < 0.75 else 0)
        flow = np.stack([field(rng, (size, size), 150, 5) + rng.normal() for _ in "yx"])
        flow *= log_uniform(rng, 0.02, 2)
        shake = rng.normal(0, rng.choice([0, 0, 0.3, 1]), (7, 2, 1, 1))
        grids = np.indices((size, size)) + flow * np.arange(-3, 4)[:, None, None, None] + shake
        moved = [ndimage.map_coordinates(p, g, order=1, mode="mirror") for p, g in zip(planes, grids, strict=True)]
        planes = np.stack(moved)
    planes = planes * np.exp(rng.normal(0, rng.choice([0, 0, 0.02, 0.1]), (7, 1, 1)))
    for _ in range(rng.choice([0, 0, 3, 10])):  # events that last one frame
        y, x = np.indices((size, size)) - rng.uniform(0, size, (2, 1, 1))
        distance = np.hypot(y, x) if rng.random() < 0.7 else np.maximum(abs(y), abs(x))
        event = np.exp(-((distance / rng.uniform(1.2, 4)) ** rng.choice([2, 2, 10])))
        planes[rng.choice([0, 1, 2, 3, 3, 3, 4, 5, 6])] += event * log_uniform(rng, 0.15, 2)
    return planes[[3, 0, 1, 2, 4, 5, 6]]


def complex_plane(rng: Generator, magnitude: np.ndarray) -> np.ndarray:
    shape = magnitude.shape[1:]
    magnitude = np.maximum(magnitude[0] - rng.choice([0, rng.uniform(0, 0.4)]), 0)
    phase = rng.uniform(0, 7) + log_uniform(rng, 0.05, 2) * field(rng, shape, 300, rng.uniform(2.5, 5))
    phase += rng.normal(0, 0.5) * magnitude
    if rng.random() < 0.15:  # a carrier
        phase += np.tensordot(rng.normal(0, 0.5, 2), np.indices(shape), 1)
    return magnitude * np.stack([np.cos(phase), np.sin(phase)])


def colouring(rng: Generator, chance: float) -> np.ndarray:
    """A filter of unit norm, as scanning, demosaicing, resampling and matched filters apply."""
    if rng.random() > chance:
        return np.ones((1, 1))
    lag, kind = np.arange(-3, 4), rng.random()
    widths = rng.uniform(0.3, 1.15, 2) if rng.random() < 0.5 else np.repeat(rng.uniform(0.35, 1.1), 2)
    if kind < 0.6:
        y, x = (np.exp(-((lag / width) ** 2) / 2) for width in widths)
    elif kind < 0.8:
        y, x = (np.maximum(1 - abs(lag) / (2.4 * width), 0) for width in widths)
    else:
        y, x = (np.sinc(lag / max(2.2 * width, 1)) * np.cos(lag * np.pi / 8) for width in widths)
    kernel = np.outer(y, x)
    kernel[3, 3] += rng.choice([0, rng.uniform(0, 1)])
    return kernel / np.linalg.norm(kernel)


def _filtered(noise: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return ndimage.convolve(noise, kernel[None], mode="wrap") if kernel.size > 1 else noise


def _lags(kernel: np.ndarray, power: int = 1) -> tuple[tuple[float, ...], ...]:
    return as_lags(signal.correlate2d(kernel, kernel, "same") ** power) if kernel.size > 1 else WHITE


def additive(rng: Generator, clean: np.ndarray, photon_chance: float, colour_chance: float) -> Example:
    if rng.random() < photon_chance:
        peak = log_uniform(rng, 2, 120) if rng.random() < 0.8 else log_uniform(rng, 0.3, 5000)
        clean = (clean + log_uniform(rng, 0.002, 0.3)) * peak
        counts, gain = rng.poisson(clean).astype(float), 1.0
        if rng.random() < 0.6:  # each photon is amplified by a random factor
            shape = log_uniform(rng, 1, 10)
            counts, gain = rng.gamma(counts * shape, 1 / shape), 1 + 1 / shape
        read = log_uniform(rng, 0.03, 4) if rng.random() < 0.85 else 0.0
        variance = gain * clean + read**2
        added = rng.choice([0, 0, rng.uniform(0, 0.6)])  # eSURE's z
        noise = counts - clean + rng.standard_normal(clean.shape) * np.sqrt(read**2 + added * variance)
        level = float(clean.mean())
        gain, sigma = gain * (1 + added), float(np.sqrt(variance.mean() * (1 + added)))
    else:
        sigma = log_uniform(rng, 0.04, 0.25) if rng.random() < 0.75 else log_uniform(rng, 0.004, 1)
        noise, level, gain = rng.normal(0, sigma, clean.shape), 0.0, 0.0
    kernel = colouring(rng, colour_chance)
    noise = _filtered(noise, kernel)
    rows, columns = (sigma * rng.uniform(0.1, 0.7) * (rng.random() < 0.04) for _ in "yx")
    count, height, width = clean.shape
    noise += rng.normal(0, rows, (count, height, 1)) + rng.normal(0, columns, (count, 1, width))
    error = rng.lognormal(0, 0.025)  # no estimate is exact
    sigma, gain = sigma * error, gain * error**2
    model = Photon(level, sigma, _lags(kernel), rows, columns, gain=gain)
    return (clean + noise - level) / sigma, (clean - level) / sigma, [model]


def speckled(rng: Generator, clean: np.ndarray) -> Example:
    clean = (clean + log_uniform(rng, 0.01, 0.2)) ** rng.uniform(1, 2.5)
    kernel = colouring(rng, 0.3)
    if rng.random() < 0.25:  # point targets
        points = (rng.random(clean.shape) < 0.002) * 10 ** rng.uniform(0.5, 5, clean.shape)
        clean = clean + _filtered(points, kernel**2) * clean.mean()
    if kernel.size > 1:
        looks = float(rng.choice([1, 1, 1, 2, 4]))
        parts = _filtered(rng.standard_normal((int(2 * looks), *clean.shape[1:])), kernel)
        speckle = np.mean(parts**2, 0)
    else:
        looks = log_uniform(rng, 0.7, 10)
        speckle = rng.gamma(looks, 1 / looks, clean.shape)
    model = Speckle(1, 1, looks=looks, autocorrelation=_lags(kernel, 2))
    return clean * speckle, clean, [model]


def example(rng: Generator, task: str, pictures: np.ndarray, volumes: np.ndarray, size: int) -> Example:
    opaque = rng.random() < (0.45 if task == "plane" else 0.8)
    if task == "plane":
        clean = plane(rng, pictures if opaque else volumes, size)
        return additive(rng, clean, 0.12 if opaque else 0.8, 0.08 if opaque else 0.25)
    if task == "speckle":
        return speckled(rng, plane(rng, pictures if opaque else volumes, size))
    if task == "stack":
        return additive(rng, series(rng, pictures, volumes, size), 0.75, 0.1)
    if task == "complex":
        clean = complex_plane(rng, plane(rng, pictures if opaque else volumes, size))
        noisy, clean, models = additive(rng, clean, 0, 0.45)
        return noisy, clean, models * 2
    if opaque or rng.random() < 0.5:
        clean = crop(rng, one_of(rng, pictures), size)[rng.permutation(3)]
    else:  # three stains
        clean = np.concatenate([plane(rng, volumes, size) for _ in "rgb"])
    noisy, clean, models = additive(rng, clean, 0.2 if opaque else 0.6, 0.08)
    return noisy, clean, models * 3
