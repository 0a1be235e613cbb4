"""Read further exposures of the same scene, and find how they combine with the input into a training target.

A second exposure is another image, or the mean of the other planes along an axis of repeats. Its noise may be
independent of the input's. Or the two may be nested, as when one is an average that includes the other, and so share
noise. Exposures that are copies, misaligned or of different scenes are refused.

Planes are read as (component, y, x), where a component is one of the real values at a pixel, such as a colour.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from napari_esure.analysis.misalignment import measure_misalignment
from napari_esure.analysis.sharing import (
    MAX_COMPARED_BLOCKS,
    MIN_COMPARED_BLOCKS,
    VARIANCE_FLOOR_DIVISOR,
    PlaneComparison,
    compare_planes,
)
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.motion import Kernel, Motion, lanczos, read_shifted
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid, mean_of_valid
from napari_esure.errors import InputError
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.lags import measure_autocorrelation
from napari_esure.noise.model import NoiseModel

# Reads a box of one plane of an exposure, aligned with the input by an interpolation kernel, as (component, y, x).
Reader: TypeAlias = Callable[[Index, Box, Kernel], Array]

# All the values below are empirical.
#
# At most this many repeats make up a target, counting the input. More take longer to read and gain little.
MAX_REPEATS = 16
# The difference of two exposures is taken for noise only if it is correlated over at most this many pixels. A wider
# correlation may come from a change in the scene.
MAX_NOISE_LAG = 4
# A pair whose scene changes by more than this is refused. The change is 0 for the same scene and 1 for unrelated ones.
MAX_PAIR_SCENE_CHANGE = 0.25

# A second exposure is a copy of the first if the variance of their difference is little more than rounding gives.
COPY_ROUNDING_FACTOR = 2  # times the variance of rounding, as a margin
# That limit is then clipped to these fractions of the first exposure's variance. The lower one serves values that were
# never rounded. The upper one serves photon counts, whose steps are as large as their noise.
MIN_COPY_LIMIT = 1e-6
MAX_COPY_LIMIT = 0.02

# Telling independent exposures from nested ones. The input's weight in the target is 0.5 for equal independent
# exposures, and 0 or 1 for nested ones.
MIN_INDEPENDENT_WEIGHT = 0.2
MAX_INDEPENDENT_WEIGHT = 0.8
# The exposures also count as independent, whatever the weight, if over this fraction of the input's noise variance is
# not shared with the second exposure.
MIN_OWN_NOISE_FRACTION = 0.85
# A mean of n exposures differs from a mean of n + 1 by 1 / (n + 1) of its variance. Where the difference is under this
# fraction, what the two share is taken for a still pattern, such as speckle, and not for nested noise.
MIN_NESTED_DIFFERENCE = 0.15

# Matching the brightness of the exposures compares the left and the right columns of each block of 8 × 8 pixels.
LEFT_COLUMNS = slice(None, 3)
RIGHT_COLUMNS = slice(5, None)  # the gap keeps the noise of the two sides independent
# If the two sides correlate by less than this, there is too little scene to fit a gain to, and the gain is set to 1.
MIN_SCENE_CORRELATION = 0.3


@dataclass(frozen=True)
class SecondExposure:
    """A second exposure b of the input a. The target with the least noise is ``weight * a + (1 - weight) * b``.

    Attributes
    ----------
    source
        Reads b, aligned with a but on its own scale of brightness.
    gain, offset : array of (component,)
        ``gain * b + offset`` is on the input's scale.
    is_independent
        Whether the noise of b is independent of the input's.
    weight
        The input's weight in the target.
    covariance_ratio
        The covariance of the target's noise with the input's, over the input's variance.
    difference_variance
        The variance of the noise in ``a - b``, over the input's variance. It is measured only for independent
        exposures; nested ones keep the default.
    channel
        The channel that `source` reads, if b is another image and not a mean of repeats.
    shift : array of (2,)
        The shift of that other image along Y and X, in pixels.
    """

    source: Reader
    gain: Array
    offset: Array
    is_independent: bool = True
    weight: float = 0.5
    covariance_ratio: float = 0.5
    difference_variance: float = 2.0
    channel: Channel | None = None
    shift: Array = field(default_factory=lambda: np.zeros(2))

    def match_brightness(self, plane: Array) -> Array:
        """Put a (component, y, x) plane of the second exposure on the input's scale."""
        return np.asarray(self.gain[:, None, None] * plane + self.offset[:, None, None])

    def read(self, index: Index, box: Box, kernel: Kernel = lanczos) -> Array:
        """Read a box of one plane, aligned with the input and on its scale."""
        return self.match_brightness(self.source(index, box, kernel))


def make_shifted_reader(channel: Channel, shift: Array) -> Reader:
    """Return a reader of a channel that undoes a shift, which is in pixels along Y and X."""

    def read(index: Index, box: Box, kernel: Kernel) -> Array:
        return read_shifted(
            lambda part: mask_invalid(channel.read(index, part)), box, shift, channel.plane_shape, kernel
        )

    return read


def make_repeats_reader(channel: Channel, name: str, motion: Motion | None) -> Reader:
    """Return a reader of the mean of the nearest other planes along the axis `name`, with any motion undone."""
    if channel.grid_axes.count(name) != 1 or channel.stack.size(name) < 2:
        raise InputError(
            f"{channel.stack.name} has no axis {name} of repeats: its axes are {channel.stack.axes} and its "
            f"shape is {channel.stack.shape}. Name an axis T, Z or Q that is at least 2 long."
        )
    axis = channel.grid_axes.index(name)

    def read(index: Index, box: Box, kernel: Kernel) -> Array:
        def read_repeat(repeat: int) -> Array:
            other = replace_coordinate(index, axis, repeat)
            shift = motion.get_shift(channel, other) - motion.get_shift(channel, index) if motion else np.zeros(2)
            return make_shifted_reader(channel, shift)(other, box, kernel)

        by_distance = sorted(range(channel.grid[axis]), key=lambda repeat: abs(repeat - index[axis]))
        return mean_of_valid((read_repeat(repeat), 1.0) for repeat in by_distance[1:MAX_REPEATS])

    return read


def analyse_second_exposure(
    source: Reader, first: Sequence[Array], second: Sequence[Array], model: NoiseModel, repeats: int | None = None
) -> SecondExposure:
    """Match a second exposure's brightness to the input's, and find how much noise the two share.

    Parameters
    ----------
    source
        Reads the second exposure.
    first, second : sequence of arrays of (component, y, x)
        Matching windows of the input and of the second exposure.
    model
        The noise of the input.
    repeats
        If the second exposure is a mean of repeats, their number, counting the input. None means that it is a separate
        image.

    Returns
    -------
    SecondExposure
        The exposure with its scale, and its weight in the target.
    """
    lines = [
        _fit_gain_and_offset([window[component] for window in first], [window[component] for window in second])
        for component in range(len(first[0]))
    ]
    gains, offsets = np.array(lines).T
    exposure = SecondExposure(source, gains, offsets)

    # How much noise is shared is measured on the first component, and taken to hold for the others.
    a = [window[0] for window in first]
    b = [exposure.match_brightness(window)[0] for window in second]
    differences = [one - other for one, other in zip(a, b, strict=True)]
    autocorrelation = measure_autocorrelation(differences, MAX_NOISE_LAG) or model.autocorrelation
    comparison = compare_planes(a, b, replace(model, autocorrelation=autocorrelation))
    if comparison is None:
        raise InputError(
            "The exposures are too small to be compared, or too much of them is saturated or blank. "
            "Leave the second one out."
        )
    _check_usable(a, b, comparison)
    return _with_weight(exposure, comparison, _average_model_variance(a, model), repeats)


def _check_usable(a: Sequence[Array], b: Sequence[Array], comparison: PlaneComparison) -> None:
    """Refuse a second exposure that is a copy of the first, is misaligned, or shows another scene."""
    # Rounding to a step q adds a variance of q² / 12.
    rounding_variance = (_find_value_step(a) ** 2 + _find_value_step(b) ** 2) / 12
    copy_limit = np.clip(
        COPY_ROUNDING_FACTOR * rounding_variance, MIN_COPY_LIMIT * comparison.first, MAX_COPY_LIMIT * comparison.first
    )
    if comparison.difference < copy_limit:
        raise InputError("The second exposure is a copy of the first: their noise is the same. Leave it out.")
    shift = measure_misalignment(a, b)
    if shift:
        raise InputError(
            f"The exposures are misaligned by about {shift:.1f} pixels, and no one shift mends that. "
            "Register them, or leave the second one out."
        )
    if comparison.scene_change > MAX_PAIR_SCENE_CHANGE:
        raise InputError("The exposures do not show the same scene. Register them, or leave the second one out.")


def _with_weight(
    exposure: SecondExposure, comparison: PlaneComparison, model_variance: float, repeats: int | None
) -> SecondExposure:
    """Return the exposure with the weight that gives the target the least noise, and the variances that follow."""
    difference = comparison.difference
    # Fine detail that repeats have in common is a still pattern, such as speckle, and is not noise. The same holds for
    # a pair that has nearly all its fine detail in common. Such exposures count as independent and equally noisy.
    is_shared_still = difference < MIN_NESTED_DIFFERENCE * comparison.first
    if is_shared_still or (repeats and difference < comparison.first):
        weight = 1 / min(repeats or 2, MAX_REPEATS)
        return replace(exposure, weight=weight, covariance_ratio=weight, difference_variance=1 / (1 - weight))

    # This is var(a) - cov(a, b). Subtracting the covariance cancels the scene, and the noise that both hold.
    own_variance = np.clip((difference + comparison.first - comparison.second) / 2, 0, difference)
    weight = float(1 - own_variance / difference)
    # In a nested pair one exposure has no noise of its own. To tell that case, the input's whole noise variance is
    # needed. Texture inflates the estimates of it, so the lower one is taken.
    noise_variance = min(comparison.first, model_variance)
    is_balanced = MIN_INDEPENDENT_WEIGHT < weight < MAX_INDEPENDENT_WEIGHT
    if is_balanced or own_variance > MIN_OWN_NOISE_FRACTION * noise_variance:
        return replace(exposure, weight=weight, covariance_ratio=weight, difference_variance=difference / own_variance)
    covariance_ratio = float(1 - (1 - weight) * own_variance / noise_variance)
    return replace(exposure, is_independent=False, weight=weight, covariance_ratio=covariance_ratio)


def _find_value_step(windows: Sequence[Array]) -> float:
    """Return the typical step between the values that the windows hold, such as 1 for integers."""
    steps = np.diff(np.unique(windows[0][np.isfinite(windows[0])]))
    return float(np.median(steps)) if steps.size else 0.0


def _average_model_variance(windows: Sequence[Array], model: NoiseModel) -> float:
    """Return the model's variance in the windows, weighted by brightness as in `compare_planes`."""
    variances = model.variance(
        blocks.cut_overlapping([windows], blocks.DCT_BLOCK_SIDE, MAX_COMPARED_BLOCKS)[0].mean((1, 2))
    )
    return float(np.average(variances, weights=1 / (variances + model.sigma**2 / VARIANCE_FLOOR_DIVISOR + 1e-300)))


def _fit_gain_and_offset(first: Sequence[Array], second: Sequence[Array]) -> tuple[float, float]:
    """Return the gain and the offset that put the second exposure on the scale of the first.

    Noise would bias a direct regression. So the right side of each block is compared in both exposures with its left
    side, which has much the same scene but other noise (an instrumental variable).
    """
    a, b = blocks.cut_overlapping([first, second], blocks.DCT_BLOCK_SIDE, MAX_COMPARED_BLOCKS)
    if len(a) < MIN_COMPARED_BLOCKS:
        return 1.0, 0.0
    combined = a + b * a.std() / (b.std() + 1e-300)
    sides = (combined[..., LEFT_COLUMNS], a[..., RIGHT_COLUMNS], b[..., RIGHT_COLUMNS])
    covariance = np.cov([side.mean((1, 2)) for side in sides])
    has_scene = covariance[0, 2] > MIN_SCENE_CORRELATION * np.sqrt(covariance[0, 0] * covariance[2, 2])
    gain = covariance[0, 1] / covariance[0, 2] if has_scene else 1.0
    return float(gain), float(a.mean() - gain * b.mean())
