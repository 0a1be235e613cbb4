"""One image from several exposures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.auxiliary import AuxiliaryInputs
from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.saturation import mask_saturated
from napari_esure.analysis.stray_repeats import find_strays, mask_strays
from napari_esure.data.array_types import Array, Key
from napari_esure.data.boxes import clip_box, pad_box, relative_box
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.encodings import Encoding
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.motion import Kernel, lanczos, linear, read_shifted
from napari_esure.data.planes import map_planes, outliers_of
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import BORDER_LENGTH, mask_invalid, mean_of_valid
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.settings import Settings

MIN_WEIGHT = 1e-9  # so that an exposure of no weight still stands in where the other is blank


class _Exposure(NamedTuple):
    stack: Stack
    channels: Sequence[Channel]  # whose outliers are left out
    shifts: Callable[[Index], Array] = lambda index: np.zeros(2)  # from the first exposure, by place in the grid
    kernel: Kernel = lanczos

    def aligned(self) -> Stack:
        """NaN at outliers and where the exposure is blank, as at the border that registration leaves."""
        outliers = outliers_of(self.channels) if self.channels else None

        def read(channel: Channel, index: Index, box: Box) -> Array:
            wider = clip_box(pad_box(box, (2 * BORDER_LENGTH,) * 2), channel.plane_shape)
            plane = mask_invalid(channel.read(index, wider))[:, *relative_box(box, wider)]
            if outliers is None:
                return plane
            return np.where(replace(channel, stack=outliers, encoding=Encoding()).read(index, box) > 0, np.nan, plane)

        def align(channel: Channel, index: Index, box: Box) -> Array:
            return read_shifted(
                partial(read, channel, index), box, self.shifts(index), channel.plane_shape, self.kernel
            )

        return map_planes(self.stack, align)


def merge_if_asked(
    stack: Stack, settings: Settings, pair: Stack | None, recordings: Calibration
) -> Task[tuple[Stack, AuxiliaryInputs]]:
    """Return the image to restore, and what helps with it.

    A merge is the mean with the least noise, on the first exposure's scale. It is computed where it is read.
    """
    if pair is not None:
        pair = yield from mask_saturated(pair)
    auxiliary = AuxiliaryInputs(pair, settings.repeats, recordings)
    if not settings.merge:
        return stack, auxiliary
    if pair is not None:
        merged = yield from _merge_pair(stack, pair, settings, auxiliary)
    elif settings.repeats:
        merged = yield from _merge_repeats(stack, settings.repeats, settings, auxiliary)
    else:
        raise InputError("Merging needs a second exposure (--pair) or an axis of repeats (--repeats).")
    # A recording of one exposure's noise does not describe a merge.
    return merged, AuxiliaryInputs(calibration=replace(recordings, noise=None))


def drop_axis(stack: Stack, axis: int, aligned: Stack | None = None) -> Stack:
    """Return the mean along an axis, of the stack or of its `aligned` planes."""

    def read(key: Key) -> Array:
        keys = [(*key[:axis], place, *key[axis:]) for place in range(stack.shape[axis])]
        return _mean((((aligned or stack).values(each), 1.0) for each in keys), stack.read(keys[0]))

    shape, axes = stack.shape[:axis] + stack.shape[axis + 1 :], stack.axes[:axis] + stack.axes[axis + 1 :]
    data = LazyArray(shape, np.result_type(stack.dtype, float), read)
    return stack.derived(data, axes=axes)


def _merge_repeats(stack: Stack, repeats: str, settings: Settings, auxiliary: AuxiliaryInputs) -> Task[Stack]:
    # Whether the repeats show one scene is judged only once the strays are out.
    analyses = yield from analyse_stack(stack, settings, replace(auxiliary, for_training=False))
    strays = yield from find_strays(_align_repeats(stack, analyses, settings), repeats)
    kept = stack
    if strays:
        axis = analyses[0].channel.grid_axes.index(repeats)
        numbers = ", ".join(map(str, sorted({index[axis] for _, index in strays})))
        which = f"{repeats} = {numbers}, counted from 0"
        yield Notice(f"{stack.name}: planes that differ from the other repeats are left out ({which}).", True)
        kept = mask_strays(stack, strays)
    if strays or any(analysis.is_noisy and analysis.second_exposure is None for analysis in analyses):
        analyses = yield from analyse_stack(kept, settings, auxiliary)
    yield from _check_mergeable(analyses)
    if motion := analyses[0].motion:
        yield Notice(f"{stack.name}: the repeats show {motion}; they are aligned with the first.")
    return drop_axis(stack, stack.axes.index(repeats), _align_repeats(kept, analyses, settings))


def _align_repeats(stack: Stack, analyses: Sequence[ChannelAnalysis], settings: Settings) -> Stack:
    exposure = _exposure(stack, [analysis.channel for analysis in analyses], analyses, settings)
    if motion := analyses[0].motion:
        exposure = exposure._replace(
            shifts=lambda index: motion.shifts[index] - motion.shifts[replace_coordinate(index, motion.axis, 0)]
        )
    return exposure.aligned()


def _merge_pair(stack: Stack, pair: Stack, settings: Settings, auxiliary: AuxiliaryInputs) -> Task[Stack]:
    unsaturated = yield from mask_saturated(stack)
    analyses = yield from analyse_stack(unsaturated, settings, auxiliary)
    yield from _check_mergeable(analyses)
    partners = [analysis.second_exposure for analysis in analyses if analysis.second_exposure]
    first = _exposure(unsaturated, [analysis.channel for analysis in analyses], analyses, settings)
    second = _exposure(
        pair, [second_exposure.channel for second_exposure in partners if second_exposure.channel], analyses, settings
    )
    if partners and (shift := partners[0].shift).any():
        yield Notice(f"{stack.name}: the second exposure is aligned by {np.hypot(*shift):.1f} pixels.")
        second = second._replace(shifts=lambda index: shift)
    own = first.aligned()
    other = second.aligned()
    terms = _weights_gains_and_offsets(stack, analyses)

    def read(key: Key) -> Array:
        weight, gain, offset = (np.broadcast_to(term, stack.shape)[key] for term in terms)
        matched = gain * other.read(key) + offset
        return _mean([(own.read(key), weight + MIN_WEIGHT), (matched, 1 - weight + MIN_WEIGHT)], stack.read(key))

    return stack.derived(LazyArray(stack.shape, np.result_type(stack.dtype, float), read), *pair.inputs)


def _weights_gains_and_offsets(stack: Stack, analyses: Sequence[ChannelAnalysis]) -> tuple[Array, Array, Array]:
    """Return, for each plane, the first exposure's weight and the line that puts the second on its scale."""
    shape = [1 if axis in "YX" else size for axis, size in zip(stack.axes, stack.shape, strict=True)]
    weights = np.ones(shape)
    gains = np.ones(shape)
    offsets = np.zeros(shape)
    for analysis in analyses:
        if (second_exposure := analysis.second_exposure) is None:
            continue
        for part, channel in enumerate(analysis.channel.separate_colours()):
            for index in np.ndindex(*channel.grid):
                key = channel.key(index, (slice(1), slice(1)))
                weights[key] = second_exposure.weight
                gains[key] = second_exposure.gain[part]
                if channel.encoding.has_offset:
                    offsets[key] = second_exposure.offset[part]
    return weights, gains, offsets


def _exposure(
    stack: Stack, channels: Sequence[Channel], analyses: Sequence[ChannelAnalysis], settings: Settings
) -> _Exposure:
    kernels = {analysis.noise[0].traits.interpolation for analysis in analyses}
    kernel = kernels.pop() if len(kernels) == 1 else linear  # which never overshoots, and so suits every family
    return _Exposure(stack, [] if settings.keep_outliers else channels, kernel=kernel)


def _check_mergeable(analyses: Sequence[ChannelAnalysis]) -> Task[None]:
    if not all(analysis.channel.encoding.is_linear for analysis in analyses):
        raise InputError("Speckled exposures can be merged only as intensities.")
    if any(analysis.noise != analysis.measured for analysis in analyses):
        yield Notice("The noise figures that were given describe one exposure; the merged image's are measured.", True)


def _mean(exposures: Iterable[tuple[Array, Array | float]], first: Array) -> Array:
    """What is blank in every exposure stays as it is in the first."""
    mean = mean_of_valid(exposures)
    return np.where(np.isnan(mean), first, mean)
