"""The first stage of restoring: reading a block, which is one box (rectangle) of some planes of a channel.

The samples, which are a pixel's stored values, are copied to the device as they are, and all else is done there. They
are decoded into components (one if grey, two if complex, three if RGB), and corrected for faults of the detector, such
as hot pixels. Then they are put in standard units, in which the noise's standard deviation σ is 1 at the mean
brightness.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, fields
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.arrays import may_have_any, to_device
from napari_esure.data.boxes import relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import inpaint
from napari_esure.noise.batch import BatchNoise

# The range of σ, in the data's units, for which a block is corrected in float32. The corrections square values of up to
# 1e9 σ, and outside this range those squares could overflow or underflow.
MIN_FLOAT32_SIGMA = 1e-9
MAX_FLOAT32_SIGMA = 1e9
# An outlier under this many σ is taken for the tail of an sCMOS sensor's read noise, and not for a fault. Empirical.
MAX_FAINT_OUTLIER = 10

# One thread at a time reads a stack, since a user's array need not be safe for threads.
_READ_LOCKS: WeakKeyDictionary[Stack, threading.Lock] = WeakKeyDictionary()


@dataclass(frozen=True)
class Block:
    """Planes that are ready for the network. Every tensor is (plane, component or sample, y, x).

    Attributes
    ----------
    stored
        The samples as the stack holds them.
    standard
        The corrected planes in standard units, with their invalid pixels filled in from those around them.
    invalid
        Which pixels hold no measurement, such as NaN or padding. It has one component.
    removed
        What was subtracted from outliers, such as hot pixels, in standard units. It is 0 for all other pixels.
    values
        The corrected planes in the data's units, if the result needs double precision; otherwise None.
    """

    stored: Tensor
    standard: Tensor
    invalid: Tensor
    removed: Tensor
    values: Tensor | None = None

    @classmethod
    def join(cls, blocks: Sequence[Block]) -> Block:
        """Return one block with the planes of all."""
        if len(blocks) == 1:
            return blocks[0]
        by_field = zip(*[block._list_tensors() for block in blocks], strict=True)
        return cls(*[torch.cat(tensors) for tensors in by_field])

    @property
    def flux(self) -> Tensor:
        """The planes whose local sums of intensity (their flux) the result must keep.

        Faint outliers are the tail of a noise whose mean is zero, so they are put back.
        """
        return self.standard + self.removed.where(self.removed.abs() < MAX_FAINT_OUTLIER, 0)

    def split(self) -> list[Block]:
        """Return a block for each plane."""
        by_plane = zip(*[tensor.split(1) for tensor in self._list_tensors()], strict=True)
        return [Block(*tensors) for tensors in by_plane]

    def crop(self, box: Box) -> Block:
        """Return a box of each plane, whose position is given relative to the block."""
        return Block(*[tensor[..., *box] for tensor in self._list_tensors()])

    def _list_tensors(self) -> list[Tensor]:
        """Return the fields in order, without `values` if that is None."""
        tensors = [getattr(self, field.name) for field in fields(self)]
        return [tensor for tensor in tensors if tensor is not None]


def read_block(analysis: ChannelAnalysis, indices: Sequence[Index], box: Box, device: torch.device) -> Block:
    """Read a box of some planes, and correct it on the device."""
    channel = analysis.channel
    window = channel.with_margins(box)  # the corrections look at the pixels around each one
    stored = read_stored(analysis, indices, window, device)
    planes = channel.correct(indices, decode(analysis, stored), box)
    standard = inpaint(analysis.to_standard(planes.values), planes.invalid).to(device)
    removed = standard.new_zeros(()).expand_as(standard)  # zeros that take no memory
    if any(step.correction.replaces_pixels for step in planes.steps):
        removed = analysis.change_to_standard(planes.removed).to(device)
    return Block(
        stored=stored[..., *relative_box(box, window)],
        standard=standard,
        invalid=planes.invalid[:, None].to(device),
        removed=removed,
        values=planes.values if channel.needs_double else None,
    )


def read_stored(analysis: ChannelAnalysis, indices: Sequence[Index], box: Box, device: torch.device) -> Tensor:
    """Return the samples of some planes as they are stored, on the device where they are corrected.

    That is `device`, except that data which need float64 go to the processor in place of MPS.
    """
    with _READ_LOCKS.setdefault(analysis.channel.stack, threading.Lock()):
        samples = analysis.channel.read_stored(indices, box)
    if device.type == "mps" and _needs_float64(analysis):  # MPS has no float64
        device = torch.device("cpu")
    elif device.type == "mps" and samples.dtype == np.uint16:  # nor has it uint16, before torch 2.9
        samples = samples.astype(np.float32)
    stored: Tensor = to_device(samples, device)
    return stored


def decode(analysis: ChannelAnalysis, stored: Tensor) -> Tensor:
    """Return stored samples as components in the data's units, with NaN where there are no data."""
    stack = analysis.channel.stack
    dtype = torch.float64 if _needs_float64(analysis) else torch.float32
    samples = stored.to(dtype.to_complex() if stored.is_complex() else dtype)
    nodata = stack.extras.get("nodata")  # the value by which the file marks missing pixels
    if nodata is not None:
        with np.errstate(over="ignore"):
            mark = np.result_type(stack.dtype, np.float32).type(nodata).item()  # rounded as the samples were
        is_marked = samples == mark
        if may_have_any(is_marked):
            samples = samples.masked_fill(is_marked, np.nan)
    planes: Tensor = analysis.channel.encoding.decode(samples)
    return planes


def crop_noise(analysis: ChannelAnalysis, noise: BatchNoise, indices: Sequence[Index], box: Box) -> BatchNoise:
    """Return a channel's noise in a box of some planes. It differs from `noise` only if σ varies over the plane."""
    if analysis.noise_map is None:
        return noise
    return noise.with_map(to_device(analysis.noise_map.crop_planes(indices, box), noise.kernel.device))


def _needs_float64(analysis: ChannelAnalysis) -> bool:
    """Return whether float32 would round the stored or decoded values, or could not hold their squares."""
    channel = analysis.channel
    is_in_range = all(MIN_FLOAT32_SIGMA < model.sigma < MAX_FLOAT32_SIGMA for model in analysis.noise)
    # A type that casts safely to complex64 fits in float32, or in a pair of them.
    is_exact = np.can_cast(channel.stack.dtype, np.complex64) and channel.encoding.is_linear
    return channel.needs_double or not (is_in_range and is_exact)
