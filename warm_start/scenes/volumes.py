"""Fluorescent volumes: bodies, membranes, filaments, spots and clouds, as a microscope blurs them."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from warm_start.scenes.fields import MAX_ANGLE, log_uniform, random_field, soft_step

VOLUME_SHAPE = (20, 128, 128)


def make_volume(rng: Generator) -> np.ndarray:
    """Make a volume (z, y, x) with one to four stained structures, and out-of-focus haze."""
    cells = Cells(rng)
    probabilities = {
        cells.stain_bodies: 0.26,
        cells.stain_membranes: 0.08,
        cells.stain_inner_membranes: 0.1,
        cells.stain_filaments: 0.2,
        cells.stain_spots: 0.2,
        cells.stain_clouds: 0.16,
    }
    stains = list(probabilities)
    chosen = rng.choice(len(stains), rng.integers(1, 5), p=list(probabilities.values()))
    layers = [stains[index]() for index in chosen]
    scene = sum(layer / (np.quantile(layer, 0.998) + 1e-3) * log_uniform(rng, 0.2, 1) for layer in layers)

    blur = log_uniform(rng, 0.5, 2.6)
    axial_blur = min(blur * rng.uniform(0.5, 2.5) / cells.z_step, 3)
    focused = ndimage.gaussian_filter(scene, (axial_blur, blur, blur))
    haze_width = log_uniform(rng, 3, 14)
    haze = ndimage.gaussian_filter(focused, (2, haze_width, haze_width), truncate=3)
    volume = focused + log_uniform(rng, 0.03, 2) * haze
    return volume / (np.quantile(volume, 0.997) + 1e-6)


class Cells:
    """Random cell shapes, and the structures that can be stained in them."""

    def __init__(self, rng: Generator) -> None:
        self.rng = rng
        self.z_step = log_uniform(rng, 0.3, 4)  # pixels between planes
        slope = rng.uniform(3.5, 7)
        self.depth = self._draw_field((30, 200), slope) - rng.uniform(-0.5, 1)  # positive inside a cell
        self.inside = soft_step(self.depth * log_uniform(rng, 3, 30))

    def stain_bodies(self) -> np.ndarray:
        return self.inside * self._draw_grain() * np.exp(0.3 * self._draw_field((100, 300), slope=5))

    def stain_membranes(self) -> np.ndarray:
        thickness = log_uniform(self.rng, 0.03, 0.2)
        return np.exp(-((self.depth / thickness) ** 2)) * self._draw_grain()

    def stain_inner_membranes(self) -> np.ndarray:
        distance = self._draw_field((15, 100), slope=5)
        thickness = log_uniform(self.rng, 0.08, 0.4)
        return np.exp(-((distance / thickness) ** 2)) * self._draw_grain() * self.inside

    def stain_filaments(self) -> np.ndarray:
        rng = self.rng
        count = int(log_uniform(rng, 6, 200))
        length = int(log_uniform(rng, 30, 400))
        curvature = log_uniform(rng, 0.005, 0.2)
        turns = ndimage.gaussian_filter1d(rng.normal(0, curvature, (count, length)), 5)
        first_angle = rng.uniform(0, MAX_ANGLE) + rng.normal(0, log_uniform(rng, 0.15, 4), (count, 1))
        angle = first_angle + turns.cumsum(1)
        climb = np.broadcast_to(rng.normal(0, 0.2 / self.z_step, (count, 1)), angle.shape)
        paths = 0.6 * np.stack([climb, np.sin(angle), np.cos(angle)], -1).cumsum(1)
        paths += rng.random((count, 1, 3)) * VOLUME_SHAPE
        brightness = np.repeat(rng.lognormal(0, 0.6, count), length)
        width = log_uniform(rng, 0.3, 1.8)
        return self._maybe_confine(self._render_points(paths.reshape(-1, 3), brightness, width))

    def stain_spots(self) -> np.ndarray:
        rng = self.rng
        count = int(log_uniform(rng, 30, 4000))
        width = log_uniform(rng, 0.3, 3)
        positions = rng.random((count, 3)) * VOLUME_SHAPE
        spots = self._render_points(positions, rng.lognormal(0, 0.7, count), width)
        saturation = log_uniform(rng, 0.5, 8)
        return self._maybe_confine(np.tanh(spots / spots.max() * saturation))

    def stain_clouds(self) -> np.ndarray:
        contrast = self.rng.uniform(0.3, 1.1)
        slope = self.rng.uniform(1.7, 3.5)
        return np.exp(contrast * self._draw_field((15, 200), slope))

    def _draw_field(self, sizes: tuple[float, float], slope: float) -> np.ndarray:
        size = log_uniform(self.rng, *sizes)
        stretch = log_uniform(self.rng, 1, 2)
        return random_field(self.rng, VOLUME_SHAPE, size, slope, self.z_step, stretch)

    def _draw_grain(self) -> np.ndarray:
        contrast = self.rng.uniform(0.05, 0.6)
        slope = self.rng.uniform(1.2, 3.5)
        return np.exp(contrast * self._draw_field((5, 60), slope))

    def _maybe_confine(self, layer: np.ndarray) -> np.ndarray:
        """Half of the time, keep only what lies inside the cells."""
        return layer * self.inside if self.rng.random() < 0.5 else layer

    def _render_points(self, positions: np.ndarray, brightness: np.ndarray, width: float) -> np.ndarray:
        """Render Gaussian spots at positions (point, 3), which wrap around the volume."""
        canvas = np.zeros(VOLUME_SHAPE, np.float32)
        corners = np.floor(positions).astype(int)
        for offset in np.ndindex(2, 2, 2):
            voxels = corners + offset
            trilinear_weight = np.prod(1 - abs(voxels - positions), axis=1)
            np.add.at(canvas, tuple((voxels % VOLUME_SHAPE).T), brightness * trilinear_weight)
        return ndimage.gaussian_filter(canvas, (width / self.z_step, width, width))
