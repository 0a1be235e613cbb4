"""Choose the samples of a channel on which deconvolution tunes itself.

A sample is a box (a range of rows and of columns) of one volume. The solver picks its number of iterations on a few
samples, and then treats the whole channel alike.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from napari_esure.data.boxes import box_shape, cut_boxes
from napari_esure.data.channel import Channel, Index
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid

Volume: TypeAlias = tuple[Index, ...]  # the planes that are solved together, which may be only one

# The values are empirical. Larger ones represent the channel better, and take longer.
SAMPLE_VOXELS = 2**19  # in all samples together, unless a single one has more
MIN_SAMPLE_SIDE = 112  # pixels, however deep the volume is
MAX_SAMPLE_SIDE = 256  # pixels, so that a shallow volume gives several samples
MAX_SAMPLE_COUNT = 8
# The samples are chosen among this many random boxes.
CANDIDATE_COUNT = 64
# At most this many planes of each candidate are read to measure its contrast.
SCORED_PLANES = 5
CONTRAST_SIDE = 2048  # pixels, of the window that stands for a whole image


def choose_samples(channel: Channel, volumes: Sequence[Volume]) -> list[tuple[Volume, Box]]:
    """Return the boxes with the most contrast, since an empty one would stop the solver at once."""
    depth = len(volumes[0])
    side = int(np.clip(math.sqrt(SAMPLE_VOXELS / depth), MIN_SAMPLE_SIDE, MAX_SAMPLE_SIDE))
    boxes = cut_boxes(channel.plane_shape, side)

    candidates = []
    contrasts = []
    # The seed is fixed, so that a stack always gives the same samples.
    for number in np.random.default_rng(0).permutation(len(volumes) * len(boxes)).tolist():
        volume = volumes[number // len(boxes)]
        box = boxes[number % len(boxes)]
        contrast = _measure_box_contrast(channel, volume, box)
        if contrast:
            candidates.append((volume, box))
            contrasts.append(contrast)
        if len(candidates) == CANDIDATE_COUNT:
            break
    if not candidates:
        return [(volumes[0], boxes[0])]

    voxels_per_sample = depth * math.prod(box_shape(boxes[0]))
    count = min(max(SAMPLE_VOXELS // voxels_per_sample, 1), MAX_SAMPLE_COUNT)
    ranking = sorted(range(len(candidates)), key=lambda number: -contrasts[number])
    return [candidates[number] for number in ranking[:count]]


def measure_contrast(channel: Channel) -> float:
    """Return the standard deviation of the valid pixels in the middle of a channel."""
    middle = tuple(size // 2 for size in channel.grid)
    rows, columns = (
        slice(max(side - CONTRAST_SIDE, 0) // 2, min((side + CONTRAST_SIDE) // 2, side)) for side in channel.plane_shape
    )
    return _measure_box_contrast(channel, (middle,), (rows, columns))


def _measure_box_contrast(channel: Channel, volume: Volume, box: Box) -> float:
    """Return the standard deviation of a few planes of a box, times the fraction of their pixels that are valid."""
    stride = math.ceil(len(volume) / SCORED_PLANES)
    values = np.stack([mask_invalid(channel.read(index, box)) for index in volume[::stride]])
    valid = np.isfinite(values)
    if not valid.any():
        return 0.0
    return float(np.nanstd(values) * valid.mean())
