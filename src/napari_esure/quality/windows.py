"""Draw the sample of windows on which a channel's result is assessed.

A window is a rectangle, or box, of one or more planes. A large sample is simply random. A small one could then miss the
few cells of a sparse field, where all the error is. So it is drawn with probabilities that follow each window's detail,
and each window gets the inverse of its probability as a weight (Horvitz and Thompson, 1952).
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from napari_esure.corrections.detail import cut_blocks
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Channel, Index
from napari_esure.data.sampling import Part, shuffle_parts
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid
from napari_esure.inference.predictor import Predictor

WHOLE_WINDOW_SIDE = 512  # pixels, of the windows of a channel that is small enough to be assessed whole
SAMPLED_WINDOW_SIDE = 256  # pixels, of the windows of a larger one; smaller, so that they come from more places

# A small sample.
MIN_WINDOW_COUNT = 4  # it is cut into this many windows, so that it still comes from several places
MIN_WINDOW_SIDE = 64  # pixels; in a smaller window too many pixels lie near an edge, where the error is larger
MAX_CANDIDATES = 64  # windows whose detail is looked at; each is a read
DETAIL_CELL_SIDE = 4  # pixels, over which the input is averaged, so that its detail stands out of the noise


class SampledWindow(NamedTuple):
    """One box of some planes, with the relative weight that its pixels have in a mean over the channel."""

    indices: list[Index]
    box: Box
    weight: float = 1.0


def sample_windows(predictor: Predictor, pixel_budget: float) -> Iterator[SampledWindow]:
    """Yield windows from all over a channel. The caller stops once it has seen `pixel_budget` valid pixels."""
    channel = predictor.analysis.channel
    if channel.pixels <= pixel_budget:
        return _sample_evenly(predictor, WHOLE_WINDOW_SIDE, pixel_budget)
    side = max(int(math.sqrt(pixel_budget / MIN_WINDOW_COUNT)), MIN_WINDOW_SIDE)
    has_small_planes = min(channel.plane_shape) < MIN_WINDOW_SIDE  # which give many small windows anyway
    if side >= SAMPLED_WINDOW_SIDE or has_small_planes:
        return _sample_evenly(predictor, SAMPLED_WINDOW_SIDE, pixel_budget)
    return _sample_by_detail(channel, side, pixel_budget)


def _sample_evenly(predictor: Predictor, side: int, pixel_budget: float) -> Iterator[SampledWindow]:
    """Yield all windows in a random order. Planes that share a box are yielded together, which is quicker."""
    analysis = predictor.analysis
    windows = analysis.context.order_for_reading(shuffle_parts(analysis.channel, side), pixel_budget)

    def get_box(window: Part) -> Box:
        _, box = window
        return box

    for box, in_box in itertools.groupby(windows, get_box):
        indices = (index for (index,), _ in in_box)
        max_planes = math.ceil(pixel_budget / math.prod(box_shape(box)))
        while chunk := list(itertools.islice(indices, max_planes)):
            for block in predictor.group_into_blocks(chunk, box):
                yield SampledWindow(block, box)


def _sample_by_detail(channel: Channel, side: int, pixel_budget: float) -> Iterator[SampledWindow]:
    """Yield a few windows by systematic sampling, with probabilities in proportion to their detail."""
    parts = list(itertools.islice(shuffle_parts(channel, side), MAX_CANDIDATES))
    details = np.array([_measure_detail(channel, index, box) for (index,), box in parts])
    if not details.any():
        return
    order = np.argsort(details)
    count = math.ceil(pixel_budget / max(math.prod(box_shape(box)) for _, box in parts))
    marks = (np.arange(count) + 0.5) / count * details.sum()
    chosen, hits = np.unique(order[np.searchsorted(details[order].cumsum(), marks)], return_counts=True)
    for number, hit_count in zip(chosen, hits, strict=True):
        indices, box = parts[number]
        yield SampledWindow(indices, box, weight=float(hit_count * details.mean() / details[number]))


def _measure_detail(channel: Channel, index: Index, box: Box) -> float:
    """Return the mean step between adjacent cells of a window's input, or 0 if it has no valid pixels.

    Noise alone gives some, so an empty window can be drawn too.
    """
    plane = mask_invalid(channel.without_corrections().read(index, box))[0]
    cells = cut_blocks(plane, DETAIL_CELL_SIDE).mean(axis=(1, 2))
    steps = np.abs(np.diff(cells))
    return float(np.nansum(steps) / max(steps.size, 1))
