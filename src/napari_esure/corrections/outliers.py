"""Hot, dead and struck pixels. Optics raise a spot's neighbours along both axes, and a fault of one pixel does not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from napari_esure.data.correction import Correction
from napari_esure.data.stack import Array, Box
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

SPOT = np.exp(-2)  # the neighbours of the sharpest spot that is kept, a Gaussian of 0.5 pixels, over its peak
DARK_SPOT = np.exp(-1)  # the same at 0.7 pixels; a shadow is rarely as sharp as a point of light
# The rest are empirical choices. How many σ an outlier stands out by; and how many if lone pixels that far out are some
# times as common as in Gaussian noise, whose measured rate is given, as where each pixel has its own read noise.
THRESHOLD, HEAVY_THRESHOLD, HEAVY_EXCESS, CHANCE_RATE = 6.0, 3.8, 5, 5e-5
MOST_FAULTY = 0.008  # of the pixels; more are the specimen's, such as photons amplified far beyond the read noise
# Under this many σ the neighbours hardly tell a spot from a fault, so the others of that height decide. This many spots
# are presumed among them, and the share of faults is kept within the bounds.
AMBIGUOUS, PRESUMED_SPOTS, SHARES = 25, 2, (0.02, 0.97)
# A ring that scatters by more than this many σ is textured. A texture has longer tails than noise, and counts so much.
NOISY_RING, TEXTURE_TAILS = 1.4, 2.5
# A track is taken from its ends, in rounds. A line that goes on through the ring around a pixel, at this share of its
# height, is the specimen's.
ROUNDS, LINE_HEIGHT = 3, 0.3
# Plain faults in this share of the pixels, and at least so many, show a detector that has subtler ones too: tracks of
# half the ambiguous height, and dead pixels that lie under all their neighbours by this share of their range.
PLAIN_SHARE, FEWEST_PLAIN, DEAD_GAP = 1e-4, 4, 0.7
_Y, _X = np.indices((5, 5)).reshape(2, -1) - 2
_RING, _NEXT = np.maximum(abs(_Y), abs(_X)) == 2, np.maximum(abs(_Y), abs(_X)) == 1
_ALONG_Y, _ALONG_X = _NEXT & (_X == 0), _NEXT & (_Y == 0)


class _Peaks(NamedTuple):
    """Pixels that stand out, up or down, from the ring around them. Heights are in σ of that ring."""

    rows: Array
    columns: Array
    is_bright: Array
    significance: Array
    height: Array
    raised: Array  # the mean height of the four neighbours
    least_raised: Array  # that of the two along the axis where it is less
    is_pit: Array
    fill: Array

    @property
    def evidence(self) -> Array:
        """The log odds of a fault against the sharpest spot; a mean of four less a median of 16 has variance 0.35."""
        expected = self.height * (DARK_SPOT + self.is_bright * (SPOT - DARK_SPOT))
        return np.asarray(expected * (expected / 2 - self.raised) / 0.35)

    @property
    def is_plain(self) -> Array:
        """A lone pixel or a track, beyond doubt."""
        return (self.significance > AMBIGUOUS / 2) & (self.height > AMBIGUOUS) & self._is_sharper(SPOT / 4)

    @property
    def is_subtle(self) -> Array:
        is_track = (self.significance > THRESHOLD) & (self.height > AMBIGUOUS / 2) & self._is_sharper(SPOT / 2)
        is_long = 2 * self.raised - self.least_raised > LINE_HEIGHT * self.height
        return np.where(self.is_bright, is_track & is_long, self.is_pit)

    def _is_sharper(self, share: float) -> Array:
        return np.asarray(self.least_raised < share * self.height)


@dataclass(frozen=True, eq=False, kw_only=True)
class Outliers(Correction):
    margin, fills = (2 * ROUNDS,) * 2, True

    noise: NoiseModel
    noise_map: NoiseMap | None = None
    thresholds: tuple[float, ...] = THRESHOLD, THRESHOLD  # this and the next are for dark and for bright pixels
    has_subtle: tuple[bool, ...] = False, False
    share: float = SHARES[0]  # of faults among the ambiguous peaks
    fixed: Array | None = None  # the pixels that are faulty in every plane, as (row, column)

    def fitted(self, windows: Sequence[Array], boxes: Sequence[Box]) -> Self:
        """With as much suspicion as the population of peaks justifies."""
        found = (self._peaks(window, box, HEAVY_THRESHOLD) for window, box in zip(windows, boxes, strict=True))
        peaks = _Peaks(*map(np.concatenate, zip(*found, strict=True)))
        pixels, signs = sum(np.isfinite(window).sum() for window in windows), (~peaks.is_bright, peaks.is_bright)
        is_faint = (peaks.significance > HEAVY_THRESHOLD) & (peaks.significance < THRESHOLD) & (peaks.evidence > -1)
        too_many = HEAVY_EXCESS * (CHANCE_RATE * pixels + 2)
        thresholds = [HEAVY_THRESHOLD if np.sum(is_faint & sign) > too_many else THRESHOLD for sign in signs]
        is_lone = (peaks.significance > np.take(thresholds, peaks.is_bright)) & (peaks.evidence > 0)
        thresholds = np.where(
            [np.sum(is_lone & sign) > MOST_FAULTY * pixels for sign in signs], np.inf, thresholds
        ).tolist()
        is_ambiguous = (peaks.height < AMBIGUOUS) & (peaks.significance > np.take(thresholds, peaks.is_bright))
        evidence, share = peaks.evidence[is_ambiguous & (peaks.evidence > -peaks.height)], 0.5
        for _ in range(20):  # expectation and maximisation
            faults = special.expit(evidence + special.logit(share)).sum()
            share = float(np.clip(faults / (len(evidence) + PRESUMED_SPOTS), *SHARES))
        has_subtle = (np.sum(peaks.is_plain & sign) >= max(PLAIN_SHARE * pixels, FEWEST_PLAIN) for sign in signs)
        return replace(self, thresholds=tuple(thresholds), has_subtle=tuple(map(bool, has_subtle)), share=share)

    def apply(self, image: Array, box: Box) -> Array:
        if self.fixed is not None:
            places = self.fixed - [box[0].start, box[1].start]
            rows, columns = places[((places >= 0) & (places < image.shape)).all(1)].T
            image = _with(image, rows, columns, np.full(len(rows), np.nan))
            image[rows, columns] = _mean_of_finite(_around(image, rows, columns)[:, _NEXT])
        for _ in range(ROUNDS):
            peaks = self._peaks(image, box, min(self.thresholds))
            threshold = np.take(self.thresholds, peaks.is_bright)
            is_fault = (peaks.significance > threshold) & (peaks.evidence + special.logit(self.share) > 0)
            is_fault |= (peaks.is_plain | (peaks.is_subtle & np.take(self.has_subtle, peaks.is_bright))) & (
                threshold < np.inf
            )
            if not is_fault.any():
                break
            image = _with(image, peaks.rows[is_fault], peaks.columns[is_fault], peaks.fill[is_fault])
        return image

    def _peaks(self, image: Array, box: Box, threshold: float) -> _Peaks:
        scale = np.broadcast_to(1.0 if self.noise_map is None else self.noise_map.at(box)[0], image.shape)
        rows, columns = _candidates(image, self.noise, threshold / 2 * scale)
        around, scale = _around(image, rows, columns), scale[rows, columns]
        own, ring = around[:, 12], around[:, _RING]
        base = np.median(np.where(np.isfinite(ring), ring, _mean_of_finite(ring)[:, None]), axis=1)
        steps, noise = _levelled(np.nan_to_num(around - base[:, None])), self.noise.spread(base) * scale
        scatter = np.median(np.abs(steps[:, _RING]), axis=1) / NORMAL_MAD
        sigma = np.sqrt(noise**2 + TEXTURE_TAILS**2 * (scatter**2 - (NOISY_RING * noise) ** 2).clip(0))
        heights = steps * (np.sign(steps[:, 12]) / sigma)[:, None]
        height, near = heights[:, 12], steps[:, _NEXT]
        is_high = np.abs(heights[:, _RING]) > np.maximum(LINE_HEIGHT * height[:, None], THRESHOLD / 2)
        # As after Anscombe's transform, so that the skewed tail of a few photons is not taken for faults.
        significance = height * 2 * sigma / (sigma + np.maximum(self.noise.spread(own) * scale, sigma))
        significance *= is_high.sum(1) < 2
        is_pit = near.min(1) - steps[:, 12] > np.maximum(DEAD_GAP * np.ptp(near, axis=1), THRESHOLD * noise)
        raised = np.stack([heights[:, along].mean(1) for along in (_ALONG_Y, _ALONG_X)])
        fill = base + np.mean(near * (np.abs(heights[:, _NEXT]) < THRESHOLD), 1)
        figures = significance, height, raised.mean(0), np.abs(raised).min(0), is_pit, fill
        return _Peaks(*(each[(significance > threshold) | is_pit] for each in (rows, columns, own > base, *figures)))


def _candidates(image: Array, noise: NoiseModel, least: Array) -> tuple[Array, ...]:
    """A quick sieve: the pixels that lie some σ beyond both neighbours along an axis."""
    padded = np.pad(image, 1, "reflect")
    pairs = (padded[:-2, 1:-1], padded[2:, 1:-1]), (padded[1:-1, :-2], padded[1:-1, 2:])
    nearest = np.clip(image, np.fmax(*(np.fmin(*pair) for pair in pairs)), None)
    below, above = nearest - image, image - np.fmin(*(np.fmax(*pair) for pair in pairs))
    return np.nonzero(np.fmax(below, above) > least * noise.spread(nearest - above.clip(0)))


def _around(image: Array, rows: Array, columns: Array) -> Array:
    """The 5 × 5 pixels around each, with NaN beyond the image."""
    y, x = rows[:, None] + _Y, columns[:, None] + _X
    inside = (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])
    return np.where(inside, image[y * inside, x * inside], np.nan)


def _levelled(steps: Array) -> Array:
    """Without the slope that the ring shows. An outlier in the ring counts only as much as most of it does."""
    limit = np.quantile(np.abs(steps[:, _RING]), 0.8, axis=1, keepdims=True)
    axes = np.stack([_Y, _X])
    slopes = steps[:, _RING].clip(-limit, limit) @ axes[:, _RING].T / np.square(_Y[_RING]).sum()
    return np.asarray(steps - slopes @ axes)


def _mean_of_finite(values: Array) -> Array:
    count = np.isfinite(values).sum(1)
    return np.where(count, np.nansum(values, 1) / np.maximum(count, 1), np.nan)


def _with(image: Array, rows: Array, columns: Array, values: Array) -> Array:
    changed = image.copy()
    changed[rows, columns] = values
    return changed
