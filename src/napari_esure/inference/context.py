"""Reading blocks of planes together with their context, for training and restoring alike.

The context of a plane is what the other planes along time or depth add to it. It has a fixed number of slots, which
are inputs of the network. The first `NEAREST_SLOT_COUNT` slots hold the nearest planes one by one. The others hold
means over spans, which are runs of farther planes, and those means come from running sums. A block is one box
(rectangle) of several planes.

Each plane is read once, corrected for faults of the detector, and cached while the spans of limited length may need it.
The two farthest spans take a subset of planes from all the rest of the stack. Only those planes are read twice, and
only if the stack is too large to cache.

Where there is motion, the sums are of registered planes, and are shifted back onto each plane. The plane itself is
never interpolated, so its noise stays as it was measured.

Values are in standard units, in which the noise's standard deviation is 1 at the mean brightness. A plane has one
component if grey, two if complex and three if RGB. A valid pixel is one that holds a measurement.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import may_have_any
from napari_esure.data.boxes import box_shape, clip_box, enclose_boxes, intersect_boxes, pad_box, relative_box
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.data.context import NEAREST_SLOT_COUNT, SLOT_COUNT, SPAN_DISTANCES, Neighbourhood
from napari_esure.data.motion import MIN_VALID_WEIGHT, find_source_box, resample
from napari_esure.data.stack import Box
from napari_esure.inference.block_size import LASTING_KEPT_VALUES
from napari_esure.inference.blocks import Block, crop_noise, read_block
from napari_esure.inference.jumps import find_jumps
from napari_esure.inference.running_sums import RunningSums
from napari_esure.networks.fusion import Neighbours, count_cached_rows
from napari_esure.networks.parallel import MAX_WORKERS
from napari_esure.noise.batch import BatchNoise

# Memory and speed.
DRIFT_MARGIN = 40  # pixels around a box that the sums cover; after a longer drift they are made anew
# Planes are read and corrected in chunks of up to this many blocks, which need far less memory than the network does.
# Smaller chunks would leave the other cores idle while the first block waits for its farthest spans.
READ_CHUNK_BLOCKS = 4
# Planes are added to the sums in chunks of up to this many blocks. For each plane, up to eight others enter or leave a
# span, so one chunk is enough.
SUMMED_CHUNK_BLOCKS = 10

# Limits of float32, in standard deviations of the noise.
MAX_RESOLVED_VALUE = 2**24  # the noise of a larger value is lost in rounding, so it is left out of every context
# A larger value would leave a rounding error in a running sum after it is subtracted again. It is left out of the sums,
# which costs little, since so bright a pixel has no need of far planes.
MAX_SUMMED_VALUE = 2**16


class BlockReader:
    """A reader of blocks of one channel, with their context if the channel has one. Any thread may call it.

    Blocks may be read in any order, and get the same pixels up to rounding. But reading is quick only if each block has
    the same box as the last, and the planes that follow.

    Parameters
    ----------
    analysis : ChannelAnalysis
        The channel, with its corrections and its kind of context.
    noise : BatchNoise
        The channel's noise, on the device that the blocks are wanted on.
    pixels : int
        The pixels of a block, by which the reader decides how much of the context to handle at once.
    kept_values : int
        No plane that was read is dropped until this many pixels times components are kept.
    """

    def __init__(
        self, analysis: ChannelAnalysis, noise: BatchNoise, pixels: int, kept_values: int = LASTING_KEPT_VALUES
    ) -> None:
        self._analysis = analysis
        self._noise = noise
        self._pixels = pixels
        self._kept_values = kept_values
        self._lock = threading.Lock()
        self._line: _LineCache | None = None

    def read(self, indices: Sequence[Index], box: Box) -> tuple[Block, Neighbours | None]:
        """Return a box of some planes, and their context. The indices may differ only along the context's axis."""
        context = self._analysis.context
        if not isinstance(context, Neighbourhood):  # the channel uses no neighbouring planes
            return read_block(self._analysis, indices, box, self._noise.kernel.device), None
        with self._lock:
            if self._line is None or not self._line.covers(indices, box):
                self._line = _LineCache(
                    self._analysis, context, self._noise, indices, box, self._pixels, self._kept_values
                )
            return self._line.read([index[context.axis] for index in indices])


class _RegisteredPlane(NamedTuple):
    """A plane without its motion and in standard units, or several such planes along a further first axis."""

    values: Tensor  # component, y, x; finite even where they are invalid
    is_valid: Tensor  # 1, y, x


class _LineCache:
    """The planes and running sums that are kept for one box of one line.

    A line is a series of planes that differ only along the context's axis, such as the frames of one slice. Each is
    known by its position along that axis. The context's stride is the step between the planes that it uses, which is
    over 1 where adjacent planes share their noise.
    """

    def __init__(
        self,
        analysis: ChannelAnalysis,
        context: Neighbourhood,
        noise: BatchNoise,
        indices: Sequence[Index],
        box: Box,
        pixels: int,
        kept_values: int,
    ) -> None:
        self._analysis = analysis
        self._context = context
        self._first_index = replace_coordinate(indices[0], context.axis, 0)
        self._box = box
        self._registered_box = box  # the part of the registered planes that is kept
        if context.motion is not None:
            with_margin = pad_box(self._find_registered_box(indices), (DRIFT_MARGIN, DRIFT_MARGIN))
            self._registered_box = intersect_boxes(with_margin, context.motion.grow_box(box))
        self._noise = noise

        components = analysis.channel.encoding.components
        height, width = box_shape(self._registered_box)
        # `noise.kernel` gives only the device and the type. The extra component holds the number of planes in a sum.
        zeros = noise.kernel.new_zeros(SLOT_COUNT - NEAREST_SLOT_COUNT, components + 1, height, width)
        block_planes = max(pixels // (height * width), 1)
        self._chunk_planes = READ_CHUNK_BLOCKS * block_planes
        self._max_kept_planes = kept_values // (components * height * width)
        self._sums = RunningSums(zeros, SUMMED_CHUNK_BLOCKS * block_planes)
        self._absent = _RegisteredPlane(zeros[0, :-1].clone(), zeros[0, -1:].bool())  # for an empty slot
        self._current = range(0)  # the positions that were last asked for

        # What is kept, by position.
        self._blocks: dict[int, Block] = {}  # the planes that were read as context, and are yet to be restored
        self._planes: dict[int, _RegisteredPlane] = {}
        self._is_summed: dict[int, Tensor] = {}  # which of a plane's pixels go into the sums

    def covers(self, indices: Sequence[Index], box: Box) -> bool:
        """Return whether this cache is for this box and line, and its margin covers the motion of these planes."""
        if box != self._box or replace_coordinate(indices[0], self._context.axis, 0) != self._first_index:
            return False
        needed = self._find_registered_box(indices)
        return intersect_boxes(needed, self._registered_box) == needed

    def read(self, positions: list[int]) -> tuple[Block, Neighbours]:
        """Return the planes at some positions, and their context."""
        channel = self._analysis.channel
        motion = self._context.motion
        self._current = range(min(positions), max(positions) + 1)
        spans = [self._context.list_spans_in(channel, index) for index in self._to_indices(positions)]
        nearest_positions = [
            plane_spans[slot][0] if plane_spans[slot] else None
            for slot in range(NEAREST_SLOT_COUNT)
            for plane_spans in spans
        ]
        unread = [position for position in positions if position not in self._blocks]
        self._load(unread + self._find_missing(nearest_positions))
        block = Block.join([self._blocks.pop(position) for position in positions])

        # The context is far larger than the block, so it is written straight to its place. The slots come first in
        # memory, since the network goes through them in turn.
        shape = (SLOT_COUNT, len(positions))
        planes = self._absent.values.new_empty(*shape, *self._absent.values.shape)
        counts = self._absent.values.new_empty(*shape, *self._absent.is_valid.shape)
        self._write_nearest(positions, nearest_positions, planes[:NEAREST_SLOT_COUNT], counts[:NEAREST_SLOT_COUNT])
        far_spans = [plane_spans[NEAREST_SLOT_COUNT:] for plane_spans in spans]
        self._write_far(far_spans, planes[NEAREST_SLOT_COUNT:], counts[NEAREST_SLOT_COUNT:])
        self._forget_distant_planes()
        neighbours = Neighbours(planes.transpose(0, 1), counts.transpose(0, 1))
        if motion is None:
            return block, neighbours
        shifts = -motion.get_shifts(channel, self._to_indices(positions))
        return block, self._shift_back(neighbours, shifts)

    def _shift_back(self, registered: Neighbours, shifts: Array) -> Neighbours:
        """Return the context of some planes as it lies on each of them, given the shift that takes it there."""
        step = count_cached_rows(registered.planes, row_values=registered.planes[0].numel())
        pieces = []
        for start in range(0, len(shifts), step):
            chunk = slice(start, start + step)
            sums = _to_sums(registered.planes[chunk], registered.counts[chunk])
            pieces.append(_to_means(resample(sums, self._registered_box, self._box, shifts[chunk])))
        if len(pieces) == 1:
            return pieces[0]
        planes = torch.cat([piece.planes for piece in pieces])
        counts = torch.cat([piece.counts for piece in pieces])
        return Neighbours(planes, counts)

    def _write_nearest(
        self, positions: list[int], nearest_positions: Sequence[int | None], planes: Tensor, counts: Tensor
    ) -> None:
        """Fill the first slots of some planes' context, whose `planes` and `counts` are (slot, plane, ...).

        `nearest_positions` lists the position in each slot for each plane, in that order.
        """
        nearest = self._fetch(nearest_positions)
        torch.stack([plane.values for plane in nearest], out=planes.flatten(0, 1))
        is_valid = torch.stack([plane.is_valid for plane in nearest]).view_as(counts)
        # A neighbour that is an exact copy of the plane has the same noise, so it gets the count 0.
        own = self._stack(positions).values
        is_different = (planes - own).abs_().amax((2, 3, 4), keepdim=True) > 0
        torch.mul(_to_weights(is_valid), is_different.float(), out=counts)

    def _write_far(self, spans: Sequence[Sequence[range]], planes: Tensor, counts: Tensor) -> None:
        """Fill the other slots, whose `planes` and `counts` are (slot, plane, ...), given each plane's `spans`."""
        step = count_cached_rows(planes.transpose(0, 1), row_values=planes[:, 0].numel())
        for start in range(0, len(spans), step):
            chunk = slice(start, start + step)
            far = _to_means(self._sums.compute(spans[chunk], self._stack_without_jumps))
            planes[:, chunk] = far.planes.transpose(0, 1)
            counts[:, chunk] = far.counts.transpose(0, 1)

    def _stack_without_jumps(self, positions: list[int]) -> Tensor:
        """Return planes as they are summed, in the form of `_to_sums`. Sudden changes get the weight 0."""
        new = [position for position in positions if position not in self._is_summed]
        for start in range(0, len(new), self._chunk_planes):
            self._choose_summed_pixels(new[start : start + self._chunk_planes])
        is_summed = torch.stack([self._is_summed[position] for position in positions])
        values = torch.stack([plane.values for plane in self._fetch(positions)])
        sums = _to_sums(values, _to_weights(is_summed))
        self._forget_distant_planes()
        return sums

    def _choose_summed_pixels(self, positions: list[int]) -> None:
        """Note which pixels of some planes go into the sums."""
        stride = self._context.stride
        # The first plane has none before it, so it is compared with the next.
        earlier = [position - stride if position >= stride else position + stride for position in positions]
        self._load(self._find_missing(positions + earlier))
        now = self._stack(positions)
        before = self._stack(earlier)
        noise = crop_noise(self._analysis, self._noise, self._to_indices(positions), self._registered_box)
        jumps = find_jumps(now.values, before.values, now.is_valid & before.is_valid, noise)
        is_summed = now.is_valid & ~jumps & (now.values.abs().amax(1, keepdim=True) < MAX_SUMMED_VALUE)
        self._is_summed.update(zip(positions, is_summed, strict=True))

    def _stack(self, positions: Sequence[int | None]) -> _RegisteredPlane:
        """Return registered planes along a new first axis."""
        planes = self._fetch(positions)
        values = torch.stack([plane.values for plane in planes])
        is_valid = torch.stack([plane.is_valid for plane in planes])
        return _RegisteredPlane(values, is_valid)

    def _fetch(self, positions: Sequence[int | None]) -> list[_RegisteredPlane]:
        """Return registered planes, and read those that are not kept. The position None gives an invalid plane."""
        self._load(self._find_missing(positions))
        return [self._absent if position is None else self._planes[position] for position in positions]

    def _find_missing(self, positions: Iterable[int | None]) -> list[int]:
        return [position for position in positions if position is not None and position not in self._planes]

    def _load(self, positions: Iterable[int]) -> None:
        ordered = sorted(set(positions))
        for start in range(0, len(ordered), self._chunk_planes):
            self._load_chunk(ordered[start : start + self._chunk_planes])

    def _load_chunk(self, positions: list[int]) -> None:
        """Read some planes, and keep each twice: as a block to be restored, and registered to serve as context."""
        channel = self._analysis.channel
        motion = self._context.motion
        indices = self._to_indices(positions)
        window = self._box
        if motion is not None:
            shifts = motion.get_shifts(channel, indices)
            window = enclose_boxes(window, clip_box(find_source_box(self._registered_box, shifts), channel.plane_shape))
        block = read_block(self._analysis, indices, window, self._absent.values.device)
        self._blocks.update(zip(positions, block.crop(relative_box(self._box, window)).split(), strict=True))

        values = block.standard
        is_unresolved = ~(values.abs().amax(1, keepdim=True) < MAX_RESOLVED_VALUE)  # which includes NaN
        if may_have_any(is_unresolved):
            values = values.masked_fill(is_unresolved, 0)
        is_valid = ~(block.invalid | is_unresolved)
        if motion is not None:
            sums = resample(_to_sums(values, _to_weights(is_valid)), window, self._registered_box, shifts)
            values, counts = _to_means(sums)
            is_valid = counts > 0
        self._planes.update(zip(positions, map(_RegisteredPlane, values, is_valid), strict=True))

    def _forget_distant_planes(self) -> None:
        """Drop what the next blocks will not need. Worker threads may ask for blocks a little out of order."""
        current = self._current
        self._blocks = {position: block for position, block in self._blocks.items() if position >= current.start}
        if len(self._planes) <= self._max_kept_planes:
            return

        stride = self._context.stride
        earliest = current.start - len(current)  # of the positions that may yet be asked for
        latest = current.stop + MAX_WORKERS * len(current)
        span_radius = min(SPAN_DISTANCES[-1] * stride, self._context.max_distance) + stride
        nearest_radius = (NEAREST_SLOT_COUNT // 2 + 1) * stride
        # The masks of planes far ahead are small, and are wanted again when the nearer spans come to those planes.
        self._is_summed = {
            position: mask for position, mask in self._is_summed.items() if position >= earliest - span_radius
        }
        for position in list(self._planes):
            # Only the planes at multiples of the stride are summed. The others serve only as the nearest.
            radius_behind = span_radius if position % stride == 0 else nearest_radius
            if not earliest - radius_behind <= position < latest + span_radius:
                del self._planes[position]
                self._blocks.pop(position, None)

    def _find_registered_box(self, indices: Sequence[Index]) -> Box:
        """Return the part of the registered planes that is shifted onto the box of these planes."""
        motion = self._context.motion
        if motion is None:
            return self._box
        return find_source_box(self._box, -motion.get_shifts(self._analysis.channel, indices))

    def _to_indices(self, positions: Sequence[int]) -> list[Index]:
        return [replace_coordinate(self._first_index, self._context.axis, position) for position in positions]


def _to_weights(mask: Tensor) -> Tensor:
    """Return a boolean mask as ones and zeros. Bytes are converted several times as quickly as booleans."""
    return mask.view(torch.uint8).float()


def _to_sums(values: Tensor, weights: Tensor) -> Tensor:
    """Return planes times their weights, with the weights as a last component, so they can be summed and shifted."""
    return torch.cat([values * weights, weights], -3)


def _to_means(sums: Tensor) -> Neighbours:
    """Undo `_to_sums`, and return the means and the counts. A count that is too small for a mean becomes 0."""
    counts = sums[..., -1:, :, :].clamp(min=MIN_VALID_WEIGHT)
    means = sums[..., :-1, :, :] / counts
    return Neighbours(means, torch.threshold_(counts, MIN_VALID_WEIGHT, 0))
