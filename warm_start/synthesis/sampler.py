"""Random numbers and random fields, one for each patch of a batch."""

import math

import torch
from torch import Tensor

from warm_start.synthesis.fourier import MARGIN, Grid, apply_filter

PATCH_AXES = (1, 2, 3)  # all but the batch axis


class Sampler:
    """Draws for `count` patches, whose side is `side` once their margins are cut off.

    Numbers have the shape (patch, 1, 1, 1). They come from torch's global generator, which CUDA graphs advance.
    """

    def __init__(self, count: int, side: int, device: torch.device) -> None:
        self.count = count
        self.device = device
        self.grid = Grid(side + 2 * MARGIN, device)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(self.count, 1, 1, 1, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, shape: tuple[int, int, int] = (1, 1, 1)) -> Tensor:
        return torch.randn(self.count, *shape, device=self.device)

    def chance(self, probability: Tensor | float) -> Tensor:
        """Draw booleans that are true with this probability."""
        return self.uniform() < probability

    def sometimes(self, values: Tensor, probability: Tensor | float) -> Tensor:
        """Keep each patch's values with this probability, and otherwise set them to zero."""
        return values.where(self.chance(probability), 0)

    def white_noise(self, planes: int = 1) -> Tensor:
        return self.normal((planes, self.grid.side, self.grid.side))

    def random_field(self, transfer: Tensor, planes: int = 1) -> Tensor:
        """Draw filtered white noise, scaled to zero mean and unit variance."""
        values = apply_filter(self.white_noise(planes), transfer)
        values = values - values.mean((2, 3), keepdim=True)
        return values / values.std(PATCH_AXES, keepdim=True)

    def smooth_field(self, size: float, slope: Tensor | float) -> Tensor:
        r"""Draw a `random_field` whose amplitude at the frequency :math:`f` is :math:`(1 + (size f)^2)^{-slope/2}`."""
        y, x = self.grid.frequencies()
        return self.random_field((1 + (y**2 + x**2) * size**2) ** (-slope / 2))
