"""Random numbers, random fields and geometry that all kinds of scene share."""

import numpy as np
from numpy.random import Generator
from scipy import fft

PLANE_SIDE = 224  # pixels; the largest training patch fits, with its margins
PLANE_SHAPE = (PLANE_SIDE, PLANE_SIDE)
MAX_ANGLE = 7  # radians; a little over a full turn


def log_uniform(rng: Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def soft_step(values: np.ndarray) -> np.ndarray:
    """Map negative values towards 0, and positive ones towards 1."""
    return 0.5 + 0.5 * np.tanh(values)


def rotate(y: np.ndarray, x: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates along and across a direction that lies `angle` radians from the X axis."""
    cos = float(np.cos(angle))
    sin = float(np.sin(angle))
    return x * cos + y * sin, y * cos - x * sin


def random_field(
    rng: Generator, shape: tuple[int, ...], size: float, slope: float, z_step: float = 1.0, stretch: float = 1.0
) -> np.ndarray:
    r"""Draw a Gaussian random field of zero mean and unit variance.

    Its amplitude at the frequency :math:`f` is proportional to :math:`(1 + (size \cdot f)^2)^{-slope / 2}`.

    Parameters
    ----------
    size : float
        Size of the largest features, in pixels.
    slope : float
        How quickly finer features weaken. A high slope gives a smooth field.
    z_step : float
        Distance between the planes of a volume, in pixels.
    stretch : float
        Elongation of the features, in a random direction.
    """
    y, x = np.meshgrid(fft.fftfreq(shape[-2]), fft.rfftfreq(shape[-1]), indexing="ij")
    along, across = rotate(y, x, rng.uniform(0, np.pi))
    squared_frequency = (along * stretch) ** 2 + across**2
    if len(shape) == 3:
        z = fft.fftfreq(shape[0])[:, None, None] / z_step
        squared_frequency = squared_frequency + z**2
    amplitude = (1 + squared_frequency.astype(np.float32) * size**2) ** (-slope / 2)
    white = rng.standard_normal(shape, np.float32)
    values = fft.irfftn(fft.rfftn(white) * amplitude, shape)
    return (values - values.mean()) / values.std()


def plane_field(rng: Generator, size: float, slope: float, stretch: float = 1.0) -> np.ndarray:
    """Draw a `random_field` with the shape of a plane."""
    return random_field(rng, PLANE_SHAPE, size, slope, stretch=stretch)


def warp_grid(rng: Generator, displacement: float, size: float, slopes: tuple[float, float]) -> np.ndarray:
    """Return a plane's coordinates (2, y, x), moved by smooth fields with a standard deviation of `displacement`."""
    fields = [plane_field(rng, size, rng.uniform(*slopes)) for _ in "yx"]
    return np.indices(PLANE_SHAPE) + displacement * np.stack(fields)
