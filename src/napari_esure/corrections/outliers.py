"""Hot, dead and struck pixels. Optics raise a spot's neighbours along both axes, and a fault of one pixel does not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from napari_esure.corrections.peaks import AMBIGUOUS, LINE_REACH, THRESHOLD, Peaks, find_peaks, mean_of_neighbours
from napari_esure.data.correction import Correction
from napari_esure.data.stack import Array, Box
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

# All of these are empirical choices. The threshold falls to this many σ if lone pixels that far out are some times as
# common as in Gaussian noise, whose rough rate is given; as where each pixel has its own read noise.
HEAVY_THRESHOLD, HEAVY_EXCESS, CHANCE_RATE = 3.8, 5, 5e-5
MOST_FAULTY = 0.008  # of the pixels; more are the specimen's, such as photons amplified far beyond the read noise
# Among ambiguous peaks, the others of their height decide. This many spots are presumed among them, and the share of
# faults is kept within the bounds.
PRESUMED_SPOTS, SHARES = 2, (0.02, 0.97)
PLAIN_SHARE, FEWEST_PLAIN = 1e-4, 4  # of the pixels, and their number; so many plain faults suggest subtle ones too
MOST_CROSSTALK = 0.02  # of a hot pixel, that reaches each neighbour through the electronics
ROUNDS = 3  # a track is taken a few pixels at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class Outliers(Correction):
    margin, fills = ((LINE_REACH + 1) * ROUNDS + 2,) * 2, True

    noise: NoiseModel
    noise_map: NoiseMap | None = None
    thresholds: tuple[float, ...] = THRESHOLD, THRESHOLD  # this and the next are for dark and for bright pixels
    has_subtle: tuple[bool, ...] = False, False
    share: float = SHARES[0]  # of faults among the ambiguous peaks
    fixed: Array | None = None  # the pixels that are faulty in every plane, as (row, column)

    def fitted(self, windows: Sequence[Array], boxes: Sequence[Box]) -> Self:
        """With as much suspicion as the population of peaks justifies."""
        found = (self._peaks(window, box, HEAVY_THRESHOLD) for window, box in zip(windows, boxes, strict=True))
        peaks = Peaks(*map(np.concatenate, zip(*found, strict=True)))
        pixels, signs = sum(np.isfinite(window).sum() for window in windows), (~peaks.is_bright, peaks.is_bright)
        is_faint = (peaks.significance > HEAVY_THRESHOLD) & (peaks.significance < THRESHOLD) & (peaks.evidence > -1)
        too_many = HEAVY_EXCESS * (CHANCE_RATE * pixels + 2)
        thresholds = [HEAVY_THRESHOLD if np.sum(is_faint & sign) > too_many else THRESHOLD for sign in signs]
        is_lone = (peaks.significance > np.take(thresholds, peaks.is_bright)) & (peaks.evidence > 0)
        are_specimen = [np.sum(is_lone & sign) > MOST_FAULTY * pixels for sign in signs]
        are_specimen[1] |= _have_flanks(peaks, is_lone & peaks.is_bright)
        thresholds = np.where(are_specimen, np.inf, thresholds).tolist()
        is_ambiguous = (peaks.height < AMBIGUOUS) & (peaks.significance > np.take(thresholds, peaks.is_bright))
        evidence, share = peaks.evidence[is_ambiguous & (peaks.evidence > -peaks.height)], 0.5
        for _ in range(20):  # expectation and maximisation
            faults = special.expit(evidence + special.logit(share)).sum()
            share = float(np.clip(faults / (len(evidence) + PRESUMED_SPOTS), *SHARES))
        has_subtle = (np.sum(peaks.is_plain & sign) >= max(PLAIN_SHARE * pixels, FEWEST_PLAIN) for sign in signs)
        return replace(self, thresholds=tuple(thresholds), has_subtle=tuple(map(bool, has_subtle)), share=share)

    @property
    def doubt(self) -> str | None:
        if self.thresholds[1] < np.inf:
            return None
        return "its lone bright pixels are kept as the specimen's. If they are hot pixels, --dark would remove them"

    def apply(self, image: Array, box: Box) -> Array:
        if self.fixed is not None:
            places = self.fixed - [box[0].start, box[1].start]
            rows, columns = places[((places >= 0) & (places < image.shape)).all(1)].T
            fill = mean_of_neighbours(_with(image, rows, columns, np.full(len(rows), np.nan)), rows, columns)
            image = _with(image, rows, columns, np.where(np.isnan(fill), image[rows, columns], fill))
        for _ in range(ROUNDS):
            peaks = self._peaks(image, box, min(self.thresholds))
            threshold = np.take(self.thresholds, peaks.is_bright)
            is_fault = (peaks.significance > threshold) & (peaks.evidence + special.logit(self.share) > 0)
            is_fault |= peaks.is_plain | (peaks.is_subtle & np.take(self.has_subtle, peaks.is_bright))
            is_fault &= threshold < np.inf
            if not is_fault.any():
                break
            image = _with(image, peaks.rows[is_fault], peaks.columns[is_fault], peaks.fill[is_fault])
        return image

    def _peaks(self, image: Array, box: Box, threshold: float) -> Peaks:
        scale = np.broadcast_to(
            1.0 if self.noise_map is None else self.noise_map.of_one(self.component, box), image.shape
        )
        return find_peaks(image, self.noise, scale, threshold)


def _have_flanks(peaks: Peaks, chosen: Array) -> bool:
    """Whether their neighbours are raised on the whole, as by optics that are too sharp for one alone to show it."""
    heights, shares = peaks.height[chosen], peaks.raised[chosen] / peaks.height[chosen]
    if len(shares) < FEWEST_PLAIN:
        return False
    # Tracks raise the mean, but not the lower quartile of a mixture with them.
    return bool(np.quantile(shares, 0.25) > MOST_CROSSTALK and np.median(shares * heights) * len(shares) ** 0.5 > 3)


def _with(image: Array, rows: Array, columns: Array, values: Array) -> Array:
    changed = image.copy()
    changed[rows, columns] = values
    return changed
