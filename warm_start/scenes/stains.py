"""The structures that stains show in a plane, before a microscope blurs them."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage, spatial

from warm_start.scenes.fields import MAX_ANGLE, PLANE_SHAPE, PLANE_SIDE, log_uniform, plane_field, rotate, warp_grid

CURVE_STEP = 0.7  # pixels between the points of a curve, so that it has no gaps


def stain_nuclei(rng: Generator, radius: float | None = None) -> np.ndarray:
    """Draw elliptical domes with bright chromocentres and dark nucleoli."""
    radius = radius or log_uniform(rng, 4, 45)
    grid = _warp_outlines(rng, radius * rng.uniform(0, 0.12))
    roundness = rng.uniform(0.05, 0.6)
    count = 1 + int(log_uniform(rng, 0.015, 0.3) * (PLANE_SIDE / radius) ** 2)
    image = np.zeros(PLANE_SHAPE)
    for centre in _draw_positions(rng, count):
        size = radius * rng.uniform(0.75, 1.25)
        aspect = rng.uniform(0.55, 1)
        box = tuple(slice(max(0, int(position - 1.7 * size)), int(position + 1.7 * size)) for position in centre)
        y, x = grid[:, *box] - centre[:, None, None]
        along, across = rotate(y, x, rng.uniform(0, np.pi))
        distance = np.hypot(along, across / aspect)
        dome = (size - distance).clip(0, 1) * (1 - (distance / size) ** 2).clip(0) ** roundness
        image[box] = np.maximum(image[box], dome * rng.lognormal(0, 0.3))
    clump_size = max(radius * rng.uniform(0.7, 2), 8)
    clumps = plane_field(rng, clump_size, slope=rng.uniform(2.5, 4))
    chromocentres = rng.uniform(0, 0.8) * np.tanh(2 * (clumps - 1.2).clip(0))
    nucleoli = rng.uniform(0, 0.8) * np.tanh(2 * (-clumps - 1.2).clip(0))
    return image * _draw_grain(rng, max_contrast=0.3) * (1 + chromocentres - nucleoli)


def stain_fibres(rng: Generator) -> np.ndarray:
    """Draw stress fibres, microtubules or neurites: thin ones, and a few bundles."""
    headings = _draw_headings(rng)
    curvature = log_uniform(rng, 0.003, 0.08)
    length = int(log_uniform(rng, 50, 250))
    count = int(log_uniform(rng, 20, 1200))
    thin = _draw_curves(rng, _draw_positions(rng, count), length, headings, curvature)
    bundles = _draw_curves(rng, _draw_positions(rng, count // 10), length, headings, curvature)
    image = thin + rng.uniform(0, 6) * ndimage.gaussian_filter(bundles, log_uniform(rng, 0.7, 3))
    diffuse = rng.uniform(0, 1.5) * image.mean()
    return (image + diffuse) * _draw_grain(rng) * _draw_thickness(rng)


def stain_mitochondria(rng: Generator) -> np.ndarray:
    """Draw short, winding tubes, mostly inside cells."""
    starts = _draw_positions(rng, int(log_uniform(rng, 60, 1500)))
    is_kept = rng.random(len(starts)) < _draw_thickness(rng)[*starts.astype(int).T] + 0.02
    length = int(log_uniform(rng, 10, 70))
    tubes = _draw_curves(rng, starts[is_kept], length, _draw_headings(rng), curvature=log_uniform(rng, 0.05, 0.3))
    tubes = ndimage.gaussian_filter(tubes, log_uniform(rng, 0.5, 2))
    saturation = log_uniform(rng, 1, 10)
    return np.tanh(tubes / (tubes.max() + 1e-9) * saturation) * _draw_grain(rng)


def stain_cytoplasm(rng: Generator) -> np.ndarray:
    """Draw filled cells, with holes for nuclei and vacuoles."""
    nuclei = np.tanh(3 * stain_nuclei(rng)) * rng.uniform(0.3, 1)
    vacuoles = np.tanh(3 * stain_nuclei(rng, radius=rng.uniform(4, 7))) * rng.choice([0, 0.7])
    return _draw_thickness(rng) * _draw_grain(rng, max_contrast=0.7) * (1 - nuclei) * (1 - vacuoles)


def stain_epithelium(rng: Generator) -> np.ndarray:
    """Draw a Voronoi tiling of cells of unequal brightness, with bright or dark borders."""
    size = log_uniform(rng, 8, 60)
    aspect = log_uniform(rng, 0.3, 1)
    centres = _draw_positions(rng, 3 + int((PLANE_SIDE / size) ** 2 * aspect))
    grid = np.moveaxis(_warp_outlines(rng, size * rng.uniform(0.05, 0.3)), 0, -1)
    distances, nearest = spatial.KDTree(centres * [1, aspect]).query(grid * [1, aspect], 2)
    border_width = log_uniform(rng, 1, 4)
    border = np.exp(-(((distances[..., 1] - distances[..., 0]) / border_width) ** 2))
    cell_brightness = rng.lognormal(0, rng.uniform(0.05, 0.7), len(centres))
    border_brightness = rng.choice([0, log_uniform(rng, 1, 12)])
    image = cell_brightness[nearest[..., 0]] * (1 - border) + border * border_brightness
    return image * _draw_grain(rng) * _draw_thickness(rng)


def stain_tissue(rng: Generator) -> np.ndarray:
    """Draw texture at every scale, whose strength and direction change from place to place."""
    size = log_uniform(rng, 15, 200)
    slope = rng.uniform(1.2, 2.4)
    first = plane_field(rng, size, slope, stretch=log_uniform(rng, 1, 5))
    second = plane_field(rng, size, slope, stretch=log_uniform(rng, 1, 5))
    mixing_angle = plane_field(rng, size=200, slope=4)
    strength = np.exp(0.3 * plane_field(rng, size=100, slope=3))
    texture = (first * np.cos(mixing_angle) + second * np.sin(mixing_angle)) * strength * rng.uniform(0.2, 0.8)
    shading = 0.3 * plane_field(rng, size=300, slope=3)
    return np.exp(texture.clip(None, 2.5) + shading) * (_draw_thickness(rng) + 0.05)


def stain_puncta(rng: Generator) -> np.ndarray:
    """Draw small spots, mostly inside cells."""
    positions = _draw_positions(rng, int(log_uniform(rng, 10, 3000)))
    brightness = rng.lognormal(0, rng.uniform(0.3, 1), len(positions))
    spots = _render_points(positions, brightness) * (_draw_thickness(rng) + 0.05)
    return ndimage.gaussian_filter(spots, log_uniform(rng, 0.3, 2))


def _draw_positions(rng: Generator, count: int) -> np.ndarray:
    return rng.uniform(0, PLANE_SIDE, (count, 2))


def _warp_outlines(rng: Generator, displacement: float) -> np.ndarray:
    return warp_grid(rng, displacement, size=150, slopes=(2.5, 4.5))


def _draw_grain(rng: Generator, max_contrast: float = 0.5) -> np.ndarray:
    """Return a log-normal factor, for uneven staining."""
    contrast = log_uniform(rng, 0.06, max_contrast)
    return np.exp(contrast * plane_field(rng, size=log_uniform(rng, 8, 80), slope=rng.uniform(1, 2.6)))


def _draw_thickness(rng: Generator) -> np.ndarray:
    """Return the thickness, from 0 to 1, of cells that cover part of the field."""
    height = plane_field(rng, size=250, slope=rng.uniform(3, 5)) + rng.uniform(-0.7, 1.8)
    steepness = log_uniform(rng, 1, 8)
    return np.tanh(height.clip(0) * steepness)


def _draw_headings(rng: Generator) -> np.ndarray:
    """Return a smooth field of directions, in radians."""
    return rng.uniform(0, MAX_ANGLE) + log_uniform(rng, 0.1, 1.2) * plane_field(rng, size=300, slope=4.5)


def _draw_curves(rng: Generator, starts: np.ndarray, length: int, headings: np.ndarray, curvature: float) -> np.ndarray:
    """Draw lines that follow `headings`, wander by `curvature` radians a step, and fade at their ends."""
    count = len(starts)
    deviations = ndimage.gaussian_filter1d(rng.normal(0, curvature, (length, count)), 3, axis=0).cumsum(0)
    misalignment = rng.normal(0, log_uniform(rng, 0.03, 0.5), count)
    reversal = np.pi * rng.integers(0, 2, count)
    deviations += misalignment + reversal
    positions = [starts]
    for deviation in deviations[1:]:
        pixels = positions[-1].astype(int).clip(0, PLANE_SIDE - 1)
        angle = headings[*pixels.T] + deviation
        positions.append(positions[-1] + CURVE_STEP * np.stack([np.sin(angle), np.cos(angle)], 1))
    visible_fraction = rng.uniform(0.3, 1, count)
    along = (np.linspace(0, 1, length)[:, None] / visible_fraction).clip(0, 1)
    fading = np.sin(np.pi * along).clip(0) ** rng.uniform(0.2, 1)
    brightness = fading * rng.lognormal(0, rng.uniform(0.3, 1), count)
    return _render_points(np.reshape(positions, (-1, 2)), brightness.ravel())


def _render_points(positions: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """Share each point among its four nearest pixels. Points outside the plane are dropped."""
    canvas = np.zeros(PLANE_SIDE**2)
    corners = np.floor(positions).astype(int)
    for offset in np.ndindex(2, 2):
        pixels = corners + offset
        is_inside = ((pixels >= 0) & (pixels < PLANE_SIDE)).all(1)
        bilinear_weight = np.where(is_inside, np.prod(1 - abs(pixels - positions), 1), 0)
        indices = np.ravel_multi_index(tuple(pixels.T), PLANE_SHAPE, "clip")
        canvas += np.bincount(indices, brightness * bilinear_weight, PLANE_SIDE**2)
    return canvas.reshape(PLANE_SHAPE)
