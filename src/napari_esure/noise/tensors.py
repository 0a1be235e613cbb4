"""Noise models as tensors, one row for each patch of a batch.

Everything here is in standard units, ``(y - origin) / unit``, in which a camera's gain and
offset have gone and float32 is precise enough.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.noise.model import KERNEL_RADIUS, NoiseModel

ANSCOMBE = 3 / 8
POINT_TARGET = 4.6  # 20 dB, as a natural logarithm
CONDITIONS = 6


@dataclass(frozen=True)
class BatchNoise:
    """Variance ``intercept + gain * x``; or, for speckle, ``intercept * x ** 2``."""

    intercept: Tensor  # patch, component, 1, 1; likewise the next three
    gain: Tensor
    skew: Tensor
    read_variance: Tensor
    kernel: Tensor  # patch, 1, y, x
    conditioning: Tensor  # patch, CONDITIONS: correlation at lags 1 and 2, and stripes, each along Y and X
    speckle: bool = False
    white: bool = True

    @classmethod
    def of(cls, patches: Sequence[Sequence[NoiseModel]]) -> BatchNoise:
        """Collect the models of each patch's components; these share the first's correlation."""
        lines = [[_standard_line(model) for model in patch] for patch in patches]
        line = torch.tensor(lines, dtype=torch.float32).permute(2, 0, 1)[..., None, None]
        firsts = [patch[0] for patch in patches]
        kernel = torch.tensor(np.array([model.kernel() for model in firsts]), dtype=torch.float32)
        conditioning = torch.tensor([_conditioning(model) for model in firsts], dtype=torch.float32)
        speckle = firsts[0].looks is not None
        return cls(line[0], line[1], line[2], line[3], kernel[:, None], conditioning, speckle, not conditioning.any())

    def select(self, rows: Tensor) -> BatchNoise:
        return self._mapped(lambda part: part[rows])

    def to(self, device: torch.device) -> BatchNoise:
        return self._mapped(lambda part: part.to(device))

    def _mapped(self, change: Callable[[Tensor], Any]) -> BatchNoise:
        return replace(self, **{name: change(part) for name, part in vars(self).items() if isinstance(part, Tensor)})

    def times(self, factor: Tensor | float) -> BatchNoise:
        """The same noise with `factor` times the variance."""
        return replace(self, intercept=self.intercept * factor, gain=self.gain * factor)

    def with_added(self, share: float) -> BatchNoise:
        """The noise after `share` times `spread` has been added to it."""
        more = self.times(1 + share**2)
        return replace(more, intercept=more.intercept + share**2 * ANSCOMBE * self.gain.square())

    def variance(self, x: Tensor) -> Tensor:
        if self.speckle:
            return self.intercept * x.square()
        return (self.intercept + self.gain * x).clamp(min=0)

    @property
    def transposed_conditioning(self) -> Tensor:
        return self.conditioning.unflatten(1, (-1, 2)).flip(2).flatten(1)

    @property
    def stripe_share(self) -> Tensor:
        """The variance of row and column offsets, over that of the other noise."""
        return self.conditioning[:, 4:].square().sum(1)[:, None, None, None]

    def unbiased_variance(self, y: Tensor) -> Tensor:
        """Of additive noise, stripes included. It is linear in y, so y's own noise does not bias it."""
        return self.intercept * (1 + self.stripe_share) + self.gain * y

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        """The τ of ``E[(y - x) g(y)] = E[τ g'(y)]``, given a guess of x."""
        variance = self.variance(x)
        photon_share = (1 - self.read_variance / (variance + 1e-6)).clamp(min=0)
        return variance + self.skew * photon_share * (y - x)

    def spread(self, x: Tensor) -> Tensor:
        """A standard deviation that stays positive in the dark."""
        return (self.variance(x) + ANSCOMBE * self.gain.square()).sqrt()

    def stabilise(self, y: Tensor) -> Tensor:
        """Map y so that its noise has a variance near 1 at any brightness."""
        if self.speckle:
            logs = y.clamp(min=1e-12).log()
            around = functional.avg_pool2d(logs, 5, 1, 2, count_include_pad=False)
            shift, spread = self._log_moments()
            return (logs.maximum(around - 4) - shift) / spread  # the logarithm's tail is cut
        # The generalised Anscombe transform, in a form that holds at gain 0, and linear
        # below the brightness at which the variance line reaches zero.
        above = y.maximum(-self.intercept / self.gain.clamp(min=1e-12))
        spread = self.spread(above)
        return 2 * above / (spread + self._spread_at_zero()) + (y - above) / spread

    def unstabilise(self, u: Tensor) -> Tensor:
        if self.speckle:
            return (u * self._log_moments()[1]).exp()
        at_zero, least = self._spread_at_zero(), ANSCOMBE**0.5 * self.gain
        above = u.maximum(2 * (least - at_zero) / self.gain.clamp(min=1e-12))
        return above * (at_zero + self.gain * above / 4) + (u - above) * least

    def point_targets(self, y: Tensor) -> Tensor:
        """Pixels too far above those around them for speckle. Such a scatterer is steady, so it is kept."""
        logs = y.clamp(min=1e-12).log()
        around = functional.avg_pool2d(self.stabilise(y), 5, 1, 2, count_include_pad=False) * self._log_moments()[1]
        return logs - around > POINT_TARGET

    def skewness(self, y: Tensor) -> Tensor:
        """How far from Gaussian the noise is: 1 / √photons, or -1 / √looks."""
        if self.speckle:
            return -self.intercept.sqrt().expand_as(y)
        return self.gain / self.spread(y)

    def draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Gaussian noise of unit variance with this correlation, plus its stripes."""
        count, planes, height, width = like.shape

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)

        if self.white:
            return normal(*like.shape)
        margin = 2 * KERNEL_RADIUS
        white = normal(planes, count, height + margin, width + margin)
        coloured = functional.conv2d(white, self.kernel, groups=count).transpose(0, 1)
        rows, columns = self.conditioning[:, 4:, None, None, None].unbind(1)
        return coloured + rows * normal(count, planes, height, 1) + columns * normal(count, planes, 1, width)

    def _spread_at_zero(self) -> Tensor:
        return (self.intercept + ANSCOMBE * self.gain.square()).sqrt()

    def _log_moments(self) -> tuple[Tensor, Tensor]:
        looks = 1 / self.intercept
        return looks.digamma() - looks.log(), looks.polygamma(1).sqrt()


def _standard_line(model: NoiseModel) -> tuple[float, float, float, float]:
    if model.looks:
        return 1 / float(model.looks), 0.0, 0.0, 0.0
    return (
        1.0,
        float(model.gain / model.sigma),
        float(model.skew / model.sigma),
        float(model.read_noise / model.sigma) ** 2,
    )


def _conditioning(model: NoiseModel) -> list[float]:
    lags = [model.correlation_at(*lag) for lag in ((1, 0), (0, 1), (2, 0), (0, 2))]
    return [*lags, float(model.row_sigma / model.sigma), float(model.column_sigma / model.sigma)]
