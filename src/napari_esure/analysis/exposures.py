"""Further exposures of the same scene, and the training target that they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from scipy import ndimage

from napari_esure.analysis.sharing import FLOOR_DIVISOR, MAX_BLOCKS, MIN_BLOCKS, compare_planes
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index, replace_coordinate
from napari_esure.data.motion import Kernel, Motion, lanczos, read_shifted
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid, mean_of_valid
from napari_esure.errors import InputError
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.lags import autocorrelation_of_noise
from napari_esure.noise.model import NoiseModel

Reader: TypeAlias = Callable[[Index, Box, Kernel], Array]  # reads an exposure, aligned with the input
# All of these are empirical choices. Repeats that are averaged, since more cost reading and gain little; and the change
# of scene past which a pair is refused.
MAX_REPEATS, MAX_SCENE_CHANGE = 16, 0.25
# A copy differs by no more than this many times what rounding does, within these shares of the finest variance.
# A mean of n exposures differs from one of n + 1 by 1 / (n + 1) of its noise, so under the last share it is not nested.
ROUNDING_MARGIN, COPY_VARIANCES, STILL_SHARE = 2, (1e-6, 0.02), 0.15
SHORT_LAG = 4  # pixels; a difference that correlates further may be one of two scenes
# Equal independent exposures have a weight of 0.5, and nested ones 0 or 1. Outside this range they are independent
# only if this share of the first's noise is its own. A gain needs a block's halves to correlate this much.
MIN_WEIGHT, MAX_WEIGHT, MIN_OWN_NOISE, MIN_SCENE_CORRELATION = 0.2, 0.8, 0.85, 0.3
# What is left of a shift is refused past so many pixels, since it would blur the target: all over, or at the edges, as
# after a rotation. It must stand out by so many standard errors, which are many because the blocks overlap.
MAX_SHIFT, MAX_AT_EDGES, SHIFT_SIGNIFICANCE = 0.4, 1.0, 10
SLOPE_SIGMA, SHIFT_SIDE, SHIFT_BLOCKS = 2, 24, 600  # slopes are smoothed by a Gaussian, and averaged over blocks


@dataclass(frozen=True)
class SecondExposure:
    """A second exposure b of the input a.

    The target with the least noise is ``weight * a + (1 - weight) * b``. The covariance of its
    noise with the input's is `covariance_ratio` times the input's variance.
    """

    source: Reader
    gain: Array  # for each component: gain * source + offset is on the input's scale
    offset: Array
    is_independent: bool = True
    weight: float = 0.5
    covariance_ratio: float = 0.5
    difference_variance: float = 2.0  # var(a - b) / var(a)
    channel: Channel | None = None  # that `source` reads, if it is another image
    shift: Array = field(default_factory=lambda: np.zeros(2))  # of that image

    def match_brightness(self, plane: Array) -> Array:
        return np.asarray(self.gain[:, None, None] * plane + self.offset[:, None, None])

    def read(self, index: Index, box: Box, kernel: Kernel = lanczos) -> Array:
        return self.match_brightness(self.source(index, box, kernel))


def make_shifted_reader(channel: Channel, shift: Array) -> Reader:
    def read(index: Index, box: Box, kernel: Kernel) -> Array:
        return read_shifted(
            lambda part: mask_invalid(channel.read(index, part)), box, shift, channel.plane_shape, kernel
        )

    return read


def make_repeats_reader(channel: Channel, name: str, motion: Motion | None) -> Reader:
    """Reads the mean of the nearest other planes along an axis."""
    if channel.grid_axes.count(name) != 1 or channel.stack.size(name) < 2:
        raise InputError(
            f"{channel.stack.name} has no axis {name} of repeats: its axes are {channel.stack.axes} and its "
            f"shape is {channel.stack.shape}. Name an axis T, Z or Q that is at least 2 long."
        )
    axis = channel.grid_axes.index(name)

    def read(index: Index, box: Box, kernel: Kernel) -> Array:
        nearest = sorted(range(channel.grid[axis]), key=lambda place: abs(place - index[axis]))[1:MAX_REPEATS]
        others = [replace_coordinate(index, axis, place) for place in nearest]
        shifts = (motion.at(channel, other) - motion.at(channel, index) if motion else np.zeros(2) for other in others)
        planes = (
            make_shifted_reader(channel, shift)(other, box, kernel) for other, shift in zip(others, shifts, strict=True)
        )
        return mean_of_valid((plane, 1.0) for plane in planes)

    return read


def analyse_second_exposure(
    source: Reader, first: Sequence[Array], second: Sequence[Array], model: NoiseModel, repeats: int | None = None
) -> SecondExposure:
    """From matching windows (component, y, x) of both exposures, and the noise of the first.

    If the second is a mean of others, `repeats` says how many there are in all.
    """
    lines = [_line([a[part] for a in first], [b[part] for b in second]) for part in range(len(first[0]))]
    second_exposure = SecondExposure(source, *np.array(lines).T)
    a, b = [window[0] for window in first], [second_exposure.match_brightness(window)[0] for window in second]
    colour = autocorrelation_of_noise([one - other for one, other in zip(a, b, strict=True)], SHORT_LAG)
    shared = compare_planes(a, b, replace(model, autocorrelation=colour or model.autocorrelation))
    if shared is None:
        raise InputError(
            "The exposures are too small to be compared, or too much of them is saturated or blank. "
            "Leave the second one out."
        )
    rounding = (_step(a) ** 2 + _step(b) ** 2) / 12
    if shared.difference < np.clip(ROUNDING_MARGIN * rounding, *np.multiply(COPY_VARIANCES, shared.first)):
        raise InputError("The second exposure is a copy of the first: their noise is the same. Leave it out.")
    if shift := _misalignment(a, b):
        raise InputError(
            f"The exposures are misaligned by about {shift:.1f} pixels, and no one shift mends that. "
            "Register them, or leave the second one out."
        )
    if shared.scene_change > MAX_SCENE_CHANGE:
        raise InputError("The exposures do not show the same scene. Register them, or leave the second one out.")
    # Subtracting the covariance cancels the scene, and the noise that both hold.
    own_a = np.clip((shared.difference + shared.first - shared.second) / 2, 0, shared.difference)
    weight = float(1 - own_a / shared.difference)
    noise_a = min(shared.first, _flat_variance(a, model))
    # What repeats share is still, as speckle is, and no noise. So is what a pair shares if that is nearly all.
    is_still = shared.difference < STILL_SHARE * shared.first
    if is_still or (repeats and shared.difference < shared.first):
        weight = 1 / min(repeats or 2, MAX_REPEATS)
        return replace(second_exposure, weight=weight, covariance_ratio=weight, difference_variance=1 / (1 - weight))
    # In a nested pair one exposure has no noise of its own. Only then is the model needed, which texture inflates.
    if MIN_WEIGHT < weight < MAX_WEIGHT or own_a > MIN_OWN_NOISE * noise_a:
        return replace(
            second_exposure, weight=weight, covariance_ratio=weight, difference_variance=shared.difference / own_a
        )
    return replace(
        second_exposure, is_independent=False, weight=weight, covariance_ratio=float(1 - (1 - weight) * own_a / noise_a)
    )


def _step(windows: Sequence[Array]) -> float:
    """Between the values that they can hold."""
    steps = np.diff(np.unique(windows[0][np.isfinite(windows[0])]))
    return float(np.median(steps)) if steps.size else 0.0


def _flat_variance(windows: Sequence[Array], model: NoiseModel) -> float:
    """The model's variance, averaged as `compare_planes` averages."""
    variances = model.variance(blocks.cut_overlapping([windows], blocks.SIDE, MAX_BLOCKS)[0].mean((1, 2)))
    return float(np.average(variances, weights=1 / (variances + model.sigma**2 / FLOOR_DIVISOR + 1e-300)))


def _line(first: Sequence[Array], second: Sequence[Array]) -> tuple[float, float]:
    """Gain and offset. Each block is regressed on its other half, whose noise is its own."""
    a, b = blocks.cut_overlapping([first, second], blocks.SIDE, MAX_BLOCKS)
    if len(a) < MIN_BLOCKS:
        return 1.0, 0.0
    left, right_a, right_b = (a + b * a.std() / (b.std() + 1e-300))[..., :3], a[..., 5:], b[..., 5:]
    covariance = np.cov([part.mean((1, 2)) for part in (left, right_a, right_b)])
    has_scene = covariance[0, 2] > MIN_SCENE_CORRELATION * np.sqrt(covariance[0, 0] * covariance[2, 2])
    gain = covariance[0, 1] / covariance[0, 2] if has_scene else 1.0
    return float(gain), float(a.mean() - gain * b.mean())


def _misalignment(first: Sequence[Array], second: Sequence[Array]) -> float:
    """The shift that explains the difference by the scene's slope, if it is both large and beyond chance; or else 0."""
    terms = []
    for a, b in zip(first, second, strict=True):
        slopes_a, slopes_b = (
            np.stack([ndimage.gaussian_filter(w, SLOPE_SIGMA, order) for order in ((1, 0), (0, 1))]) for w in (a, b)
        )
        difference = ndimage.gaussian_filter(a - b, SLOPE_SIGMA)
        places = np.meshgrid(*(np.linspace(-1, 1, side) for side in a.shape), indexing="ij")
        terms.append([*((slopes_a + slopes_b) / 2 * difference), *(slopes_a * slopes_b), *places])
    means = blocks.cut_overlapping(list(zip(*terms, strict=True)), SHIFT_SIDE, SHIFT_BLOCKS).mean((2, 3))
    if means.shape[1] < MIN_BLOCKS:
        return 0.0
    for course, most in ((1, MAX_SHIFT), (means[4], MAX_AT_EDGES), (means[5], MAX_AT_EDGES)):
        explained, steepness = means[:2] * course, (means[2:4] * course**2).mean(1)
        beyond_chance = np.abs(explained.mean(1)) > SHIFT_SIGNIFICANCE * explained.std(1) / np.sqrt(means.shape[1])
        shift = np.abs(explained.mean(1)) / (np.abs(steepness) + 1e-300)
        if (beyond_chance & (shift > most)).any():
            return float(np.hypot(*shift))
    return 0.0
