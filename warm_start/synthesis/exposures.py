"""The noise estimator's task: several exposures of one scene, as files hold them.

Their differences give the true noise, whatever was done to them, so this noise need not follow any model.
"""

import torch
from torch import Tensor

from warm_start.banks import SceneBanks
from warm_start.synthesis.correlation import draw_correlation
from warm_start.synthesis.fourier import apply_filter, trim_margin
from warm_start.synthesis.noise import detect_photons, draw_stripes
from warm_start.synthesis.patches import draw_echoes, draw_grey_patches, sometimes_dim
from warm_start.synthesis.sampler import PATCH_AXES, Sampler
from warm_start.synthesis.sources import Sources

EXPOSURE_COUNT = 4  # the estimator sees the first, and all of them give its target


def make_exposures(draw: Sampler, sources: Sources) -> Tensor:
    """Make exposures (patch, exposure, y, x) that may be filtered, clipped, masked and rounded."""
    mosaic = _draw_mosaic(draw)
    scene = _draw_grainy_scene(draw, sources.banks) * draw.sometimes(0.25 * mosaic, 0.04).exp()
    scene = scene.expand(-1, EXPOSURE_COUNT, -1, -1)

    correlation = draw_correlation(draw, sources.kernels, probability=0.6, wide_fraction=0.35)
    is_photon = draw.chance(0.65)
    photons = detect_photons(draw, scene)
    gaussian_sigma = torch.where(draw.chance(0.7), draw.log_uniform(0.02, 0.3), draw.log_uniform(0.003, 1))
    sigma_map = draw.sometimes(draw.smooth_field(size=300, slope=5) * draw.log_uniform(0.03, 0.4), 0.15).exp()
    clean = torch.where(is_photon, photons.clean, scene)
    white = torch.where(is_photon, photons.noise, gaussian_sigma * torch.randn_like(photons.noise)) * sigma_map

    # A detector's filter scales the scene as it does the noise, so that sparse photons stay above zero.
    is_detector_filter = is_photon & (correlation.main[..., :1, :1] > 1)
    blur = torch.where(is_detector_filter, correlation.main, correlation.blur)
    clean = torch.where(correlation.is_correlated, apply_filter(clean, blur), clean)
    noise = correlation.apply(white)
    sigma = noise.std(PATCH_AXES, keepdim=True)
    noise += draw.sometimes(sigma * draw.log_uniform(0.02, 0.7), 0.3) * torch.randn_like(noise)  # after the filter
    noise += sigma * draw_stripes(draw, EXPOSURE_COUNT, min_sigma=0.05, max_sigma=0.5).offsets

    imaginary_noise = apply_filter(sigma * sigma_map * torch.randn_like(noise), correlation.main)
    signal = (clean - _interpolate_range(clean, draw.uniform(0, 0.25))).clamp(min=0)
    rician = torch.hypot(signal + noise, imaginary_noise)
    exposures = torch.where(~is_photon & draw.chance(0.15), rician, clean + noise)

    speckled = _draw_speckle(draw, photons.clean, correlation.main)
    is_speckle = draw.chance(0.06)
    exposures = torch.where(is_speckle, speckled, _clip(draw, exposures, clean, sigma))
    sigma = torch.where(is_speckle, speckled.std(1).mean((1, 2))[:, None, None, None], sigma)

    exposures = _add_hot_pixels(draw, exposures, sigma)
    exposures = _mask_regions(draw, exposures)
    return trim_margin(_quantise(draw, exposures, sigma))


def _draw_mosaic(draw: Sampler) -> Tensor:
    """Draw a pattern that repeats every two pixels, as a colour filter array leaves."""
    y, x = draw.grid.coordinates()
    return draw.normal() * (y % 2) + draw.normal() * (x % 2) + draw.normal() * (y % 2) * (x % 2)


def _draw_grainy_scene(draw: Sampler, banks: SceneBanks) -> Tensor:
    """Draw grey scenes, some with a fine grain that is not noise."""
    scene = draw_grey_patches(draw, banks, is_opaque=draw.chance(0.25))
    grain = _draw_grain(draw)
    region = torch.sigmoid(6 * (draw.smooth_field(size=300, slope=4.5) + draw.uniform(-0.5, 2.5)))
    background = draw.log_uniform(0.02, 1)
    contrast = draw.log_uniform(0.03, 0.4)
    grainy = (scene + background) * (contrast * region * grain).exp()
    scene = torch.where(draw.chance(0.25), grainy / grainy.mean(PATCH_AXES, keepdim=True) * 0.4, scene)
    scene = torch.where(draw.chance(0.03), draw_echoes(draw, scene).rf + 2, scene)
    return sometimes_dim(draw, scene, probability=0.1, min_factor=0.01, max_factor=0.4)


def _draw_grain(draw: Sampler) -> Tensor:
    """Draw still speckle, packed particles, or scattered dots and pores."""
    grid = draw.grid
    width = draw.log_uniform(0.5, 2.5)
    aspect = draw.log_uniform(0.7, 1.4)
    grain = draw.random_field(grid.gaussian_transfer(width, width * aspect))
    threshold = draw.uniform(-1, 1)
    particles = 2 * torch.tanh((grain - threshold) * draw.log_uniform(0.3, 4))
    grain = torch.where(draw.chance(0.6), apply_filter(particles, grid.gaussian_transfer(0.5, 0.5)), grain)

    is_dot = torch.rand_like(grain) < draw.log_uniform(0.01, 0.2)
    dots = torch.rand_like(grain).where(is_dot, 0)
    dot_width = draw.log_uniform(0.3, 1.2)
    dots = apply_filter(dots, grid.gaussian_transfer(dot_width, dot_width))
    dots = torch.where(draw.chance(0.75), dots, -dots)
    dots = (dots - dots.mean((2, 3), keepdim=True)) / dots.std((2, 3), keepdim=True)
    return torch.where(draw.chance(0.35), 4 * torch.tanh(dots / 4) + draw.uniform(0, 0.7) * grain, grain)


def _draw_speckle(draw: Sampler, clean: Tensor, transfer: Tensor) -> Tensor:
    """Multiply by speckle of one or two looks, and give the intensity, the amplitude or the logarithm."""
    parts = apply_filter(draw.white_noise(4 * EXPOSURE_COUNT), transfer).square().unflatten(1, (EXPOSURE_COUNT, 4))
    two_looks = parts.mean(2)
    one_look = parts[:, :, :2].mean(2)
    intensity = (clean + 1e-3) * torch.where(draw.chance(0.5), two_looks, one_look)
    is_logarithmic = draw.chance(0.4)
    exponent = torch.where(draw.chance(0.5), 0.5, 1.0)
    return torch.where(is_logarithmic, (intensity + 1e-6).log(), intensity**exponent)


def _interpolate_range(clean: Tensor, fraction: Tensor) -> Tensor:
    """Return the value that lies this far from each patch's minimum towards its maximum."""
    return torch.lerp(clean.amin(PATCH_AXES, keepdim=True), clean.amax(PATCH_AXES, keepdim=True), fraction)


def _clip(draw: Sampler, exposures: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
    """Clip some patches at a black level, and saturate some."""
    is_clipped = draw.chance(0.2)
    black_level = clean.amin(PATCH_AXES, keepdim=True) + sigma * draw.uniform(-1.5, 0.6)
    exposures = torch.where(is_clipped, exposures.maximum(black_level), exposures)
    is_saturated = draw.chance(0.07)
    white_level = _interpolate_range(clean, draw.uniform(0.4, 1)) + sigma
    return torch.where(is_saturated, exposures.minimum(white_level), exposures)


def _add_hot_pixels(draw: Sampler, exposures: Tensor, sigma: Tensor) -> Tensor:
    """Give some patches hot pixels and a few cold ones, which are the same in every exposure."""
    plane = exposures[:, :1]
    is_faulty = torch.rand_like(plane) < draw.sometimes(draw.log_uniform(1e-4, 5e-3), 0.1)
    polarity = torch.where(torch.rand_like(plane) < 0.15, -0.2, 1.0)
    amplitude = (1 + draw.uniform(2, 6) * torch.rand_like(plane)).exp()
    return exposures + (polarity * sigma * amplitude).where(is_faulty, 0)


def _mask_regions(draw: Sampler, exposures: Tensor) -> Tensor:
    """Give some patches regions of one value, which have no noise."""
    is_masked = (draw.smooth_field(size=400, slope=6) > draw.uniform(0, 1.5)) & draw.chance(0.06)
    return torch.where(is_masked, exposures.amin(PATCH_AXES, keepdim=True), exposures)


def _quantise(draw: Sampler, exposures: Tensor, sigma: Tensor) -> Tensor:
    """Round half of the patches to grey levels, some of them coarser than the noise."""
    step = sigma * draw.log_uniform(0.02, 1.5)
    return torch.where(draw.chance(0.5), (exposures / step + draw.uniform()).round() * step, exposures)
