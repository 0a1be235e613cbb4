"""Find and subtract offsets that are the same in every plane.

Offsets of single pixels come from dark frames. Fixed offsets of rows and columns are found here, in the mean of many
planes. A "line" is a row or a column. Offsets of lines that are drawn anew in each plane ("stripes") are noise, which
the noise model holds and the network removes; this module only decides whether the network should.

Spectral lines, the lanes of a gel and the layers of a tissue look like offsets too, so signs of a specimen are sought
first. If there are any, the suspected offsets are *kept*, that is, left in the image. The code is written for columns,
and rows are transposed. Below, σ is the noise's standard deviation, and a profile has one value for each column.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, ndimage

from napari_esure.corrections.evidence import (
    NO_EVIDENCE,
    SHARPER_THAN_OPTICS,
    SIGNIFICANT_Z_SCORE,
    SUGGESTIVE_Z_SCORE,
    Evidence,
    Finding,
)
from napari_esure.corrections.observation import Observation
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, convert_like
from napari_esure.data.correction import Correction, KeptFault
from napari_esure.data.stack import Box
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import NoiseModel, format_number

# Fitting the offsets.
MIN_PLANE_SIDE = 48  # pixels; in a smaller plane, the lines are too short to average the scene out
SPECTRUM_SMOOTHING = 15  # the number of frequencies over which the power of the columns' profile is averaged
# The offsets must have this many times the variance by which the upper and the lower half of the columns disagree.
MIN_OFFSET_SNR = 3
# Offsets have a flat spectrum. The powers in its two finest quarters may differ by this ratio, which chance rarely
# exceeds.
MAX_SPECTRUM_UNEVENNESS = 3.5
MIN_OFFSET_STD = 0.03  # in units of σ; smaller offsets do no harm
MAX_OFFSET_STD = 3  # in units of σ; no usable sensor has larger offsets

# Signs that the lines are the specimen.
BRIGHTNESS_SMOOTHING = 15  # pixels over which brightness is averaged, to divide the field into dim and bright
# The fraction by which offsets may differ between the dim and the bright part. A specimen's lines grow with the light.
MAX_STRENGTH_CHANGE = 0.1
# Adjacent second differences correlate by -2/3 for independent offsets, and by this after a Gaussian blur of 0.6
# pixels. A higher correlation shows that the lines passed through the optics.
MAX_CURVATURE_CORRELATION = -0.4


@dataclass(frozen=True, eq=False, kw_only=True)
class Offsets(Correction):
    """A correction that subtracts fixed offsets.

    Attributes
    ----------
    offsets : array of (y, x), (y, 1) or (1, x)
        The offsets, in the data's units. They broadcast to a plane, and have a mean of zero.
    kind
        What they are offsets of: "pixel", "row" or "column".
    """

    name = "offsets"

    offsets: Array
    kind: str

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        key = (part if size > 1 else slice(None) for part, size in zip(box, self.offsets.shape, strict=True))
        return image - convert_like(self.offsets[*key], image)

    def hide(self, window: Array, box: Box) -> Array:
        """Return the window unchanged, for the noise estimate, when the offsets are kept.

        They need no hiding. They cancel in differences between planes, and whatever the estimate takes for stripes is
        taken out of the noise model by `remove_kept_lines_from_model`.
        """
        return window

    def describe(self) -> str:
        return f"fixed {self.kind} offsets of σ = {format_number(self.offsets.std())}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Stripes(Correction):
    """A record of stripes that the noise model holds. It changes no pixel, as it is the network that removes them.

    Attributes
    ----------
    kind
        What they run along: "row" or "column".
    sigma
        Their standard deviation, in the data's units.
    """

    name = "offsets"

    kind: str
    sigma: float

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        return image

    def describe(self) -> str:
        return f"lines along the {self.kind}s, of σ = {format_number(self.sigma)}"


def find_offsets(observation: Observation) -> Iterator[Finding]:
    """Yield the offsets that a stack's planes share, and any stripes of the noise model that may be the specimen."""
    for kind, sigma in (("column", observation.noise.column_sigma), ("row", observation.noise.row_sigma)):
        finding = _find_fixed_offsets(observation, kind)
        if finding is not None:
            # Stripes leave a remainder in the mean too, which is not reported as a kept pattern.
            if finding.evidence.shows_fault or not _are_redrawn(observation, kind):
                yield finding
        elif sigma > 0:
            evidence = _judge_stripes(observation, kind)
            if not evidence.shows_fault:
                yield Finding(Stripes(kind=kind, sigma=sigma, component=observation.component), evidence)


def remove_kept_lines_from_model(model: NoiseModel, corrections: Sequence[Correction], component: int) -> NoiseModel:
    """Return the noise model without its stripes along any axis whose lines are kept in this component.

    Otherwise the network would remove those lines as noise.
    """
    for correction in corrections:
        lines = correction.suspect if isinstance(correction, KeptFault) else None
        if isinstance(lines, Offsets | Stripes) and lines.component == component:
            model = replace(model, row_sigma=0.0) if lines.kind == "row" else replace(model, column_sigma=0.0)
    return model


def _as_columns(image: Array, kind: str) -> Array:
    return image if kind == "column" else image.T


def _find_fixed_offsets(observation: Observation, kind: str) -> Finding | None:
    """Return the offsets of rows or columns in the mean of many planes, or None if there are none that matter."""
    if observation.mean is None or min(observation.mean.shape) < MIN_PLANE_SIDE:
        return None
    image = _as_columns(observation.mean, kind)
    fitted = _fit_column_offsets(image)
    if fitted is None:
        return None
    profile, error = fitted
    size = profile.std() / observation.noise.sigma
    if size < MIN_OFFSET_STD:
        return None
    offsets = Offsets(offsets=_as_columns(profile[None], kind), kind=kind, error=error, component=observation.component)
    if size > MAX_OFFSET_STD:
        return Finding(offsets, Evidence(False, f"they are {size:.0f} times the noise"))
    return Finding(offsets, _find_sign_of_specimen([image]) or observation.judge_fixed_pattern())


def _judge_stripes(observation: Observation, kind: str) -> Evidence:
    """Return the evidence on whether the noise model's stripes come from the detector."""
    sign = _find_sign_of_specimen([_as_columns(window, kind) for window in observation.windows])
    if sign is not None:
        return sign
    if _are_redrawn(observation, kind):
        return Evidence(True, "they are drawn anew in each plane")
    return SHARPER_THAN_OPTICS if observation.shows_blur else NO_EVIDENCE


def _are_redrawn(observation: Observation, kind: str) -> bool:
    """Return whether a plane has lines, and the plane beside it has other ones."""
    if observation.neighbours is None:
        return False

    def measure_lines(windows: Sequence[Array], half: int) -> Array:
        curvatures = (_curvature(_as_columns(window, kind)) for window in windows)
        return np.concatenate([_column_medians(np.array_split(curvature, 2)[half]) for curvature in curvatures])

    # The upper and the lower half of the columns have independent noise, whether in one plane or in two. Lines are
    # redrawn if a plane's upper half agrees with the next plane's lower half less than half as well as with its own
    # lower half.
    upper = measure_lines(observation.windows, half=0)
    excess = upper * (measure_lines(observation.windows, half=1) / 2 - measure_lines(observation.neighbours, half=1))
    return bool(excess.sum() > SUGGESTIVE_Z_SCORE * np.linalg.norm(excess))


def _find_sign_of_specimen(images: Sequence[Array]) -> Evidence | None:
    """Return what speaks against the offsets of columns, if anything does.

    A true offset is independent of the next column's offset, and of the light. Each statistic is a product of two
    halves of the columns (upper and lower, or dim and bright), whose noise is independent.
    """
    variance = 0.0
    covariance = 0.0
    dim = []
    bright = []
    for image in images:
        curvature = _curvature(image)
        halves = np.array_split(curvature, 2)
        upper, lower = map(_column_medians, halves)
        variance += upper @ lower
        covariance += (upper[1:] @ lower[:-1] + upper[:-1] @ lower[1:]) / 2
        dim_part, bright_part = _split_by_brightness(image, curvature)
        dim.append(_column_medians(dim_part))
        bright.append(_column_medians(bright_part))
    if covariance > MAX_CURVATURE_CORRELATION * variance:
        return Evidence(False, "adjacent lines are alike, as if optics had blurred them")
    change, error = _compare_strength(np.concatenate(dim), np.concatenate(bright))
    if abs(change) > MAX_STRENGTH_CHANGE + SIGNIFICANT_Z_SCORE * error:
        return Evidence(False, f"they differ by {change:.0%} between dim and bright regions")
    return None


def _curvature(image: Array) -> Array:
    """Return the second differences across the columns, which hold little of a blurred scene."""
    return np.diff(image, 2, axis=1)


def _column_medians(image: Array) -> Array:
    """Return the median of each column, or 0 where it is invalid."""
    ordered = np.sort(image, axis=0)  # NaNs go last
    counts = np.isfinite(image).sum(0)
    if not counts.any():
        return np.zeros(image.shape[1])
    middle = np.take_along_axis(ordered, np.stack([(counts - 1) // 2, counts // 2]), 0)
    return np.nan_to_num(middle.mean(0))


def _split_by_brightness(image: Array, curvature: Array) -> tuple[Array, Array]:
    """Return the curvature in the dimmer and in the brighter half of each column."""
    filled = np.where(np.isfinite(image), image, np.nanmean(image))
    brightness = ndimage.uniform_filter(filled, BRIGHTNESS_SMOOTHING)[:, 1:-1]
    dim, bright = np.array_split(np.take_along_axis(curvature, brightness.argsort(0), 0), 2)
    return dim, bright


def _compare_strength(first: Array, second: Array) -> tuple[float, float]:
    """Return the fraction by which a pattern is stronger in the second profile, and its standard error."""
    mean = (first + second) / 2
    terms = (second - first) * mean
    power = max(mean @ mean, np.finfo(float).tiny)
    # The error comes from the scatter of the terms. A pattern that grows with the light brings more noise too, which
    # only adds to its apparent strength.
    return float(terms.sum() / power), float(np.linalg.norm(terms - terms.sum() * mean**2 / power) / power)


def _fit_column_offsets(image: Array) -> tuple[Array, float] | None:
    """Estimate the offsets that differ at random between columns, by Wiener's filter.

    The upper and the lower half of the image each give a profile across the columns. Offsets are the same in both,
    while noise and most of the scene differ.

    Returns
    -------
    (offsets, error) or None
        Each column's offset, and the mean squared error of that estimate. None if the image shows no offsets.
    """
    steps = np.array([_column_medians(half) for half in np.array_split(np.diff(image, axis=1), 2)])
    limit = SIGNIFICANT_Z_SCORE * np.median(np.abs(steps)) / NORMAL_MAD  # larger steps are the specimen's edges
    profiles = np.pad(steps.clip(-limit, limit).cumsum(1), ((0, 0), (1, 0)))
    upper, lower = fft.dct(profiles, norm="ortho")
    common = (upper + lower) / 2
    difference = (upper - lower) / 2

    # Offsets fill the spectrum evenly, unlike a grating or a carrier.
    fine_powers = [np.mean(quarter**2) for quarter in np.array_split(common, 4)[2:]]
    noise_power = np.mean(difference[len(difference) // 2 :] ** 2)
    variance = np.mean(fine_powers) - noise_power
    if max(fine_powers) >= MAX_SPECTRUM_UNEVENNESS * min(fine_powers) or variance <= MIN_OFFSET_SNR * noise_power:
        return None

    # The filter is the offsets' power over the total power. It takes the highest of three estimates of the total, so
    # that it spares what the halves disagree on, broad bands of the scene, and single strong frequencies. The last two
    # estimates are divided by a margin, so that the offsets' own random scatter seldom sets them off.
    common_power = ndimage.uniform_filter1d(common**2, SPECTRUM_SMOOTHING, mode="mirror")
    scene_power = ndimage.uniform_filter1d(difference**2, SPECTRUM_SMOOTHING, mode="mirror")
    weights = variance / np.max([variance + scene_power, common_power / 2, common**2 / SIGNIFICANT_Z_SCORE**2], 0)
    weights[0] = 0  # the mean level stays
    return fft.idct(weights * common, norm="ortho"), float(variance * np.mean(1 - weights))
