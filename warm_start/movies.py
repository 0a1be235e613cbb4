"""Generated clean movies: scenes that flow, flicker, bleach and are cut, with things that flash and move in them."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from scenes import field, log_uniform
from scipy import ndimage, signal

FRAMES, SIDE = 192, 72
SHAPE = SIDE, SIDE


def movie(rng: Generator, still: np.ndarray, other: np.ndarray) -> np.ndarray:
    """From two planes of the movie's size. The second is what a cut or a slow change leads to."""
    frames = np.repeat(still[None].astype(np.float32), FRAMES, 0)
    if rng.random() < 0.2:
        blend = np.clip(0.5 + 0.5 * _course(rng, 1)[0] * log_uniform(rng, 0.1, 1), 0, 1)
        frames += blend[:, None, None] * (other - still)
    if rng.random() < 0.5:
        frames = _active(rng, frames)
    if rng.random() < 0.45:
        frames = _flowing(rng, frames)
    if rng.random() < 0.3:
        frames += _particles(rng)
    if rng.random() < 0.25:
        frames += _flashes(rng)
    if rng.random() < 0.3:
        frames *= np.exp(log_uniform(rng, 0.01, 0.2) * np.tensordot(_course(rng, 3).T, _smooth(rng, 3), 1) / 2)
    if rng.random() < 0.12:
        for start in rng.integers(0, FRAMES, rng.integers(1, 12)):
            frames[start : start + int(log_uniform(rng, 1, 100))] = np.rot90(other, rng.integers(4))
    light = np.exp(-rng.choice([0, log_uniform(rng, 0.02, 1.5)]) * np.linspace(0, 1, FRAMES))
    light *= np.exp(rng.normal(0, rng.choice([0, 0, 0, 0.01, 0.05]), FRAMES))
    if rng.random() < 0.12:  # a stimulus, or a change of illumination
        light *= np.exp(log_uniform(rng, 0.03, 0.5) * np.sign(_course(rng, 1)[0]))
    return (frames * light[:, None, None]).clip(0)


def _course(rng: Generator, count: int) -> np.ndarray:
    """Smooth random functions of time, of unit variance."""
    width = log_uniform(rng, 1, 80)
    return ndimage.gaussian_filter1d(rng.normal(size=(count, FRAMES)), width, mode="wrap") * (3.5 * width) ** 0.5


def _smooth(rng: Generator, count: int) -> np.ndarray:
    return np.stack([field(rng, SHAPE, log_uniform(rng, 40, 300), 5) for _ in range(count)])


def _active(rng: Generator, frames: np.ndarray) -> np.ndarray:
    """Regions that light up at once and fade, as neurons do, or that wax and wane."""
    count, radius, regions = int(log_uniform(rng, 2, 40)), log_uniform(rng, 1.5, 10), []
    for _ in range(count):
        y, x = np.indices(SHAPE) - rng.uniform(0, SIDE, (2, 1, 1))
        distance = np.hypot(y, x) / (radius * rng.uniform(0.6, 1.4)) + 0.15 * field(rng, SHAPE, 30, 4)
        region = (distance < 1) * (1 - rng.uniform(0, 0.8) * (distance < 0.55))
        if rng.random() < 0.5:
            angle = rng.uniform(0, 7)
            across = y * np.cos(angle) + x * np.sin(angle) + 2 * field(rng, SHAPE, 150, 5)
            region += rng.uniform(0.2, 1) * np.exp(-((across / 0.8) ** 2) - (np.hypot(y, x) / rng.uniform(10, 40)) ** 4)
        regions.append(region * rng.uniform(0.4, 1.2))
    blur = log_uniform(rng, 0.5, 1.6)
    regions = ndimage.gaussian_filter(np.array(regions, np.float32), (0, blur, blur))
    if rng.random() < 0.8:
        spikes = (rng.random((count, FRAMES)) < log_uniform(rng, 0.003, 0.08)) * rng.lognormal(0, 0.6, (count, FRAMES))
        fall, rise = np.exp(-1 / log_uniform(rng, 1.5, 30)), np.exp(-1 / log_uniform(rng, 0.2, 2))
        traces = signal.lfilter([1 - rise], np.convolve([1, -fall], [1, -rise]), spikes)
    else:
        traces = np.abs(_course(rng, count))
    activity = np.tensordot(log_uniform(rng, 0.2, 2) * traces.T.astype(np.float32), regions, 1)
    if rng.random() < 0.3:
        return frames * (1 + activity)
    return frames * rng.uniform(0.2, 1) + 0.5 * (activity + rng.uniform(0, 1) * regions.sum(0))


def _flowing(rng: Generator, frames: np.ndarray) -> np.ndarray:
    fields = np.stack([_smooth(rng, 2), _smooth(rng, 2) + rng.normal(size=(2, 1, 1))])
    paths = (_course(rng, 2) * log_uniform(rng, 0.005, 0.7)).cumsum(1)
    shake = rng.normal(0, rng.choice([0, 0, 0.1, 0.4]), (FRAMES, 2, 1, 1))  # what registration leaves
    grids = np.indices(SHAPE) + np.tensordot((paths - paths.mean(1, keepdims=True)).T, fields, 1) + shake
    return np.stack([ndimage.map_coordinates(f, g, order=2, mode="mirror") for f, g in zip(frames, grids, strict=True)])


def _spots(places: np.ndarray, brightness: np.ndarray, width: float) -> np.ndarray:
    """Gaussian ones, given as (frame, spot, 2) and (frame, spot)."""
    y, x = np.moveaxis(np.exp(-(((np.arange(SIDE) - places[..., None]) / width) ** 2) / 2), 2, 0)
    return (y * brightness[..., None]).transpose(0, 2, 1) @ x


def _particles(rng: Generator) -> np.ndarray:
    count = int(log_uniform(rng, 1, 30))
    steps = rng.normal(0, log_uniform(rng, 0.1, 2), (FRAMES, count, 2))
    steps += rng.normal(0, rng.choice([0, log_uniform(rng, 0.1, 3)]), (count, 2))
    brightness = np.tile(log_uniform(rng, 0.2, 2) * rng.uniform(0.5, 1, count), (FRAMES, 1))
    return _spots((rng.uniform(0, SIDE, (count, 2)) + steps.cumsum(0)) % SIDE, brightness, log_uniform(rng, 0.9, 3))


def _flashes(rng: Generator) -> np.ndarray:
    """Events of one frame: anywhere, or at molecules that blink."""
    places = rng.uniform(0, SIDE, (rng.choice([1, FRAMES]), 24, 2)) + np.zeros((FRAMES, 1, 1))
    brightness = (rng.random((FRAMES, 24)) < log_uniform(rng, 0.01, 0.3)) * rng.lognormal(0, 0.5, (FRAMES, 24))
    return _spots(places, brightness * log_uniform(rng, 0.2, 2.5), log_uniform(rng, 0.9, 3.5))
