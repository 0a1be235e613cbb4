"""The last stage of restoring: back to the data's units, registered if asked, and in the result's type.

Tensors are (plane, component, y, x).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.arrays import AnyArray, array_namespace, may_have
from napari_esure.data.boxes import clip_box, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.correction import undo_corrections
from napari_esure.data.motion import attach_weights, divide_by_weights, resample
from napari_esure.data.stack import Box
from napari_esure.data.validity import find_invalid
from napari_esure.inference.blocks import Block, decode

FINEST_RESOLVED = 2**21  # in σ; beyond it float32 has steps of more than σ / 8


class OutputBlock(NamedTuple):
    """What is copied back from the device. The planes are (plane, sample, y, x), in the result's type."""

    result: AnyArray
    residual: AnyArray | None = None
    outliers: AnyArray = 0  # how many pixels were hot, dead or struck
    largest: AnyArray = 0.0  # of the network's output, which shows whether all of it is finite

    def copy_to_host(self) -> OutputBlock:
        """Wait for the device, and return the same as NumPy arrays."""
        return OutputBlock(*(each.cpu().numpy() if isinstance(each, Tensor) else each for each in self))


@dataclass(frozen=True)
class OutputStage:
    """How a channel's result is wanted. A `strength` under 1 mixes the input back in."""

    analysis: ChannelAnalysis
    strength: float = 1.0
    with_residual: bool = False

    def needed_for(self, box: Box) -> Box:
        """Return the part of the planes from which a box of the result is taken."""
        motion = self.analysis.motion
        if motion is None or not self.analysis.is_registered:
            return box
        return clip_box(motion.around(box), self.analysis.channel.plane_shape)

    def convert_input(self, stored: Tensor, indices: Sequence[Index], held: Box, box: Box) -> OutputBlock:
        """Deliver a box of planes that no network has touched. `stored` covers `held`."""
        recorded = decode(self.analysis, stored)
        invalid = find_invalid(recorded)[:, None] if self.analysis.is_registered else None
        return OutputBlock(*self._finish(stored, recorded, recorded, invalid, indices, held, box))

    def convert_output(
        self, block: Block, output: Tensor, indices: Sequence[Index], held: Box, box: Box
    ) -> OutputBlock:
        """Deliver a box of the stages' output. That and the block cover `held`."""
        recorded = decode(self.analysis, block.stored)
        is_outlier = (block.removed != 0).any(1, keepdim=True)
        is_kept = block.invalid | is_outlier if self.analysis.keeps_outliers else block.invalid
        restored = self._in_data_units(block, output, recorded, held)
        if may_have(is_kept):
            restored = recorded.where(is_kept.to(recorded.device), restored)
        invalid = block.invalid.to(recorded.device)
        result, residual = self._finish(block.stored, recorded, restored, invalid, indices, held, box)
        own = ..., *relative_box(box, held)
        return OutputBlock(result, residual, is_outlier[own].count_nonzero(), output[own].abs().amax())

    def register(self, planes: AnyArray, invalid: AnyArray, indices: Sequence[Index], held: Box, box: Box) -> AnyArray:
        """Return a box of planes, without their motion if that was asked for.

        Where the scene has left the frame, its edge is repeated.
        """
        analysis = self.analysis
        if analysis.motion is None or not analysis.is_registered:
            return planes[..., *relative_box(box, held)]
        xp = array_namespace(planes)
        shifts = analysis.motion.of_planes(analysis.channel, indices)
        # Marks and labels have no values in between, so they move by whole pixels.
        nearest = resample(planes, held, box, np.round(shifts), beyond="edge")
        if not analysis.is_noisy:
            return nearest
        kernel = analysis.noise[0].traits.interpolation
        registered = divide_by_weights(
            resample(attach_weights(xp.where(invalid, np.nan, planes)), held, box, shifts, kernel, "edge")
        )
        return xp.where(xp.isnan(registered), nearest, registered)

    def _in_data_units(self, block: Block, output: Tensor, like: Tensor, held: Box) -> Tensor:
        analysis = self.analysis
        if block.values is None:
            restored = analysis.from_standard(output.to(like.device).to(like.dtype))
        else:  # float32 holds the change, if not the values
            change = (output - block.standard).where(block.standard.abs() < FINEST_RESOLVED, 0)
            restored = block.values + analysis.change_from_standard(change.to(like.device).to(like.dtype))
        result: Tensor = undo_corrections(restored, held, analysis.channel.corrections)
        return result

    def _finish(
        self,
        stored: Tensor,
        recorded: Tensor,
        restored: Tensor,
        invalid: Tensor | None,
        indices: Sequence[Index],
        held: Box,
        box: Box,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result and any residual."""
        encoding = self.analysis.channel.encoding
        own = ..., *relative_box(box, held)
        result = self._encode(self.register(restored, invalid, indices, held, box))
        if 0 < self.strength < 1:
            result = blend(result, self._encode(self.register(recorded, invalid, indices, held, box)), self.strength)
        residual = None
        if self.with_residual:  # of the result as it would be with its motion
            moving = blend(self._encode(restored[own]), self._encode(recorded[own]), self.strength)
            residual = self._encode(encoding.residual(recorded[own], encoding.decode(moving)))
        return self._with_marks(result, stored[own]), residual

    def _encode(self, planes: Tensor) -> Tensor:
        channel = self.analysis.channel
        samples: Tensor = channel.encoding.encode(planes).to(getattr(torch, channel.result_dtype.name))
        return samples

    def _with_marks(self, result: Tensor, stored: Tensor) -> Tensor:
        """Give the pixels that have no value the stack's own marks for that."""
        is_missing = ~result.isfinite()
        if not may_have(is_missing):
            return result
        if self.analysis.is_registered or stored.is_complex() != result.is_complex():
            return result.masked_fill(is_missing, self.analysis.channel.stack.extras.get("nodata", np.nan))
        return stored.to(result.dtype).where(is_missing, result)


def blend(restored: AnyArray, original: AnyArray, strength: float) -> AnyArray:
    """Return a result with some of the input mixed back in. Marks for missing pixels, which both have, stay exact."""
    with np.errstate(invalid="ignore"):
        mixture = strength * restored + (1 - strength) * original
    return array_namespace(restored).where(restored == original, original, mixture)
