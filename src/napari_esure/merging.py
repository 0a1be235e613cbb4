"""One image from several exposures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_esure.data.lazy import LazyArray
from napari_esure.data.stack import Array, Key, Stack
from napari_esure.errors import InputError
from napari_esure.events import Work
from napari_esure.settings import NoiseSettings
from napari_esure.survey import Aids, Survey, survey_stack


def merging(stack: Stack, settings: NoiseSettings, aids: Aids) -> Work[Stack]:
    """The mean with the least noise, on the first exposure's scale. It is computed where it is read."""
    surveys = yield from survey_stack(stack, settings, aids)
    if any(s.channel.speckle and (s.channel.speckle != "intensity" or stack.dtype.kind == "c") for s in surveys):
        raise InputError("Speckled exposures can be merged only as intensities.")
    if aids.pair is not None:
        return _with_pair(stack, aids.pair, surveys)
    if aids.repeats:
        return without_axis(stack, stack.axes.index(aids.repeats))
    raise InputError("Merging needs a second exposure (--pair) or an axis of repeats (--repeats).")


def without_axis(stack: Stack, axis: int) -> Stack:
    """The mean along an axis."""
    dtype, count = np.result_type(stack.dtype, float), stack.shape[axis]

    def read(key: Key) -> Array:
        return np.asarray(sum(stack.read((*key[:axis], n, *key[axis:])).astype(dtype) for n in range(count))) / count

    data = LazyArray(stack.shape[:axis] + stack.shape[axis + 1 :], dtype, read)
    return replace(stack, data=data, axes=stack.axes[:axis] + stack.axes[axis + 1 :])


def _with_pair(stack: Stack, pair: Stack, surveys: Sequence[Survey]) -> Stack:
    shape = [size if axis in "CS" else 1 for axis, size in zip(stack.axes, stack.shape, strict=True)]
    terms = np.ones(shape), np.zeros(shape), np.zeros(shape)  # times the first, times the second, and an offset
    for survey in surveys:
        if (partner := survey.partner) is not None:
            for part, channel in enumerate(survey.channel.separated()):
                key, rest = channel.key((0,) * len(channel.grid), (slice(1), slice(1))), 1 - partner.weight
                offset = 0 if channel.is_complex else rest * partner.offset[part]
                terms[0][key], terms[1][key], terms[2][key] = partner.weight, rest * partner.gain[part], offset

    def read(key: Key) -> Array:
        first, second, offset = (np.broadcast_to(term, stack.shape)[key] for term in terms)
        return np.asarray(first * stack.read(key) + second * pair.read(key) + offset)

    return replace(stack, data=LazyArray(stack.shape, np.result_type(stack.dtype, float), read))
