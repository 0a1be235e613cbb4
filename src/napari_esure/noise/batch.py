"""Noise models as tensors, one row for each patch of a batch.

Everything here is in standard units, ``(y - origin) / unit``, in which a camera's gain and offset have gone and
float32 is precise enough. torch is imported where it is used, since measuring the noise does without it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from napari_esure.noise.autocorrelation import KERNEL_RADIUS, correlating_kernel
from napari_esure.noise.conditioning import Conditioning, compute_conditioning_row
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

EPSILON = Settings.epsilon  # the default step of a finite difference, in σ


class Probe(NamedTuple):
    """With Δ = h(y + step) - h(y), ``weight * Δ`` has the mean of ``(y - x) h(y)``.

    ``gain * (Δ - drift)²`` has that of the variance of h(y). The drift is the step's own mean.
    """

    step: Tensor
    weight: Tensor
    gain: Tensor
    drift: Tensor | float = 0.0


@dataclass(frozen=True)
class BatchNoise:
    """A family adds its parameters, which broadcast against (patch, component, y, x)."""

    shows_detail: ClassVar[bool] = True  # whether a rough patch is likely to hold more of the specimen

    kernel: Tensor  # patch, 1, y, x
    conditioning: Conditioning
    white: bool
    scale: Tensor | None  # the map of σ that the parameters include, if there is one

    @staticmethod
    def from_models(patches: Sequence[Sequence[NoiseModel]]) -> BatchNoise:
        """Collect the models of each patch's components; these share the first's correlation."""
        import torch

        def tensor(values: Any) -> Tensor:
            return torch.from_numpy(np.array(values, np.float32))

        each, firsts = [m.standard_parameters() for patch in patches for m in patch], [patch[0] for patch in patches]
        maps = {name: np.broadcast_arrays(*(np.atleast_2d(own[name]) for own in each)) for name in each[0]}
        parameters = {name: tensor(values).unflatten(0, (len(patches), -1)) for name, values in maps.items()}
        kernel = tensor([correlating_kernel(model.autocorrelation) for model in firsts])
        conditioning = Conditioning(tensor([compute_conditioning_row(model) for model in firsts]))
        is_white = not conditioning.values.any()
        return firsts[0].batch(kernel[:, None], conditioning, is_white, None, **parameters)

    @staticmethod
    def join(noises: Sequence[BatchNoise], counts: Sequence[int]) -> BatchNoise:
        """Return the noise of a batch in which each of these, of one row and one family, serves so many planes."""
        import torch

        first = noises[0]
        if all(noise is first for noise in noises):
            return first

        tensors = [noise._tensors() for noise in noises]

        def joined(name: str) -> Tensor:
            rows = torch.broadcast_tensors(*(each[name] for each in tensors))
            return torch.cat([row.expand(count, *row.shape[1:]) for row, count in zip(rows, counts, strict=True)])

        batch = first._with_tensors({name: joined(name) for name in tensors[0]})
        return replace(batch, white=all(noise.white for noise in noises))

    # A family defines these.

    def variance(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def scale_variance(self, factor: Tensor | float) -> Self:
        """The same noise with `factor` times the variance."""
        raise NotImplementedError

    def stabilise(self, y: Tensor) -> Tensor:
        """Map y so that its noise has a variance near 1 at any brightness."""
        raise NotImplementedError

    def unstabilise(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def skewness(self, y: Tensor) -> Tensor:
        """How far from Gaussian the stabilised noise is, which the network is told."""
        raise NotImplementedError

    # It may override these.

    def std(self, x: Tensor) -> Tensor:
        """A standard deviation that stays positive in the dark."""
        return self.variance(x).sqrt()

    def added_std(self, x: Tensor) -> Tensor:
        """What the noise that eSURE adds is a share of."""
        return self.std(x)

    def with_added(self, share: float) -> Self:
        """The noise after `share` times `added_std` has been added to it."""
        return self.scale_variance(1 + share**2)

    def unbiased_variance(self, y: Tensor, x: Tensor) -> Tensor:
        """Stripes included, given a guess of x."""
        return self.variance(x) * (1 + self.stripe_fraction)

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        """The τ of ``E[(y - x) g(y)] = E[τ g'(y)]``, given a guess of x."""
        return self.variance(x)

    def probe(self, y: Tensor, x: Tensor, generator: torch.Generator) -> Probe:
        direction, size = self.draw(y, generator), EPSILON * self.std(x)
        return Probe(size * direction, self.stein_weight(y, x) * direction / size, self.variance(x) / size.square())

    def loss_weight(self, x: Tensor) -> Tensor | float:
        return 1.0

    def correct_bias(self, y: Tensor, restored: Tensor) -> Tensor:
        """The result, from the network's."""
        return restored

    def expected(self, result: Tensor) -> Tensor:
        """The mean of y, if this result is true."""
        return result

    # The rest is the same for all.

    def with_map(self, scale: Tensor) -> Self:
        """With σ multiplied by a map."""
        return replace(self.scale_variance(scale.square()), scale=scale if self.scale is None else scale * self.scale)

    def resize_maps(self, pool: Callable[[Tensor], Tensor]) -> Self:
        """With any maps among its parameters resized, as the images are."""
        if self.scale is None:
            return self
        size = self.scale.shape[-2:]
        return replace(
            self._changed(lambda part: pool(part) if part.ndim == 4 and part.shape[2:] == size else part),
            kernel=self.kernel,
        )

    def select(self, rows: Tensor) -> Self:
        return self._changed(lambda part: part[rows])

    def to(self, device: torch.device) -> Self:
        return self._changed(lambda part: part.to(device))

    def _changed(self, change: Callable[[Tensor], Any]) -> Self:
        return self._with_tensors({name: change(part) for name, part in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        """Return the tensor that each field holds, by the field's name."""
        parts = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "white"}
        parts["conditioning"] = self.conditioning.values
        return {name: part for name, part in parts.items() if part is not None}

    def _with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        """Return a copy that holds other tensors, which are named as `_tensors` names them."""
        parts: dict[str, Any] = {**tensors, "conditioning": Conditioning(tensors["conditioning"])}
        return replace(self, **parts)

    @property
    def has_bias_correction(self) -> bool:
        """Whether the family overrides `correct_bias`, so that the result differs from the network's output."""
        return type(self).correct_bias is not BatchNoise.correct_bias

    @property
    def stripe_fraction(self) -> Tensor:
        """The variance of row and column offsets, over that of the other noise."""
        return self.conditioning.stripes.square().sum(1)[:, None, None, None]

    def variance_of_mean(self, side: float) -> Tensor:
        """Over a square box, as a share of a pixel's."""
        first = self.conditioning.lag_one
        second = self.conditioning.lag_two
        along = (1 + 2 * first * (1 - 1 / side) + 2 * second * (1 - 2 / side)).clamp(min=1)
        return along.prod(1)[:, None, None, None] / side**2 + self.stripe_fraction / side

    def draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Gaussian noise of unit variance with this correlation, plus its stripes."""
        from torch.nn.functional import conv2d

        def normal(*shape: int) -> Tensor:
            return like.new_empty(shape).normal_(generator=generator)

        if self.white:
            return normal(*like.shape)
        (count, planes, height, width), margin = like.shape, 2 * KERNEL_RADIUS
        white = normal(planes, count, height + margin, width + margin)
        coloured = conv2d(white, self.kernel.expand(count, -1, -1, -1), groups=count).transpose(0, 1)
        rows, columns = self.conditioning.stripes[..., None, None, None].unbind(1)
        return coloured + rows * normal(count, planes, height, 1) + columns * normal(count, planes, 1, width)
