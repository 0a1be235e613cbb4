"""Scenes that fluorescent cells and photographs do not cover."""

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage

from warm_start.scenes.fields import MAX_ANGLE, PLANE_SHAPE, PLANE_SIDE, log_uniform, plane_field, rotate, soft_step
from warm_start.scenes.specimens import make_specimen

LATTICE_REPEAT = 64  # unit cells, after which the atoms' brightnesses repeat
VACANCY_PROBABILITY = 0.01
PADDING = 16  # pixels; keeps a Fourier filter from wrapping around


def make_other_scene(rng: Generator) -> np.ndarray:
    """Make a plane (y, x) of one of the kinds below."""
    probabilities = {
        _make_polycrystal: 0.16,
        _make_striations: 0.14,
        _make_point_sources: 0.32,
        _make_transmitted_light: 0.28,
        _make_glow: 0.1,
    }
    makers = list(probabilities)
    image = makers[rng.choice(len(makers), p=list(probabilities.values()))](rng)
    return image / np.quantile(image, 0.999)


def _strain_grid(rng: Generator, displacement: float) -> np.ndarray:
    """Return a plane's coordinates (2, y, x), bent so smoothly that a periodic pattern stays one."""
    fields = [plane_field(rng, size=300, slope=5) for _ in "yx"]
    return np.indices(PLANE_SHAPE) + displacement * np.stack(fields)


def _make_crystal(rng: Generator) -> np.ndarray:
    """Make atomic columns of uneven brightness, on a strained lattice."""
    y, x = _strain_grid(rng, log_uniform(rng, 0.05, 2))
    period = log_uniform(rng, 4, 28)
    first_angle = rng.uniform(0, np.pi)
    second_angle = first_angle + rng.choice([np.pi / 2, np.pi / 3, rng.uniform(0.9, 1.6)])
    second_period = period * rng.choice([1, rng.uniform(1, 2)])
    u = rotate(y, x, first_angle)[0] / period
    v = rotate(y, x, second_angle)[0] / second_period
    width = max(rng.uniform(0.08, 0.22), 0.6 / period)  # in unit cells
    sites = [(0, 0), (0.5, 0.5), tuple(rng.random(2))]
    image = np.zeros(PLANE_SHAPE)
    for site_u, site_v in sites[: rng.integers(1, 4)]:
        cell_u = np.round(u - site_u)
        cell_v = np.round(v - site_v)
        brightness = rng.lognormal(0, log_uniform(rng, 0.01, 0.3), (LATTICE_REPEAT, LATTICE_REPEAT))
        brightness[rng.random(brightness.shape) <= VACANCY_PROBABILITY] = 0
        peak = brightness[cell_u.astype(int) % LATTICE_REPEAT, cell_v.astype(int) % LATTICE_REPEAT]
        distance = np.hypot(u - site_u - cell_u, v - site_v - cell_v)
        image += peak * rng.uniform(0.3, 1) * np.exp(-((distance / width) ** 2) / 2)
    return image


def _make_polycrystal(rng: Generator) -> np.ndarray:
    """Make a crystal grain beside another one, or beside amorphous matter."""
    in_grain = soft_step(8 * (plane_field(rng, size=400, slope=5) + rng.uniform(0, 3)))
    if rng.random() < 0.5:
        outside = _make_crystal(rng)
    else:
        outside = rng.uniform(0, 0.5) * np.exp(0.3 * plane_field(rng, size=20, slope=3))
    image = in_grain * _make_crystal(rng) + (1 - in_grain) * outside
    thickness = np.exp(0.15 * plane_field(rng, size=300, slope=4))
    return image * thickness + log_uniform(rng, 0.02, 2)


def _make_striations(rng: Generator) -> np.ndarray:
    """Make sarcomeres, gratings or structured illumination."""
    y, x = _strain_grid(rng, rng.choice([0, log_uniform(rng, 0.3, 6)]))
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi), rng.uniform(0, np.pi)])
    along, _ = rotate(y, x, angle)
    period = log_uniform(rng, 2.5, 24)
    wave = np.sin(2 * np.pi * along / period + rng.uniform(0, MAX_ANGLE))
    sharpness = log_uniform(rng, 0.3, 3)
    specimen = make_specimen(rng) + 0.05
    modulation_depth = rng.uniform(0.2, 1)
    return specimen * (1 + modulation_depth * np.tanh(sharpness * wave) / np.tanh(sharpness))


def _make_point_sources(rng: Generator) -> np.ndarray:
    """Make single molecules or beads, some of them narrower than a pixel."""
    count = int(log_uniform(rng, 8, 1500))
    width = log_uniform(rng, 0.4, 2.2)
    positions = rng.uniform(0, PLANE_SIDE, (2, count, 1))
    rows, columns = np.exp(-(((np.arange(PLANE_SIDE) - positions) / width) ** 2) / 2)
    brightness = rng.lognormal(0, rng.uniform(0.1, 1), count)
    spots = (rows.T * brightness) @ columns
    background = np.exp(log_uniform(rng, 0.01, 0.4) * plane_field(rng, size=300, slope=4.5))
    return spots + log_uniform(rng, 0.005, 1) * background


def _make_transmitted_light(rng: Generator) -> np.ndarray:
    """Make a specimen that is seen against a bright field."""
    padded = np.pad(make_specimen(rng), PADDING, "reflect")
    y, x = np.meshgrid(fft.fftfreq(len(padded)), fft.rfftfreq(len(padded)), indexing="ij")
    squared_frequency = y**2 + x**2
    along_shear, _ = rotate(y, x, rng.uniform(0, MAX_ANGLE))

    brightfield = -np.ones_like(squared_frequency)
    phase_contrast = np.exp(-squared_frequency * log_uniform(rng, 100, 3000)) * rng.uniform(0.7, 1) - 1
    interference_contrast = 1j * along_shear
    defocused_electrons = -np.sin(0.1 + squared_frequency * log_uniform(rng, 20, 600))
    transfers = [brightfield, phase_contrast, interference_contrast, defocused_electrons]
    transfer = transfers[rng.integers(len(transfers))]

    contrast = fft.irfft2(fft.rfft2(padded) * transfer)[PADDING:-PADDING, PADDING:-PADDING]
    contrast /= np.quantile(abs(contrast), 0.998) + 1e-9
    return np.exp(log_uniform(rng, 0.1, 1.5) * contrast.clip(-2, 1.2))


def _make_glow(rng: Generator) -> np.ndarray:
    """Make nothing but a smooth glow, which teaches the network to invent nothing in it."""
    contrast = log_uniform(rng, 0.005, 0.5)
    return np.exp(contrast * ndimage.gaussian_filter(plane_field(rng, size=400, slope=5), 4))
