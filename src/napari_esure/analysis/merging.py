"""Merge several exposures of one scene into a single image with less noise, if the user asks for that.

The exposures are a pair of images, or the planes along an axis of repeats. They are registered and averaged. The mean
leaves out hot, dead and struck pixels (outliers), the saturated pixels of a pair, and any stray repeat, which is one
that differs from the rest. The merged stack is lazy: its pixels are computed where they are read. It is then denoised
like any other image.
"""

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
from napari_esure.data.planes import make_outlier_map, map_planes
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import BORDER_LENGTH, mask_invalid, mean_of_valid
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.settings import Settings

# This is added to the weight of each exposure, so that an exposure of weight 0 is still used where the other is
# invalid.
WEIGHT_FLOOR = 1e-9


class _Exposure(NamedTuple):
    """One of the exposures to merge, and how to prepare it.

    Attributes
    ----------
    stack
        Its pixels.
    channels
        The exposure's channels, whose corrections say which pixels are outliers. If this is empty, outliers are kept.
    shifts
        Takes the index of a plane, and returns its shift from the first exposure, in pixels along Y and X.
    kernel
        The interpolation that undoes the shifts.
    """

    stack: Stack
    channels: Sequence[Channel]
    shifts: Callable[[Index], Array] = lambda index: np.zeros(2)
    kernel: Kernel = lanczos

    def align(self) -> Stack:
        """Return the exposure with its shifts undone, and NaN at outliers and invalid pixels."""
        outliers = make_outlier_map(self.channels) if self.channels else None

        def read_valid(channel: Channel, index: Index, box: Box) -> Array:
            # A border, such as an earlier registration leaves, is a long run of one value that may reach past the box.
            margin = 2 * BORDER_LENGTH
            wider = clip_box(pad_box(box, (margin, margin)), channel.plane_shape)
            plane = mask_invalid(channel.read(index, wider))[:, *relative_box(box, wider)]
            if outliers is None:
                return plane
            is_outlier = replace(channel, stack=outliers, encoding=Encoding()).read(index, box) > 0
            return np.where(is_outlier, np.nan, plane)

        def read_aligned(channel: Channel, index: Index, box: Box) -> Array:
            read = partial(read_valid, channel, index)
            return read_shifted(read, box, self.shifts(index), channel.plane_shape, self.kernel)

        return map_planes(self.stack, read_aligned)


def merge_if_asked(
    stack: Stack, settings: Settings, pair: Stack | None, calibration: Calibration
) -> Task[tuple[Stack, AuxiliaryInputs]]:
    """Return the image to restore, and the auxiliary inputs that help with it.

    Without `settings.merge`, the image is the stack itself, and any `pair` is among the auxiliary inputs. With
    `settings.merge`, the image is the weighted mean of the exposures that has the least noise, on the first one's
    scale.
    """
    if pair is not None:
        pair = yield from mask_saturated(pair)
    auxiliary = AuxiliaryInputs(pair, settings.repeats, calibration)
    if not settings.merge:
        return stack, auxiliary
    if pair is not None:
        merged = yield from _merge_pair(stack, pair, settings, auxiliary)
    elif settings.repeats:
        merged = yield from _merge_repeats(stack, settings.repeats, settings, auxiliary)
    else:
        raise InputError("Merging needs a second exposure (--pair) or an axis of repeats (--repeats).")
    # A recording of one exposure's noise does not describe a merge.
    return merged, AuxiliaryInputs(calibration=replace(calibration, noise=None))


def drop_axis(stack: Stack, axis: int, aligned: Stack | None = None) -> Stack:
    """Return the lazy mean of the valid pixels along an axis.

    If an `aligned` version of the stack is given, that is averaged instead. A pixel that is invalid in every plane
    keeps its value in the stack's first plane.
    """
    source = aligned or stack

    def read(key: Key) -> Array:
        keys = [(*key[:axis], repeat, *key[axis:]) for repeat in range(stack.shape[axis])]
        exposures = ((source.values(each), 1.0) for each in keys)
        return _average_exposures(exposures, fallback=stack.read(keys[0]))

    shape = stack.shape[:axis] + stack.shape[axis + 1 :]
    axes = stack.axes[:axis] + stack.axes[axis + 1 :]
    data = LazyArray(shape, np.result_type(stack.dtype, float), read)
    return stack.derive(data, axes=axes)


def _merge_repeats(stack: Stack, repeats: str, settings: Settings, auxiliary: AuxiliaryInputs) -> Task[Stack]:
    """Return the mean along the axis of repeats, after registering them and leaving out the strays."""
    # With `for_training` off, repeats that differ are no error yet. They are judged below, once the strays are out.
    analyses = yield from analyse_stack(stack, settings, replace(auxiliary, for_training=False))
    strays = yield from find_strays(_align_repeats(stack, analyses, settings), repeats)
    kept = stack
    if strays:
        axis = analyses[0].channel.grid_axes.index(repeats)
        numbers = ", ".join(map(str, sorted({index[axis] for _, index in strays})))
        which = f"{repeats} = {numbers}, counted from 0"
        yield Notice(f"{stack.name}: planes that differ from the other repeats are left out ({which}).", warning=True)
        kept = mask_strays(stack, strays)
    if strays or any(analysis.is_noisy and analysis.second_exposure is None for analysis in analyses):
        analyses = yield from analyse_stack(kept, settings, auxiliary)
    yield from _check_mergeable(analyses)
    motion = analyses[0].motion
    if motion:
        yield Notice(f"{stack.name}: the repeats show {motion}; they are aligned with the first.")
    return drop_axis(stack, stack.axes.index(repeats), _align_repeats(kept, analyses, settings))


def _align_repeats(stack: Stack, analyses: Sequence[ChannelAnalysis], settings: Settings) -> Stack:
    """Return the stack with each repeat aligned with the first."""
    exposure = _make_exposure(stack, [analysis.channel for analysis in analyses], analyses, settings)
    motion = analyses[0].motion
    if motion:
        exposure = exposure._replace(
            shifts=lambda index: motion.shifts[index] - motion.shifts[replace_coordinate(index, motion.axis, 0)]
        )
    return exposure.align()


def _merge_pair(stack: Stack, pair: Stack, settings: Settings, auxiliary: AuxiliaryInputs) -> Task[Stack]:
    """Return the weighted mean of two exposures, with the second aligned with the first and put on its scale."""
    unsaturated = yield from mask_saturated(stack)
    analyses = yield from analyse_stack(unsaturated, settings, auxiliary)
    yield from _check_mergeable(analyses)
    by_channel = [analysis.second_exposure for analysis in analyses if analysis.second_exposure]
    first = _make_exposure(unsaturated, [analysis.channel for analysis in analyses], analyses, settings)
    second = _make_exposure(pair, [each.channel for each in by_channel if each.channel], analyses, settings)
    if by_channel and by_channel[0].shift.any():
        shift = by_channel[0].shift  # all channels share it
        yield Notice(f"{stack.name}: the second exposure is aligned by {np.hypot(*shift):.1f} pixels.")
        second = second._replace(shifts=lambda index: shift)
    own = first.align()
    other = second.align()
    terms = _tabulate_pair_terms(stack, analyses)

    def read(key: Key) -> Array:
        weight, gain, offset = (np.broadcast_to(term, stack.shape)[key] for term in terms)
        matched = gain * other.read(key) + offset
        exposures = [(own.read(key), weight + WEIGHT_FLOOR), (matched, 1 - weight + WEIGHT_FLOOR)]
        return _average_exposures(exposures, fallback=stack.read(key))

    return stack.derive(LazyArray(stack.shape, np.result_type(stack.dtype, float), read), *pair.inputs)


def _tabulate_pair_terms(stack: Stack, analyses: Sequence[ChannelAnalysis]) -> tuple[Array, Array, Array]:
    """Return, for each plane, the first exposure's weight, and the gain and offset that put the second on its scale."""
    shape = [1 if axis in "YX" else size for axis, size in zip(stack.axes, stack.shape, strict=True)]
    weights = np.ones(shape)
    gains = np.ones(shape)
    offsets = np.zeros(shape)
    for analysis in analyses:
        second_exposure = analysis.second_exposure
        if second_exposure is None:
            continue
        for component, channel in enumerate(analysis.channel.separate_colours()):
            for index in np.ndindex(*channel.grid):
                key = channel.key(index, (slice(1), slice(1)))
                weights[key] = second_exposure.weight
                gains[key] = second_exposure.gain[component]
                if channel.encoding.is_real:
                    offsets[key] = second_exposure.offset[component]
    return weights, gains, offsets


def _make_exposure(
    stack: Stack, channels: Sequence[Channel], analyses: Sequence[ChannelAnalysis], settings: Settings
) -> _Exposure:
    """Return an exposure without shifts, with an interpolation that suits the noise of all its channels."""
    # A noise model's traits say which interpolation suits its kind of noise.
    kernels = {analysis.noise[0].traits.interpolation for analysis in analyses}
    kernel = kernels.pop() if len(kernels) == 1 else linear  # which never overshoots, and so suits every family
    return _Exposure(stack, [] if settings.keep_outliers else channels, kernel=kernel)


def _check_mergeable(analyses: Sequence[ChannelAnalysis]) -> Task[None]:
    """Refuse values that cannot be averaged, and warn that noise settings do not apply to the merged image."""
    if not all(analysis.channel.encoding.is_linear for analysis in analyses):
        raise InputError("Speckled exposures can be merged only as intensities.")
    if any(analysis.noise != analysis.measured for analysis in analyses):
        yield Notice(
            "The noise figures that were given describe one exposure; the merged image's are measured.", warning=True
        )


def _average_exposures(exposures: Iterable[tuple[Array, Array | float]], fallback: Array) -> Array:
    """Return the mean of (values, weight) pairs, and `fallback` where a pixel is invalid in all of them."""
    mean = mean_of_valid(exposures)
    return np.where(np.isnan(mean), fallback, mean)
