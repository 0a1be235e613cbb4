"""Group the time points and positions of a stack by the strength of their noise, before deconvolution.

In a movie that fades, one noise model suits no frame, and the difference of two frames shows the noise of neither.
If the noise's standard deviation σ is set too low, the solver amplifies the noise, and if too high, it blurs. So each
group is analysed and solved by itself.

A volume is the planes that are solved together. The free axes are all the other axes but that of the channels, and only
they may be divided. A volume's roughness is a quick measure that is in proportion to its σ.
"""

import itertools
import logging
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.channel import Channel, Index, separate_channels
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.data.validity import mask_invalid

logger = logging.getLogger(__name__)

# The σ within a group differs by less than this factor. So a movie that bleaches to half of its light stays whole.
MAX_SIGMA_RATIO = 1.5
ROUGHNESS_WINDOW_SIDE = 256  # pixels of each plane that are read, which measures the noise to about 1%
# This many planes of each volume are read. More would take longer.
PLANES_PER_VOLUME = 3
MIN_DETAIL_COUNT = 400  # pixel differences, which measure the noise to 4%; with fewer, chance could split a stack

_Selection: TypeAlias = list[list[int]]  # the chosen indices along each axis that may be divided


@dataclass(frozen=True)
class Group:
    """Some planes of a stack.

    Attributes
    ----------
    whole : Stack
        The stack that they are taken from.
    indices : dict
        For the number of an axis, the indices that are taken along it. Any other axis is taken whole.
    """

    whole: Stack
    indices: dict[int, list[int]]

    @property
    def stack(self) -> Stack:
        """The planes as a lazy stack of their own, whose name says which they are."""
        if not self.indices:
            return self.whole
        shape = list(self.whole.shape)
        labels = [self.whole.name]
        for axis, indices in self.indices.items():
            shape[axis] = len(indices)
            labels.append(f"{self.whole.axes[axis]} {_describe(indices)}")
        data = LazyArray(tuple(shape), self.whole.dtype, self._read)
        return replace(self.whole, data=data, name=", ".join(labels))

    def locate(self, key: Key) -> Key:
        """Return where a key into one of the group's planes lies in the whole stack."""
        return tuple(
            self.indices[axis][part] if axis in self.indices and isinstance(part, int) else part
            for axis, part in enumerate(key)
        )

    def _read(self, key: Key) -> Array:
        """Read from the group. A slice along a divided axis is read index by index, since it may have gaps."""
        for axis, indices in self.indices.items():
            part = key[axis]
            if isinstance(part, slice):
                before = key[:axis]
                after = key[axis + 1 :]
                planes = [self._read((*before, number, *after)) for number in range(len(indices))[part]]
                return np.stack(planes, axis=sum(isinstance(each, slice) for each in before))
        return self.whole.read(self.locate(key))


@dataclass(frozen=True)
class GroupTarget:
    """A writable array that stores a group's planes at their positions in the whole result."""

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
    roughness = np.empty((*shape, len(channels)))
    for index in np.ndindex(*shape):
        volume = dict(zip(free_axes, index, strict=True))
        roughness[index] = [_measure_roughness(channel, _choose_planes(channel, volume)) for channel in channels]

    everything = [list(range(size)) for size in shape]
    selections = [everything]
    for axis in range(len(shape)):
        selections = [part for selection in selections for part in _split(roughness, selection, axis)]
    logger.debug("By the strength of their noise, the planes of %s form %d groups.", stack.name, len(selections))

    groups = []
    for selection in selections:
        chosen = zip(free_axes, selection, shape, strict=True)
        divided = {stack.axes.index(axis): indices for axis, indices, size in chosen if len(indices) < size}
        groups.append(Group(stack, divided))
    return groups


def _choose_planes(channel: Channel, volume: dict[str, int]) -> list[Index]:
    """Return a few evenly spaced planes of the volume that has these indices along the free axes."""
    choices = []
    for axis, size in zip(channel.grid_axes, channel.grid, strict=True):
        if axis in volume:
            choices.append([volume[axis]])
        else:
            spaced = {(2 * number + 1) * size // (2 * PLANES_PER_VOLUME) for number in range(PLANES_PER_VOLUME)}
            choices.append(sorted(spaced))
    return list(itertools.product(*choices))


def _measure_roughness(channel: Channel, planes: list[Index]) -> float:
    """Return the mean size of the finest diagonal detail in the middle of some planes, or 0 if there is too little.

    The mean is in proportion to σ. The median would be too, but it is 0 where most pixels hold no photon.
    """
    rows, columns = (
        slice(max(side - ROUGHNESS_WINDOW_SIDE, 0) // 2, min((side + ROUGHNESS_WINDOW_SIDE) // 2, side))
        for side in channel.plane_shape
    )
    windows = np.array([mask_invalid(channel.read(index, (rows, columns))) for index in planes])
    details = np.abs(np.diff(np.diff(windows, axis=-1), axis=-2))
    details = details[np.isfinite(details)]
    return float(details.mean()) if details.size >= MIN_DETAIL_COUNT else 0.0


def _split(roughness: Array, selection: _Selection, axis: int) -> list[_Selection]:
    """Divide a selection along one axis, by the `roughness` (free axes..., channel) of its volumes.

    Two indices stay together if, in every channel, they are the same number of `MAX_SIGMA_RATIO` steps below the
    noisiest.
    """
    selected = np.moveaxis(roughness[np.ix_(*selection)], axis, 0)
    by_index = selected.reshape(len(selected), -1, roughness.shape[-1]).max(axis=1)
    noisiest = by_index.max(axis=0)
    # An empty plane cannot be analysed alone, so it stays with the noisiest.
    ratios = np.divide(noisiest, by_index, out=np.ones_like(by_index), where=by_index > 0)
    steps = np.floor(np.log(ratios) / np.log(MAX_SIGMA_RATIO))
    parts: dict[tuple[float, ...], list[int]] = {}
    for index, steps_by_channel in zip(selection[axis], steps, strict=True):
        parts.setdefault(tuple(steps_by_channel), []).append(index)
    return [[*selection[:axis], indices, *selection[axis + 1 :]] for indices in parts.values()]


def _describe(indices: list[int]) -> str:
    """Return indices as text, such as "0 to 4" or "0 and 7 more"."""
    if len(indices) == 1:
        return str(indices[0])
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"{indices[0]} to {indices[-1]}"
    return f"{indices[0]} and {len(indices) - 1} more"
