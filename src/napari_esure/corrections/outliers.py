"""Hot, dead and struck pixels. Optics raise a spot's neighbours along both axes, and a fault of one pixel does not."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from napari_esure.corrections.peaks import (
    AMBIGUOUS_HEIGHT,
    MAX_TRACK_LENGTH,
    THRESHOLD,
    Peaks,
    find_peaks,
    mean_of_neighbours,
)
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, convert_like, copy_array, may_have
from napari_esure.data.correction import Correction, Kept
from napari_esure.data.stack import Box
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel, format_number

TAIL_THRESHOLD = 3.8  # σ; it replaces THRESHOLD if the noise has a heavy tail, as where each pixel has its own
MIN_TAIL_RATE = 2.5e-4  # of the pixels, between the two thresholds: five times what Gaussian noise has
MIN_TAIL_COUNT = 10  # added to that, for chance in a small image
PRESUMED_SPOTS = 2  # among the ambiguous peaks, so that a few of them cannot show each other to be faults
MIN_FAULT_PRIOR = 0.02  # for an ambiguous peak, and as much for its being a spot
MIN_PLAIN_RATE = 1e-4  # of the pixels; so many plain faults suggest subtle ones too
MIN_PLAIN_COUNT = 4  # the same in a small image
ROUNDS = 3  # a track is filled a few pixels at a time


class Suspicion(NamedTuple):
    """How readily the peaks of one sign are filled."""

    threshold: float = THRESHOLD
    takes_subtle: bool = False


USUAL_SUSPICION = Suspicion()
NO_SUSPICION = Suspicion(math.inf)


@dataclass(frozen=True, eq=False, kw_only=True)
class Outliers(Correction):
    """Fills the pixels that stand out of a plane.

    Attributes
    ----------
    fault_prior : float
        The fraction of faults among the peaks that are too low for their neighbours to decide.
    spared : Array or None
        Which pixels of the plane are never filled.
    count : float or None
        How many a plane has, as far as a sample showed.
    is_noise : bool
        Whether they are so many that the noise estimate must see them, as it must amplified photons.
    """

    margin = ((MAX_TRACK_LENGTH + 1) * ROUNDS + 2,) * 2
    fills = True
    name = "outliers"

    noise: NoiseModel
    noise_map: NoiseMap | None = None
    dark: Suspicion = USUAL_SUSPICION
    bright: Suspicion = USUAL_SUSPICION
    fault_prior: float = MIN_FAULT_PRIOR
    spared: Array | None = None
    count: float | None = None
    is_noise: bool = False

    def find_peaks(self, image: Array, box: Box, threshold: float = TAIL_THRESHOLD) -> Peaks:
        """Return the peaks that are over `threshold` σ, and the pits."""
        peaks, is_eligible = self._examine(image, box, threshold)
        return peaks.select(is_eligible)

    def find_peaks_of_each(self, images: Array, box: Box) -> list[Peaks]:
        """Return the peaks of several images apart."""
        peaks = self.find_peaks(images, box)
        numbers = peaks.places // images[0].size
        return [peaks.select(numbers == number) for number in range(len(images))]

    def fit(self, peaks: Peaks, pixels: int) -> Self:
        """Return it with as much suspicion as these peaks justify, which were found in so many pixels."""
        dark = _fit_suspicion(peaks.select(~peaks.is_bright), pixels)
        bright = _fit_suspicion(peaks.select(peaks.is_bright), pixels)
        is_high = peaks.significance > np.where(peaks.is_bright, bright.threshold, dark.threshold)
        is_ambiguous = is_high & (peaks.height < AMBIGUOUS_HEIGHT) & (peaks.log_odds > -peaks.height)
        return replace(self, dark=dark, bright=bright, fault_prior=_fit_prior(peaks.log_odds[is_ambiguous]))

    def is_fault(self, peaks: Peaks) -> AnyArray:
        xp = array_namespace(peaks.height)
        is_lone = peaks.log_odds + float(special.logit(self.fault_prior)) > 0
        is_plain = peaks.is_plain
        is_fault = xp.zeros_like(is_plain)
        for has_sign, suspicion in ((peaks.is_bright, self.bright), (~peaks.is_bright, self.dark)):
            if suspicion != NO_SUSPICION:
                is_found = is_plain | (is_lone & (peaks.significance > suspicion.threshold))
                is_fault |= has_sign & (is_found | peaks.is_subtle if suspicion.takes_subtle else is_found)
        return is_fault

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        threshold = min(self.dark.threshold, self.bright.threshold)
        if threshold == math.inf:
            return image
        xp = array_namespace(image)
        for _ in range(ROUNDS):
            peaks, is_eligible = self._examine(image, box, threshold)
            is_fault = is_eligible & self.is_fault(peaks)
            if not may_have(is_fault):
                break
            image = _set_pixels(image, peaks.places, xp.where(is_fault, peaks.fill, image.reshape(-1)[peaks.places]))
        return image

    def _examine(self, images: AnyArray, box: Box, threshold: float) -> tuple[Peaks, AnyArray]:
        """Return some pixels, and which of them stand out and are not spared."""
        scale = None if self.noise_map is None else convert_like(self.noise_map.of_one(self.component, box), images)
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
        signs = [sign for sign, each in (("bright", self.bright), ("dark", self.dark)) if each != NO_SUSPICION]
        return f"lone {' or '.join(signs)} pixels (about {format_number(self.count)} a plane)"


@dataclass(frozen=True, eq=False, kw_only=True)
class FaultyPixels(Correction):
    """Fills the pixels that stand out in the mean of many planes, in which weaker faults show."""

    margin = (2, 2)
    fills = True
    name = "outliers"

    places: Array  # a row and a column for each

    def apply(self, image: AnyArray, box: Box) -> AnyArray:
        xp = array_namespace(image)
        height, width = image.shape[-2:]
        places = self.places - [box[0].start, box[1].start]
        rows, columns = convert_like(places[((places >= 0) & (places < (height, width))).all(1)].T, image)
        blanked = copy_array(image)
        blanked[..., rows, columns] = image[..., rows, columns] * np.nan
        fill = mean_of_neighbours(blanked, rows, columns)
        blanked[..., rows, columns] = xp.where(xp.isnan(fill), image[..., rows, columns], fill)
        return blanked

    def describe(self) -> str:
        return f"lone pixels that stand out in every plane ({len(self.places)})"


def outlier_search_of(correction: Correction) -> Outliers | None:
    """Return the search for outliers in single planes that a correction stands for, be they filled or kept."""
    search = correction.suspect if isinstance(correction, Kept) else correction
    return search if isinstance(search, Outliers) else None


def _fit_suspicion(peaks: Peaks, pixels: int) -> Suspicion:
    is_faint = (peaks.significance > TAIL_THRESHOLD) & (peaks.significance < THRESHOLD)
    has_tail = np.sum(is_faint & (peaks.log_odds > -1)) > MIN_TAIL_RATE * pixels + MIN_TAIL_COUNT
    takes_subtle = peaks.is_plain.sum() >= max(MIN_PLAIN_RATE * pixels, MIN_PLAIN_COUNT)
    return Suspicion(TAIL_THRESHOLD if has_tail else THRESHOLD, bool(takes_subtle))


def _fit_prior(log_odds: Array, iterations: int = 20) -> float:
    """Return the fraction of faults among some peaks, by expectation and maximisation."""
    prior = 0.5
    for _ in range(iterations):
        faults = special.expit(log_odds + special.logit(prior)).sum()
        prior = float(np.clip(faults / (len(log_odds) + PRESUMED_SPOTS), MIN_FAULT_PRIOR, 1 - MIN_FAULT_PRIOR))
    return prior


def _set_pixels(images: AnyArray, places: AnyArray, values: AnyArray) -> AnyArray:
    """Return a copy with other values at some flat places."""
    changed = copy_array(images).reshape(-1)
    changed[places] = values
    return changed.reshape(images.shape)
