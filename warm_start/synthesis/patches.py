"""Clean patches, cut from the banks of scenes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warm_start.banks import SceneBanks
from warm_start.synthesis.sampler import Sampler

RESAMPLED_PROBABILITY = 0.3  # of a free rotation and zoom; other patches keep whole pixels, and so the finest detail


class Echoes(NamedTuple):
    """The echoes of random scatterers, as in ultrasound. Their speckle is signal, and not noise."""

    baseband: Tensor  # the real and the imaginary part
    rf: Tensor  # the same on a carrier, as one real component


def crop(draw: Sampler, scenes: Tensor) -> Tensor:
    """Cut a patch from each scene (patch, plane, y, x), at a random position and in a random orientation."""
    is_resampled = draw.chance(RESAMPLED_PROBABILITY)
    free_angle = draw.uniform(0, math.tau)
    right_angle = draw.uniform(0, 4).floor() * math.tau / 4
    angle = torch.where(is_resampled, free_angle, right_angle)
    pixel_size = torch.where(is_resampled, draw.log_uniform(0.4, 1.4), 1.0)
    y, x = draw.grid.coordinates()
    x = torch.where(draw.chance(0.5), x, -x)

    scene_side = scenes.shape[-1]
    max_offset = max(scene_side - draw.grid.side, 0)
    positions = []
    for rotated in (x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()):
        offset = (draw.uniform() * max_offset).floor()
        positions.append(rotated * pixel_size + draw.grid.side // 2 + offset)
    normalised = torch.stack(positions, -1)[:, 0] * (2 / (scene_side - 1)) - 1
    return functional.grid_sample(scenes.float(), normalised, "bicubic", "reflection", align_corners=True).clamp(min=0)


def draw_grey_patches(draw: Sampler, banks: SceneBanks, is_opaque: Tensor) -> Tensor:
    """Draw patches of pictures where `is_opaque`, and elsewhere of micrographs, each with a random gamma."""
    kind = draw.uniform()
    specimens = _crop_one_plane(draw, banks, "specimen")
    volumes = _crop_one_plane(draw, banks, "volume")
    others = _crop_one_plane(draw, banks, "other")
    pictures = _crop_one_plane(draw, banks, "picture")
    micrographs = torch.where(kind < 0.58, specimens, volumes)
    micrographs = torch.where(kind > 0.82, others, micrographs)
    gamma = draw.uniform(0.75, 1.3)
    return torch.where(is_opaque, pictures, micrographs) ** gamma


def sometimes_dim(draw: Sampler, clean: Tensor, probability: float, min_factor: float, max_factor: float) -> Tensor:
    """Scale some of the patches down, so that the network also meets scenes that are buried in noise."""
    return clean * torch.where(draw.chance(probability), draw.log_uniform(min_factor, max_factor), 1.0)


def draw_echoes(draw: Sampler, magnitude: Tensor) -> Echoes:
    """Draw band-limited complex speckle with this local magnitude. The beam runs along Y or X."""
    is_vertical = draw.chance(0.5)
    axial_width = draw.log_uniform(1, 4)
    lateral_width = draw.log_uniform(0.6, 2)
    sigma_y = torch.where(is_vertical, axial_width, lateral_width)
    sigma_x = torch.where(is_vertical, lateral_width, axial_width)
    speckle = draw.random_field(draw.grid.gaussian_transfer(sigma_y, sigma_x), planes=2)
    baseband = speckle * (magnitude + 0.05) * draw.log_uniform(0.3, 3)
    y, x = draw.grid.coordinates()
    carrier_frequency = draw.uniform(0.08, 0.35)
    phase = math.tau * carrier_frequency * torch.where(is_vertical, y, x)
    return Echoes(baseband, rf=baseband[:, :1] * phase.cos() - baseband[:, 1:] * phase.sin())


def _crop_one_plane(draw: Sampler, banks: SceneBanks, kind: str) -> Tensor:
    scenes = banks.draw(kind, draw.count)
    plane_count = scenes.shape[1]
    chosen = (draw.uniform().flatten() * plane_count).long().clamp(max=plane_count - 1)
    planes = scenes[torch.arange(draw.count, device=draw.device), chosen]
    return crop(draw, planes[:, None])
