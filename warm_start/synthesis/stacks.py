"""The denoisers' tasks on planes of a movie or a volume, which come with the means of their temporal windows.

The mean of n frames is drawn at once, with 1 / n of the variance, so no noisy frame is made only to be averaged.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.networks.fusion import Neighbours
from warm_start.synthesis.fourier import MARGIN, trim_margin
from warm_start.synthesis.noise import Batch, add_noise
from warm_start.synthesis.patches import sometimes_dim
from warm_start.synthesis.sampler import Sampler
from warm_start.synthesis.sources import Sources

VOLUME_PROBABILITY = 0.2  # the other stacks are movies
CONTEXT_PROBABILITY = 0.95  # the other planes come alone, since a model for stacks must serve those too


def make_grey_stacks(draw: Sampler, sources: Sources) -> Batch:
    """Make grey stacks, half of them dim."""
    (means,), members = _average_windows(draw, sources, scene_count=1)
    means = sometimes_dim(draw, means, probability=0.5, min_factor=0.08, max_factor=1)
    return _add_noise_to_windows(draw, sources, means[:, :, None], members, photon_probability=0.8)


def make_colour_stacks(draw: Sampler, sources: Sources) -> Batch:
    """Make RGB stacks, whose components are mixtures of two scenes."""
    (first, second), members = _average_windows(draw, sources, scene_count=2)
    components = [torch.lerp(first, second, draw.uniform(0, math.tau).sin().square()) for _ in "rgb"]
    return _add_noise_to_windows(draw, sources, torch.stack(components, 2), members, photon_probability=0.8)


def make_complex_stacks(draw: Sampler, sources: Sources) -> Batch:
    """Make tissue with a smooth phase or with speckle, and vessels whose phase turns from frame to frame (Doppler)."""
    (means,), members = _average_windows(draw, sources, scene_count=1)
    speckle_width = draw.uniform(0.5, 1.5)
    speckled_tissue = _draw_complex_speckle(draw, speckle_width)
    blood = _draw_complex_speckle(draw, speckle_width)
    phase = draw.log_uniform(0.05, 2) * draw.smooth_field(size=300, slope=4)
    tissue = torch.where(draw.chance(0.5), torch.complex(phase.cos(), phase.sin()), speckled_tissue)

    radians_per_frame = draw.log_uniform(0.05, 3)[:, 0]
    angles = radians_per_frame * torch.arange(members.shape[2], device=draw.device)
    weights = _to_averaging_weights(members)
    mean_phasor = torch.complex((weights * angles.cos()).sum(2), (weights * angles.sin()).sum(2))[..., None, None]
    is_vessel = draw.smooth_field(size=100, slope=5) > draw.uniform(0.5, 2.5)
    vessels = draw.log_uniform(0.03, 0.5).where(is_vessel, 0)

    echoes = means * tissue * draw.log_uniform(0.5, 10) + mean_phasor * blood * vessels
    components = torch.stack([echoes.real, echoes.imag], 2)
    return _add_noise_to_windows(draw, sources, components, members, photon_probability=0)


def _draw_complex_speckle(draw: Sampler, width: Tensor) -> Tensor:
    parts = draw.random_field(draw.grid.gaussian_transfer(width, width), planes=2)
    return torch.complex(parts[:, :1], parts[:, 1:])


def _to_averaging_weights(members: Tensor) -> Tensor:
    return members / members.sum(2, keepdim=True).clamp(min=1)


def _average_windows(draw: Sampler, sources: Sources, scene_count: int) -> tuple[list[Tensor], Tensor]:
    """Choose a target plane and its windows, and average each of them in `scene_count` clean stacks.

    Returns
    -------
    means : list of Tensor
        For each scene, (patch, 1 + SLOTS, y, x): the target plane, and then the mean of each window.
    members : Tensor
        (patch, 1 + SLOTS, plane): 1 for the planes that each of those holds.
    """
    is_volume = draw.chance(VOLUME_PROBABILITY)
    rows = draw.uniform(0, len(sources.windows["movie"]) - 0.01).long().flatten()
    movie_members = sources.windows["movie"][rows]
    volume_members = sources.windows["volume"][rows]

    def average(kind: str, members: Tensor) -> Tensor:
        side = draw.grid.side
        stacks = sources.banks.draw(kind, draw.count)[..., :side, :side]
        return (_to_averaging_weights(members) @ stacks.flatten(2).float()).unflatten(2, (side, side))

    movies = [average("movie", movie_members) for _ in range(scene_count)]
    volumes = [average("volume", volume_members) for _ in range(scene_count)]
    means = [torch.where(is_volume, volume, movie) for volume, movie in zip(volumes, movies, strict=True)]
    padded_members = functional.pad(volume_members, (0, movie_members.shape[2] - volume_members.shape[2]))
    return means, torch.where(is_volume[:, 0], padded_members, movie_members)


def _add_noise_to_windows(
    draw: Sampler, sources: Sources, means: Tensor, members: Tensor, photon_probability: float
) -> Batch:
    """Add noise to `means` (patch, 1 + SLOTS, component, y, x), and split the target plane from its neighbours."""
    counts = members.sum(2)[..., None, None]
    counts[:, -2:] *= draw.uniform(1, 5).floor()  # the farthest windows stand for a longer recording
    batch = add_noise(
        draw,
        sources.kernels,
        means.flatten(1, 2),
        photon_probability=photon_probability,
        correlated_probability=0.28,
        frame_counts=counts.clamp(min=1).repeat_interleave(means.shape[2], 1),
    )
    noisy = batch.noisy.unflatten(1, means.shape[1:3])
    clean = batch.clean.unflatten(1, means.shape[1:3])
    window_counts = draw.sometimes(counts[:, 1:], CONTEXT_PROBABILITY)
    window_counts = trim_margin(_drop_moved_edges(draw, window_counts))
    return Batch(noisy[:, 0], clean[:, 0], batch.noise, Neighbours(noisy[:, 1:], window_counts[:, :, None]))


def _drop_moved_edges(draw: Sampler, counts: Tensor) -> Tensor:
    """Spread counts (patch, slot, 1, 1) over the pixels, with 0 where motion has taken the scene out of the frame."""
    shifts = draw.sometimes(6 * draw.normal((counts.shape[1], 1, 1)), 0.08)
    y, x = draw.grid.coordinates()
    along_shift = torch.where(draw.chance(0.5), y, x) * shifts.sign()
    edge = draw.grid.side // 2 - MARGIN
    return counts.where(along_shift < edge - shifts.abs() + 1, 0)
