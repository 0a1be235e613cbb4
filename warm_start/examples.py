"""Noisy and clean pairs, cut from the generated scenes."""

from __future__ import annotations

import numpy as np
import torch
from numpy.random import Generator
from scenes import field, log_uniform
from scipy import ndimage, signal

from napari_esure.data.context import SLOTS, Neighbourhood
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


def _means_of_spans(rng: Generator, length: int) -> np.ndarray:
    """(the plane and then its slots, frame): which frames each holds. Half of the time the stack is cut short."""
    most = int(log_uniform(rng, 2, 50)) if rng.random() < 0.5 else length
    frames = np.arange(length)[:: rng.choice([1, -1]) * (rng.choice([1, 1, 1, 2, 4]) if length > 20 else 1)]
    start = rng.integers(max(len(frames) - most, 0) + 1)
    frames = frames[start : start + most]
    own, members = rng.integers(len(frames)), np.zeros((SLOTS + 1, length), np.float32)
    for slot, span in enumerate([[own], *Neighbourhood().spans(own, len(frames))]):
        members[slot, frames[span]] = 1
    return members


def in_context(
    rng: Generator, task: str, movies: np.ndarray, volumes: np.ndarray, size: int
) -> tuple[Example, np.ndarray]:
    """A plane and then the means of its spans, as (slot and component, y, x); and the count of planes in each."""
    source = volumes if rng.random() < 0.15 else movies
    members = _means_of_spans(rng, source.shape[1])
    counts = members.sum(1)
    members /= counts[:, None].clip(1)
    counts[-2:] *= rng.integers(1, 5)  # the farthest spans stand for a longer recording
    counts[1:] *= rng.random() > 0.05  # a model for stacks must serve single planes too

    def means() -> np.ndarray:
        return crop(rng, np.tensordot(members, torch.from_numpy(one_of(rng, source)).float().numpy(), 1), size)

    clean = (means() * rng.choice([1, log_uniform(rng, 0.08, 1)]))[:, None]
    if task == "colour movie":
        clean = np.einsum("ck,skyx->scyx", rng.dirichlet([0.5, 0.5], 3), np.stack([clean[:, 0], means()], 1))
    if task == "complex movie":
        clean = _echoes(rng, clean[:, 0], members)
    each = np.repeat(counts.clip(1), clean.shape[1])[:, None, None]
    photon_chance = 0 if task == "complex movie" else 0.8
    noisy, flat, models = additive(rng, clean.reshape(-1, size, size), photon_chance, 0.15, each)
    return (noisy, flat, models * clean.shape[1]), counts[1:]


def _echoes(rng: Generator, magnitudes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Complex planes with a smooth phase or with speckle, and in places a flow that turns from frame to frame."""
    shape = magnitudes.shape[1:]
    grain = rng.uniform(0.5, 1.5)
    parts = ndimage.gaussian_filter(rng.normal(size=(2, 2, *shape)), (0, 0, grain, grain))
    tissue, blood = (parts[0] + 1j * parts[1]) / parts.std()
    if rng.random() < 0.5:
        tissue = np.exp(1j * log_uniform(rng, 0.05, 2) * field(rng, shape, 300, 4))
    turning = members @ np.exp(1j * log_uniform(rng, 0.05, 3) * np.arange(members.shape[1]))
    vessel = (field(rng, shape, 100, 5) > rng.uniform(0.5, 2.5)) * log_uniform(rng, 0.03, 0.5)
    echoes = magnitudes * tissue * log_uniform(rng, 0.5, 10) + turning[:, None, None] * blood * vessel
    return np.stack([echoes.real, echoes.imag], 1)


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


def additive(
    rng: Generator, clean: np.ndarray, photon_chance: float, colour_chance: float, planes: np.ndarray | float = 1
) -> Example:
    """Each image of `clean` is the mean of so many `planes`."""
    if rng.random() < photon_chance:
        peak = log_uniform(rng, 2, 120) if rng.random() < 0.8 else log_uniform(rng, 0.3, 5000)
        clean = (clean + log_uniform(rng, 0.002, 0.3) * min(clean.max(), 1)) * peak
        counts, gain = rng.poisson(clean.clip(0) * planes).astype(float), 1.0
        if rng.random() < 0.6:  # each photon is amplified by a random factor
            shape = log_uniform(rng, 1, 10)
            counts, gain = rng.gamma(counts * shape, 1 / shape), 1 + 1 / shape
        read = log_uniform(rng, 0.03, 4) if rng.random() < 0.85 else 0.0
        variance = gain * clean + read**2
        added = rng.choice([0, 0, rng.uniform(0, 0.6)])  # eSURE's z
        noise = (
            counts / planes - clean + rng.standard_normal(clean.shape) * np.sqrt((read**2 + added * variance) / planes)
        )
        level = float(clean.mean())
        gain, sigma = gain * (1 + added), float(np.sqrt(variance.mean() * (1 + added)))
    else:
        sigma = log_uniform(rng, 0.04, 0.25) if rng.random() < 0.75 else log_uniform(rng, 0.004, 1)
        noise, level, gain = rng.normal(0, sigma, clean.shape) / planes**0.5, 0.0, 0.0
    kernel = colouring(rng, colour_chance)
    noise = _filtered(noise, kernel)
    rows, columns = (sigma * rng.uniform(0.1, 0.7) * (rng.random() < 0.04) for _ in "yx")
    count, height, width = clean.shape
    noise += (rng.normal(0, rows, (count, height, 1)) + rng.normal(0, columns, (count, 1, width))) / planes**0.5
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
