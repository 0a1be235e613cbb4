"""Stand-ins for photographs: the dead-leaves model, in which opaque shapes of power-law size hide one another."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from warm_start.scenes.fields import PLANE_SIDE, log_uniform, plane_field, rotate, warp_grid

TEXTURE_COUNT = 6  # shared by the leaves of a picture, since each costs a Fourier transform
MAX_RADIUS = 130  # pixels; such a leaf covers most of the picture
SMALL_RADIUS = 20  # pixels; smaller leaves fall only in cluttered regions, so that others stay flat


class Style(NamedTuple):
    """What the leaves of one picture have in common."""

    textures: list[np.ndarray]
    palette: np.ndarray  # (colour, RGB), as logarithms
    contrast: float  # standard deviation of the leaves' brightness
    roughness: float  # typical amplitude of their texture


def make_picture(rng: Generator) -> np.ndarray:
    """Make an RGB picture (3, y, x) of shaded and textured leaves."""
    grid = warp_grid(rng, rng.choice([0, 0.5, 2, 5]), size=120, slopes=(2.2, 4)).astype(np.float32)
    style = _choose_style(rng)
    backdrop = 0.5 + 0.08 * plane_field(rng, size=300, slope=3)
    image = (np.exp(style.palette[0])[:, None, None] * backdrop).astype(np.float32)

    min_radius = log_uniform(rng, 1.5, 14)
    main_angle = rng.choice([0, rng.uniform(0, np.pi)])
    aligned_fraction = rng.choice([0, 0.5, 0.95])
    is_cluttered = plane_field(rng, size=300, slope=4) > rng.uniform(-1.5, 1)
    leaf_count = int(log_uniform(rng, 0.3, 2) * 1800 / min_radius**1.4)
    for _ in range(leaf_count):
        radius = min(min_radius * rng.random() ** -0.7, MAX_RADIUS)
        centre = rng.integers(0, PLANE_SIDE, 2)
        if radius < SMALL_RADIUS and not is_cluttered[tuple(centre)]:
            continue
        reach = int(1.5 * radius) + 8
        box = tuple(slice(max(0, position - reach), position + reach) for position in centre)
        is_aligned = rng.random() < aligned_fraction
        angle = main_angle + np.pi / 2 * rng.integers(2) if is_aligned else rng.uniform(0, np.pi)
        y = grid[0][box] - float(centre[0])
        x = grid[1][box] - float(centre[1])
        along, across = rotate(y, x, angle)
        opacity = _draw_opacity(rng, along, across, radius)
        colour = _draw_colour(rng, style, box, along, across, radius)
        window = image[:, *box]
        window += opacity * (colour - window)

    blur = rng.uniform(0.3, 0.8) if rng.random() < 0.85 else rng.uniform(0.8, 2)
    image = ndimage.gaussian_filter(image, (0, blur, blur))
    return image / np.quantile(image, 0.995)


def _choose_style(rng: Generator) -> Style:
    textures = []
    for index in range(TEXTURE_COUNT):
        size = log_uniform(rng, 4, 100)
        slope = rng.uniform(1, 3)
        stretch = log_uniform(rng, 1, 8)
        textures.append(plane_field(rng, size, slope, stretch if index % 2 else 1.0))
    saturation = log_uniform(rng, 0.1, 0.45)
    palette = rng.normal(0, saturation, (rng.integers(2, 8), 3))
    return Style(textures, palette, contrast=rng.uniform(0.1, 0.3), roughness=log_uniform(rng, 0.01, 0.12))


def _draw_opacity(rng: Generator, along: np.ndarray, across: np.ndarray, radius: float) -> np.ndarray:
    """Return how much of each pixel a leaf covers, from the approximate signed distance to its outline."""
    edge_width = 1.0 if rng.random() < 0.8 else log_uniform(rng, 1, 8)
    kind = rng.random()
    half_width = radius * rng.uniform(0.25, 1)
    if kind < 0.4:  # an ellipse
        distance = (np.hypot(along / radius, across / half_width) - 1) * half_width
    elif kind < 0.62:  # a rectangle
        distance = np.maximum(abs(along) - radius, abs(across) - half_width)
    elif kind < 0.8:  # a triangle
        distance = np.maximum(abs(across) + along * half_width / radius - half_width / 2, -along - radius)
    else:  # a line
        distance = np.maximum(abs(along) - 1.4 * radius - 6, abs(across) - log_uniform(rng, 0.3, 3))
    return np.clip(0.5 - distance / edge_width, 0, 1)


def _draw_colour(
    rng: Generator, style: Style, box: tuple[slice, ...], along: np.ndarray, across: np.ndarray, radius: float
) -> np.ndarray:
    """Return a leaf's colour (3, y, x) within `box`: a tint with a gradient, and often a texture or stripes."""
    brightness = rng.normal(0.5, style.contrast)
    gradient = (rng.normal() * along + rng.normal() * across) * 0.06 / radius
    shade = brightness + gradient
    if rng.random() < 0.6:
        texture = style.textures[rng.integers(TEXTURE_COUNT)][box]
        shade = shade + texture * style.roughness * log_uniform(rng, 0.3, 2)
    if radius > 8 and rng.random() < 0.15:
        shade = shade + _draw_stripes(rng, along, across) * log_uniform(rng, 0.03, 0.25)
    log_tint = style.palette[rng.integers(len(style.palette))] + rng.normal(0, 0.05, 3)
    return np.exp(log_tint).astype(np.float32)[:, None, None] * np.abs(shade)


def _draw_stripes(rng: Generator, along: np.ndarray, across: np.ndarray) -> np.ndarray:
    wave = np.sin(across * (2 * np.pi / log_uniform(rng, 2.7, 16)))
    if rng.random() < 0.3:
        crossing_wave = np.sin(along * (2 * np.pi / log_uniform(rng, 3, 20)))
        wave = np.maximum(wave, crossing_wave)
    sharpness = log_uniform(rng, 1, 3)
    return np.tanh(wave * sharpness)
