"""Gather what the searches for a detector's faults look at, so that each thing is read or computed only once.

The searches look at windows, which are sampled boxes (rectangles) of the image's 2-D planes. They also look at the same
boxes in an adjacent plane, and at the mean of many planes, in which a fixed pattern stands out. An `Observation` holds
these, and answers two questions on which most of the evidence rests: whether the optics blur the scene, and whether the
scene changes.

A channel's `grid` is the shape of the axes along which its planes lie, such as time and depth, and an index is a
plane's position in that grid.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_esure.corrections.detail import Detail, measure_detail
from napari_esure.corrections.evidence import NO_EVIDENCE, SHARPER_THAN_OPTICS, STAYS_IN_PLACE, Evidence
from napari_esure.corrections.outliers import Outliers
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.sampling import map_by_box
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

# The mean of many planes.
MIN_MEAN_PLANES = 4  # fewer show a fixed pattern little better than one does
MAX_MEAN_PLANES = 32  # bounds the time that reading them takes
# The most pixels that are read for the mean, in all its planes together. Planes of over 3200 × 3200 pixels would be
# fewer than MIN_MEAN_PLANES, and so get no mean. They are taken to be stitched, with no one sensor behind them.
MAX_MEAN_PIXELS = 4 * 3200**2
# This fraction of a pixel's values is dropped at each end, so that cosmic rays stay out of the mean.
TRIMMED_FRACTION = 1 / 8
MEAN_TILE_SIDE = 512  # pixels; the mean is computed and searched in tiles of this side, which bounds the memory

DETAIL_PIXELS = 512**2  # the scene's detail is judged in about this many pixels, which bounds the time


@dataclass(frozen=True)
class Observation:
    """One component of a channel, such as its red, as the searches for faults see it.

    Attributes
    ----------
    channel
        The channel, with the corrections that have been found so far, which are applied whenever it is read.
    component
        Which of its components is searched: a colour, or the real or imaginary part. A grey channel has only one.
    positions
        For each window, the index of its plane and its box in that plane.
    windows : sequence of arrays of (y, x)
        A sample of the component without the faults found so far, with NaN at invalid pixels.
    noise
        The component's noise model.
    requested
        The names of the kinds of fault that the user asked to have removed.
    noise_map
        How the noise's standard deviation σ varies across the plane, if it does.
    """

    channel: Channel
    component: int
    positions: Sequence[tuple[Index, Box]]
    windows: Sequence[Array]
    noise: NoiseModel
    requested: Collection[str] = ()
    noise_map: NoiseMap | None = None

    @property
    def boxes(self) -> list[Box]:
        """The box of each window."""
        return [box for _, box in self.positions]

    def read(self, index: Index, box: Box) -> Array:
        """Return a box of any plane, with NaN at invalid pixels."""
        return np.asarray(mask_invalid(self.channel.read(index, box))[self.component])

    @cached_property
    def neighbours(self) -> list[Array] | None:
        """Each window in an adjacent plane, or None if there is only one plane."""
        if math.prod(self.channel.grid) == 1:
            return None
        axis = int(np.argmax(self.channel.grid))
        # The adjacent plane is the one before along the longest axis, or the one after for the first plane.
        return [self.read(replace_coordinate(index, axis, abs(index[axis] - 1)), box) for index, box in self.positions]

    @cached_property
    def mean_planes(self) -> list[Index]:
        """The indices of the evenly spaced planes that make up the mean. It is empty if too few can be used."""
        grid = self.channel.grid
        total = math.prod(grid)
        count = min(total, MAX_MEAN_PLANES, MAX_MEAN_PIXELS // math.prod(self.channel.plane_shape))
        if count < MIN_MEAN_PLANES:
            return []
        numbers = ((np.arange(count) + 0.5) * total / count).astype(int)
        return [tuple(map(int, np.unravel_index(number, grid))) for number in numbers]

    @cached_property
    def mean(self) -> Array | None:
        """The trimmed mean of many whole planes, with NaN where any is invalid; or None if too few can be used."""
        if not self.mean_planes:
            return None
        trimmed = math.ceil(TRIMMED_FRACTION * len(self.mean_planes))
        mean = np.empty(self.channel.plane_shape)
        for box in cut_boxes(self.channel.plane_shape, MEAN_TILE_SIDE):
            values = np.stack([self.read(index, box) for index in self.mean_planes], -1)
            values.sort()  # NaNs go last
            mean[box] = np.where(np.isnan(values[..., -1]), np.nan, values[..., trimmed:-trimmed].mean(-1))
        return mean

    @property
    def noise_map_of_mean(self) -> NoiseMap:
        """A uniform map that scales a plane's σ down to that of the mean. Its one cell is larger than the plane."""
        return NoiseMap(np.full((1, 1, 1), len(self.mean_planes) ** -0.5), max(self.channel.plane_shape) + 1)

    @cached_property
    def shows_blur(self) -> bool:
        """Whether the scene has detail of its own, and the optics have blurred it."""
        count = math.ceil(DETAIL_PIXELS / self.windows[0].size)
        if self._measure_detail(self.windows[:count], self.boxes[:count], self.noise_map).shows_blur:
            return True
        if self.mean is None:
            return False
        # A dim scene shows its detail only in the mean.
        windows = [self.mean[box] for box in self._distinct_boxes]
        return self._measure_detail(windows, self._distinct_boxes, self.noise_map_of_mean).shows_blur

    @cached_property
    def scene_changes(self) -> bool:
        """Whether the first planes differ from the last in more than their brightness."""
        if not self.mean_planes:
            return False
        changes = []
        for box in self._distinct_boxes:
            # The lesser of two planes holds no cosmic rays, and has no more noise than one.
            first = np.minimum(*(self.read(index, box) for index in self.mean_planes[:2]))
            last = np.minimum(*(self.read(index, box) for index in self.mean_planes[-2:]))
            is_valid = np.isfinite(first + last)
            if is_valid.any() and first[is_valid].std() > 0:
                # The first planes are scaled to the contrast of the last, so that bleaching is not taken for a change.
                factor = last[is_valid].std() / first[is_valid].std()
                variance = self.noise.std(last) ** 2 + (factor * self.noise.std(first)) ** 2
                changes.append((last - factor * first, variance))
        return bool(changes) and measure_detail(changes, self.noise).is_present

    def judge_fixed_pattern(self) -> Evidence:
        """Return the evidence on a pattern that is the same in all planes, and as sharp as a pixel."""
        if self.shows_blur:
            return SHARPER_THAN_OPTICS
        return STAYS_IN_PLACE if self.scene_changes else NO_EVIDENCE

    @property
    def _distinct_boxes(self) -> list[Box]:
        """The first few boxes of the sample, each only once."""
        first = self.boxes[: math.ceil(DETAIL_PIXELS / self.windows[0].size)]
        return [box for number, box in enumerate(first) if box not in first[:number]]

    def _measure_detail(self, windows: Sequence[Array], boxes: Sequence[Box], noise_map: NoiseMap | None) -> Detail:
        """Measure the detail after filling in lone outliers, so that they do not count as the scene's detail."""
        lone_pixels = Outliers(noise=self.noise, noise_map=noise_map, component=self.component)
        images = []
        for image, box in zip(map_by_box(lone_pixels.apply, windows, boxes), boxes, strict=True):
            scale = 1.0 if noise_map is None else noise_map.crop_component(self.component, box)
            images.append((image, np.square(self.noise.std(image) * scale)))
        return measure_detail(images, self.noise)
