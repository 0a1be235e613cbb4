"""Offsets that are the same in every plane: of each pixel, from dark frames, or of rows and columns, from the data.

Spectral lines, the lanes of a gel and the layers of a tissue look like the offsets of columns or rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, ndimage

from napari_esure.corrections.evidence import (
    NO_EVIDENCE,
    SHARPER_THAN_OPTICS,
    SIGNIFICANT,
    SUGGESTIVE,
    Evidence,
    Finding,
)
from napari_esure.corrections.observation import Observation
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, convert_like
from napari_esure.data.correction import Correction, Kept
from napari_esure.data.stack import Box
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import NoiseModel, format_number

MIN_SIDE = 48  # pixels, that a plane needs for its lines to average
SMOOTHING = 15  # frequencies over which power is averaged, and pixels over which brightness is
MIN_VARIANCE_RATIO = 3  # of the offsets to what the halves of the lines disagree by
MIN_OFFSET = 0.03  # in σ of the noise; smaller ones do no harm
MAX_OFFSET = 3  # in σ of the noise; no usable sensor has larger ones
MAX_UNEVENNESS = 3.5  # the ratio of their power in the two finest quarters of the spectrum; chance rarely passes it
MAX_STRENGTH_CHANGE = 0.1  # of the offsets, between the dim and the bright half of the field
# Adjacent second differences correlate by -2/3 for independent offsets, and by this after a blur of σ 0.6 pixels.
MAX_CURVATURE_CORRELATION = -0.4


@dataclass(frozen=True, eq=False, kw_only=True)
class Offsets(Correction):
    name = "offsets"

    offsets: Array  # they broadcast to a plane, and have a mean of zero
    kind: str  # "pixel", "row" or "column"

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        key = (part if size > 1 else slice(None) for part, size in zip(box, self.offsets.shape, strict=True))
        return image - convert_like(self.offsets[*key], image)

    def hide(self, window: Array, box: Box) -> Array:
        """Leave kept offsets in: they cancel between planes, and `without_kept_lines` sees to the rest."""
        return window

    def describe(self) -> str:
        return f"fixed {self.kind} offsets of σ = {format_number(self.offsets.std())}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Stripes(Correction):
    """Lines that the noise model holds. It is the network that removes them, unless they are kept."""

    name = "offsets"

    kind: str  # "row" or "column"
    sigma: float

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        return image

    def describe(self) -> str:
        return f"lines along the {self.kind}s, of σ = {format_number(self.sigma)}"


def find_offsets(seen: Observation) -> Iterator[Finding]:
    """Yield the offsets that a stack's planes share, and the lines that the noise model should not be trusted with."""
    for kind, sigma in (("column", seen.noise.column_sigma), ("row", seen.noise.row_sigma)):
        if finding := _find_fixed_offsets(seen, kind):
            # Offsets that are drawn anew in each plane leave some in the mean too.
            if finding.evidence.shows_fault or not _are_redrawn(seen, kind):
                yield finding
        elif sigma > 0 and not (evidence := _judge_stripes(seen, kind)).shows_fault:
            yield Finding(Stripes(kind=kind, sigma=sigma, component=seen.component), evidence)


def without_kept_lines(model: NoiseModel, corrections: Sequence[Correction], component: int) -> NoiseModel:
    """Return the noise model without the rows or columns that are kept, which the network would else remove."""
    for correction in corrections:
        lines = correction.suspect if isinstance(correction, Kept) else None
        if isinstance(lines, Offsets | Stripes) and lines.component == component:
            model = replace(model, row_sigma=0.0) if lines.kind == "row" else replace(model, column_sigma=0.0)
    return model


def _as_columns(image: Array, kind: str) -> Array:
    return image if kind == "column" else image.T


def _find_fixed_offsets(seen: Observation, kind: str) -> Finding | None:
    if seen.mean is None or min(seen.mean.shape) < MIN_SIDE:
        return None
    image = _as_columns(seen.mean, kind)
    fitted = _fit_column_offsets(image)
    if fitted is None:
        return None
    profile, error = fitted
    size = profile.std() / seen.noise.sigma
    if size < MIN_OFFSET:
        return None
    offsets = Offsets(offsets=_as_columns(profile[None], kind), kind=kind, error=error, component=seen.component)
    if size > MAX_OFFSET:
        return Finding(offsets, Evidence(False, f"they are {size:.0f} times the noise"))
    return Finding(offsets, _find_sign_of_specimen([image]) or seen.judge_fixed_pattern())


def _judge_stripes(seen: Observation, kind: str) -> Evidence:
    if sign := _find_sign_of_specimen([_as_columns(window, kind) for window in seen.windows]):
        return sign
    if _are_redrawn(seen, kind):
        return Evidence(True, "they are drawn anew in each plane")
    return SHARPER_THAN_OPTICS if seen.shows_blur else NO_EVIDENCE


def _are_redrawn(seen: Observation, kind: str) -> bool:
    """Return whether a plane has lines, and the plane beside it has other ones."""
    if seen.neighbours is None:
        return False

    def measure_lines(windows: Sequence[Array], half: int) -> Array:
        curvatures = (_curvature(_as_columns(window, kind)) for window in windows)
        return np.concatenate([_profile(np.array_split(curvature, 2)[half]) for curvature in curvatures])

    # The two halves of the columns have independent noise, in one plane as in two.
    upper = measure_lines(seen.windows, 0)
    excess = upper * (measure_lines(seen.windows, 1) / 2 - measure_lines(seen.neighbours, 1))
    return bool(excess.sum() > SUGGESTIVE * np.linalg.norm(excess))


def _find_sign_of_specimen(images: Sequence[Array]) -> Evidence | None:
    """Return what speaks against the offsets of columns, if anything does.

    An offset is independent of the next column's, and of the light. Each figure is a product of the upper and the
    lower half of the columns, whose noise is independent.
    """
    variance = 0.0
    covariance = 0.0
    dim = []
    bright = []
    for image in images:
        curvature = _curvature(image)
        halves = np.array_split(curvature, 2)
        upper, lower = map(_profile, halves)
        variance += upper @ lower
        covariance += (upper[1:] @ lower[:-1] + upper[:-1] @ lower[1:]) / 2
        dim_part, bright_part = _split_by_brightness(image, curvature)
        dim.append(_profile(dim_part))
        bright.append(_profile(bright_part))
    if covariance > MAX_CURVATURE_CORRELATION * variance:
        return Evidence(False, "adjacent lines are alike, as if optics had blurred them")
    change, error = _compare_strength(np.concatenate(dim), np.concatenate(bright))
    if abs(change) > MAX_STRENGTH_CHANGE + SIGNIFICANT * error:
        return Evidence(False, f"they differ by {change:.0%} between dim and bright regions")
    return None


def _curvature(image: Array) -> Array:
    """Return the second differences across the columns, which hold little of a blurred scene."""
    return np.diff(image, 2, axis=1)


def _profile(image: Array) -> Array:
    """Return the median of each column, or 0 where it is blank."""
    ordered = np.sort(image, axis=0)  # NaNs go last
    counts = np.isfinite(image).sum(0)
    if not counts.any():
        return np.zeros(image.shape[1])
    middle = np.take_along_axis(ordered, np.stack([(counts - 1) // 2, counts // 2]), 0)
    return np.nan_to_num(middle.mean(0))


def _split_by_brightness(image: Array, curvature: Array) -> tuple[Array, Array]:
    """Return the curvature in the dimmer and in the brighter half of each column."""
    brightness = ndimage.uniform_filter(np.where(np.isfinite(image), image, np.nanmean(image)), SMOOTHING)[:, 1:-1]
    dim, bright = np.array_split(np.take_along_axis(curvature, brightness.argsort(0), 0), 2)
    return dim, bright


def _compare_strength(first: Array, second: Array) -> tuple[float, float]:
    """Return the fraction by which a pattern is stronger in the second profile, and its standard error."""
    mean = (first + second) / 2
    terms = (second - first) * mean
    power = max(mean @ mean, np.finfo(float).tiny)
    # A pattern that grows with the light brings more noise too, which only adds to its strength.
    return float(terms.sum() / power), float(np.linalg.norm(terms - terms.sum() * mean**2 / power) / power)


def _fit_column_offsets(image: Array) -> tuple[Array, float] | None:
    """Return the offsets that differ at random between columns, by Wiener's filter, and the variance that it leaves."""
    steps = np.array([_profile(half) for half in np.array_split(np.diff(image, axis=1), 2)])
    limit = SIGNIFICANT * np.median(np.abs(steps)) / NORMAL_MAD  # larger steps are the specimen's edges
    profiles = np.pad(steps.clip(-limit, limit).cumsum(1), ((0, 0), (1, 0)))
    upper, lower = fft.dct(profiles, norm="ortho")
    shared = (upper + lower) / 2
    apart = (upper - lower) / 2

    # Offsets fill the spectrum evenly, unlike a grating or a carrier.
    fine_powers = [np.mean(quarter**2) for quarter in np.array_split(shared, 4)[2:]]
    chance = np.mean(apart[len(apart) // 2 :] ** 2)
    variance = np.mean(fine_powers) - chance
    if max(fine_powers) >= MAX_UNEVENNESS * min(fine_powers) or variance <= MIN_VARIANCE_RATIO * chance:
        return None

    total, scene = (ndimage.uniform_filter1d(each**2, SMOOTHING, mode="mirror") for each in (shared, apart))
    weights = variance / np.max([variance + scene, total / 2, shared**2 / SIGNIFICANT**2], 0)
    weights[0] = 0
    return fft.idct(weights * shared, norm="ortho"), float(variance * np.mean(1 - weights))
