"""Noise models as tensors, for the denoising network and its losses.

A batch holds several images, called patches, and each patch can have different noise. So the first axis of every tensor
here has one row for each patch, or a single row that serves them all. Each family (kind) of noise has a subclass of
`BatchNoise`: Poisson-Gaussian, Rician and speckle.

Throughout, y is the noisy image, x is the clean image or an estimate of it, and h is the denoiser. Images have the
shape (patch, component, height, width), where a component is a colour, or the real or imaginary part of complex data.
Stripes are random offsets that a whole row or column of pixels shares.

Everything is in standard units, ``(value - origin) / unit``. For most families the origin is the typical brightness and
the unit is the noise's standard deviation there, so a camera's gain and offset have gone and float32 is precise enough.
torch is imported where it is used, since it is slow to load and the NumPy noise models do not need it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from napari_esure.noise.autocorrelation import KERNEL_RADIUS, SpatialNoise, correlating_kernel
from napari_esure.noise.conditioning import Conditioning, compute_conditioning_row
from napari_esure.settings import Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# The step of the finite difference with which a denoiser is probed, in standard deviations of the noise. It is fixed at
# the default value of the setting `epsilon`, and does not follow a value that the user sets for training.
PROBE_STEP = Settings.epsilon


class Probe(NamedTuple):
    """A random change of the noisy image, which shows how much of the noise a denoiser lets through.

    The denoiser's response to it is Δ = h(y + step) - h(y).

    Attributes
    ----------
    step
        What is added to y.
    weight
        ``weight * Δ`` has the same mean as ``(y - x) h(y)``, the covariance of the noise with the result.
    variance_weight
        The mean of ``variance_weight * (Δ - drift)²`` is the variance of h(y).
    drift
        The mean of the step.
    """

    step: Tensor
    weight: Tensor
    variance_weight: Tensor
    drift: Tensor | float = 0.0


class BatchSource(SpatialNoise, Protocol):
    """What a batch needs of a noise model. Every `NoiseModel` has it."""

    @property
    def batch(self) -> type[BatchNoise]:
        """The subclass of `BatchNoise` for the model's family."""

    def standard_parameters(self) -> dict[str, ArrayLike]:
        """Return by name the values of the fields that the `batch` class adds to `BatchNoise`, in standard units."""


@dataclass(frozen=True)
class BatchNoise:
    """The noise of each patch of a batch.

    A family's subclass adds its parameters as fields, which broadcast against (patch, component, height, width).

    Attributes
    ----------
    shows_detail
        Whether, under this family's noise, a rough patch is likely to hold more of the specimen than a smooth one. If
        so, training draws rough patches more often. If not, it draws patches without regard to their roughness.
    kernel
        The filter that gives white noise each patch's correlation, as (patch, 1, height, width).
    conditioning
        The numbers that tell the network of the correlation and the stripes.
    is_white
        Whether every patch's noise is uncorrelated and free of stripes.
    scale
        The map of factors on the standard deviation that `with_map` has applied, or None if the noise does not vary
        with position. The family's parameters already include these factors.
    """

    shows_detail: ClassVar[bool] = True

    kernel: Tensor
    conditioning: Conditioning
    is_white: bool
    scale: Tensor | None

    @staticmethod
    def from_models(patches: Sequence[Sequence[BatchSource]]) -> BatchNoise:
        """Make a batch from noise models of one family, given for each patch and each of its components.

        The correlation and the stripes of a patch's first component are used for all its components.
        """
        import torch

        def to_tensor(values: Any) -> Tensor:
            return torch.from_numpy(np.array(values, np.float32))

        by_model = [model.standard_parameters() for patch in patches for model in patch]
        parameters = {}
        for name in by_model[0]:
            maps = [np.atleast_2d(values[name]) for values in by_model]
            parameters[name] = to_tensor(np.broadcast_arrays(*maps)).unflatten(0, (len(patches), -1))

        first_models = [patch[0] for patch in patches]
        kernel = to_tensor([correlating_kernel(model.autocorrelation) for model in first_models])
        conditioning = Conditioning(to_tensor([compute_conditioning_row(model) for model in first_models]))
        is_white = not conditioning.values.any()
        batch_class = first_models[0].batch
        return batch_class(kernel[:, None], conditioning, is_white, scale=None, **parameters)

    @staticmethod
    def join(noises: Sequence[BatchNoise], counts: Sequence[int]) -> BatchNoise:
        """Join the noises of single patches into a batch, in which ``noises[i]`` serves ``counts[i]`` patches.

        They must be of one family. If all are the same object it is returned as it is, since its one row broadcasts.
        """
        import torch

        first = noises[0]
        if all(noise is first for noise in noises):
            return first

        tensors = [noise._tensors() for noise in noises]

        def join_field(name: str) -> Tensor:
            rows = torch.broadcast_tensors(*(each[name] for each in tensors))
            return torch.cat([row.expand(count, *row.shape[1:]) for row, count in zip(rows, counts, strict=True)])

        batch = first._with_tensors({name: join_field(name) for name in tensors[0]})
        return replace(batch, is_white=all(noise.is_white for noise in noises))

    # A family must define the following methods.

    def variance(self, x: Tensor) -> Tensor:
        """Return the variance of the noise at each pixel of the clean image x, without stripes."""
        raise NotImplementedError

    def scale_variance(self, factor: Tensor | float) -> Self:
        """Return the same noise with `factor` times the variance."""
        raise NotImplementedError

    def stabilise(self, y: Tensor) -> Tensor:
        """Apply a variance-stabilising transform, after which the noise has a variance near 1 at any brightness."""
        raise NotImplementedError

    def unstabilise(self, u: Tensor) -> Tensor:
        """Map a stabilised image u, from which the network has removed the noise, back to standard units."""
        raise NotImplementedError

    def skewness(self, y: Tensor) -> Tensor:
        """Return a measure of the noise's asymmetry at each pixel, which is one of the network's inputs.

        It is 0 for Gaussian noise. Poisson-Gaussian noise gives its skewness before `stabilise`, and speckle gives its
        skewness after.
        """
        raise NotImplementedError

    # A family may override the following methods.

    def std(self, x: Tensor) -> Tensor:
        """Return the standard deviation at each pixel. A family whose variance can be 0 keeps it positive."""
        return self.variance(x).sqrt()

    def added_std(self, x: Tensor) -> Tensor:
        """Return the reference standard deviation for the extra noise that training adds to the network's input.

        The eSURE loss (the extended form of Stein's unbiased risk estimate) adds noise of a fraction of this size.
        """
        return self.std(x)

    def with_added(self, fraction: float) -> Self:
        """Return the noise after more has been added, whose standard deviation is `fraction` times `added_std`."""
        return self.scale_variance(1 + fraction**2)

    def unbiased_variance(self, y: Tensor, x: Tensor) -> Tensor:
        """Estimate the variance at each pixel, stripes included, given an estimate of x."""
        return self.variance(x) * (1 + self.stripe_fraction)

    def stein_weight(self, y: Tensor, x: Tensor) -> Tensor:
        """Return the τ of Stein's identity ``E[(y - x) h(y)] = E[τ h'(y)]``, given an estimate of x.

        For Gaussian noise it is the variance.
        """
        return self.variance(x)

    def probe(self, y: Tensor, x: Tensor, generator: torch.Generator) -> Probe:
        """Draw a small step with the noise's own correlation, for a finite difference of the denoiser at y."""
        direction = self.draw(y, generator)
        size = PROBE_STEP * self.std(x)
        return Probe(
            step=size * direction,
            weight=self.stein_weight(y, x) * direction / size,
            variance_weight=self.variance(x) / size.square(),
        )

    def loss_weight(self, x: Tensor) -> Tensor | float:
        """Return the weight of each pixel in the training loss."""
        return 1.0

    def correct_bias(self, y: Tensor, restored: Tensor) -> Tensor:
        """Return the final result, given the network's output `restored`, which estimates the mean of y.

        This is a family's last step. Rician noise removes its floor here, and speckle puts back point targets.
        """
        return restored

    def expected_value(self, result: Tensor) -> Tensor:
        """Return the mean of y if `result` is the true signal."""
        return result

    # The following methods are the same for every family.

    def with_map(self, scale: Tensor) -> Self:
        """Return the noise with its standard deviation multiplied by a map."""
        total_scale = scale if self.scale is None else scale * self.scale
        return replace(self.scale_variance(scale.square()), scale=total_scale)

    def resize_maps(self, pool: Callable[[Tensor], Tensor]) -> Self:
        """Return the noise of resized images, by applying the resizing `pool` to each parameter that is a map."""
        if self.scale is None:
            return self
        map_shape = self.scale.shape[-2:]

        def resize(tensor: Tensor) -> Tensor:
            is_map = tensor.ndim == 4 and tensor.shape[2:] == map_shape
            return pool(tensor) if is_map else tensor

        # The kernel is no map, even if it happens to have the shape of one.
        return replace(self._map_tensors(resize), kernel=self.kernel)

    def select(self, rows: Tensor) -> Self:
        """Return the noise of the patches that `rows` indexes."""
        return self._map_tensors(lambda tensor: tensor[rows])

    def to(self, device: torch.device) -> Self:
        """Return the noise with its tensors on a device."""
        return self._map_tensors(lambda tensor: tensor.to(device))

    def _map_tensors(self, function: Callable[[Tensor], Any]) -> Self:
        return self._with_tensors({name: function(tensor) for name, tensor in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        """Return the tensor that each field holds, by the field's name."""
        parts = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "is_white"}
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
        """Return the variance of the mean of `side` × `side` pixels, as a fraction of one pixel's variance.

        Correlations beyond a distance of two pixels are ignored.
        """
        lag_one = self.conditioning.lag_one
        lag_two = self.conditioning.lag_two
        # Along each axis, the correlation raises the variance of a mean by this factor. A negative correlation could
        # bring the factor to 0 or below, so the clamp treats such noise as white.
        inflation = (1 + 2 * lag_one * (1 - 1 / side) + 2 * lag_two * (1 - 2 / side)).clamp(min=1)
        return inflation.prod(1)[:, None, None, None] / side**2 + self.stripe_fraction / side

    def draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Draw Gaussian noise of unit variance with this correlation, plus its stripes.

        The result has the shape, type and device of the tensor `like`, whose values are not used.
        """
        from torch.nn.functional import conv2d

        def draw_normal(*shape: int) -> Tensor:
            return like.new_empty(shape).normal_(generator=generator)

        if self.is_white:
            return draw_normal(*like.shape)
        patches, components, height, width = like.shape
        margin = 2 * KERNEL_RADIUS
        # The patches take the place of channels, so that a grouped convolution gives each its own kernel.
        white = draw_normal(components, patches, height + margin, width + margin)
        correlated = conv2d(white, self.kernel.expand(patches, -1, -1, -1), groups=patches).transpose(0, 1)
        row_std, column_std = self.conditioning.stripes[..., None, None, None].unbind(1)
        row_offsets = row_std * draw_normal(patches, components, height, 1)
        column_offsets = column_std * draw_normal(patches, components, 1, width)
        return correlated + row_offsets + column_offsets
