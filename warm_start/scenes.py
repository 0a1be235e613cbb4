"""Generated clean images: opaque textured objects, and fluorescent volumes."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

PICTURE = 224
VOLUME = (10, 144, 144)


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def field(
    rng: Generator, shape: tuple[int, ...], size: float, slope: float, step: float = 1.0, stretch: float = 1.0
) -> np.ndarray:
    """Gaussian random field with features up to `size` pixels, and planes `step` pixels apart."""
    y, x = np.meshgrid(fft.fftfreq(shape[-2]), fft.rfftfreq(shape[-1]), indexing="ij")
    angle = rng.uniform(0, np.pi)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    squared = (along * stretch) ** 2 + across**2
    if len(shape) == 3:
        squared = squared + (fft.fftfreq(shape[0])[:, None, None] / step) ** 2
    amplitude = (1 + squared.astype(np.float32) * size**2) ** (-slope / 2)
    values = fft.irfftn(fft.rfftn(rng.standard_normal(shape, np.float32)) * amplitude, shape)
    return (values - values.mean()) / values.std()


def picture(rng: Generator) -> np.ndarray:
    """Dead leaves: shapes of power-law size, shaded and textured, that hide one another. RGB."""
    shape = (PICTURE, PICTURE)
    grid = np.indices(shape, np.float32)
    bend = rng.choice([0, 0.5, 2, 5]) * np.stack([field(rng, shape, 120, rng.uniform(2.2, 4)) for _ in "yx"])
    grid = (grid + bend).astype(np.float32)
    textures = [
        field(rng, shape, log_uniform(rng, 4, 100), rng.uniform(1, 3), stretch=log_uniform(rng, 1, 8) ** (i % 2))
        for i in range(6)
    ]
    palette = rng.normal(0, log_uniform(rng, 0.1, 0.45), (rng.integers(2, 8), 3))
    contrast, roughness = rng.uniform(0.1, 0.3), log_uniform(rng, 0.01, 0.12)
    image = np.exp(palette[0])[:, None, None] * (0.5 + 0.08 * field(rng, shape, 300, 3))
    image = image.astype(np.float32)
    smallest, main_angle = log_uniform(rng, 1.5, 14), rng.choice([0, rng.uniform(0, np.pi)])
    aligned = rng.choice([0, 0.5, 0.95])
    clutter = field(rng, shape, 300, 4) > rng.uniform(-1.5, 1)
    for _ in range(int(log_uniform(rng, 0.3, 2) * 1800 / smallest**1.4)):
        radius = min(smallest * rng.random() ** -0.7, 130)
        centre = rng.integers(0, PICTURE, 2)
        if radius < 20 and not clutter[tuple(centre)]:
            continue
        box = tuple(slice(max(0, c - int(1.5 * radius) - 8), c + int(1.5 * radius) + 8) for c in centre)
        y, x = grid[0][box] - float(centre[0]), grid[1][box] - float(centre[1])
        angle = main_angle + np.pi / 2 * rng.integers(2) if rng.random() < aligned else rng.uniform(0, np.pi)
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        along, across = x * cos + y * sin, y * cos - x * sin
        softness = 1.0 if rng.random() < 0.8 else log_uniform(rng, 1, 8)
        cover = np.clip(0.5 - _distance(rng, along, across, radius) / softness, 0, 1)
        shade = rng.normal(0.5, contrast) + (rng.normal() * along + rng.normal() * across) * 0.06 / radius
        if rng.random() < 0.6:
            shade = shade + textures[rng.integers(6)][box] * roughness * log_uniform(rng, 0.3, 2)
        if radius > 8 and rng.random() < 0.15:
            shade = shade + _stripes(rng, along, across) * log_uniform(rng, 0.03, 0.25)
        tint = np.exp(palette[rng.integers(len(palette))] + rng.normal(0, 0.05, 3)).astype(np.float32)
        window = image[(slice(None), *box)]
        window += cover * (tint[:, None, None] * np.abs(shade) - window)
    blur = rng.uniform(0.3, 0.8) if rng.random() < 0.85 else rng.uniform(0.8, 2)
    image = ndimage.gaussian_filter(image, (0, blur, blur))
    return image / np.quantile(image, 0.995)


def _distance(rng: Generator, along: np.ndarray, across: np.ndarray, radius: float) -> np.ndarray:
    """Roughly the signed distance to an ellipse, a box, a triangle or a line."""
    kind, narrow = rng.random(), radius * rng.uniform(0.25, 1)
    if kind < 0.4:
        return (np.hypot(along / radius, across / narrow) - 1) * narrow
    if kind < 0.62:
        return np.maximum(abs(along) - radius, abs(across) - narrow)
    if kind < 0.8:
        return np.maximum(abs(across) + along * narrow / radius - narrow / 2, -along - radius)
    return np.maximum(abs(along) - 1.4 * radius - 6, abs(across) - log_uniform(rng, 0.3, 3))


def _stripes(rng: Generator, along: np.ndarray, across: np.ndarray) -> np.ndarray:
    wave = np.sin(across * (2 * np.pi / log_uniform(rng, 2.7, 16)))
    if rng.random() < 0.3:
        wave = np.maximum(wave, np.sin(along * (2 * np.pi / log_uniform(rng, 3, 20))))
    return np.tanh(wave * log_uniform(rng, 1, 3))


def volume(rng: Generator) -> np.ndarray:
    """Bodies, membranes, filaments, spots and clouds, as a microscope blurs them."""
    step = log_uniform(rng, 0.3, 4)

    def smooth(low: float, high: float, slope: float) -> np.ndarray:
        return field(rng, VOLUME, log_uniform(rng, low, high), slope, step, log_uniform(rng, 1, 2))

    def grain() -> np.ndarray:
        return np.exp(rng.uniform(0.05, 0.6) * smooth(5, 60, rng.uniform(1.2, 3.5)))

    outline = smooth(30, 200, rng.uniform(3.5, 7)) - rng.uniform(-0.5, 1)
    inside = 0.5 + 0.5 * np.tanh(outline * log_uniform(rng, 3, 30))
    parts = [
        lambda: inside * grain() * np.exp(0.3 * smooth(100, 300, 5)),
        lambda: np.exp(-((outline / log_uniform(rng, 0.03, 0.2)) ** 2)) * grain(),
        lambda: np.exp(-((smooth(15, 100, 5) / log_uniform(rng, 0.08, 0.4)) ** 2)) * grain() * inside,
        lambda: _filaments(rng, step) * (inside if rng.random() < 0.5 else 1),
        lambda: _spots(rng, step) * (inside if rng.random() < 0.5 else 1),
        lambda: np.exp(rng.uniform(0.3, 1.1) * smooth(15, 200, rng.uniform(1.7, 3.5))),
    ]
    chosen = rng.choice(len(parts), rng.integers(1, 5), p=[0.26, 0.08, 0.1, 0.2, 0.2, 0.16])
    layers = [parts[index]() for index in chosen]
    scene = sum(layer / (np.quantile(layer, 0.998) + 1e-3) * log_uniform(rng, 0.2, 1) for layer in layers)
    blur = log_uniform(rng, 0.5, 2.6)
    scene = ndimage.gaussian_filter(scene, (min(blur * rng.uniform(0.5, 2.5) / step, 3), blur, blur))
    haze = log_uniform(rng, 3, 14)
    scene += log_uniform(rng, 0.03, 2) * ndimage.gaussian_filter(scene, (2, haze, haze), truncate=3)
    return scene / (np.quantile(scene, 0.997) + 1e-6)


def _splat(points: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    canvas, corner = np.zeros(VOLUME, np.float32), np.floor(points).astype(int)
    for offset in np.ndindex(2, 2, 2):
        share = np.prod(1 - abs(corner + offset - points), axis=1)
        np.add.at(canvas, tuple(((corner + offset) % VOLUME).T), brightness * share)
    return canvas


def _filaments(rng: Generator, step: float) -> np.ndarray:
    count, length = int(log_uniform(rng, 6, 200)), int(log_uniform(rng, 30, 400))
    turns = ndimage.gaussian_filter1d(rng.normal(0, log_uniform(rng, 0.005, 0.2), (count, length)), 5)
    angle = rng.uniform(0, 7) + rng.normal(0, log_uniform(rng, 0.15, 4), (count, 1)) + turns.cumsum(1)
    climb = np.broadcast_to(rng.normal(0, 0.2 / step, (count, 1)), angle.shape)
    paths = 0.6 * np.stack([climb, np.sin(angle), np.cos(angle)], -1).cumsum(1)
    paths += rng.random((count, 1, 3)) * VOLUME
    brightness = np.repeat(rng.lognormal(0, 0.6, count), length)
    width = log_uniform(rng, 0.3, 1.8)
    return ndimage.gaussian_filter(_splat(paths.reshape(-1, 3), brightness), (width / step, width, width))


def _spots(rng: Generator, step: float) -> np.ndarray:
    count, width = int(log_uniform(rng, 30, 4000)), log_uniform(rng, 0.3, 3)
    canvas = _splat(rng.random((count, 3)) * VOLUME, rng.lognormal(0, 0.7, count))
    spots = ndimage.gaussian_filter(canvas, (width / step, width, width))
    return np.tanh(spots / spots.max() * log_uniform(rng, 0.5, 8))
