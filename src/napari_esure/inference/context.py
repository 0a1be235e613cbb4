"""Reading blocks together with their context: the nearest planes, and means over spans of farther ones.

Each plane is read and corrected once, and is kept while it lies within the spans' edges. Only the sample of planes in
the farthest span is read beforehand too, if the stack is too large to keep.

Where there is motion, the sums are of registered planes, and are shifted back onto each plane. That is never
interpolated, so its noise stays as it was measured.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.arrays import may_have
from napari_esure.data.boxes import box_shape, clip_box, enclose_boxes, intersect_boxes, pad_box, relative_box
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.data.context import DISTANCES, NEAREST, SLOTS, Neighbourhood
from napari_esure.data.motion import MIN_WEIGHT, find_source_box, resample
from napari_esure.data.stack import Box
from napari_esure.inference.blocks import Block, crop_noise, read_block
from napari_esure.inference.jumps import find_jumps
from napari_esure.inference.running_sums import RunningSums
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.parallel import MAX_WORKERS
from napari_esure.noise.batch import BatchNoise

KEPT_VALUES = 2**24  # about 200 MB; up to so many, even the planes that no span's edge is near are kept
ROOM_TO_MOVE = 40  # pixels; after a longer drift the sums are made anew, so that their size is bounded
READ_AHEAD = 1.25  # blocks are read at once, so that one takes its nearest planes and its margins along
MIN_SUMMED_LOT = 10  # planes; as many cross the edges of the spans at each step
MAX_RESOLVED = 2**24  # σ; float32 no longer resolves the noise of a larger value
MAX_SUMMED = 2**16  # σ; a sum would keep a trace of a larger value, which has no need of a far context


class BlockReader:
    """Reads blocks of one channel, with their context if it has one. Any thread may call it.

    It gives the same pixels in any order, but is quick only from some planes to the next, in one box.

    Parameters
    ----------
    noise : BatchNoise
        The channel's, on the device that the blocks are wanted on.
    pixels : int
        About how many are read at once for the context.
    """

    def __init__(self, analysis: ChannelAnalysis, noise: BatchNoise, pixels: int) -> None:
        self._analysis = analysis
        self._noise = noise
        self._pixels = pixels
        self._lock = threading.Lock()
        self._line: _Line | None = None

    def read(self, indices: Sequence[Index], box: Box) -> tuple[Block, Neighbours | None]:
        """Return a box of some planes, and their context. They may differ only along the context's axis."""
        context = self._analysis.context
        if not isinstance(context, Neighbourhood):
            return read_block(self._analysis, indices, box, self._noise.kernel.device), None
        with self._lock:
            if self._line is None or not self._line.holds(indices, box):
                self._line = _Line(self._analysis, context, self._noise, indices, box, self._pixels)
            return self._line.read([index[context.axis] for index in indices])


class _Plane(NamedTuple):
    """A registered plane in standard units, as (component, y, x)."""

    values: Tensor  # finite, even where they are not known
    is_known: Tensor


class _Line:
    """One box of the planes along the context's axis, each known by its place along that."""

    def __init__(
        self,
        analysis: ChannelAnalysis,
        context: Neighbourhood,
        noise: BatchNoise,
        indices: Sequence[Index],
        box: Box,
        pixels: int,
    ) -> None:
        self._analysis = analysis
        self._context = context
        self._first = replace_coordinate(indices[0], context.axis, 0)
        self._box = box
        self._registered_box = box
        if context.motion is not None:
            roomy = pad_box(self._reach_of(indices), (ROOM_TO_MOVE, ROOM_TO_MOVE))
            self._registered_box = intersect_boxes(roomy, context.motion.around(box))
        self._noise = crop_noise(analysis, noise, self._registered_box)

        components = analysis.channel.encoding.components
        zeros = noise.kernel.new_zeros(SLOTS - NEAREST, components + 1, *box_shape(self._registered_box))
        self._lot = max(int(READ_AHEAD * pixels / zeros[0, 0].numel()), 1)
        self._max_kept = KEPT_VALUES // zeros[0, :-1].numel()
        self._sums = RunningSums(zeros, max(self._lot, MIN_SUMMED_LOT))
        self._absent = _Plane(zeros[0, :-1].clone(), zeros[0, -1:].bool())
        self._current = range(0)
        self._blocks: dict[int, Block] = {}  # of the planes that were read as context, and are yet to be restored
        self._planes: dict[int, _Plane] = {}
        self._is_summed: dict[int, Tensor] = {}

    def holds(self, indices: Sequence[Index], box: Box) -> bool:
        """Return whether it can give a box of these planes."""
        if box != self._box or replace_coordinate(indices[0], self._context.axis, 0) != self._first:
            return False
        needed = self._reach_of(indices)
        return intersect_boxes(needed, self._registered_box) == needed

    def read(self, places: list[int]) -> tuple[Block, Neighbours]:
        """Return the planes at some places, and the means of their spans."""
        channel = self._analysis.channel
        motion = self._context.motion
        self._current = range(min(places), max(places) + 1)
        spans = [self._context.spans_in(channel, index) for index in self._indices(places)]
        beside = [span[0] if span else None for own in spans for span in own[:NEAREST]]
        self._load([*(place for place in places if place not in self._blocks), *self._missing(beside)])
        block = Block.join([self._blocks.pop(place) for place in places])

        nearest = self._stack_nearest(places, beside)
        farther = self._sums.over([own[NEAREST:] for own in spans], self._stack_without_jumps)
        self._forget_distant_planes()
        if motion is not None:
            shifts = -motion.of_planes(channel, self._indices(places))
            nearest = _means(resample(_weighted(*nearest), self._registered_box, self._box, shifts))
            farther = resample(farther, self._registered_box, self._box, shifts)
        return block, Neighbours(*(torch.cat(parts, 1) for parts in zip(nearest, _means(farther), strict=True)))

    def _stack_nearest(self, places: list[int], beside: Sequence[int | None]) -> Neighbours:
        """Return the planes `beside` each of some others."""
        values, is_known = (each.unflatten(0, (len(places), NEAREST)) for each in self._stack(beside))
        own = self._stack(places).values
        # A frame that was saved twice tells nothing.
        is_different = (values - own[:, None]).abs_().amax((2, 3, 4), keepdim=True) > 0
        return Neighbours(values, _as_weights(is_known).mul_(is_different.float()))

    def _stack_without_jumps(self, places: list[int]) -> Tensor:
        """Return planes as they are summed, weighted, as (plane, component + 1, y, x)."""
        stride = self._context.stride
        if new := [place for place in places if place not in self._is_summed]:
            earlier = [place - stride if place >= stride else place + stride for place in new]
            self._load(self._missing(new + earlier))
            now = self._stack(new)
            before = self._stack(earlier)
            jumps = find_jumps(now.values, before.values, now.is_known & before.is_known, self._noise)
            is_summed = now.is_known & ~jumps & (now.values.abs().amax(1, keepdim=True) < MAX_SUMMED)
            self._is_summed.update(zip(new, is_summed, strict=True))
        is_summed = torch.stack([self._is_summed[place] for place in places])
        weighted = _weighted(torch.stack([plane.values for plane in self._get(places)]), _as_weights(is_summed))
        self._forget_distant_planes()
        return weighted

    def _stack(self, places: Sequence[int | None]) -> _Plane:
        """Return registered planes along a new first axis."""
        return _Plane(*map(torch.stack, zip(*self._get(places), strict=True)))

    def _get(self, places: Sequence[int | None]) -> list[_Plane]:
        """Return registered planes, and read those that are not at hand."""
        self._load(self._missing(places))
        return [self._absent if place is None else self._planes[place] for place in places]

    def _missing(self, places: Iterable[int | None]) -> list[int]:
        return [place for place in places if place is not None and place not in self._planes]

    def _load(self, places: Iterable[int]) -> None:
        channel = self._analysis.channel
        motion = self._context.motion
        ordered = sorted(set(places))
        for start in range(0, len(ordered), self._lot):
            lot = ordered[start : start + self._lot]
            indices = self._indices(lot)
            held = self._box
            if motion is not None:
                shifts = motion.of_planes(channel, indices)
                held = enclose_boxes(held, clip_box(find_source_box(self._registered_box, shifts), channel.plane_shape))
            block = read_block(self._analysis, indices, held, self._absent.values.device)
            self._blocks.update(zip(lot, block.crop(relative_box(self._box, held)).split(), strict=True))

            values = block.standard
            is_unresolved = ~(values.abs().amax(1, keepdim=True) < MAX_RESOLVED)
            if may_have(is_unresolved):
                values = values.masked_fill(is_unresolved, 0)
            is_known = ~(block.invalid | is_unresolved)
            if motion is not None:
                sums = resample(_weighted(values, _as_weights(is_known)), held, self._registered_box, shifts)
                values, counts = _means(sums)
                is_known = counts > 0
            self._planes.update(zip(lot, map(_Plane, values, is_known), strict=True))

    def _forget_distant_planes(self) -> None:
        """Keep what the next blocks need, which lanes may ask for a little out of turn."""
        stride = self._context.stride
        first = self._current.start
        last = self._current.stop + MAX_WORKERS * len(self._current)
        reach = min(DISTANCES[-1] * stride, self._context.reach) + stride
        earliest = first - len(self._current)
        self._blocks = {place: block for place, block in self._blocks.items() if place >= first}
        if len(self._planes) <= self._max_kept:
            return
        # The marks of the far sample are small, and are wanted again when the spans come to its planes.
        self._is_summed = {place: marks for place, marks in self._is_summed.items() if place >= earliest - reach}
        for place in list(self._planes):
            # At a stride, only some planes are summed. The others serve only as the nearest.
            behind = reach if place % stride == 0 else (NEAREST // 2 + 1) * stride
            if not earliest - behind <= place < last + reach:
                del self._planes[place]
                self._blocks.pop(place, None)

    def _reach_of(self, indices: Sequence[Index]) -> Box:
        """Return the part of the registered planes that is shifted onto the box of these."""
        motion = self._context.motion
        return (
            self._box
            if motion is None
            else find_source_box(self._box, -motion.of_planes(self._analysis.channel, indices))
        )

    def _indices(self, places: Sequence[int]) -> list[Index]:
        return [replace_coordinate(self._first, self._context.axis, place) for place in places]


def _as_weights(marks: Tensor) -> Tensor:
    """Return 1 where a pixel is marked, and else 0. Bytes are converted several times as quickly as booleans."""
    return marks.view(torch.uint8).float()


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """Return planes times their weights, with those as a last component. They can then be added and interpolated."""
    return torch.cat([values * weights, weights], -3)


def _means(sums: Tensor) -> Neighbours:
    """Return the means and the counts of weighted planes. A count that is too small for a mean becomes 0."""
    counts = sums[..., -1:, :, :]
    return Neighbours(sums[..., :-1, :, :] / counts.clamp(min=MIN_WEIGHT), torch.threshold(counts, MIN_WEIGHT, 0))
