"""The first stage of restoring: a block of planes is read, copied to the device as it is stored, and corrected."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.arrays import may_have, to_device
from napari_esure.data.boxes import relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import inpaint
from napari_esure.noise.batch import BatchNoise

FLOAT32_SIGMAS = (1e-9, 1e9)  # in the data's units; corrections square values that are up to 1e9 σ
FAINT_OUTLIER = 10  # σ; an empirical bound on the tail of an sCMOS sensor's read noise

# One lane at a time reads a stack, since a user's array need not be safe for threads.
_READING: WeakKeyDictionary[Stack, threading.Lock] = WeakKeyDictionary()


@dataclass(frozen=True)
class Block:
    """Planes that are ready for the network. Every tensor is (plane, component, y, x).

    Attributes
    ----------
    stored
        The samples as the stack holds them.
    standard
        The corrected planes in standard units, with their holes filled.
    invalid
        Which pixels are blank. It has one component.
    removed
        What was taken off the outliers, in standard units.
    values
        The corrected planes in the data's units, only where float32 cannot hold the result.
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
        return cls(*map(torch.cat, zip(*(block._tensors() for block in blocks), strict=True)))

    @property
    def flux(self) -> Tensor:
        """What a result must conserve. Faint outliers are the tail of a noise whose mean is zero, so they count."""
        return self.standard + self.removed.where(self.removed.abs() < FAINT_OUTLIER, 0)

    def split(self) -> list[Block]:
        """Return a block for each plane."""
        return [Block(*plane) for plane in zip(*(tensor.split(1) for tensor in self._tensors()), strict=True)]

    def crop(self, box: Box) -> Block:
        """Return a part of each plane."""
        return self._map(lambda tensor: tensor[..., *box])

    def _map(self, change: Callable[[Tensor], Tensor]) -> Block:
        return Block(*map(change, self._tensors()))

    def _tensors(self) -> list[Tensor]:
        tensors = (getattr(self, each.name) for each in fields(self))
        return [tensor for tensor in tensors if tensor is not None]


def read_block(analysis: ChannelAnalysis, indices: Sequence[Index], box: Box, device: torch.device) -> Block:
    """Read a box of some planes, and correct it on the device."""
    channel = analysis.channel
    outer = channel.with_margins(box)
    stored = read_stored(analysis, indices, outer, device)
    planes = channel.correct(indices, decode(analysis, stored), box)
    standard = inpaint(analysis.to_standard(planes.values), planes.invalid).to(device)
    removed = standard.new_zeros(()).expand_as(standard)
    if any(step.correction.fills for step in planes.steps):
        removed = analysis.change_to_standard(planes.removed).to(device)
    return Block(
        stored[..., *relative_box(box, outer)],
        standard,
        planes.invalid[:, None].to(device),
        removed,
        planes.values if channel.needs_double else None,
    )


def read_stored(analysis: ChannelAnalysis, indices: Sequence[Index], box: Box, device: torch.device) -> Tensor:
    """Return the samples of some planes as they are stored, on the device where they are corrected."""
    with _READING.setdefault(analysis.channel.stack, threading.Lock()):
        samples = analysis.channel.read_stored(indices, box)
    if device.type == "mps" and _needs_float64(analysis):  # which MPS lacks
        device = torch.device("cpu")
    elif device.type == "mps" and samples.dtype == np.uint16:  # which it lacks before torch 2.9
        samples = samples.astype(np.float32)
    stored: Tensor = to_device(samples, device)
    return stored


def decode(analysis: ChannelAnalysis, stored: Tensor) -> Tensor:
    """Return stored samples as components in the data's units, with NaN where there are no data."""
    stack = analysis.channel.stack
    dtype = torch.float64 if _needs_float64(analysis) else torch.float32
    samples = stored.to(dtype.to_complex() if stored.is_complex() else dtype)
    if (nodata := stack.extras.get("nodata")) is not None:
        with np.errstate(over="ignore"):
            mark = np.result_type(stack.dtype, np.float32).type(nodata).item()  # rounded as the samples were
        if may_have(is_marked := samples == mark):
            samples = samples.masked_fill(is_marked, np.nan)
    planes: Tensor = analysis.channel.encoding.decode(samples)
    return planes


def crop_noise(analysis: ChannelAnalysis, noise: BatchNoise, box: Box) -> BatchNoise:
    """Return a channel's noise with any map of σ over a box."""
    if analysis.noise_map is None:
        return noise
    return noise.with_map(to_device(analysis.noise_map.at(box)[None], noise.kernel.device))


def _needs_float64(analysis: ChannelAnalysis) -> bool:
    """Return whether float32 would round the stored values, or could not hold their squares."""
    channel = analysis.channel
    low, high = FLOAT32_SIGMAS
    is_in_range = all(low < model.sigma < high for model in analysis.noise)
    is_exact = np.can_cast(channel.stack.dtype, np.complex64) and channel.encoding.is_linear
    return channel.needs_double or not (is_in_range and is_exact)
