"""The stages that turn noisy planes into denoised ones: the network, and the refits that follow it.

The refits give back what the network shrinks: onsets and brief events in a movie (`refits.py`), and the local sum of
the intensity, or flux (`flux.py`). Restoring, the error estimate, the training curve, deconvolution and export all call
this one assembly, so that they agree.

Before the network, `chance.py` lowers the peaks of a movie's noise that it could take for events.

A refit is a local regression of the residual (the input less the result), whose fit is added to the result. An onset
is a structure that has just lit up. An image has one component if grey, two if complex and three if RGB.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.inference.chance import lower_chance_peaks
from napari_esure.inference.flux import choose_window_cells, refit_flux
from napari_esure.inference.refits import average_nearest, refit_events, refit_onsets
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.model import GRID, Model
from napari_esure.noise.batch import BatchNoise

# The order in which further passes take the flips and transposes of `networks/orientations.py`. The four rotations come
# first, since their errors differ most, and so average out best.
ORIENTATION_ORDER = (0, 6, 3, 5, 1, 2, 4, 7)


@dataclass(frozen=True)
class Stages:
    """A model and its refits, as a function that restores planes of any size.

    Planes are tensors of (plane, component, y, x) in standard units, in which the noise's standard deviation is 1 at
    the mean brightness. Channels whose stages are equal can share a batch.

    Attributes
    ----------
    model : Model
        The trained network.
    orientations : tuple of int
        The flips and transposes over which the network's result is averaged.
    low_precision : bool
        Whether the network's layers use bfloat16.
    follows_phase : bool
        Whether complex values have a local phase, which is taken out first.
    refits_onsets : bool
        Whether onsets are refitted. That suits data that are not complex, if their neighbouring planes may be in time.
    flux_cells : int or None
        The side of the window over which flux is conserved, in cells of `GRID` pixels; or None if it is not conserved.
    period : tuple of two ints
        The period of the sensor's colour mosaic along Y and X, in pixels.
    """

    model: Model
    orientations: tuple[int, ...] = (0,)
    low_precision: bool = False
    follows_phase: bool = False
    refits_onsets: bool = False
    flux_cells: int | None = None
    period: tuple[int, int] = (1, 1)

    @classmethod
    def for_channel(
        cls, model: Model, analysis: ChannelAnalysis, passes: int = 1, low_precision: bool = False
    ) -> Stages:
        """Return the stages that suit a channel, with the network averaged over `passes` flips and transposes."""
        channel = analysis.channel
        noise = analysis.noise[0]
        axis = analysis.context_axis
        flux_cells = None
        if noise.traits.conserves_flux:
            flux_cells = choose_window_cells(noise, has_neighbours=axis is not None)
        # A correction of the detector has a period other than (1, 1) if it is for a repeating pattern, like a mosaic.
        periods = [correction.period for correction in channel.corrections]
        return cls(
            model,
            ORIENTATION_ORDER[:passes],
            low_precision,
            follows_phase=analysis.phase is None,
            refits_onsets=channel.encoding.is_real and analysis.has_context_in_time,
            flux_cells=flux_cells,
            period=max(periods, key=math.prod, default=(1, 1)),
        )

    def for_probing(self) -> Stages:
        """Return these stages with one pass in float32, so that their response to a small change can be measured."""
        return replace(self, orientations=(0,), low_precision=False)

    def __call__(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None = None, flux: Tensor | None = None
    ) -> Tensor:
        """Return the output of `mean`, corrected for any bias that the noise causes, such as the Rician noise floor."""
        return noise.correct_bias(y, self.mean(y, noise, neighbours, flux))

    def mean(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None = None, flux: Tensor | None = None
    ) -> Tensor:
        """Estimate the expected value of each pixel of `y`, which is the true signal unless the noise is biased.

        Parameters
        ----------
        y : tensor of (plane, component, y, x)
            The noisy planes.
        noise : BatchNoise
            Their noise.
        neighbours : Neighbours, optional
            The means of their neighbouring planes. Without them, onsets and events are not refitted.
        flux : tensor like `y`, optional
            The planes whose local sums are conserved. By default they are `y`.
        """
        height = y.size(-2)
        width = y.size(-1)
        y = pad_to_grid(y)
        noise = noise.resize_maps(pad_to_grid)

        model = copy.copy(self.model)  # a shallow copy, which shares the weights but has its own flags
        model.low_precision = self.low_precision
        model.follows_phase = self.follows_phase
        restored: Tensor
        if neighbours is None:
            restored = model(y, noise, None, *self.orientations)
        else:
            neighbours = Neighbours(pad_to_grid(neighbours.planes), pad_to_grid(neighbours.counts))
            nearest = average_nearest(y, neighbours)
            restored = model(lower_chance_peaks(y, noise, nearest), noise, neighbours, *self.orientations)
            if self.refits_onsets:
                restored = refit_onsets(y, restored, noise, neighbours)
            restored = refit_events(y, restored, noise, neighbours, nearest)
        if self.flux_cells is not None:
            flux = y if flux is None else pad_to_grid(flux)
            restored = refit_flux(flux, restored, noise, self.flux_cells, self.period)
        return restored[:, :, :height, :width]


def pad_to_grid(planes: Tensor) -> Tensor:
    """Mirror the last rows and columns, until the sides are multiples of the network's grid.

    The mirrored pixels are looked up by index. The padding of torch and ONNX reflects only once, which is too little
    for a side that is shorter than its margin.
    """
    for axis in (planes.ndim - 2, planes.ndim - 1):
        side = planes.size(axis)
        margin = (GRID - side % GRID) % GRID
        # An exported graph must pad whatever size it is given later, so a trace never skips this.
        if torch.jit.is_tracing() or margin:  # type: ignore[attr-defined,no-untyped-call]
            indices = torch.arange(side - 1, side + margin, device=planes.device)
            # The period of the mirrored sequence. The clamp is for a side of one pixel, which would give 0.
            period = (2 * side - 2 + torch.zeros_like(indices)).clamp(min=1)
            indices = indices % period
            mirrored = planes.index_select(axis, indices.where(indices < side, period - indices))
            planes = torch.cat([planes.narrow(axis, 0, side - 1), mirrored], axis)
    return planes
