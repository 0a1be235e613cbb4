"""The context of a plane: the neighbouring planes that the network sees with it, in training and in restoring alike.

In a movie or a Z stack, nearby planes show nearly the same scene with independent noise. The network has a fixed number
of extra inputs for them, called *slots*. Each slot holds the mean of a *span*, a run of planes before or after the one
that is restored. The nearest spans are single planes, and the farther ones are ever longer. No span holds the plane
itself, so the context is independent of its noise, and the self-supervised loss stays unbiased.

A *channel* is a *grid* of planes along the axes T, Z and Q, and an *index* is a plane's position in that grid. A *part*
is one *box* (a rectangle) of one plane, or of a few consecutive planes.

This module says which planes make up each span, and in which order a channel is best read. `inference/context.py`
computes the means.
"""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.motion import Motion, all_pass, read_shifted
from napari_esure.data.sampling import STACKED_PIXELS, Part, shuffle_parts
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid

# The layout of the network's inputs. The trained weights depend on it.
# The distances from the plane, in multiples of `Neighbourhood.stride`, at which the spans begin. Each span ends where
# the next begins, so they grow with the distance, and the last takes in the rest of the recording.
SPAN_DISTANCES = (1, 2, 3, 4, 8, 20, 64)
SLOT_COUNT = 2 * len(SPAN_DISTANCES)  # each distance has a slot before the plane, and then one after it
NEAREST_SLOT_COUNT = 6  # this many slots, those of the distances 1 to 3, hold a single plane; the others hold a mean

# The farthest span is only a sample of the recording, which bounds what is read. These choices are empirical.
FAR_SAMPLE_PIXELS = 2**25  # the pixels in that sample, over all its planes
MIN_FAR_PLANES = 32  # so that even huge planes get a mean of many
MAX_FAR_PLANES = 1024  # so that small planes do not take very many reads

# The parts in which training reads a channel. Small parts spread a sample more widely over the data, and large ones
# lose less at their edges. These choices are empirical, and the sides are in pixels.
MIN_SAMPLED_PARTS = 4  # the side is chosen so that a sample has this many parts, within the bounds below
# Without a context, a part is a box of one plane.
MIN_PLANE_PART_SIDE = 128
MAX_PLANE_PART_SIDE = 512
FULL_READ_PLANE_PART_SIDE = 2048  # if the whole channel is read, so that small parts would gain nothing
# With a context, a part is a box in a run of consecutive planes, since such planes have most of their context in
# common.
MAX_PLANES_PER_RUN = 8
MIN_RUN_PART_SIDE = 96
MAX_RUN_PART_SIDE = 192
FULL_READ_RUN_PART_SIDE = 1024  # if the whole channel is read


class Request(NamedTuple):
    """A `box` of the plane at a `position` along the context's axis, as it lies on the `anchor` plane."""

    anchor: Index
    position: int
    box: Box


@dataclass(frozen=True)
class Context:
    """The empty context, with which each plane is restored by itself. It is also the base of `Neighbourhood`.

    Attributes
    ----------
    axis : int or None
        The axis of the channel's grid along which a plane's neighbours lie, or None if it has none.
    """

    axis: int | None = None

    def sample_parts(self, channel: Channel, pixel_budget: float) -> Iterator[Part]:
        """Return all parts of a channel in shuffled order, of a size that suits a sample of `pixel_budget` pixels."""
        if channel.pixels <= pixel_budget:
            return shuffle_parts(channel, FULL_READ_PLANE_PART_SIDE)
        side = math.sqrt(pixel_budget / MIN_SAMPLED_PARTS)
        return shuffle_parts(channel, int(np.clip(side, MIN_PLANE_PART_SIDE, MAX_PLANE_PART_SIDE)))

    def order_for_reading(self, parts: Iterable[Part], pixel_budget: float) -> Iterator[Part]:
        """Return the parts in the order in which they are quickest to read.

        They are reordered only within chunks of `pixel_budget` pixels, so a caller that stops after its budget still
        has a random sample. Without a context, no order is quicker than another, and the parts stay as they are.
        """
        return iter(parts)

    def iterate_planes(self, grid: Index) -> Iterator[Index]:
        """Yield the index of every plane in a grid of this shape, with the context's axis varying fastest."""
        order = sorted(range(len(grid)), key=lambda axis: axis == self.axis)
        transposed_grid = [grid[axis] for axis in order]
        for transposed_index in np.ndindex(*transposed_grid):
            yield tuple(transposed_index[order.index(axis)] for axis in range(len(grid)))

    def group_into_lines(self, indices: Iterable[Index]) -> Iterator[Iterable[Index]]:
        """Group successive planes that can be read as one block, because they differ only along the context's axis."""

        def identify_line(index: Index) -> Index | None:
            return None if self.axis is None else replace_coordinate(index, self.axis, 0)

        return (line for _, line in itertools.groupby(indices, identify_line))

    def count_planes_read(self, channel: Channel) -> int:
        """Return how many planes must be read to restore a single one in the middle of the channel."""
        return 1


@dataclass(frozen=True)
class Neighbourhood(Context):
    """A context of spans of planes along one axis, before and after the plane that is restored.

    Attributes
    ----------
    axis : int
        The axis of the channel's grid along which the spans lie.
    stride : int
        The step between the planes that are used. It is over 1 where adjacent planes share their noise.
    max_distance : int
        The greatest distance of a plane that is used, in planes.
    motion : Motion or None
        The scene's rigid motion, by which neighbours are registered to the plane.
    """

    axis: int = 0
    stride: int = 1
    max_distance: int = sys.maxsize
    motion: Motion | None = None

    def list_spans(self, position: int, length: int, plane_pixels: int = 1) -> list[range]:
        """Return the positions of the planes that are averaged in each slot.

        Parameters
        ----------
        position : int
            The position along the axis of the plane that is restored.
        length : int
            The number of planes along the axis.
        plane_pixels : int
            The size of a plane, which decides how sparsely the farthest span is sampled.

        Returns
        -------
        spans : list of range
            A span for each of the `SLOT_COUNT` slots. A span is empty if it lies beyond `max_distance`, or beyond an
            end of the axis.
        """
        far_planes = min(max(FAR_SAMPLE_PIXELS // plane_pixels, MIN_FAR_PLANES), MAX_FAR_PLANES)
        # The two farthest spans share `far_planes` planes, which are spread over all that lies within `max_distance`.
        far_step = max(math.ceil(min(length, 2 * self.max_distance) / far_planes), self.stride)
        spans = []
        for number, distance in enumerate(SPAN_DISTANCES):
            near = distance * self.stride  # the span holds the distances from `near` up to but excluding `far`
            if number < NEAREST_SLOT_COUNT // 2:  # a single plane
                far = near + 1
                step = 1
            elif number < len(SPAN_DISTANCES) - 1:  # the planes up to the next span
                far = SPAN_DISTANCES[number + 1] * self.stride
                step = self.stride
            else:  # a sparse sample of the rest of the recording
                far = length
                step = far_step
            far = min(far, self.max_distance + 1)
            spans.append(_list_multiples(step, start=max(position - far + 1, 0), stop=position - near + 1))
            spans.append(_list_multiples(step, start=position + near, stop=min(position + far, length)))
        return spans

    def list_spans_in(self, channel: Channel, index: Index) -> list[range]:
        """Return the span of each slot, as `list_spans` does, for one plane of a channel."""
        return self.list_spans(index[self.axis], channel.grid[self.axis], math.prod(channel.plane_shape))

    def count_planes_read(self, channel: Channel) -> int:
        middle = tuple(length // 2 for length in channel.grid)
        return 1 + sum(len(span) for span in self.list_spans_in(channel, middle))

    def sample_parts(self, channel: Channel, pixel_budget: float) -> Iterator[Part]:
        ideal_side = math.sqrt(pixel_budget / MIN_SAMPLED_PARTS / MAX_PLANES_PER_RUN)
        sampled_side = int(np.clip(ideal_side, MIN_RUN_PART_SIDE, MAX_RUN_PART_SIDE))
        planes_per_run = int(np.clip(pixel_budget // sampled_side**2, 1, MAX_PLANES_PER_RUN))
        side = FULL_READ_RUN_PART_SIDE if channel.pixels <= pixel_budget else sampled_side
        return self.order_for_reading(shuffle_parts(channel, side, self.axis, planes_per_run), pixel_budget)

    def order_for_reading(self, parts: Iterable[Part], pixel_budget: float) -> Iterator[Part]:
        remaining = iter(parts)
        while chunk := _take_chunk(remaining, pixel_budget):
            yield from sorted(chunk, key=self._rank_for_reading)

    def _rank_for_reading(self, part: Part) -> tuple[int, int, Index, Index]:
        """Rank a part by its box, and then along the axis, so that successive parts have context in common."""
        indices, (rows, columns) = part
        return rows.start, columns.start, replace_coordinate(indices[0], self.axis, 0), indices[0]

    def read_adjacent(self, channel: Channel, places: Sequence[tuple[Index, Box]]) -> list[Array | None]:
        """Return for each box of a plane the same box of a neighbouring plane, or None if it has no neighbour.

        That shows the same scene with other noise. It is registered as `read_registered` does it.
        """
        requests = {}
        for number, (index, box) in enumerate(places):
            before, after = self.list_spans_in(channel, index)[:2]
            nearest = after or before
            if nearest:
                requests[number] = Request(index, nearest[0], box)
        planes = dict(zip(requests, self.read_registered(channel, requests.values()), strict=True))
        return [planes.get(number) for number in range(len(places))]

    def read_registered(self, channel: Channel, requests: Iterable[Request]) -> list[Array]:
        """Read boxes of some planes, each registered to another plane.

        Each result is (component, y, x), with NaN for invalid pixels. A shift is made by an all-pass filter, which
        keeps the spectrum of the noise.
        """
        if self.motion is not None:
            return [self._read_shifted(channel, request, self.motion) for request in requests]
        planes: list[Array] = []
        for box, in_box in itertools.groupby(requests, lambda request: request.box):
            others = [replace_coordinate(request.anchor, self.axis, request.position) for request in in_box]
            count = max(STACKED_PIXELS // math.prod(box_shape(box)), 1)  # small ones are quicker to correct together
            for start in range(0, len(others), count):
                planes.extend(mask_invalid(channel.inspect_planes(others[start : start + count], box).values))
        return planes

    def _read_shifted(self, channel: Channel, request: Request, motion: Motion) -> Array:
        other = replace_coordinate(request.anchor, self.axis, request.position)
        shift = motion.get_shift(channel, other) - motion.get_shift(channel, request.anchor)

        def read_valid(source_box: Box) -> Array:
            return mask_invalid(channel.read(other, source_box))

        return read_shifted(read_valid, request.box, shift, channel.plane_shape, all_pass)


def _list_multiples(step: int, start: int, stop: int) -> range:
    """Return the multiples of `step` in a range.

    Spans take their planes from these fixed positions, and not at fixed distances, so that the span of the next plane
    holds nearly the same planes, and its mean can be computed from a running sum.
    """
    return range(start + -start % step, stop, step)


def _take_chunk(parts: Iterator[Part], pixel_budget: float) -> list[Part]:
    """Take parts from an iterator until they hold `pixel_budget` pixels, or until it ends."""
    chunk = []
    pixels = 0
    while pixels < pixel_budget and (part := next(parts, None)):
        chunk.append(part)
        indices, box = part
        pixels += len(indices) * math.prod(box_shape(box))
    return chunk
