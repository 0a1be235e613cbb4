"""The corrections that fill in hot pixels, dead pixels and cosmic rays from their neighbours.

`Outliers` looks for such pixels anew in each plane, and `FaultyPixels` fills a fixed list of them. `outlier_search`
decides whether either is used.

A peak is a pixel that stands out from its surroundings, above or below. Optics raise a spot's neighbours along both
axes, and a fault of one pixel does not. By that test, which `peaks` measures, a fault is of one of three kinds:

- obvious, if it is so high that its neighbours plainly fail to follow;
- ambiguous, if noise may hide their rise, so that the odds depend on how common faults are in this image;
- subtle, if it is a cosmic ray's track or lies in a texture. These are filled only where obvious faults are common.

Heights are in units of the noise's standard deviation σ. A peak's significance is its height, allowing for the noise at
its own brightness.

Images may be NumPy arrays or tensors. `xp` is their library, and `convert_like` brings an array to their library and
device. A box is the rectangle of the plane that an image covers, and a window is a box read for the noise analysis.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from napari_esure.corrections.peaks import (
    AMBIGUOUS_HEIGHT,
    MAX_TRACK_LENGTH,
    OUTLIER_THRESHOLD,
    Peaks,
    find_peaks,
    mean_of_neighbours,
)
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, convert_like, copy_array, may_have_any
from napari_esure.data.correction import Correction, KeptFault
from napari_esure.data.stack import Box
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel, format_number

# Noise has a heavy tail where each pixel has its own read noise. Then a lower threshold replaces OUTLIER_THRESHOLD.
TAIL_THRESHOLD = 3.8  # in units of σ
# There is a heavy tail if more than this fraction of the pixels lies between the two thresholds, on one side. That is
# several times what Gaussian noise has.
MIN_TAIL_FRACTION = 2.5e-4
MIN_TAIL_COUNT = 10  # this many more pixels are needed besides, since the count scatters in a small image
MIN_TAIL_LOG_ODDS = -1  # a peak with lower odds of being a fault looks like a spot, and does not count for the tail

# The prior probability that an ambiguous peak is a fault is fitted to the image.
# The fit counts this many extra peaks as real spots, so that a few ambiguous peaks cannot show each other to be faults.
PRESUMED_SPOTS = 2
MIN_FAULT_PRIOR = 0.02  # the prior stays this far from 0 and from 1, so that a peak's own evidence still counts
PRIOR_ITERATIONS = 20  # the number of iterations of expectation-maximisation

# Subtle faults are filled only if the obvious ones reach both of these.
MIN_OBVIOUS_FRACTION = 1e-4  # a fraction of all pixels
MIN_OBVIOUS_COUNT = 4  # a number of pixels, which matters in a small image

FILL_ROUNDS = 3  # times that a plane is searched and filled, since a track is filled a few pixels at a time


class FillRule(NamedTuple):
    """How readily the bright peaks, or the dark ones, are filled.

    Attributes
    ----------
    threshold
        The significance, in σ, over which an ambiguous peak may be filled.
    takes_subtle
        Whether subtle faults are filled too.
    """

    threshold: float = OUTLIER_THRESHOLD
    takes_subtle: bool = False


DEFAULT_FILL_RULE = FillRule()
FILL_NOTHING = FillRule(math.inf)  # turns filling off for one sign, even for obvious faults


@dataclass(frozen=True, eq=False, kw_only=True)
class Outliers(Correction):
    """A correction that finds the pixels that stand out of each plane, and fills them in.

    Attributes
    ----------
    noise, noise_map
        The noise against which a pixel's height is judged, and how its σ varies across the plane.
    dark, bright
        How readily the peaks of each sign are filled.
    fault_prior : float
        The fraction of faults among the ambiguous peaks.
    spared : array of (y, x), or None
        Which pixels of the plane are never filled.
    count : float or None
        How many outliers a plane has, as far as a sample showed, or None before they are counted. If it is 0, windows
        are not searched again.
    is_noise : bool
        Whether the outliers are so many that they are part of the noise, as amplified photons are. They are then not
        hidden from the noise estimate.
    """

    # The margin is the rows and columns around a pixel that its correction depends on. Each round looks one pixel
    # beyond a track's length, so the margin grows with the rounds.
    margin = ((MAX_TRACK_LENGTH + 1) * FILL_ROUNDS + 2,) * 2
    replaces_pixels = True
    name = "outliers"

    noise: NoiseModel
    noise_map: NoiseMap | None = None
    dark: FillRule = DEFAULT_FILL_RULE
    bright: FillRule = DEFAULT_FILL_RULE
    fault_prior: float = MIN_FAULT_PRIOR
    spared: Array | None = None
    count: float | None = None
    is_noise: bool = False

    def find_peaks(self, image: Array, box: Box, threshold: float = TAIL_THRESHOLD) -> Peaks:
        """Return the peaks that are over `threshold` σ, and the pits, which are dead pixels in a texture."""
        peaks, is_eligible = self._examine(image, box, threshold)
        return peaks.select(is_eligible)

    def find_peaks_of_each(self, images: Array, box: Box) -> list[Peaks]:
        """Return the peaks of each image of (image, y, x), which all cover the same box."""
        peaks = self.find_peaks(images, box)
        numbers = peaks.flat_indices // images[0].size
        return [peaks.select(numbers == number) for number in range(len(images))]

    def fit(self, peaks: Peaks, pixels: int) -> Self:
        """Return the correction with its fill rules and prior fitted to the peaks of a sample of `pixels` pixels."""
        dark = _fit_fill_rule(peaks.select(~peaks.is_bright), pixels)
        bright = _fit_fill_rule(peaks.select(peaks.is_bright), pixels)
        is_high = peaks.significance > np.where(peaks.is_bright, bright.threshold, dark.threshold)
        # The last test leaves out peaks whose flanks plainly show them to be spots. Its limit is a judgement.
        is_ambiguous = is_high & (peaks.height < AMBIGUOUS_HEIGHT) & (peaks.log_odds > -peaks.height)
        return replace(self, dark=dark, bright=bright, fault_prior=_fit_prior(peaks.log_odds[is_ambiguous]))

    def is_fault(self, peaks: Peaks) -> AnyArray:
        """Return which of the peaks are to be filled."""
        xp = array_namespace(peaks.height)
        is_likely_fault = peaks.log_odds + float(special.logit(self.fault_prior)) > 0
        is_obvious = peaks.is_obvious
        is_fault = xp.zeros_like(is_obvious)
        for has_sign, rule in ((peaks.is_bright, self.bright), (~peaks.is_bright, self.dark)):
            if rule == FILL_NOTHING:
                continue
            is_found = is_obvious | (is_likely_fault & (peaks.significance > rule.threshold))
            if rule.takes_subtle:
                is_found = is_found | peaks.is_subtle
            is_fault |= has_sign & is_found
        return is_fault

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        threshold = min(self.dark.threshold, self.bright.threshold)
        if threshold == math.inf:
            return image
        xp = array_namespace(image)
        for _ in range(FILL_ROUNDS):
            peaks, is_eligible = self._examine(image, box, threshold)
            is_fault = is_eligible & self.is_fault(peaks)
            if not may_have_any(is_fault):  # on a GPU this never breaks, since looking at the mask would mean waiting
                break
            # All candidates are written, since selecting the faults would make a GPU wait.
            values = xp.where(is_fault, peaks.fill, image.reshape(-1)[peaks.flat_indices])
            image = _set_pixels(image, peaks.flat_indices, values)
        return image

    def _examine(self, images: AnyArray, box: Box, threshold: float) -> tuple[Peaks, AnyArray]:
        """Return the candidates for peaks, and which of them stand out and are not spared."""
        scale = (
            None if self.noise_map is None else convert_like(self.noise_map.crop_component(self.component, box), images)
        )
        peaks = find_peaks(images, self.noise, scale, threshold)
        is_eligible = (peaks.significance > threshold) | peaks.is_pit
        if self.spared is not None:
            is_eligible &= ~convert_like(self.spared[box], images)[peaks.rows, peaks.columns]
        return peaks, is_eligible

    def apply_to_window(self, window: Array, box: Box) -> Array:
        return window if self.count == 0 else self.apply(window, box)

    def hide(self, window: Array, box: Box) -> Array:
        return window if self.is_noise else self.apply_to_window(window, box)

    def describe(self) -> str:
        if not self.count:
            return ""
        signs = [sign for sign, each in (("bright", self.bright), ("dark", self.dark)) if each != FILL_NOTHING]
        return f"lone {' or '.join(signs)} pixels (about {format_number(self.count)} a plane)"


@dataclass(frozen=True, eq=False, kw_only=True)
class FaultyPixels(Correction):
    """A correction that fills the pixels that stand out in the mean of many planes, in which weaker faults show.

    Attributes
    ----------
    positions : array of (pixel, 2)
        The row and the column of each.
    """

    margin = (2, 2)  # a pixel is filled from pixels up to this many rows and columns away
    replaces_pixels = True
    name = "outliers"

    positions: Array

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        xp = array_namespace(image)
        height, width = image.shape[-2:]
        positions = self.positions - [box[0].start, box[1].start]
        is_inside = ((positions >= 0) & (positions < (height, width))).all(1)
        rows, columns = convert_like(positions[is_inside].T, image)
        # They are all masked first, so that none is filled from another.
        filled = copy_array(image)
        filled[..., rows, columns] = image[..., rows, columns] * np.nan
        fill = mean_of_neighbours(filled, rows, columns)
        filled[..., rows, columns] = xp.where(xp.isnan(fill), image[..., rows, columns], fill)
        return filled

    def describe(self) -> str:
        return f"lone pixels that stand out in every plane ({len(self.positions)})"


def as_outlier_search(correction: Correction) -> Outliers | None:
    """Return the `Outliers` that a correction is, or that it wraps if they are kept in the image; and else None."""
    search = correction.suspect if isinstance(correction, KeptFault) else correction
    return search if isinstance(search, Outliers) else None


def _fit_fill_rule(peaks: Peaks, pixels: int) -> FillRule:
    """Return the rule for the peaks of one sign, which were found in a sample of `pixels` pixels."""
    is_faint = (peaks.significance > TAIL_THRESHOLD) & (peaks.significance < OUTLIER_THRESHOLD)
    tail_count = np.sum(is_faint & (peaks.log_odds > MIN_TAIL_LOG_ODDS))
    has_tail = tail_count > MIN_TAIL_FRACTION * pixels + MIN_TAIL_COUNT
    takes_subtle = peaks.is_obvious.sum() >= max(MIN_OBVIOUS_FRACTION * pixels, MIN_OBVIOUS_COUNT)
    return FillRule(TAIL_THRESHOLD if has_tail else OUTLIER_THRESHOLD, bool(takes_subtle))


def _fit_prior(log_odds: Array) -> float:
    """Return the fraction of faults among some peaks, by expectation and maximisation."""
    prior = 0.5
    for _ in range(PRIOR_ITERATIONS):
        faults = special.expit(log_odds + special.logit(prior)).sum()
        prior = float(np.clip(faults / (len(log_odds) + PRESUMED_SPOTS), MIN_FAULT_PRIOR, 1 - MIN_FAULT_PRIOR))
    return prior


def _set_pixels(images: AnyArray, flat_indices: AnyArray, values: AnyArray) -> AnyArray:
    """Return a copy with other values at some indices of the flattened images."""
    changed = copy_array(images).reshape(-1)
    changed[flat_indices] = values
    return changed.reshape(images.shape)
