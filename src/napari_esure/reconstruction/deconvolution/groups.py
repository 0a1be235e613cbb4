"""Grouping the time points and positions of a stack by the strength of their noise.

In a movie that fades, one noise model suits no frame, and the difference of two frames shows the noise of neither.
Too low a σ lets the solver amplify the noise, and too high a σ blurs. So each group is analysed and solved by itself.
"""

import itertools
import logging
from dataclasses import dataclass, replace

import numpy as np

from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.channel import Channel, Index, separate_channels
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.data.validity import mask_invalid

logger = logging.getLogger(__name__)

MAX_SIGMA_RATIO = 1.5  # within a group; so a movie that bleaches to half of its light is still solved in one way
WINDOW_SIDE = 256  # pixels of each plane that are read, which measures the noise to about 1%
PLANES_A_VOLUME = 3  # that are read, for speed
MIN_DETAILS = 400  # measure the noise to 4%; with fewer, chance could split a stack


@dataclass(frozen=True)
class Group:
    """Some planes of a stack. `places` lists them for each axis, by its number, along which not all are taken."""

    whole: Stack
    places: dict[int, list[int]]

    @property
    def stack(self) -> Stack:
        """The planes as a stack of their own."""
        if not self.places:
            return self.whole
        shape = tuple(len(self.places.get(axis, range(size))) for axis, size in enumerate(self.whole.shape))
        labels = [f"{self.whole.axes[axis]} {_describe(places)}" for axis, places in self.places.items()]
        data = LazyArray(shape, self.whole.dtype, self._read)
        return replace(self.whole, data=data, name=", ".join([self.whole.name, *labels]))

    def locate(self, key: Key) -> Key:
        """Return where a key into one of the group's planes lies in the whole stack."""
        return tuple(
            self.places[axis][part] if axis in self.places and isinstance(part, int) else part
            for axis, part in enumerate(key)
        )

    def _read(self, key: Key) -> Array:
        for axis, places in self.places.items():
            if isinstance(part := key[axis], slice):
                numbers = range(len(places))[part]
                planes = [self._read((*key[:axis], number, *key[axis + 1 :])) for number in numbers]
                return np.stack(planes, sum(isinstance(each, slice) for each in key[:axis]))
        return self.whole.read(self.locate(key))


@dataclass(frozen=True)
class GroupTarget:
    """Stores a group's planes at their places in the whole result."""

    group: Group
    target: Writable

    def __setitem__(self, key: Key, values: Array) -> None:
        self.target[self.group.locate(key)] = values


def group_by_noise(stack: Stack, solved_axes: str) -> list[Group]:
    """Divide a stack into groups of about equally noisy planes. It is never divided along the `solved_axes`."""
    channels = separate_channels(stack)
    free_axes = [axis for axis in channels[0].grid_axes if axis not in solved_axes]
    shape = [stack.size(axis) for axis in free_axes]
    if np.prod(shape) == 1:
        return [Group(stack, {})]
    levels = np.empty((*shape, len(channels)))
    for index in np.ndindex(*shape):
        volume = dict(zip(free_axes, index, strict=True))
        levels[index] = [_measure_roughness(channel, _choose_planes(channel, volume)) for channel in channels]

    selections = [[list(range(size)) for size in shape]]
    for axis in range(len(shape)):
        selections = [part for selection in selections for part in _split(levels, selection, axis)]
    logger.debug("By the strength of their noise, the planes of %s form %d groups.", stack.name, len(selections))
    groups = []
    for selection in selections:
        chosen = zip(free_axes, selection, shape, strict=True)
        groups.append(
            Group(stack, {stack.axes.index(axis): places for axis, places, size in chosen if len(places) < size})
        )
    return groups


def _choose_planes(channel: Channel, volume: dict[str, int]) -> list[Index]:
    """Return a few planes that are spread through a volume."""
    places = []
    for axis, size in zip(channel.grid_axes, channel.grid, strict=True):
        std = {(2 * number + 1) * size // (2 * PLANES_A_VOLUME) for number in range(PLANES_A_VOLUME)}
        places.append([volume[axis]] if axis in volume else sorted(std))
    return list(itertools.product(*places))


def _measure_roughness(channel: Channel, planes: list[Index]) -> float:
    """Return the mean size of the finest diagonal detail, or 0 if there is too little.

    It follows σ. Unlike the median, it does so also where most pixels hold no photon.
    """
    rows, columns = (
        slice(max(side - WINDOW_SIDE, 0) // 2, min((side + WINDOW_SIDE) // 2, side)) for side in channel.plane_shape
    )
    windows = np.array([mask_invalid(channel.read(index, (rows, columns))) for index in planes])
    details = np.abs(np.diff(np.diff(windows, axis=-1), axis=-2))
    details = details[np.isfinite(details)]
    return float(details.mean()) if details.size >= MIN_DETAILS else 0.0


def _split(levels: Array, selection: list[list[int]], axis: int) -> list[list[list[int]]]:
    """Divide a selection of places, which has a list for each axis, along one of them."""
    chosen = np.moveaxis(levels[np.ix_(*selection)], axis, 0)
    by_place = chosen.reshape(len(chosen), -1, levels.shape[-1]).max(1)
    noisiest = by_place.max(0)
    # A blank plane cannot be analysed alone, so it stays with the noisiest.
    ratios = np.divide(noisiest, by_place, out=np.ones_like(by_place), where=by_place > 0)
    classes = np.floor(np.log(ratios) / np.log(MAX_SIGMA_RATIO))
    parts: dict[tuple[float, ...], list[int]] = {}
    for place, of_channels in zip(selection[axis], classes, strict=True):
        parts.setdefault(tuple(of_channels), []).append(place)
    return [[*selection[:axis], places, *selection[axis + 1 :]] for places in parts.values()]


def _describe(places: list[int]) -> str:
    """Return places as text, such as "0 to 4" or "0 and 7 more"."""
    if len(places) == 1:
        return str(places[0])
    if places[-1] - places[0] == len(places) - 1:
        return f"{places[0]} to {places[-1]}"
    return f"{places[0]} and {len(places) - 1} more"
