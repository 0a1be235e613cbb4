"""Which neighbouring planes can help to restore a plane: those that share its scene but not its noise."""

from dataclasses import replace
from itertools import islice

import numpy as np

from napari_esure.analysis.sharing import PlaneComparison, compare_planes
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.context import DISTANCES, NEAREST, Context, Neighbourhood
from napari_esure.data.motion import Motion
from napari_esure.data.sampling import shuffle_parts

# All of these are empirical choices. The distances that are tried, nearest first, in planes; and the least at which
# noise that is still shared is taken for a fixed pattern.
STRIDES, PATTERN_STRIDE = (1, 2, 3, 4, 6, 8), 4
# A neighbour helps little past this change of scene, and its noise would be kept past this correlation. More
# correlation than the last figure is taken as still only if it has long stopped falling.
MAX_SCENE_CHANGE, MAX_SHARED_NOISE, MAX_FIXED_PATTERN = 0.6, 0.1, 0.3
MAX_FAR_CHANGE = 0.8  # a span's mean has less noise than a plane, and so helps up to a greater change
# The sample, bounded for speed: runs of windows, long enough to hold pairs at the longest stride.
WINDOW_SIDE, RUN_PLANES, MAX_RUNS, SAMPLE_PIXELS, FAR_PAIRS = 160, 14, 40, 600_000, 12


def find_context(channel: Channel, repeats: str | None, farthest: int | None, motion: Motion | None) -> Context:
    """Along Z or T, whichever changes less."""
    found = [
        _along(channel, Neighbourhood(axis, motion=motion if motion and motion.axis == axis else None))
        for axis, name in enumerate(channel.grid_axes)
        if name in "ZT" and name != repeats and channel.grid[axis] > 1 and farthest != 0
    ]
    usable = [pair for pair in found if pair and (farthest is None or pair[1].stride <= farthest)]
    if not usable:
        return Context()
    context = min(usable, key=lambda pair: pair[0])[1]
    return replace(context, reach=_reach(channel, context, farthest or channel.grid[context.axis]))


def _along(channel: Channel, context: Neighbourhood) -> tuple[float, Neighbourhood] | None:
    runs: list[list[Array]] = []
    for indices, box in islice(shuffle_parts(channel, WINDOW_SIDE, context.axis, RUN_PLANES), MAX_RUNS):
        runs.append([context.read_aligned(channel, indices[0], index[context.axis], box)[0] for index in indices])
        if sum(np.isfinite(plane).sum() for run in runs for plane in run) > SAMPLE_PIXELS:
            break
    sharing = {}
    for stride in STRIDES:
        if shared := _compared([pair for run in runs for pair in zip(run, run[stride:], strict=False)]):
            sharing[stride] = shared
    if not sharing:
        return None
    # What planes share at any distance is still, as speckle and a camera's fixed pattern are, and so no noise.
    farthest = sharing[max(sharing)].noise_correlation
    pattern = max(farthest, 0) if max(sharing) >= PATTERN_STRIDE else 0
    for stride, shared in sharing.items():
        if pattern > MAX_FIXED_PATTERN and stride > max(sharing) / 2:
            break  # it may be noise whose correlation is still falling
        if abs(shared.noise_correlation - pattern) < MAX_SHARED_NOISE * (1 - pattern * (pattern > MAX_FIXED_PATTERN)):
            close = shared.scene_change < MAX_SCENE_CHANGE
            return (shared.scene_change, replace(context, stride=stride)) if close else None
    return None


def _reach(channel: Channel, context: Neighbourhood, farthest: int) -> int:
    """Up to the first span that shows another scene, since reading it would be of no use."""
    axis, length = context.axis, channel.grid[context.axis]
    for distance in (each * context.stride for each in DISTANCES[NEAREST // 2 :]):
        if distance > min(farthest, length - 1):
            break
        places = (
            (index, box) for (index,), box in shuffle_parts(channel, WINDOW_SIDE) if index[axis] + distance < length
        )
        pairs = [
            tuple(context.read_aligned(channel, index, index[axis] + apart, box)[0] for apart in (0, distance))
            for index, box in islice(places, FAR_PAIRS)
        ]
        if (shared := _compared(pairs)) and shared.scene_change > MAX_FAR_CHANGE:
            return distance - 1
    return min(farthest, length - 1)


def _compared(pairs: list[tuple[Array, ...]]) -> PlaneComparison | None:
    return compare_planes([a for a, _ in pairs], [b for _, b in pairs]) if pairs else None
