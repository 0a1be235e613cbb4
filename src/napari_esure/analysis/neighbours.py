"""Find which neighbouring planes can help to restore a plane: those that share its scene but not its noise.

The result is the channel's context, which the network is shown beside each plane. It has an axis, Z or T; a stride,
which is the distance of the nearest planes whose noise is independent; and a maximum distance, beyond which the scene
has changed too much. The nearest planes are shown singly, and farther ones as spans, which are runs of planes that are
averaged.
"""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.sharing import PlaneComparison, compare_planes
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.context import NEAREST_SLOT_COUNT, SPAN_DISTANCES, Context, Neighbourhood, Request
from napari_esure.data.motion import Motion
from napari_esure.data.sampling import shuffle_parts

# All the values are empirical. A change of scene is 0 for the same scene, and 1 for an unrelated one.
STRIDES = (1, 2, 3, 4, 6, 8)  # planes; the distances that are tried, nearest first
MAX_NEIGHBOUR_SCENE_CHANGE = 0.6  # past this, a neighbouring plane helps little
MAX_SPAN_SCENE_CHANGE = 0.8  # a span's mean has less noise than a plane, and so helps up to a greater change
MAX_NOISE_CORRELATION = 0.1  # between a plane and its neighbour; with more, the network would keep the shared noise

# Fine detail that distant planes share is a still pattern, such as speckle or a camera's fixed pattern, not noise.
MIN_PATTERN_STRIDE = 4  # planes; what is shared only at shorter distances may be correlated noise
# A correlation above this counts as a pattern only if it has levelled off by half of the longest stride.
STRONG_PATTERN = 0.3

# The sample in which planes are compared, which is bounded for speed.
COMPARED_WINDOW_SIDE = 160  # pixels
PLANES_PER_RUN = 14  # consecutive planes; enough to hold several pairs at the longest stride
# At most this many runs of planes are read along each axis.
MAX_RUNS = 40
MAX_COMPARED_PIXELS = 600_000  # valid pixels, after which no further run is read
PAIRS_PER_SPAN = 12  # pairs of windows that are compared at each span's distance


def find_context(channel: Channel, repeats: str | None, farthest: int | None, motion: Motion | None) -> Context:
    """Return the neighbouring planes along Z or T, whichever changes less.

    Parameters
    ----------
    channel
        The channel, with its detector's faults corrected.
    repeats
        The name of an axis of repeated exposures, which never serve as neighbours.
    farthest
        The user's limit on a neighbour's distance, in planes. With 0 no neighbours are used, and None sets no limit.
    motion
        The stack's motion, which is undone before planes are compared.

    Returns
    -------
    Context
        A `Neighbourhood`, or a plain `Context` if no planes help.
    """
    if farthest == 0:
        return Context()
    candidates = []
    for axis, name in enumerate(channel.grid_axes):
        if name not in "ZT" or name == repeats or channel.grid[axis] <= 1:
            continue
        motion_along_axis = motion if motion and motion.axis == axis else None
        candidate = _choose_stride(channel, Neighbourhood(axis, motion=motion_along_axis))
        if candidate is not None and (farthest is None or candidate.context.stride <= farthest):
            candidates.append(candidate)
    if not candidates:
        return Context()
    context = min(candidates, key=lambda each: each.scene_change).context
    return replace(context, max_distance=_find_max_distance(channel, context, farthest or channel.grid[context.axis]))


class _Candidate(NamedTuple):
    """The neighbours along one axis, and how much the scene changes from a plane to the nearest of them."""

    context: Neighbourhood
    scene_change: float


def _choose_stride(channel: Channel, context: Neighbourhood) -> _Candidate | None:
    """Return the context at the shortest stride with independent noise, or None if no stride helps."""
    comparisons = compare_at_strides(channel, context)
    if not comparisons:
        return None
    # The correlation that is left at the longest stride is taken for a still pattern. The noise is independent at the
    # first stride whose correlation has come down to that level.
    longest = max(comparisons)
    pattern_correlation = 0.0
    if longest >= MIN_PATTERN_STRIDE:
        pattern_correlation = max(comparisons[longest].noise_correlation, 0)
    is_pattern_strong = pattern_correlation > STRONG_PATTERN
    tolerance = MAX_NOISE_CORRELATION
    if is_pattern_strong:
        tolerance *= 1 - pattern_correlation  # only this fraction of the fine detail is noise

    for stride, comparison in comparisons.items():
        if is_pattern_strong and stride > longest / 2:
            return None  # it may be noise whose correlation is still falling
        if abs(comparison.noise_correlation - pattern_correlation) < tolerance:
            if comparison.scene_change < MAX_NEIGHBOUR_SCENE_CHANGE:
                return _Candidate(replace(context, stride=stride), comparison.scene_change)
            return None
    return None


def compare_at_strides(channel: Channel, context: Neighbourhood) -> dict[int, PlaneComparison]:
    """Compare planes along the context's axis, at each stride for which the channel has enough of them."""
    runs: list[list[Array]] = []
    valid_pixels = 0
    for indices, box in islice(shuffle_parts(channel, COMPARED_WINDOW_SIDE, context.axis, PLANES_PER_RUN), MAX_RUNS):
        requests = [Request(indices[0], index[context.axis], box) for index in indices]
        run = [plane[0] for plane in context.read_registered(channel, requests)]
        runs.append(run)
        valid_pixels += np.isfinite(run).sum()
        if valid_pixels > MAX_COMPARED_PIXELS:
            break
    comparisons = {}
    for stride in STRIDES:
        comparison = _compare_pairs([pair for run in runs for pair in zip(run, run[stride:], strict=False)])
        if comparison is not None:
            comparisons[stride] = comparison
    return comparisons


def _find_max_distance(channel: Channel, context: Neighbourhood, farthest: int) -> int:
    """Return how many planes away the context ends: just short of the first span that shows another scene."""
    axis = context.axis
    length = channel.grid[axis]
    max_distance = min(farthest, length - 1)
    # The network has two inputs (slots) for each distance: one before the plane, and one after. The nearest slots hold
    # single planes. The remaining distances, in strides, are those at which spans begin.
    span_starts = SPAN_DISTANCES[NEAREST_SLOT_COUNT // 2 :]
    for span_start in span_starts:
        distance = span_start * context.stride
        if distance > max_distance:
            break
        parts = shuffle_parts(channel, COMPARED_WINDOW_SIDE)
        positions = ((index, box) for (index,), box in parts if index[axis] + distance < length)
        pairs = []
        for index, box in islice(positions, PAIRS_PER_SPAN):
            requests = [Request(index, index[axis], box), Request(index, index[axis] + distance, box)]
            near, far = context.read_registered(channel, requests)
            pairs.append((near[0], far[0]))
        comparison = _compare_pairs(pairs)
        if comparison is not None and comparison.scene_change > MAX_SPAN_SCENE_CHANGE:
            return distance - 1
    return max_distance


def _compare_pairs(pairs: list[tuple[Array, Array]]) -> PlaneComparison | None:
    """Compare the first windows of the pairs with the second, or return None if there are too few."""
    return compare_planes([a for a, _ in pairs], [b for _, b in pairs]) if pairs else None
