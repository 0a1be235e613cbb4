"""The parts of a channel that the solver adapts to, and the same with a probe added."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, convert_like, copy_array
from napari_esure.data.boxes import box_shape, cut_boxes, intersect_boxes, relative_box
from napari_esure.data.channel import Channel, Index
from napari_esure.data.correction import CorrectedPlanes
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid

Volume: TypeAlias = tuple[Index, ...]  # the planes that are solved together, which may be only one

# Empirical choices: the voxels of a sample, the sides of its boxes, and the most boxes. They are chosen among some
# candidates, each of which is judged by a few of its planes.
VOXELS, SIDES, MAX_BOXES, CANDIDATES, JUDGED_PLANES = 2**19, (112, 256), 8, 64, 5


def sample_of(channel: Channel, volumes: Sequence[Volume]) -> list[tuple[Volume, Box]]:
    """The boxes that vary most, since an empty one would stop the solver at once."""
    depth = len(volumes[0])
    windows = cut_boxes(channel.plane_shape, int(np.clip(math.sqrt(VOXELS / depth), *SIDES)))

    def std(volume: Volume, box: Box) -> float:
        values = np.stack(
            [mask_invalid(channel.read(index, box)) for index in volume[:: math.ceil(depth / JUDGED_PLANES)]]
        )
        return float(np.nanstd(values) * np.isfinite(values).mean()) if np.isfinite(values).any() else 0.0

    order = np.random.default_rng(0).permutation(len(volumes) * len(windows)).tolist()
    places = ((volumes[each // len(windows)], windows[each % len(windows)]) for each in order)
    seen = itertools.islice(((score, place) for place in places if (score := std(*place))), CANDIDATES)
    count = min(max(VOXELS // (depth * math.prod(box_shape(windows[0]))), 1), MAX_BOXES)
    return [place for _, place in sorted(seen, key=lambda each: -each[0])[:count]] or [(volumes[0], windows[0])]


@dataclass(frozen=True)
class Perturbed(Channel):
    """With values added within one box of some planes."""

    box: Box = (slice(0), slice(0))
    added: Mapping[Index, Array] = field(default_factory=dict)

    def correct(self, indices: Sequence[Index], recorded: AnyArray, box: Box) -> CorrectedPlanes:
        planes = super().correct(indices, recorded, box)
        shared = intersect_boxes(box, self.box)
        if min(box_shape(shared)) < 1:
            return planes
        values = copy_array(planes.values)
        for plane, index in zip(values, indices, strict=True):
            if index in self.added:
                plane[:, *relative_box(shared, box)] += convert_like(
                    self.added[index][:, *relative_box(shared, self.box)], plane
                )
        return planes._replace(values=values)
