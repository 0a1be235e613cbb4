"""The spatial correlation of each patch's noise, and what the network is told of it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from napari_esure.noise.autocorrelation import LONGEST_LAG, MAX_NEAR_LAG
from napari_esure.noise.conditioning import TAIL_SCALE, Conditioning
from warm_start.synthesis.fourier import Grid, apply_filter
from warm_start.synthesis.kernels import KernelTable
from warm_start.synthesis.sampler import Sampler

TAIL_ERROR = 0.03  # standard deviation of an estimate of the long-range correlation, in the conditioning's units


class Correlation(NamedTuple):
    """The transfer functions that correlate a batch's noise. Together they keep its variance."""

    main: Tensor
    tail: Tensor  # of an independent part, with a long range
    blur: Tensor  # what the same processing does to the scene
    conditioning: Conditioning  # without stripes
    is_correlated: Tensor

    def apply(self, white: Tensor) -> Tensor:
        """Correlate white noise. Random signs give the tail a copy with the same local variance."""
        uncorrelated_copy = white * torch.randn_like(white).sign()
        return apply_filter(white, self.main) + apply_filter(uncorrelated_copy, self.tail)


def choose_kernels(draw: Sampler, table: KernelTable, probability: Tensor | float) -> tuple[KernelTable, Tensor]:
    """Choose a row of the table for each patch, and say which are correlated: each is with this probability."""
    rows = draw.sometimes(draw.uniform(1, len(table.kernel) - 0.01), probability).long()
    return table.select(rows.flatten()), rows > 0


def draw_correlation(
    draw: Sampler, table: KernelTable, probability: Tensor | float, wide_fraction: float = 0.25
) -> Correlation:
    """Draw correlated noise with this probability. Of that, `wide_fraction` has a filter too wide for the table."""
    grid = draw.grid
    chosen, is_correlated = choose_kernels(draw, table, probability)
    tail_fraction = chosen.tail_fraction[:, None, None, None]
    tail_width = chosen.tail_width[:, None, None, None]
    main = grid.kernel_transfer(chosen.kernel) * (1 - tail_fraction).sqrt()
    # A Gaussian blur of width w divides the variance of white noise by 4π w².
    tail = grid.gaussian_transfer(tail_width, tail_width) * (4 * math.pi * tail_fraction).sqrt() * tail_width
    blur = grid.kernel_transfer(chosen.kernel.abs() / chosen.kernel.abs().sum((1, 2), keepdim=True))

    is_wide = is_correlated & draw.chance(wide_fraction)
    wide_main, wide_blur = _draw_wide_filter(draw)
    wide_conditioning = _estimate_conditioning(grid, wide_main)
    blurs_scene = draw.chance(0.75)
    return Correlation(
        main=torch.where(is_wide, wide_main, main),
        tail=torch.where(is_wide, 0, tail),
        blur=torch.where(is_wide, wide_blur, blur.where(blurs_scene, 1.0)),
        conditioning=Conditioning(torch.where(is_wide[:, 0, 0], wide_conditioning.values, chosen.conditioning)),
        is_correlated=is_correlated,
    )


def _draw_wide_filter(draw: Sampler) -> tuple[Tensor, Tensor]:
    """Draw what zero-filling, filtered back-projection or a camera's processing does to the noise, and to the scene.

    The first transfer function keeps the variance of white noise, and the second the mean of the scene.
    """
    has_ramp = draw.chance(0.5)  # filtered back-projection has; zero-filling has not
    y, x, radius = _draw_passband(draw, has_ramp)
    apodisation = draw.uniform(-0.5, 1.2).clamp(0, 1)
    taper = 1 - apodisation * (math.pi / 2 * radius.clamp(max=1)).sin().square()
    window = torch.sigmoid((1 - radius) / draw.log_uniform(0.01, 0.12)) * taper
    isotropy = draw.uniform(-1, 2).clamp(0, 1)
    ramp = torch.hypot(y * isotropy, x) + draw.log_uniform(0.005, 0.1)
    noise_transfer = window * ramp ** draw.uniform(0.3, 1).where(has_ramp, 0)

    # A camera that processes its frames, or a scintillator, leaves noise at every scale.
    corner_frequency = draw.log_uniform(0.012, 0.2)
    slope = draw.uniform(0.35, 1.1)
    coarse_power = draw.log_uniform(0.5, 40) * (1 + (y**2 + x**2) / corner_frequency**2) ** -slope
    soft_radius = radius / draw.uniform(1, 1.8)
    soft_window = torch.sigmoid((1 - soft_radius) / draw.log_uniform(0.04, 0.3)) * taper.sqrt()
    is_multiscale = draw.chance(0.35)
    window = torch.where(is_multiscale, soft_window.where(draw.chance(0.7), 1.0), window)
    noise_transfer = torch.where(is_multiscale, window * (1 + coarse_power).sqrt(), noise_transfer)

    variance = draw.grid.autocovariance(noise_transfer)[..., :1, :1]
    return noise_transfer / variance.sqrt(), window / window[..., :1, :1]


def _draw_passband(draw: Sampler, has_ramp: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draw an elliptical or rectangular passband.

    Returns the absolute frequencies along its two axes, and a radius that is 1 on its edge.
    """
    cutoff_y = torch.where(has_ramp, draw.uniform(0.25, 0.8), draw.uniform(0.14, 0.48))
    is_doubled = ~has_ramp & draw.chance(0.4)  # zero-filling to twice the size
    cutoff_y = torch.where(is_doubled, 0.25, cutoff_y)
    cutoff_x = torch.where(draw.chance(0.65), cutoff_y, draw.uniform(0.18, 0.7))
    rows, columns = draw.grid.frequencies()
    is_upright = draw.chance(0.5)
    y = torch.where(is_upright, rows, columns).abs()
    x = torch.where(is_upright, columns, rows).abs()
    elliptical = torch.hypot(y / cutoff_y, x / cutoff_x)
    rectangular = torch.maximum(y / cutoff_y, x / cutoff_x)
    return y, x, torch.where(draw.chance(0.5), elliptical, rectangular)


def _estimate_conditioning(grid: Grid, transfer: Tensor) -> Conditioning:
    """Compute on the device what `BatchNoise.conditioning` holds for this filter, with an error in the tails."""
    centre = LONGEST_LAG
    lags = grid.autocovariance(transfer).roll((centre, centre), (2, 3))[:, 0, : 2 * centre + 1, : 2 * centre + 1]
    lag_one = torch.stack([lags[:, centre + 1, centre], lags[:, centre, centre + 1]], 1)
    lag_two = torch.stack([lags[:, centre + 2, centre], lags[:, centre, centre + 2]], 1)
    first_far = centre + MAX_NEAR_LAG + 1
    tails = []
    for far_lags in (lags[:, first_far:], lags[:, :, first_far:]):
        tail = TAIL_SCALE * (2 * far_lags.sum((1, 2))).asinh()
        tails.append(tail + TAIL_ERROR * torch.randn_like(tail))
    return Conditioning.from_parts(
        lag_one=lag_one, lag_two=lag_two, stripes=torch.zeros_like(lag_one), tails=torch.stack(tails, 1)
    )
