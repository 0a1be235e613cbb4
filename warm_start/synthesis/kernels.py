"""A table of small filters that correlate noise, as detectors and the processing behind them do."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy import ndimage, signal
from torch import Tensor

from napari_esure.noise.autocorrelation import LONGEST_LAG, as_lags
from napari_esure.noise.conditioning import compute_conditioning_row
from napari_esure.noise.poisson_gaussian import PoissonGaussian

RADIUS = LONGEST_LAG // 2  # pixels; a kernel's autocorrelation then reaches the longest lag that is modelled
LAGS = np.arange(-RADIUS, RADIUS + 1)
IDENTITY = np.pad([[1.0]], RADIUS)


class KernelTable(NamedTuple):
    """Each field has a row for each kernel. Row 0 is white noise."""

    kernel: Tensor  # (row, y, x), of unit norm
    tail_fraction: Tensor  # of the variance, that has a long-range correlation instead
    tail_width: Tensor  # σ of the Gaussian filter that gives that correlation, in pixels
    conditioning: Tensor  # the values of this noise's `Conditioning`
    speckle_conditioning: Tensor  # those of speckle whose complex field has this correlation

    def select(self, rows: Tensor) -> "KernelTable":
        return KernelTable(*(column[rows] for column in self))


def make_kernel_table(rng: Generator, row_count: int, device: torch.device) -> KernelTable:
    """Draw a table of blurs, line filters and weak correlations."""
    rows = [_describe_kernel(rng, IDENTITY, may_have_tail=False)]
    for _ in range(row_count - 1):
        kernel = _draw_blur(rng)
        kind = rng.random()
        is_line = kind < 0.25
        if is_line:
            kernel = _draw_line_filter(rng, kernel)
        elif kind < 0.35:  # a weak correlation
            kernel = IDENTITY + rng.uniform(0.03, 0.4) * kernel
        rows.append(_describe_kernel(rng, kernel / np.linalg.norm(kernel), may_have_tail=not is_line))
    columns = zip(*rows, strict=True)
    return KernelTable._make(torch.tensor(np.array(column), dtype=torch.float32, device=device) for column in columns)


def _draw_blur(rng: Generator) -> np.ndarray:
    """Draw a separable filter, such as demosaicing, resampling and matched filters apply. Some are sharpened."""
    kind = rng.random()
    is_anisotropic = rng.random() < 0.35
    widths = rng.uniform(0.3, 1.15, 2) if is_anisotropic else np.repeat(rng.uniform(0.4, 1.1), 2)
    if kind < 0.6:
        profiles = [np.exp(-((LAGS / width) ** 2) / 2) for width in widths]
    elif kind < 0.8:
        profiles = [np.maximum(1 - abs(LAGS) / (2.4 * width), 0) for width in widths]
    else:
        window = np.cos(LAGS * np.pi / 10)
        profiles = [np.sinc(LAGS / max(2.2 * width, 1)) * window for width in widths]
    kernel = np.outer(*profiles)
    kernel[RADIUS, RADIUS] += rng.choice([0, 0, rng.uniform(0, 1)])
    if rng.random() < 0.25:  # an unsharp mask
        amount = rng.uniform(0.1, 0.6)
        kernel -= amount * ndimage.gaussian_filter(kernel, rng.uniform(1, 2), mode="constant")
    return kernel / np.linalg.norm(kernel)


def _draw_line_filter(rng: Generator, blur: np.ndarray) -> np.ndarray:
    """Draw the filter of a scanner's amplifier, which acts along one axis: a row of `blur`, or an exponential."""
    line = blur[RADIUS] if rng.random() < 0.5 else rng.uniform(0.02, 0.45) ** abs(LAGS)
    horizontal = np.pad(line[None], [(RADIUS, RADIUS), (0, 0)])
    return np.rot90(horizontal, int(rng.integers(2)))


def _describe_kernel(
    rng: Generator, kernel: np.ndarray, may_have_tail: bool
) -> tuple[np.ndarray, float, float, list[float], list[float]]:
    """Return a row of the table. The network is told of a little less tail than there is, as by a real estimate."""
    autocorrelation = signal.correlate2d(kernel, kernel)
    estimate = autocorrelation
    tail_fraction = 0.0
    tail_width = rng.uniform(1, 2.5)
    if may_have_tail and rng.random() < 0.5:
        tail_fraction = math.exp(rng.uniform(math.log(0.01), math.log(0.3)))
        estimated_fraction = max(tail_fraction * rng.lognormal(0, 0.15) - rng.uniform(0, 0.03), 0)
        distance = np.hypot(*(np.indices(autocorrelation.shape) - LONGEST_LAG))
        tail = np.exp(-((distance / tail_width) ** 2) / 4)
        estimate = (1 - estimated_fraction) * autocorrelation + estimated_fraction * tail
    return kernel, tail_fraction, tail_width, _to_conditioning(estimate), _to_conditioning(autocorrelation**2)


def _to_conditioning(autocorrelation: np.ndarray) -> list[float]:
    return compute_conditioning_row(PoissonGaussian(0, 1, as_lags(autocorrelation)))
