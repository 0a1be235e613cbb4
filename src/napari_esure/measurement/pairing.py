"""Pairing a result with its raw image, and checking on a sample of each channel that it was made from that one."""

import math
from dataclasses import replace

import numpy as np

from napari_esure.analysis.sample import Sample
from napari_esure.data.array_types import Array, Key
from napari_esure.data.channel import Channel, separate_channels
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.data.validity import mask_invalid
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.io.inputs import Image, as_companion, as_stack_beside

# A result whose finest detail has this many times the raw image's power is the noisier of the two. It is a judgement:
# a true result has far less, and even one that is mostly blended with the input has no more.
MAX_DETAIL_RATIO = 1.5

# Scenes are compared by the means of square blocks, in which the noise is averaged away. The values are judgements.
BLOCK_SIDE = 8  # pixels
MIN_BLOCKS = 16  # fewer tell nothing
MIN_SCENE_TO_NOISE = 4  # the means of an image must vary by this many times the noise's variance, to count as a scene
MIN_SCENE_CORRELATION = 0.5  # between the means of an image and of its result, which then correlate by 0.87 or more


def as_result(image: Image, raw: Stack) -> Stack:
    """Return a result as a stack with the shape and the axes of the raw one. Its file may lack axes of length 1."""
    stack = as_stack_beside(image, raw)
    is_squeezed = len(stack.shape) != len(raw.shape) and math.prod(stack.shape) == math.prod(raw.shape)
    like = raw
    if is_squeezed:
        stack = _squeeze(stack)
        like = _squeeze(raw)
    result = as_companion(stack, like, "result")
    assert result is not None
    return _reshape(result, raw.axes, raw.shape) if is_squeezed else result


def _squeeze(stack: Stack) -> Stack:
    kept = [axis for axis, letter in enumerate(stack.axes) if letter in "YX" or stack.shape[axis] > 1]
    return _reshape(stack, "".join(stack.axes[axis] for axis in kept), tuple(stack.shape[axis] for axis in kept))


def _reshape(stack: Stack, axes: str, shape: tuple[int, ...]) -> Stack:
    """Return a lazy stack that differs only in its axes of length 1."""

    def read(key: Key) -> Array:
        long_parts = (part for part, size in zip(key, shape, strict=True) if size > 1)
        values = stack.read(tuple(next(long_parts) if size > 1 else 0 for size in stack.shape))
        return values.reshape(np.broadcast_to(0, shape)[key].shape)

    return replace(stack, data=LazyArray(shape, stack.dtype, read), axes=axes)


def view_result(channel: Channel, result: Stack) -> Channel:
    """Return the channel of the result that was made from a raw channel. It reads the pixels as they are stored."""
    return replace(channel, stack=result, corrections=())


def check_order(raw: Stack, result: Stack) -> Task[None]:
    """Refuse a raw image and a result that look swapped, and warn if they are the same."""
    if "c" in (raw.dtype.kind, result.dtype.kind):
        return
    are_same = []
    for channel in separate_channels(raw):
        sample = Sample.from_channel(channel)
        restored = view_result(channel, result)
        raw_windows = sample.images(0)
        result_windows = [mask_invalid(restored.read(index, box))[0] for index, box in sample.positions]
        if not raw_windows:
            continue
        raw_detail, raw_variance = _measure_powers(raw_windows)
        result_detail, result_variance = _measure_powers(result_windows)
        is_noisier = result_detail > MAX_DETAIL_RATIO * raw_detail
        is_only_scaled = result_detail * raw_variance <= raw_detail * result_variance * MAX_DETAIL_RATIO
        if is_noisier and not is_only_scaled:
            raise InputError(
                f"The result, {result.name}, is noisier than the raw image, {raw.name}, so they look swapped. "
                "Give the raw image first."
            )
        are_same.append(np.array_equal(raw_windows[0], result_windows[0], equal_nan=True))
    if are_same and all(are_same):
        yield Notice("The raw image and the result are the same. Check that the first is the raw one.", warning=True)


def _measure_powers(windows: list[Array]) -> tuple[float, float]:
    """Return the mean square of the finest diagonal detail, and the variance of the values. Both are NaN if unknown."""
    details = [np.diff(np.diff(window, axis=0), axis=1) for window in windows]
    valid_details = np.concatenate([detail[np.isfinite(detail)] for detail in details])
    valid_values = np.concatenate([window[np.isfinite(window)] for window in windows])
    if not valid_details.size:
        return np.nan, np.nan
    return float(np.mean(valid_details**2)), float(valid_values.var())


def shows_other_scene(raw_windows: list[Array], result_windows: list[Array], block_variance: float) -> bool:
    """Return whether both images show a scene, and not the same one.

    The windows are (y, x), and line up. `block_variance` is the noise's variance in the mean of a block.
    """
    raw_means, result_means = (
        np.concatenate(list(map(_average_blocks, each))) for each in (raw_windows, result_windows)
    )
    is_valid = np.isfinite(raw_means + result_means)
    if is_valid.sum() < MIN_BLOCKS:
        return False
    covariances = np.cov(raw_means[is_valid], result_means[is_valid])
    variances = np.diag(covariances)
    if variances.min() <= MIN_SCENE_TO_NOISE * block_variance:
        return False
    return bool(covariances[0, 1] < MIN_SCENE_CORRELATION * np.sqrt(variances.prod()))


def _average_blocks(window: Array) -> Array:
    rows, columns = (side // BLOCK_SIDE for side in window.shape)
    blocks = window[: rows * BLOCK_SIDE, : columns * BLOCK_SIDE].reshape(rows, BLOCK_SIDE, columns, BLOCK_SIDE)
    return np.asarray(blocks.mean(axis=(1, 3)).ravel())
