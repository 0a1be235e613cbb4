"""One image from several exposures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.measuring import Auxiliary
from napari_esure.analysis.recordings import Recordings
from napari_esure.analysis.survey import Survey, survey_stack
from napari_esure.data.channel import Channel, Index, alpha_of, channels_of, moved
from napari_esure.data.encodings import Encoding
from napari_esure.data.lazy import LazyArray
from napari_esure.data.motion import Kernel, displaced, lanczos, linear
from napari_esure.data.planes import by_plane, outliers_of
from napari_esure.data.sampling import inside, widened, within
from napari_esure.data.stack import Array, Box, Key, Stack
from napari_esure.data.validity import BORDER_LENGTH, mean_of_measured, measured
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
from napari_esure.settings import Settings


class _Exposure(NamedTuple):
    stack: Stack
    channels: Sequence[Channel]  # whose outliers are left out
    shifts: Callable[[Index], Array] = lambda index: np.zeros(2)  # from the first exposure, by place in the grid
    kernel: Kernel = lanczos

    def aligned(self) -> Stack:
        """NaN at outliers and where the exposure is blank, as at the border that registration leaves."""
        stack, outliers = self.stack, outliers_of(self.channels) if self.channels else None
        parts = [*(part for whole in channels_of(stack) for part in whole.separated()), *alpha_of(stack)]

        def read(part: Channel, index: Index, box: Box) -> Array:
            wider = inside(widened(box, (2 * BORDER_LENGTH,) * 2), part.plane_shape)
            plane = measured(part.read(index, wider))[:, *within(box, wider)]
            if outliers is None:
                return plane
            return np.where(replace(part, stack=outliers, encoding=Encoding()).read(index, box) > 0, np.nan, plane)

        def stored(number: int, index: Index, box: Box) -> Array:
            part = replace(parts[number], precise=True)
            return part.as_stored(
                displaced(partial(read, part, index), box, self.shifts(index), part.plane_shape, self.kernel)
            )

        dtype = np.result_type(stack.dtype, float)
        return Stack(LazyArray(stack.shape, dtype, by_plane(parts, stored, dtype, alpha=False)), stack.axes)


def merged_if_asked(
    stack: Stack, settings: Settings, pair: Stack | None, recordings: Recordings
) -> Work[tuple[Stack, Auxiliary]]:
    """The image to restore, and what helps with it. A recording of one exposure's noise does not describe a merge."""
    auxiliary = Auxiliary(pair, settings.repeats, recordings)
    if not settings.merge:
        return stack, auxiliary
    return (yield from _merged(stack, settings, auxiliary)), Auxiliary(recordings=replace(recordings, noise=None))


def _merged(stack: Stack, settings: Settings, auxiliary: Auxiliary) -> Work[Stack]:
    """The mean with the least noise, on the first exposure's scale. It is computed where it is read."""
    surveys = yield from survey_stack(stack, settings, auxiliary)
    if not all(survey.channel.encoding.is_linear for survey in surveys):
        raise InputError("Speckled exposures can be merged only as intensities.")
    if any(survey.noise != survey.measured for survey in surveys):
        yield Notice("The noise figures that were given describe one exposure; the merged image's are measured.", True)
    is_masked = not settings.keep_outliers
    kernel = lanczos if all(survey.noise[0].is_additive for survey in surveys) else linear
    own = _Exposure(stack, [survey.channel for survey in surveys] * is_masked, kernel=kernel)
    if auxiliary.pair is not None:
        partners = [survey.partner for survey in surveys if survey.partner]
        second = _Exposure(
            auxiliary.pair, [each.channel for each in partners if each.channel] * is_masked, kernel=kernel
        )
        if partners and (shift := partners[0].shift).any():
            yield Notice(f"{stack.name}: the second exposure is aligned by {np.hypot(*shift):.1f} pixels.")
            second = second._replace(shifts=lambda index: shift)
        return _with_pair(own, second, surveys)
    if auxiliary.repeats:
        if motion := surveys[0].motion:
            yield Notice(f"{stack.name}: the repeats show {motion}; they are aligned with the first.")
            own = own._replace(shifts=lambda index: motion.shifts[index] - motion.shifts[moved(index, motion.axis, 0)])
        return without_axis(stack, stack.axes.index(auxiliary.repeats), own.aligned())
    raise InputError("Merging needs a second exposure (--pair) or an axis of repeats (--repeats).")


def without_axis(stack: Stack, axis: int, aligned: Stack | None = None) -> Stack:
    """The mean along an axis, of the stack or of its `aligned` planes."""

    def read(key: Key) -> Array:
        keys = [(*key[:axis], place, *key[axis:]) for place in range(stack.shape[axis])]
        return _mean((((aligned or stack).values(each), 1.0) for each in keys), stack.read(keys[0]))

    shape, axes = stack.shape[:axis] + stack.shape[axis + 1 :], stack.axes[:axis] + stack.axes[axis + 1 :]
    data = LazyArray(shape, np.result_type(stack.dtype, float), read)
    return stack.derived(data, axes=axes)


def _with_pair(first: _Exposure, second: _Exposure, surveys: Sequence[Survey]) -> Stack:
    stack, pair = first.stack, second.stack
    shape = [1 if axis in "YX" else size for axis, size in zip(stack.axes, stack.shape, strict=True)]
    terms = np.ones(shape), np.ones(shape), np.zeros(shape)  # the first's weight; the second's gain and offset
    for survey in surveys:
        if (partner := survey.partner) is not None:
            for part, channel in enumerate(survey.channel.separated()):
                offset = partner.offset[part] if channel.encoding.has_offset else 0
                for index in np.ndindex(*channel.grid):
                    key = channel.key(index, (slice(1), slice(1)))
                    terms[0][key], terms[1][key], terms[2][key] = partner.weight, partner.gain[part], offset

    own, other = first.aligned(), second.aligned()

    def read(key: Key) -> Array:
        weight, gain, offset = (np.broadcast_to(term, stack.shape)[key] for term in terms)
        exposures = (own.read(key), weight + 1e-9), (gain * other.read(key) + offset, 1 - weight + 1e-9)
        return _mean(exposures, stack.read(key))

    data = LazyArray(stack.shape, np.result_type(stack.dtype, float), read)
    return stack.derived(data, *pair.inputs)


def _mean(exposures: Iterable[tuple[Array, Array | float]], first: Array) -> Array:
    """What is blank in every exposure stays as it is in the first."""
    mean = mean_of_measured(exposures)
    return np.where(np.isnan(mean), first, mean)
