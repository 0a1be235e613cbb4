"""Pixels that stand out from the ring around them, and how their neighbours follow."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import NoiseModel

# The flank of a spot is the height of its four neighbours over its own.
SPOT_FLANK = np.exp(-2)  # of the sharpest bright spot that is always kept, a Gaussian of σ 0.5 pixels
DARK_SPOT_FLANK = np.exp(-1)  # the same at 0.7 pixels; a shadow is rarely as sharp as a point of light
FLANK_VARIANCE = 0.35  # in σ²: that of a mean of 4 neighbours less a median of the 16 in the ring
THRESHOLD = 6.0  # σ, by which an outlier stands out
AMBIGUOUS_HEIGHT = 25  # σ; under it, the neighbours hardly tell a fault from a spot
MAX_RING_SCATTER = 1.4  # σ; a ring that scatters more is textured
TEXTURE_WEIGHT = 2.5  # a texture has longer tails than noise, so its scatter counts for more
MIN_LINE_HEIGHT = 0.3  # of a pixel's; a line that goes on through its ring at this height is the specimen's
MAX_TRACK_LENGTH = 6  # pixels; a line that is still there so far on is no cosmic ray
MIN_PIT_DEPTH = 0.7  # of the range of its neighbours, by which a dead pixel lies under all of them

# Places among the 5 × 5 pixels around a peak, row by row.
_Y, _X = np.indices((5, 5)).reshape(2, -1) - 2
_CENTRE = 12
_RING = np.maximum(abs(_Y), abs(_X)) == 2
_ADJACENT = np.maximum(abs(_Y), abs(_X)) == 1
_ALONG_Y = _ADJACENT & (_X == 0)
_ALONG_X = _ADJACENT & (_Y == 0)
_SIDES = _ALONG_Y | _ALONG_X
_CORNERS = _ADJACENT & ~_SIDES


class Peaks(NamedTuple):
    """Bright and dark peaks. Heights are in σ of the ring, texture included, and positive for both."""

    rows: Array
    columns: Array
    is_bright: Array
    significance: Array
    height: Array
    raised: Array  # the mean height of the four neighbours
    least_raised: Array  # that of the two along the axis where it is less
    is_pit: Array
    is_spike: Array  # on a wider spot, which raises its diagonal neighbours nearly as much as the others
    fill: Array

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, chosen: Array) -> Self:
        return type(self)(*(values[chosen] for values in self))

    @property
    def raised_by_spot(self) -> Array:
        """The height of the neighbours, if the peak were the sharpest spot."""
        return np.asarray(self.height * np.where(self.is_bright, SPOT_FLANK, DARK_SPOT_FLANK))

    @property
    def log_odds(self) -> Array:
        """The log likelihood ratio of a faulty pixel against the sharpest spot."""
        expected = self.raised_by_spot
        return np.asarray(expected * (expected / 2 - self.raised) / FLANK_VARIANCE)

    @property
    def is_plain(self) -> Array:
        """Whether it is a lone pixel or a track, far out of the noise."""
        is_high = (self.significance > AMBIGUOUS_HEIGHT / 2) & (self.height > AMBIGUOUS_HEIGHT)
        return np.asarray(is_high & (self.least_raised < SPOT_FLANK / 4 * self.height))

    @property
    def is_track(self) -> Array:
        """Whether it is bright, and goes on along one axis while it is sharp across that."""
        is_high = (self.significance > THRESHOLD) & (self.height > AMBIGUOUS_HEIGHT / 2)
        is_sharp = self.least_raised < SPOT_FLANK / 2 * self.height
        is_long = 2 * self.raised - self.least_raised > MIN_LINE_HEIGHT * self.height
        return np.asarray(self.is_bright & is_high & is_sharp & is_long)

    @property
    def is_subtle(self) -> Array:
        """Whether it is a track, or a hot or dead pixel in a texture. A specimen has such peaks too, if rarely."""
        return np.where(self.is_bright, self.is_track | self.is_spike, self.is_pit)


def find_peaks(image: Array, model: NoiseModel, scale: Array, threshold: float) -> Peaks:
    """Return the peaks that are over `threshold` σ, and the pits. `scale` is the map of σ."""
    rows, columns = _find_candidates(image, model, threshold / 2 * scale)
    around = _gather(image, rows, columns)
    scale = scale[rows, columns]
    own = around[:, _CENTRE]
    ring = around[:, _RING]
    base = _quantile(np.where(np.isfinite(ring), ring, _mean_of_finite(ring)[:, None]), 0.5)
    steps = _remove_slope(np.nan_to_num(around - base[:, None]))
    step = steps[:, _CENTRE]

    noise = model.spread(base) * scale
    scatter = _quantile(np.abs(steps[:, _RING]), 0.5) / NORMAL_MAD
    texture_variance = (scatter**2 - (MAX_RING_SCATTER * noise) ** 2).clip(0)
    sigma = np.sqrt(noise**2 + TEXTURE_WEIGHT**2 * texture_variance)
    heights = steps * (np.sign(step) / sigma)[:, None]
    height = heights[:, _CENTRE]

    # As after Anscombe's transform, so that the skewed tail of a few photons is not taken for faults.
    significance = height * 2 * sigma / (sigma + np.maximum(model.spread(own) * scale, sigma))
    is_on_line = _is_on_line(image, rows, columns, heights, base, step)
    is_on_flank = heights[:, _ADJACENT].max(1) >= 2 * height
    is_ring_known = np.isfinite(ring).mean(1) > 2 / 3
    significance = np.where(is_ring_known & ~is_on_line & ~is_on_flank, significance, 0)

    adjacent = steps[:, _ADJACENT]
    is_pit = adjacent.min(1) - step > np.maximum(MIN_PIT_DEPTH * np.ptp(adjacent, axis=1), THRESHOLD * noise)
    raised = np.stack([heights[:, along].mean(1) for along in (_ALONG_Y, _ALONG_X)])
    sound = np.where(np.abs(heights[:, _ADJACENT]) < THRESHOLD, adjacent, 0)
    peaks = Peaks(
        rows=rows,
        columns=columns,
        is_bright=own > base,
        significance=significance,
        height=height,
        raised=raised.mean(0),
        least_raised=np.abs(raised).min(0),
        is_pit=is_pit,
        is_spike=_is_spike(steps, noise) & (significance > THRESHOLD),
        fill=base + sound.mean(1),
    )
    return peaks.select((significance > threshold) | is_pit)


def mean_of_neighbours(image: Array, rows: Array, columns: Array) -> Array:
    """Return the mean of each pixel's neighbours, or of its ring where those are blank, or else NaN."""
    around = _gather(image, rows, columns)
    near = _mean_of_finite(around[:, _ADJACENT])
    return np.where(np.isnan(near), _mean_of_finite(around[:, _RING]), near)


def _find_candidates(image: Array, noise: NoiseModel, min_height: Array) -> tuple[Array, ...]:
    """Return the pixels that lie some σ beyond both neighbours along an axis. This is a quick sieve."""
    padded = np.pad(image, 1, "reflect")
    pairs = (padded[:-2, 1:-1], padded[2:, 1:-1]), (padded[1:-1, :-2], padded[1:-1, 2:])
    nearest = np.clip(image, np.fmax(*(np.fmin(*pair) for pair in pairs)), None)
    below = nearest - image
    above = image - np.fmin(*(np.fmax(*pair) for pair in pairs))
    return np.nonzero(np.fmax(below, above) > min_height * noise.spread(nearest - above.clip(0)))


def _is_on_line(image: Array, rows: Array, columns: Array, heights: Array, base: Array, step: Array) -> Array:
    """Return whether a line passes through each pixel, or ends there and is longer than a track."""
    ring = np.abs(heights[:, _RING])
    crossings = np.sum(ring > np.maximum(MIN_LINE_HEIGHT * heights[:, [_CENTRE]], THRESHOLD / 2), 1)
    onward = ring.argmax(1)
    reach = MAX_TRACK_LENGTH // 2  # the ring is 2 pixels out
    beyond = _gather(image, rows + reach * _Y[_RING][onward], columns + reach * _X[_RING][onward])
    rises = (beyond[:, ~_RING] - base[:, None]) * step[:, None]
    goes_on = (rises > MIN_LINE_HEIGHT * step[:, None] ** 2).any(1)
    return np.asarray(crossings + goes_on >= 2)


def _is_spike(steps: Array, noise: Array) -> Array:
    """Return whether a pixel stands far over its corners, while its sides hardly do."""
    corners = steps[:, _CORNERS].mean(1)
    height = steps[:, _CENTRE] - corners
    flank = steps[:, _SIDES].mean(1) - corners
    return np.asarray((height > AMBIGUOUS_HEIGHT * noise) & (np.abs(flank) < SPOT_FLANK / 2.5 * height))


def _gather(image: Array, rows: Array, columns: Array) -> Array:
    """Return the 5 × 5 pixels around each place, mirrored at the borders."""
    y, x = (np.abs(at[:, None] + np.arange(-2, 3)) for at in (rows, columns))
    y, x = (np.minimum(at, 2 * side - 2 - at).clip(0) for at, side in zip((y, x), image.shape, strict=True))
    return image.take((y * image.shape[1])[:, :, None] + x[:, None]).reshape(-1, len(_RING))


def _remove_slope(steps: Array) -> Array:
    """Subtract the slope that the ring shows. An outlier in the ring counts only as much as most of it does."""
    limit = _quantile(np.abs(steps[:, _RING]), 0.8)[:, None]
    axes = np.stack([_Y, _X])
    slopes = steps[:, _RING].clip(-limit, limit) @ axes[:, _RING].T / np.square(_Y[_RING]).sum()
    return np.asarray(steps - slopes @ axes)


def _quantile(rows: Array, fraction: float) -> Array:
    """Return a quantile of each row. For short rows a sort is several times as quick as NumPy's selection."""
    ordered = np.sort(np.ascontiguousarray(rows))
    place, rest = divmod(fraction * (rows.shape[1] - 1), 1)
    return (1 - rest) * ordered[:, int(place)] + rest * ordered[:, int(place) + 1]


def _mean_of_finite(values: Array) -> Array:
    count = np.isfinite(values).sum(1)
    return np.where(count, np.nansum(values, 1) / np.maximum(count, 1), np.nan)
