"""The network, and the refits that follow it.

Restoring, the error estimate, the training curve, deconvolution and export all call this one assembly.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.inference.flux import refit_flux, window_cells
from napari_esure.inference.refits import refit_events, refit_onsets
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.model import GRID, Model
from napari_esure.noise.batch import BatchNoise

ORIENTATION_ORDER = (0, 6, 3, 5, 1, 2, 4, 7)  # quarter turns first, whose errors differ most


@dataclass(frozen=True)
class Stages:
    """Restores planes of any size, as (plane, component, y, x) in standard units. Equal stages can share a batch.

    Attributes
    ----------
    orientations
        The flips and transposes over which the network's result is averaged.
    low_precision
        Whether the network's layers use bfloat16.
    follows_phase
        Whether complex values have a local phase, which is taken out first.
    refits_onsets
        Whether the context lies along time.
    flux_cells
        The window over which flux is conserved, or None if it is not.
    period
        That of the sensor's mosaic.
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
        """Return the stages that suit a channel."""
        channel = analysis.channel
        noise = analysis.noise[0]
        axis = analysis.context_axis
        return cls(
            model,
            ORIENTATION_ORDER[:passes],
            low_precision,
            follows_phase=analysis.phase is None,
            refits_onsets=channel.encoding.has_offset and channel.stack.may_be_time(axis or ""),
            flux_cells=window_cells(noise, has_neighbours=axis is not None) if noise.traits.conserves_flux else None,
            period=max((each.period for each in channel.corrections), key=math.prod, default=(1, 1)),
        )

    def for_probing(self) -> Stages:
        """Return the same with one pass in float32, in which a small change to the input can be followed."""
        return replace(self, orientations=(0,), low_precision=False)

    def __call__(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None = None, flux: Tensor | None = None
    ) -> Tensor:
        """Return the result: `mean`, after the last step of the noise's family."""
        return noise.correct_bias(y, self.mean(y, noise, neighbours, flux))

    def mean(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None = None, flux: Tensor | None = None
    ) -> Tensor:
        """Return the estimate of the planes' mean over the noise. It has the local sums of `flux`, or else of `y`."""
        height, width = y.size(-2), y.size(-1)
        y = pad_to_grid(y)
        noise = noise.resize_maps(pad_to_grid)
        if neighbours is not None:
            neighbours = Neighbours(*map(pad_to_grid, neighbours))

        model = copy.copy(self.model)  # it shares the weights
        model.low_precision = self.low_precision
        model.follows_phase = self.follows_phase
        restored: Tensor = model(y, noise, neighbours, *self.orientations)
        if neighbours is not None:
            if self.refits_onsets:
                restored = refit_onsets(y, restored, noise, neighbours)
            restored = refit_events(y, restored, noise, neighbours)
        if self.flux_cells is not None:
            flux = y if flux is None else pad_to_grid(flux)
            restored = refit_flux(flux, restored, noise, self.flux_cells, self.period)
        return restored[:, :, :height, :width]


def pad_to_grid(planes: Tensor) -> Tensor:
    """Mirror the last rows and columns, until the sides are multiples of the network's grid.

    It goes by indices, since torch and ONNX reflect only once, which is too little for a short side.
    """
    for axis in (planes.ndim - 2, planes.ndim - 1):
        side = planes.size(axis)
        margin = (GRID - side % GRID) % GRID
        if torch.jit.is_tracing() or margin:  # type: ignore[attr-defined,no-untyped-call]
            places = torch.arange(side - 1, side + margin, device=planes.device)
            period = (2 * side - 2 + torch.zeros_like(places)).clamp(min=1)
            places = places % period
            mirrored = planes.index_select(axis, places.where(places < side, period - places))
            planes = torch.cat([planes.narrow(axis, 0, side - 1), mirrored], axis)
    return planes
