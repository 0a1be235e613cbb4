"""The denoisers' tasks on single planes."""

import math

import torch
from torch import Tensor

from napari_esure.noise.conditioning import Conditioning
from napari_esure.noise.speckle import SpeckleBatch
from warm_start.scenes.fields import MAX_ANGLE
from warm_start.synthesis.correlation import choose_kernels
from warm_start.synthesis.fourier import apply_filter, trim_margin
from warm_start.synthesis.noise import Batch, add_noise, draw_gamma
from warm_start.synthesis.patches import crop, draw_echoes, draw_grey_patches, sometimes_dim
from warm_start.synthesis.sampler import PATCH_AXES, Sampler
from warm_start.synthesis.sources import Sources

MAX_CORRELATED_LOOKS = 4  # each look costs two filtered planes
POINT_TARGET_DENSITY = 0.002  # per pixel, in the radar scenes that have any


def make_grey_planes(draw: Sampler, sources: Sources) -> Batch:
    """Make micrographs, pictures and a few RF images, each with the noise that is usual for it."""
    is_opaque = draw.chance(0.25)
    is_rf = draw.chance(0.025)
    scene = draw_grey_patches(draw, sources.banks, is_opaque)
    scene = torch.where(is_rf, draw_echoes(draw, scene).rf, scene)
    scene = sometimes_dim(draw, scene, probability=0.05, min_factor=0.01, max_factor=0.4)
    return add_noise(
        draw,
        sources.kernels,
        scene,
        photon_probability=torch.where(is_opaque, 0.12, 0.8).where(~is_rf, 0),
        correlated_probability=torch.where(is_opaque | is_rf, 0.15, 0.45),
    )


def make_mapped_planes(draw: Sampler, sources: Sources) -> Batch:
    """Make grey planes whose σ varies smoothly over the field, by a map that the network is given."""
    batch = make_grey_planes(draw, sources)
    scale = trim_margin(draw.smooth_field(size=300, slope=5) * draw.log_uniform(0.03, 0.3)).exp()
    return Batch(torch.lerp(batch.clean, batch.noisy, scale), batch.clean, batch.noise.with_map(scale))


def make_colour_planes(draw: Sampler, sources: Sources) -> Batch:
    """Make RGB pictures, and micrographs of three stains that may bleed into one another."""
    is_opaque = draw.chance(0.8)
    stains = torch.cat([draw_grey_patches(draw, sources.banks, is_opaque=draw.chance(0)) for _ in "rgb"], 1)
    bleed_through = draw.uniform(-1, 1).clamp(min=0)
    stains = torch.lerp(stains, stains.mean(1, keepdim=True), bleed_through)
    pictures = crop(draw, sources.banks.draw("picture", draw.count))
    scene = torch.where(is_opaque, pictures, stains)
    photon_probability = torch.where(is_opaque, 0.2, 0.6)
    return add_noise(draw, sources.kernels, scene, photon_probability=photon_probability, correlated_probability=0.08)


def make_complex_planes(draw: Sampler, sources: Sources) -> Batch:
    """Make complex images with Gaussian noise: most with a smooth phase, as in MRI, and a few of echoes."""
    grey = draw_grey_patches(draw, sources.banks, is_opaque=draw.chance(0.8))
    threshold = draw.sometimes(draw.uniform(0, 0.4), 0.5)  # leaves empty regions
    magnitude = (grey - threshold).clamp(min=0)
    phase = _draw_phase(draw, magnitude)
    is_echo = draw.chance(0.08)
    scene = torch.where(is_echo, draw_echoes(draw, grey).baseband, magnitude * torch.cat([phase.cos(), phase.sin()], 1))
    return add_noise(draw, sources.kernels, scene, photon_probability=0, correlated_probability=0.45)


def make_speckled_planes(draw: Sampler, sources: Sources) -> Batch:
    """Make radar intensities ``y = x s``, where the speckle s is Gamma(L, 1 / L) for L looks."""
    grey = draw_grey_patches(draw, sources.banks, is_opaque=draw.chance(0.8))
    clean = (grey + draw.log_uniform(0.01, 0.2)) ** draw.uniform(1, 2.5)
    chosen, is_correlated = choose_kernels(draw, sources.kernels, probability=0.3)
    clean = clean + _draw_point_targets(draw, clean, chosen.kernel)

    # Correlated speckle is the mean power of L filtered complex fields, so L is whole: 1, 2 or 4.
    whole_looks = draw.uniform(-2, 2.99).floor().clamp(min=0).exp2()
    looks = torch.where(is_correlated, whole_looks, draw.log_uniform(0.7, 10))
    parts = apply_filter(draw.white_noise(2 * MAX_CORRELATED_LOOKS), draw.grid.kernel_transfer(chosen.kernel))
    is_used = torch.arange(2 * MAX_CORRELATED_LOOKS, device=draw.device)[:, None, None] < 2 * whole_looks
    correlated = parts.square().where(is_used, 0).sum(1, keepdim=True) / (2 * whole_looks)
    white = draw_gamma(looks.expand_as(clean).contiguous()) / looks
    speckle = torch.where(is_correlated, correlated, white)

    unused = torch.zeros_like(looks)  # by the network; only the self-supervised losses read these
    model = SpeckleBatch(
        kernel=unused,
        conditioning=Conditioning(chosen.speckle_conditioning),
        is_white=False,
        scale=None,
        looks=looks,
        splits=unused,
    )
    return Batch(trim_margin(clean * speckle), trim_margin(clean), model)


def _draw_phase(draw: Sampler, magnitude: Tensor) -> Tensor:
    """Draw a smooth phase, with a part that follows the magnitude, and sometimes a carrier."""
    offset = draw.uniform(0, MAX_ANGLE)
    smooth = draw.log_uniform(0.05, 2) * draw.smooth_field(size=300, slope=draw.uniform(2.5, 5))
    tissue_dependent = 0.5 * draw.normal() * magnitude
    has_carrier = draw.chance(0.15)
    y, x = draw.grid.coordinates()
    carrier = 0.5 * (draw.normal() * y + draw.normal() * x)
    return offset + smooth + tissue_dependent + carrier.where(has_carrier, 0)


def _draw_point_targets(draw: Sampler, clean: Tensor, kernel: Tensor) -> Tensor:
    """Draw, for some patches, reflectors that are 10^0.5 to 10^5 times as bright as the mean."""
    is_target = (torch.rand_like(clean) < POINT_TARGET_DENSITY) & draw.chance(0.25)
    decades = 0.5 + 4.5 * torch.rand_like(clean)
    points = (math.log(10) * decades).exp().where(is_target, 0)
    imaged = apply_filter(points, draw.grid.kernel_transfer(kernel**2)).clamp(min=0)
    return imaged * clean.mean(PATCH_AXES, keepdim=True)
