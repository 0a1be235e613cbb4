"""One image from several exposures."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.measuring import Auxiliary
from napari_esure.analysis.recordings import Recordings
from napari_esure.analysis.survey import Survey, survey_stack
from napari_esure.data.channel import Channel
from napari_esure.data.lazy import LazyArray, enclosing
from napari_esure.data.planes import outliers_of
from napari_esure.data.stack import Array, Key, Stack
from napari_esure.data.validity import BORDER_LENGTH, blank, mean_of_measured
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
from napari_esure.settings import Settings


class _Exposure(NamedTuple):
    stack: Stack
    channels: Sequence[Channel]  # whose outliers are left out

    def measured(self, key: Key) -> Array:
        """NaN at outliers and where the exposure is blank, as at the border that registration leaves."""
        stack = self.stack
        box, cut = enclosing(stack.shape, key, [2 * BORDER_LENGTH * (axis in "YX") for axis in stack.axes])
        block = stack.values(box)
        planes = np.moveaxis(block, [stack.axes.index("Y"), stack.axes.index("X")], [-2, -1])
        for index in np.ndindex(*planes.shape[:-2]):
            planes[index][blank(planes[index][None])] = np.nan
        return np.where(outliers_of(self.channels).read(key) > 0, np.nan, cut(block)) if self.channels else cut(block)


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
    own = _Exposure(stack, [survey.channel for survey in surveys] * is_masked)
    if auxiliary.pair is not None:
        others = [survey.partner.channel for survey in surveys if survey.partner and survey.partner.channel]
        return _with_pair(own, _Exposure(auxiliary.pair, others * is_masked), surveys)
    if auxiliary.repeats:
        return without_axis(stack, stack.axes.index(auxiliary.repeats), own.channels)
    raise InputError("Merging needs a second exposure (--pair) or an axis of repeats (--repeats).")


def without_axis(stack: Stack, axis: int, channels: Sequence[Channel] = ()) -> Stack:
    """The mean along an axis, without the outliers that the `channels` know."""

    def read(key: Key) -> Array:
        keys = [(*key[:axis], place, *key[axis:]) for place in range(stack.shape[axis])]
        return _mean(((_Exposure(stack, channels).measured(each), 1.0) for each in keys), stack.read(keys[0]))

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

    def read(key: Key) -> Array:
        weight, gain, offset = (np.broadcast_to(term, stack.shape)[key] for term in terms)
        exposures = (first.measured(key), weight + 1e-9), (gain * second.measured(key) + offset, 1 - weight + 1e-9)
        return _mean(exposures, stack.read(key))

    data = LazyArray(stack.shape, np.result_type(stack.dtype, float), read)
    return stack.derived(data, *pair.inputs)


def _mean(exposures: Iterable[tuple[Array, Array | float]], first: Array) -> Array:
    """What is blank in every exposure stays as it is in the first."""
    mean = mean_of_measured(exposures)
    return np.where(np.isnan(mean), first, mean)
