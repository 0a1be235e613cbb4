"""The last stage of restoring: turning the network's output into the result that the user gets.

The output is in standard units, in which the noise's standard deviation σ is 1 at the mean brightness. It is taken back
to the data's units, registered and blended with the input if that was asked for, and cast to the result's type.

To register is to undo the stack's rigid motion.

The same pixels pass through these forms:

============  ==========================================================================================
`stored`      the input as the stack holds it, as samples: the stored values of a pixel, in their own type
`recorded`    the input in the data's units, as components: one if grey, two if complex, three if RGB
`output`      the denoised components, in standard units
`restored`    the denoised components, in the data's units
`result`      `restored` after it is registered, blended and turned back into samples, as the user gets it
============  ==========================================================================================

Tensors are (plane, component or sample, y, x). They cover a `window`, the rectangle that was read, of which a smaller
`box` is wanted. `indices` says which planes of the channel they are. An invalid pixel is one that holds no measurement.
`may_have_any` only serves to skip work: it is false if a mask is known to be empty, and always true on a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.arrays import AnyArray, array_namespace, may_have_any
from napari_esure.data.boxes import clip_box, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.correction import undo_corrections
from napari_esure.data.motion import attach_weights, divide_by_weights, resample
from napari_esure.data.stack import Box
from napari_esure.data.validity import find_invalid
from napari_esure.inference.blocks import Block, decode

# In units of σ. Double-precision values of this size or more are not denoised, since the network works in float32,
# whose steps there are over σ / 8.
MAX_CHANGED_VALUE = 2**21


class OutputBlock(NamedTuple):
    """A finished box of some planes, as it is copied back from the device.

    Attributes
    ----------
    result : array of (plane, sample, y, x)
        The restored planes, in the result's type.
    residual : array like `result`, or None
        What was removed from the input, if that was asked for.
    outliers : scalar
        The number of pixels that were hot, dead or hit by a cosmic ray.
    largest : scalar
        The largest magnitude in the network's output, which shows whether all of it is finite.
    """

    result: AnyArray
    residual: AnyArray | None = None
    outliers: AnyArray = 0
    largest: AnyArray = 0.0

    def copy_to_host(self) -> OutputBlock:
        """Wait for the device, and return the same as NumPy arrays."""
        on_host = [value.cpu().numpy() if isinstance(value, Tensor) else value for value in self]
        return OutputBlock(*on_host)


@dataclass(frozen=True)
class OutputStage:
    """The conversion of the network's output into one channel's result.

    Attributes
    ----------
    analysis : ChannelAnalysis
        The channel, with its units, its motion, and the corrections that removed the detector's faults on reading.
    strength : float
        From 0 to 1. Under 1, some of the input is blended back in. At 0 the caller must use `convert_input`, as the
        `Predictor` arranges, since `convert_output` does not blend at that strength.
    with_residual : bool
        Whether what was removed is returned too.
    """

    analysis: ChannelAnalysis
    strength: float = 1.0
    with_residual: bool = False

    def find_input_box(self, box: Box) -> Box:
        """Return the box of the input that a box of the result needs, which is larger if the result is registered."""
        motion = self.analysis.motion
        if motion is None or not self.analysis.is_registered:
            return box
        return clip_box(motion.grow_box(box), self.analysis.channel.plane_shape)

    def convert_input(self, stored: Tensor, indices: Sequence[Index], window: Box, box: Box) -> OutputBlock:
        """Return a box of the result for planes that are not denoised, from their `stored` samples in the window."""
        recorded = decode(self.analysis, stored)
        invalid = find_invalid(recorded)[:, None] if self.analysis.is_registered else None
        result, residual = self._finish(stored, recorded, recorded, invalid, indices, window, box)
        return OutputBlock(result, residual)

    def convert_output(
        self, block: Block, output: Tensor, indices: Sequence[Index], window: Box, box: Box
    ) -> OutputBlock:
        """Return a box of the result, from the `block` that was read and its denoised `output`, in the window."""
        recorded = decode(self.analysis, block.stored)
        is_outlier = (block.removed != 0).any(1, keepdim=True)
        is_kept = block.invalid  # the pixels that come back as they were recorded
        if self.analysis.keeps_outliers:
            is_kept = is_kept | is_outlier
        restored = self._to_data_units(block, output, recorded, window)
        if may_have_any(is_kept):
            restored = recorded.where(is_kept.to(recorded.device), restored)
        invalid = block.invalid.to(recorded.device)
        result, residual = self._finish(block.stored, recorded, restored, invalid, indices, window, box)
        in_box = (..., *relative_box(box, window))
        outliers = is_outlier[in_box].count_nonzero()
        return OutputBlock(result, residual, outliers, largest=output[in_box].abs().amax())

    def register(
        self, planes: AnyArray, invalid: AnyArray, indices: Sequence[Index], window: Box, box: Box
    ) -> AnyArray:
        """Return a box of planes, without their motion if that was asked for.

        The `planes` and the mask of their `invalid` pixels cover the window, and may be arrays or tensors. Where the
        scene has left the frame, its edge is repeated.
        """
        analysis = self.analysis
        if analysis.motion is None or not analysis.is_registered:
            return planes[..., *relative_box(box, window)]
        xp = array_namespace(planes)
        shifts = analysis.motion.get_shifts(analysis.channel, indices)
        # A channel without noise may be a segmentation, whose numbers name objects and must not be interpolated. So it
        # moves by whole pixels. A noisy channel does so too, where it has too few valid pixels to interpolate.
        nearest = resample(planes, window, box, np.round(shifts), beyond="edge")
        if not analysis.is_noisy:
            return nearest
        kernel = analysis.noise[0].traits.interpolation
        weighted = attach_weights(xp.where(invalid, np.nan, planes))  # so that only valid pixels are interpolated
        registered = divide_by_weights(resample(weighted, window, box, shifts, kernel, beyond="edge"))
        return xp.where(xp.isnan(registered), nearest, registered)

    def _to_data_units(self, block: Block, output: Tensor, recorded: Tensor, window: Box) -> Tensor:
        """Return the denoised planes in the data's units. `recorded` gives only their type and their device."""
        analysis = self.analysis
        if block.values is None:  # the usual case: a block has `values` only if the result needs double precision
            restored = analysis.from_standard(output.to(recorded.device).to(recorded.dtype))
        else:  # float32 is too coarse for the values, but not for the change that denoising makes to them
            change = (output - block.standard).where(block.standard.abs() < MAX_CHANGED_VALUE, 0)
            restored = block.values + analysis.change_from_standard(change.to(recorded.device).to(recorded.dtype))
        # Most corrections stay made. But a pattern of gains, such as a colour mosaic's, is part of the signal. It was
        # divided out only so that it would not pass for noise, and is put back here.
        result: Tensor = undo_corrections(restored, window, analysis.channel.corrections)
        return result

    def _finish(
        self,
        stored: Tensor,
        recorded: Tensor,
        restored: Tensor,
        invalid: Tensor | None,
        indices: Sequence[Index],
        window: Box,
        box: Box,
    ) -> tuple[Tensor, Tensor | None]:
        """Register, blend and encode the `restored` planes, and return them with any residual.

        `stored` is the input as the stack holds it, and `recorded` is the same decoded, in the data's units.
        """
        encoding = self.analysis.channel.encoding
        in_box = (..., *relative_box(box, window))
        result = self._encode(self.register(restored, invalid, indices, window, box))
        if 0 < self.strength < 1:
            original = self._encode(self.register(recorded, invalid, indices, window, box))
            result = blend(result, original, self.strength)
        residual = None
        if self.with_residual:  # it is never registered, so that its noise is not interpolated
            unregistered = blend(self._encode(restored[in_box]), self._encode(recorded[in_box]), self.strength)
            residual = self._encode(encoding.residual(recorded[in_box], encoding.decode(unregistered)))
        return self._mark_missing(result, stored[in_box]), residual

    def _encode(self, planes: Tensor) -> Tensor:
        """Turn components into samples of the result's type."""
        channel = self.analysis.channel
        samples: Tensor = channel.encoding.encode(planes).to(getattr(torch, channel.result_dtype.name))
        return samples

    def _mark_missing(self, result: Tensor, stored: Tensor) -> Tensor:
        """Mark the pixels that have no value as the input marks them, for example with its no-data value."""
        is_missing = ~result.isfinite()
        if not may_have_any(is_missing):
            return result
        if self.analysis.is_registered or stored.is_complex() != result.is_complex():
            return result.masked_fill(is_missing, self.analysis.channel.stack.extras.get("nodata", np.nan))
        return stored.to(result.dtype).where(is_missing, result)


def blend(restored: AnyArray, original: AnyArray, strength: float) -> AnyArray:
    """Return ``strength * restored + (1 - strength) * original``, for arrays or tensors.

    Where the two are equal, as the marks of missing pixels are, the value stays exact.
    """
    with np.errstate(invalid="ignore"):
        mixture = strength * restored + (1 - strength) * original
    return array_namespace(restored).where(restored == original, original, mixture)
