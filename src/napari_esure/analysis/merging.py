"""One image from several exposures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.auxiliary import Auxiliary
from napari_esure.analysis.pipeline import survey_stack
from napari_esure.analysis.recordings import Recordings
from napari_esure.analysis.saturation import mask_saturated
from napari_esure.analysis.strays import find_strays, mask_strays
from napari_esure.analysis.survey import Survey
from napari_esure.data.array_types import Array, Key
from napari_esure.data.boxes import inside, widened, within
from napari_esure.data.channel import Channel, Index, moved
from napari_esure.data.encodings import Encoding
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.motion import Kernel, displaced, lanczos, linear
from napari_esure.data.planes import map_planes, outliers_of
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import BORDER_LENGTH, mean_of_measured, measured
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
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
            wider = inside(widened(box, (2 * BORDER_LENGTH,) * 2), channel.plane_shape)
            plane = measured(channel.read(index, wider))[:, *within(box, wider)]
            if outliers is None:
                return plane
            return np.where(replace(channel, stack=outliers, encoding=Encoding()).read(index, box) > 0, np.nan, plane)

        def align(channel: Channel, index: Index, box: Box) -> Array:
            return displaced(partial(read, channel, index), box, self.shifts(index), channel.plane_shape, self.kernel)

        return map_planes(self.stack, align)


def merged_if_asked(
    stack: Stack, settings: Settings, pair: Stack | None, recordings: Recordings
) -> Work[tuple[Stack, Auxiliary]]:
    """Return the image to restore, and what helps with it.

    A merge is the mean with the least noise, on the first exposure's scale. It is computed where it is read.
    """
    if pair is not None:
        pair = yield from mask_saturated(pair)
    auxiliary = Auxiliary(pair, settings.repeats, recordings)
    if not settings.merge:
        return stack, auxiliary
    if pair is not None:
        merged = yield from _merge_pair(stack, pair, settings, auxiliary)
    elif settings.repeats:
        merged = yield from _merge_repeats(stack, settings.repeats, settings, auxiliary)
    else:
        raise InputError("Merging needs a second exposure (--pair) or an axis of repeats (--repeats).")
    # A recording of one exposure's noise does not describe a merge.
    return merged, Auxiliary(recordings=replace(recordings, noise=None))


def without_axis(stack: Stack, axis: int, aligned: Stack | None = None) -> Stack:
    """Return the mean along an axis, of the stack or of its `aligned` planes."""

    def read(key: Key) -> Array:
        keys = [(*key[:axis], place, *key[axis:]) for place in range(stack.shape[axis])]
        return _mean((((aligned or stack).values(each), 1.0) for each in keys), stack.read(keys[0]))

    shape, axes = stack.shape[:axis] + stack.shape[axis + 1 :], stack.axes[:axis] + stack.axes[axis + 1 :]
    data = LazyArray(shape, np.result_type(stack.dtype, float), read)
    return stack.derived(data, axes=axes)


def _merge_repeats(stack: Stack, repeats: str, settings: Settings, auxiliary: Auxiliary) -> Work[Stack]:
    # Whether the repeats show one scene is judged only once the strays are out.
    surveys = yield from survey_stack(stack, settings, replace(auxiliary, for_training=False))
    strays = yield from find_strays(_align_repeats(stack, surveys, settings), repeats)
    kept = stack
    if strays:
        axis = surveys[0].channel.grid_axes.index(repeats)
        numbers = ", ".join(map(str, sorted({index[axis] for _, index in strays})))
        which = f"{repeats} = {numbers}, counted from 0"
        yield Notice(f"{stack.name}: planes that differ from the other repeats are left out ({which}).", True)
        kept = mask_strays(stack, strays)
    if strays or any(survey.is_noisy and survey.partner is None for survey in surveys):
        surveys = yield from survey_stack(kept, settings, auxiliary)
    yield from _check_mergeable(surveys)
    if motion := surveys[0].motion:
        yield Notice(f"{stack.name}: the repeats show {motion}; they are aligned with the first.")
    return without_axis(stack, stack.axes.index(repeats), _align_repeats(kept, surveys, settings))


def _align_repeats(stack: Stack, surveys: Sequence[Survey], settings: Settings) -> Stack:
    exposure = _exposure(stack, [survey.channel for survey in surveys], surveys, settings)
    if motion := surveys[0].motion:
        exposure = exposure._replace(
            shifts=lambda index: motion.shifts[index] - motion.shifts[moved(index, motion.axis, 0)]
        )
    return exposure.aligned()


def _merge_pair(stack: Stack, pair: Stack, settings: Settings, auxiliary: Auxiliary) -> Work[Stack]:
    unsaturated = yield from mask_saturated(stack)
    surveys = yield from survey_stack(unsaturated, settings, auxiliary)
    yield from _check_mergeable(surveys)
    partners = [survey.partner for survey in surveys if survey.partner]
    first = _exposure(unsaturated, [survey.channel for survey in surveys], surveys, settings)
    second = _exposure(pair, [partner.channel for partner in partners if partner.channel], surveys, settings)
    if partners and (shift := partners[0].shift).any():
        yield Notice(f"{stack.name}: the second exposure is aligned by {np.hypot(*shift):.1f} pixels.")
        second = second._replace(shifts=lambda index: shift)
    own = first.aligned()
    other = second.aligned()
    terms = _weights_gains_and_offsets(stack, surveys)

    def read(key: Key) -> Array:
        weight, gain, offset = (np.broadcast_to(term, stack.shape)[key] for term in terms)
        matched = gain * other.read(key) + offset
        return _mean([(own.read(key), weight + MIN_WEIGHT), (matched, 1 - weight + MIN_WEIGHT)], stack.read(key))

    return stack.derived(LazyArray(stack.shape, np.result_type(stack.dtype, float), read), *pair.inputs)


def _weights_gains_and_offsets(stack: Stack, surveys: Sequence[Survey]) -> tuple[Array, Array, Array]:
    """Return, for each plane, the first exposure's weight and the line that puts the second on its scale."""
    shape = [1 if axis in "YX" else size for axis, size in zip(stack.axes, stack.shape, strict=True)]
    weights = np.ones(shape)
    gains = np.ones(shape)
    offsets = np.zeros(shape)
    for survey in surveys:
        if (partner := survey.partner) is None:
            continue
        for part, channel in enumerate(survey.channel.separated()):
            for index in np.ndindex(*channel.grid):
                key = channel.key(index, (slice(1), slice(1)))
                weights[key] = partner.weight
                gains[key] = partner.gain[part]
                if channel.encoding.has_offset:
                    offsets[key] = partner.offset[part]
    return weights, gains, offsets


def _exposure(stack: Stack, channels: Sequence[Channel], surveys: Sequence[Survey], settings: Settings) -> _Exposure:
    kernels = {survey.noise[0].traits.interpolation for survey in surveys}
    kernel = kernels.pop() if len(kernels) == 1 else linear  # which never overshoots, and so suits every family
    return _Exposure(stack, [] if settings.keep_outliers else channels, kernel=kernel)


def _check_mergeable(surveys: Sequence[Survey]) -> Work[None]:
    if not all(survey.channel.encoding.is_linear for survey in surveys):
        raise InputError("Speckled exposures can be merged only as intensities.")
    if any(survey.noise != survey.measured for survey in surveys):
        yield Notice("The noise figures that were given describe one exposure; the merged image's are measured.", True)


def _mean(exposures: Iterable[tuple[Array, Array | float]], first: Array) -> Array:
    """What is blank in every exposure stays as it is in the first."""
    mean = mean_of_measured(exposures)
    return np.where(np.isnan(mean), first, mean)
