"""Additive noise: Poisson-Gaussian or Gaussian, with correlation and stripes."""

from typing import NamedTuple

import torch
from torch import Tensor

from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.conditioning import Conditioning
from napari_esure.noise.poisson_gaussian import PoissonGaussianBatch
from warm_start.synthesis.correlation import draw_correlation
from warm_start.synthesis.fourier import apply_filter, trim_margin
from warm_start.synthesis.kernels import KernelTable
from warm_start.synthesis.sampler import PATCH_AXES, Sampler

STRIPE_PROBABILITY = 0.04  # for rows, and again for columns
# The network is told a σ that is off by a log-normal factor with this standard deviation, as a real estimate is.
WHITE_SIGMA_ERROR = 0.025
CORRELATED_SIGMA_ERROR = 0.04


class Batch(NamedTuple):
    """Training patches in standard units, with all that the network is told of them."""

    noisy: Tensor
    clean: Tensor
    noise: BatchNoise
    neighbours: Neighbours | None = None


class PhotonImage(NamedTuple):
    """A scene in photons, and white noise whose variance in one frame is ``gain * clean + read_variance``."""

    clean: Tensor
    noise: Tensor
    gain: Tensor
    read_variance: Tensor


def detect_photons(draw: Sampler, scene: Tensor, frame_counts: Tensor | float = 1.0) -> PhotonImage:
    """Expose a scene on a random detector. Each of its planes is the mean of `frame_counts` frames."""
    regime = draw.uniform()
    peak = torch.where(regime < 0.8, draw.log_uniform(2, 150), draw.log_uniform(0.1, 3))
    peak = torch.where(regime > 0.92, draw.log_uniform(100, 5000), peak)
    background = draw.log_uniform(0.002, 0.3) * scene.amax(PATCH_AXES, keepdim=True).clamp(0.1, 1)
    clean = (scene.clamp(min=0) + background) * peak
    counts = torch.poisson(clean * frame_counts)

    # A photomultiplier or an EMCCD amplifies each photon by a Gamma(k, 1 / k) factor: the excess noise is 1 + 1 / k.
    is_amplified = draw.chance(0.55)
    gamma_shape = draw.log_uniform(1, 10)
    amplified = draw_gamma((counts * gamma_shape).clamp(min=1)) / gamma_shape
    counts = torch.where(is_amplified & (counts > 0), amplified, counts)
    gain = torch.where(is_amplified, 1 + 1 / gamma_shape, 1.0)

    read_noise = draw.sometimes(draw.log_uniform(0.03, 4), torch.where(peak > 2, 0.85, 0.3))
    added_fraction = draw.sometimes(draw.uniform(0, 0.6), 1 / 3)  # of the variance, which eSURE adds to its input
    unevenness = draw.sometimes(draw.uniform(0.1, 0.45), 1 / 3)  # each pixel of an sCMOS has its own read noise
    pixel_read_noise = read_noise * _to_log_normal(draw.white_noise(), unevenness)
    gaussian_variance = (pixel_read_noise**2 + added_fraction * (gain * clean + read_noise**2)) / frame_counts
    noise = counts / frame_counts - clean + gaussian_variance.sqrt() * torch.randn_like(clean)
    return PhotonImage(clean, noise, gain * (1 + added_fraction), read_noise**2 * (1 + added_fraction))


def add_noise(
    draw: Sampler,
    kernels: KernelTable,
    scene: Tensor,
    *,
    photon_probability: Tensor | float,
    correlated_probability: Tensor | float,
    frame_counts: Tensor | float = 1.0,
) -> Batch:
    """Add photon or Gaussian noise to a scene, each of whose planes is the mean of `frame_counts` frames.

    The result is in standard units, ``(y - mean) / σ``, in which one frame has the variance ``1 + gain * x``.
    """
    correlation = draw_correlation(draw, kernels, correlated_probability)
    scene = torch.where(correlation.is_correlated, apply_filter(scene, correlation.blur), scene)

    is_photon = draw.chance(photon_probability)
    photons = detect_photons(draw, scene, frame_counts)
    gaussian_sigma = torch.where(draw.chance(0.75), draw.log_uniform(0.04, 0.25), draw.log_uniform(0.004, 1))
    tail_weight = draw.sometimes(draw.uniform(0.1, 0.45), 0.15)  # a σ that differs between pixels gives heavy tails
    gaussian = gaussian_sigma * torch.randn_like(scene) * _to_log_normal(torch.randn_like(scene), tail_weight)
    clean = torch.where(is_photon, photons.clean, scene)
    white = torch.where(is_photon, photons.noise, gaussian / frame_counts**0.5)
    gain = torch.where(is_photon, photons.gain, 0)
    level = clean.mean(PATCH_AXES, keepdim=True)
    sigma = torch.where(is_photon, (gain * level + photons.read_variance).sqrt(), gaussian_sigma)

    noise = correlation.apply(white)
    stripes = draw_stripes(draw, clean.shape[1], min_sigma=0.1, max_sigma=0.7)
    noise += sigma * stripes.offsets / frame_counts**0.5
    conditioning = correlation.conditioning.with_stripes(stripes.sigmas)

    error = (draw.normal() * torch.where(correlation.is_correlated, CORRELATED_SIGMA_ERROR, WHITE_SIGMA_ERROR)).exp()
    estimated_sigma = sigma * error
    standard_clean = (clean - level) / estimated_sigma
    standard_noisy = standard_clean + noise / estimated_sigma
    model = _describe_noise(draw, standard_clean, gain * error / sigma, conditioning)
    return Batch(trim_margin(standard_noisy), trim_margin(standard_clean), model)


class Stripes(NamedTuple):
    """Offsets of whole rows and columns, in units of the other noise's σ."""

    offsets: Tensor  # (patch, plane, y, x)
    sigmas: Tensor  # (patch, 2): of the rows, and of the columns


def draw_stripes(draw: Sampler, planes: int, min_sigma: float, max_sigma: float) -> Stripes:
    """Draw stripes for a few of the patches, and zeros for the rest."""
    row_sigma = draw.sometimes(draw.uniform(min_sigma, max_sigma), STRIPE_PROBABILITY)
    column_sigma = draw.sometimes(draw.uniform(min_sigma, max_sigma), STRIPE_PROBABILITY)
    rows = row_sigma * draw.normal((planes, draw.grid.side, 1))
    columns = column_sigma * draw.normal((planes, 1, draw.grid.side))
    return Stripes(rows + columns, torch.cat([row_sigma, column_sigma], 1).flatten(1))


def draw_gamma(shape: Tensor) -> Tensor:
    """Draw from Gamma(shape, 1). `torch.distributions` checks its arguments on the host, which a graph cannot hold."""
    return torch._standard_gamma(shape)


def _to_log_normal(normal: Tensor, sigma: Tensor) -> Tensor:
    """Turn standard normal values into log-normal factors with a mean square of 1."""
    return (sigma * normal - sigma**2).exp()


def _describe_noise(draw: Sampler, clean: Tensor, gain: Tensor, conditioning: Conditioning) -> PoissonGaussianBatch:
    """Make the noise model that the network is given. Both `clean` and `gain` are in standard units."""
    min_variance = (1 + gain * clean.amin(PATCH_AXES, keepdim=True)).clamp(min=0)
    # The darkest region of a whole image is often darker than that of one patch.
    darkest = min_variance * draw.uniform(-0.3, 1.2).clamp(0, 1)
    unused = torch.zeros_like(gain)  # by the network; only the self-supervised losses read these
    return PoissonGaussianBatch(
        kernel=unused,
        conditioning=conditioning,
        is_white=False,
        scale=None,
        intercept=torch.ones_like(gain),
        gain=gain,
        skew=unused,
        read_variance=unused,
        darkest=darkest,
        counted=unused,
    )
