"""Which neighbouring planes can help to restore a plane: those that share its scene but not its noise."""

from itertools import islice

import numpy as np

from napari_esure.analysis.sharing import compare
from napari_esure.data.channel import Channel
from napari_esure.data.context import Context, Neighbourhood
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array
from napari_esure.data.validity import measured

# All of these are empirical choices. The distances that are tried, nearest first, in planes; and the least at which
# noise that is still shared is taken for a fixed pattern.
STRIDES, PATTERN_STRIDE = (1, 2, 3, 4, 6, 8), 4
# A neighbour helps little past this change of scene, and its noise would be kept past this correlation. More
# correlation than the last figure is taken as still only if it has long stopped falling.
MOST_SCENE_CHANGE, MOST_SHARED_NOISE, MOST_FIXED_PATTERN = 0.6, 0.1, 0.3
# The sample, bounded for speed: runs of windows, long enough to hold pairs at the longest stride.
WINDOW_SIDE, RUN_PLANES, MOST_RUNS, SAMPLE_PIXELS = 160, 14, 40, 600_000


def find_context(channel: Channel, repeats: str | None) -> Context:
    """Along Z or T, whichever changes less."""
    found = [
        _along(channel, axis)
        for axis, name in enumerate(channel.grid_axes)
        if name in "ZT" and name != repeats and channel.grid[axis] > 1
    ]
    return min(filter(None, found), key=lambda pair: pair[0], default=(0, Context()))[1]


def _along(channel: Channel, axis: int) -> tuple[float, Neighbourhood] | None:
    runs: list[list[Array]] = []
    for indices, box in islice(scattered(channel, WINDOW_SIDE, axis, RUN_PLANES), MOST_RUNS):
        runs.append([measured(channel.read(index, box))[0] for index in indices])
        if sum(np.isfinite(plane).sum() for run in runs for plane in run) > SAMPLE_PIXELS:
            break
    sharing = {}
    for stride in STRIDES:
        pairs = [pair for run in runs for pair in zip(run, run[stride:], strict=False)]
        if pairs and (shared := compare([a for a, _ in pairs], [b for _, b in pairs])):
            sharing[stride] = shared
    if not sharing:
        return None
    # What planes share at any distance is still, as speckle and a camera's fixed pattern are, and so no noise.
    farthest = sharing[max(sharing)].noise_correlation
    pattern = max(farthest, 0) if max(sharing) >= PATTERN_STRIDE else 0
    for stride, shared in sharing.items():
        if pattern > MOST_FIXED_PATTERN and stride > max(sharing) / 2:
            break  # it may be noise whose correlation is still falling
        if abs(shared.noise_correlation - pattern) < MOST_SHARED_NOISE * (1 - pattern * (pattern > MOST_FIXED_PATTERN)):
            close = shared.scene_change < MOST_SCENE_CHANGE
            return (shared.scene_change, Neighbourhood(axis, stride)) if close else None
    return None
