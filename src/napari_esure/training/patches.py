"""The training data: a bounded sample of the input, kept on the device, and patches cut from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import pad_planes, to_device
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Index
from napari_esure.data.context import SLOTS
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import find_invalid, inpaint
from napari_esure.errors import InputError
from napari_esure.events import Progress, Task
from napari_esure.inference.context import BlockReader
from napari_esure.losses.additive import SureLoss
from napari_esure.losses.batch import Batch
from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise

# The sizes are empirical choices. A patch's side trades context against the time of a step; a held-out patch's rim is
# context only. The values that are kept bound the memory, at 56 MB a layer.
SIDE, RIM, MAX_VALUES = 64, 8, 14_000_000
MAX_WITH_CONTEXT = 3_000_000  # whose means and counts take 170 MB
# Patches that are held out: with their rims left in training, under a tenth of the pixels. More make checks slower.
HELD_OUT_SHARE, MAX_HELD_OUT = 1 / 6, 32
MIN_ASSESSED = 16  # patches for the curve of the error; fewer may all lie in a bright or a dim region
# The candidates for each patch, and so the most that detail is favoured; the side of the means that show detail through
# noise; and the share of patches that go without neighbours.
CANDIDATES, DETAIL_SIDE, NEIGHBOUR_DROPOUT = 4, 4, 0.06
READ_PIXELS = 2**19  # of the context, that are read and corrected at once
LARGEST_HALF = float(np.finfo(np.float16).max)
BLANK, TRAINING, HELD_OUT = 0, 1, 2  # a pixel's role; multiplying by the last holds out all but the blank


@dataclass(frozen=True)
class Plane:
    source: int
    layers: Tensor  # layer, component, y, x: the input; then any target, reference and map of σ
    role: Array
    context: Tensor | None  # slot, component, y, x, in half precision: the means less the input, and then the counts


class Unreadable(InputError):
    """Says which stack's training data failed, so that a batch can do without them."""

    def __init__(self, message: str, stack: Stack) -> None:
        super().__init__(message)
        self.stack = stack


def collect(
    analyses: Sequence[ChannelAnalysis],
    references: Sequence[Stack | None],
    loss_function: SureLoss,
    device: torch.device,
) -> Task[list[Plane]]:
    """Read a bounded sample of each channel onto the device."""
    planes: list[Plane] = []
    most = MAX_VALUES if all(analysis.context.axis is None for analysis in analyses) else MAX_WITH_CONTEXT
    allowance = most / len(analyses) / analyses[0].channel.encoding.components
    for source, (analysis, reference) in enumerate(zip(analyses, references, strict=True)):
        taken = 0
        reader = BlockReader(analysis, BatchNoise.from_models([analysis.noise]).to(device), READ_PIXELS)
        for indices, box in analysis.context.runs(analysis.channel, allowance):
            yield Progress("Reading training data", (source + min(taken / allowance, 1)) / len(analyses))
            try:
                run = _read(source, analysis, reader, reference, loss_function, indices, box, _have_maps(analyses))
            except InputError as error:
                raise Unreadable(str(error), analysis.channel.stack) from error
            if any(plane.role.any() for plane in run):
                planes += run
                taken += sum(plane.role.size for plane in run)
            if taken >= allowance:
                break
    return planes


def _have_maps(analyses: Sequence[ChannelAnalysis]) -> bool:
    return any(analysis.noise_map is not None for analysis in analyses)


def _read(
    source: int,
    analysis: ChannelAnalysis,
    reader: BlockReader,
    reference: Stack | None,
    loss_function: SureLoss,
    indices: Sequence[Index],
    box: Box,
    with_map: bool,
) -> list[Plane]:
    """Read a run of planes as restoring does, and add what only training needs."""
    block, neighbours = reader.read(indices, box)
    y = block.standard
    invalid = block.invalid[:, 0]
    layers = [y]
    if (second_exposure := analysis.second_exposure) is not None:
        others = np.stack([second_exposure.read(index, box) for index in indices])
        invalid = invalid | to_device(find_invalid(others), y.device)
        weight = loss_function.target(second_exposure).weight
        layers.append(weight * y + (1 - weight) * to_device(analysis.to_standard(others), y.device))
    if reference is not None:
        clean = to_device(
            analysis.to_standard(analysis.channel.in_stack(reference).inspect_planes(indices, box).values), y.device
        )
        layers.append(clean.where(clean.isfinite(), y))
    if len(layers) > 1:
        layers = [inpaint(layer, invalid) for layer in layers]
    if with_map:
        scale = 1 if analysis.noise_map is None else to_device(analysis.noise_map.at(box), y.device)
        layers.append(torch.ones_like(y) * scale)

    is_counted = ~(invalid | (block.removed != 0).any(1))
    rows, columns = (max(SIDE - side, 0) for side in box_shape(box))
    roles = pad_planes(is_counted.cpu().numpy().astype(np.uint8), (0, rows), (0, columns))
    contexts: Sequence[Tensor | None] = [None] * len(indices)
    if neighbours is not None:
        apart = (neighbours.planes - layers[0][:, None]).clamp(-LARGEST_HALF, LARGEST_HALF)
        contexts = _extend(torch.cat([apart, neighbours.counts], 2), rows, columns).half().unbind()
    stacked = _extend(torch.stack(layers, 1), rows, columns)
    return [Plane(source, *plane) for plane in zip(stacked, roles, contexts, strict=True)]


def _extend(planes: Tensor, rows: int, columns: int) -> Tensor:
    """Repeat the last row and column of planes that are smaller than a patch."""
    return functional.pad(planes, (0, columns, 0, rows, 0, 0), "replicate") if rows or columns else planes


def _contexts(planes: Sequence[Plane]) -> Tensor:
    """Return them as (pixel, slot, component), with counts of 0 for planes that have none."""
    sizes = [plane.role.size for plane in planes]
    layers = planes[0].layers
    contexts = layers.new_zeros((sum(sizes), SLOTS, layers.shape[1] + 1), dtype=torch.float16)
    for plane, pixels in zip(planes, contexts.split(sizes), strict=True):
        if plane.context is not None:
            pixels.copy_(plane.context.flatten(2).permute(2, 0, 1))
    return contexts


class Patches:
    """Planes of any mix of sizes lie end to end in one tensor, so that cutting a batch is one lookup."""

    def __init__(
        self,
        planes: Sequence[Plane],
        analyses: Sequence[ChannelAnalysis],
        loss_function: SureLoss,
        device: torch.device,
    ) -> None:
        def tensor(values: object, dtype: torch.dtype) -> Tensor:
            return torch.as_tensor(np.asarray(values)).to(device, dtype)

        self.device, self.paired, self._mapped = device, analyses[0].second_exposure is not None, _have_maps(analyses)
        self.analyses = analyses
        cells = [
            (number, y, x)
            for number, plane in enumerate(planes)
            for y in range(0, len(plane.role) - SIDE + 1, SIDE)
            for x in range(0, plane.role.shape[1] - SIDE + 1, SIDE)
            if plane.role[y + RIM : y + SIDE - RIM, x + RIM : x + SIDE - RIM].any()
        ]
        shuffled = [cells[place] for place in np.random.default_rng(0).permutation(len(cells))]
        count = min(math.ceil(len(cells) * HELD_OUT_SHARE), MAX_HELD_OUT)
        for number, y, x in shuffled[:count]:
            planes[number].role[y + RIM : y + SIDE - RIM, x + RIM : x + SIDE - RIM] *= HELD_OUT
        self._held_out = tensor(shuffled[:count] or [(0, 0, 0)], torch.long)
        self._trained_on = tensor(shuffled[count : 2 * count] or [(0, 0, 0)], torch.long)
        self._representative = tensor(shuffled[: max(count, MIN_ASSESSED)] or [(0, 0, 0)], torch.long)
        self.pixels = sum(int(plane.role.astype(bool).sum()) for plane in planes)
        self._values = torch.cat([plane.layers.flatten(2) for plane in planes], 2).to(device)
        self._roles = tensor(np.concatenate([plane.role.ravel() for plane in planes]), torch.uint8)
        self._shapes = tensor([plane.role.shape for plane in planes], torch.long)
        self._starts = self._shapes.prod(1).cumsum(0) - self._shapes.prod(1)
        self._chances = tensor([(plane.role == TRAINING).sum() + 1e-6 for plane in planes], torch.float32)
        self._sources = tensor([plane.source for plane in planes], torch.long)
        self._context = _contexts(planes).to(device) if any(p.context is not None for p in planes) else None
        self._noise = BatchNoise.from_models([analysis.noise for analysis in analyses]).to(device)
        self._units = tensor([analysis.units for analysis in analyses], torch.float32)
        shares = [loss_function.target(analysis.second_exposure).covariance_ratio for analysis in analyses]
        self._shares = tensor(shares, torch.float32)[:, None, None, None]
        self._steps = torch.arange(SIDE, device=device)

    def draw(self, count: int, generator: torch.Generator) -> Batch:
        """Flat patches teach little, so each is one of a few candidates, with odds in proportion to their detail.

        The candidates share a plane, so that a bright channel or file does not crowd out a dim one.
        """
        planes = torch.multinomial(self._chances, count, replacement=True, generator=generator)
        candidates = CANDIDATES if self._noise.shows_detail else 1
        random = torch.rand((count, candidates, 4), generator=generator, dtype=torch.float32, device=self.device)
        room = self._shapes[planes, None] - SIDE
        corners = (random[..., :2] * (room + 1 + SIDE // 2) - SIDE // 4).long().clamp(min=0).minimum(room)
        batch = self._cut(planes, self._chosen(planes, corners, random[..., 2]), TRAINING)
        if batch.neighbours is not None:  # now and then none, so that the model also serves single planes
            counts = batch.neighbours.counts * (random[:, :1, 3, None, None, None] > NEIGHBOUR_DROPOUT)
            batch = replace(batch, neighbours=batch.neighbours._replace(counts=counts))
        return batch

    def held_out(self) -> Batch:
        """Patches whose middle no training step counts."""
        return self._cut(self._held_out[:, 0], self._held_out[:, 1:], HELD_OUT)

    def trained_on(self) -> Batch:
        """As many others, to compare with."""
        batch = self._cut(self._trained_on[:, 0], self._trained_on[:, 1:], TRAINING)
        inner = (self._steps >= RIM) & (self._steps < SIDE - RIM)
        return replace(batch, counted=batch.counted * (inner[:, None] & inner))

    def representative(self) -> Batch:
        """The held-out patches, and others if those are few. All that they measured counts."""
        places = self._representative[:, 0], self._representative[:, 1:]
        batch = self._cut(*places, TRAINING)
        return replace(batch, counted=batch.counted + self._cut(*places, HELD_OUT).counted)

    def _within(self, planes: Tensor, corners: Tensor) -> Tensor:
        rows, columns = corners[:, :1] + self._steps, corners[:, 1:] + self._steps
        return rows[:, :, None] * self._shapes[planes, 1, None, None] + columns[:, None]

    def _chosen(self, planes: Tensor, corners: Tensor, uniform: Tensor) -> Tensor:
        """One corner from each row of candidates, by an exponential race."""
        count, candidates = uniform.shape
        if candidates == 1:
            return corners[:, 0]
        detail = self._detail(planes[:, None].expand(-1, candidates).flatten(), corners.flatten(0, 1))
        winners = (detail.view(count, candidates) / -uniform.log()).argmax(1)
        return corners[torch.arange(count, device=self.device), winners]

    def _detail(self, planes: Tensor, corners: Tensor) -> Tensor:
        """The RMS difference between adjacent means of a few pixels, in σ, times the share of pixels that count."""
        places = self._starts[planes, None, None] + self._within(planes, corners)
        means = functional.avg_pool2d(self._values[0][:, places].transpose(0, 1).contiguous(), DETAIL_SIDE)
        means = self._noise.select(self._sources[planes]).stabilise(means)
        energy = means.diff(dim=2).square().mean((1, 2, 3)) + means.diff(dim=3).square().mean((1, 2, 3))
        return energy.sqrt() * (self._roles[places[:, ::DETAIL_SIDE, ::DETAIL_SIDE]] == TRAINING).float().mean((1, 2))

    def _cut(self, planes: Tensor, corners: Tensor, role: int) -> Batch:
        """Return patches in which the pixels of one role count."""
        within = self._within(planes, corners)
        places = self._starts[planes, None, None] + within
        y, *others = self._values[:, :, places].transpose(1, 2).contiguous()
        target = others.pop(0) if self.paired else y
        neighbours = None
        if self._context is not None:
            context = (
                self._context[places].permute(0, 3, 4, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
            )
            neighbours = Neighbours(y[:, None] + context[:, :, :-1], context[:, :, -1:])
        counted, source = (self._roles[places] == role)[:, None].float(), self._sources[planes]
        noise = self._noise.select(source)
        if self._mapped:
            noise = noise.with_map(others.pop())
        reference = others[0] if others else None
        share = self._shares[source]
        unit = self._units[source]
        return Batch(y, target, reference, counted, noise, share, unit, neighbours, has_second_exposure=self.paired)
