"""What the search for a fault can look at: windows of one component, the other planes, and the scene's detail."""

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

MIN_MEAN_PLANES = 4  # fewer show a fixed pattern little better than one does
MAX_MEAN_PLANES = 32  # for speed
MAX_MEAN_PIXELS = 4 * 3200**2  # larger planes are stitched, and so have no one sensor
TRIMMED_FRACTION = 1 / 8  # of the planes, at each end of a pixel's values, so that cosmic rays stay out of the mean
READ_SIDE = 512  # pixels; bounds the memory that a mean takes, and the area in which the scene's detail is judged


@dataclass(frozen=True)
class Observation:
    """One component of a channel. Its windows are free of the faults that have been found so far."""

    channel: Channel
    component: int
    places: Sequence[tuple[Index, Box]]
    windows: Sequence[Array]
    noise: NoiseModel
    requested: Collection[str] = ()  # the kinds of fault that the user asked to have removed
    noise_map: NoiseMap | None = None

    @property
    def boxes(self) -> list[Box]:
        return [box for _, box in self.places]

    def read(self, index: Index, box: Box) -> Array:
        """Return a part of any plane, with NaN where it is blank."""
        return np.asarray(mask_invalid(self.channel.read(index, box))[self.component])

    @cached_property
    def neighbours(self) -> list[Array] | None:
        """Each window in an adjacent plane, or None if there is only one plane."""
        if math.prod(self.channel.grid) == 1:
            return None
        axis = int(np.argmax(self.channel.grid))
        return [self.read(replace_coordinate(index, axis, abs(index[axis] - 1)), box) for index, box in self.places]

    @cached_property
    def mean_planes(self) -> list[Index]:
        """The planes of the mean, evenly spaced; none if there are too few."""
        grid = self.channel.grid
        total = math.prod(grid)
        count = min(total, MAX_MEAN_PLANES, MAX_MEAN_PIXELS // math.prod(self.channel.plane_shape))
        if count < MIN_MEAN_PLANES:
            return []
        numbers = ((np.arange(count) + 0.5) * total / count).astype(int)
        return [tuple(map(int, np.unravel_index(number, grid))) for number in numbers]

    @cached_property
    def mean(self) -> Array | None:
        """The trimmed mean of many whole planes, with NaN where any of them is blank."""
        if not self.mean_planes:
            return None
        trimmed = math.ceil(TRIMMED_FRACTION * len(self.mean_planes))
        mean = np.empty(self.channel.plane_shape)
        for box in cut_boxes(self.channel.plane_shape, READ_SIDE):
            values = np.stack([self.read(index, box) for index in self.mean_planes], -1)
            values.sort()
            mean[box] = np.where(np.isnan(values[..., -1]), np.nan, values[..., trimmed:-trimmed].mean(-1))
        return mean

    @property
    def noise_map_of_mean(self) -> NoiseMap:
        """The factor by which the mean's σ is less than a plane's."""
        return NoiseMap(np.full((1, 1, 1), len(self.mean_planes) ** -0.5), max(self.channel.plane_shape) + 1)

    @cached_property
    def shows_blur(self) -> bool:
        """Whether the scene has detail of its own, and the optics have blurred it."""
        count = math.ceil(READ_SIDE**2 / self.windows[0].size)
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
            is_known = np.isfinite(first + last)
            if is_known.any() and first[is_known].std() > 0:
                gain = last[is_known].std() / first[is_known].std()
                variance = self.noise.std(last) ** 2 + (gain * self.noise.std(first)) ** 2
                changes.append((last - gain * first, variance))
        return bool(changes) and measure_detail(changes, self.noise).is_present

    def judge_fixed_pattern(self) -> Evidence:
        """Return the evidence on a pattern that is the same in all planes, and as sharp as a pixel."""
        if self.shows_blur:
            return SHARPER_THAN_OPTICS
        return STAYS_IN_PLACE if self.scene_changes else NO_EVIDENCE

    @property
    def _distinct_boxes(self) -> list[Box]:
        """The first few boxes of the sample, each only once."""
        first = self.boxes[: math.ceil(READ_SIDE**2 / self.windows[0].size)]
        return [box for number, box in enumerate(first) if box not in first[:number]]

    def _measure_detail(self, windows: Sequence[Array], places: Sequence[Box], noise_map: NoiseMap | None) -> Detail:
        """Measure the detail besides the lone pixels, which cannot be evidence on themselves."""
        lone_pixels = Outliers(noise=self.noise, noise_map=noise_map, component=self.component)
        images = []
        for image, box in zip(map_by_box(lone_pixels.apply, windows, places), places, strict=True):
            scale = 1.0 if noise_map is None else noise_map.of_one(self.component, box)
            images.append((image, np.square(self.noise.std(image) * scale)))
        return measure_detail(images, self.noise)
