"""Pixels that stand out from the ring around them, and how their neighbours follow.

Images are (..., y, x), as NumPy arrays or as tensors on any device.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, convert_like, is_on_host, is_tensor, may_have
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import NoiseModel

# The flank of a spot is the height of its four neighbours over its own.
SPOT_FLANK = math.exp(-2)  # of the sharpest bright spot that is always kept, a Gaussian of σ 0.5 pixels
DARK_SPOT_FLANK = math.exp(-1)  # the same at 0.7 pixels; a shadow is rarely as sharp as a point of light
FLANK_VARIANCE = 0.35  # in σ²: that of a mean of 4 neighbours less a median of the 16 in the ring
THRESHOLD = 6.0  # σ, by which an outlier stands out
AMBIGUOUS_HEIGHT = 25  # σ; under it, the neighbours hardly tell a fault from a spot
MAX_RING_SCATTER = 1.4  # σ; a ring that scatters more is textured
TEXTURE_WEIGHT = 2.5  # a texture has longer tails than noise, so its scatter counts for more
MIN_LINE_HEIGHT = 0.3  # of a pixel's; a line that goes on through its ring at this height is the specimen's
MAX_TRACK_LENGTH = 6  # pixels; a line that is still there so far on is no cosmic ray
MIN_PIT_DEPTH = 0.7  # of the range of its neighbours, by which a dead pixel lies under all of them
# A GPU cannot say how many pixels passed the sieve without being waited for, so it looks at the strongest, up to this
# fraction of all. Noise passes fewer. A sharp texture can pass more, and then a faint fault may be kept.
CANDIDATE_FRACTION = 1 / 16

# The 5 × 5 pixels around a peak, from the middle outwards, so that each group of them is a slice.
_OFFSETS = np.array(sorted(itertools.product(range(-2, 3), repeat=2), key=lambda at: (math.hypot(*at), abs(at[1]))))
_CENTRE = 0
_ALONG_Y = slice(1, 3)
_ALONG_X = slice(3, 5)
_SIDES = slice(1, 5)
_CORNERS = slice(5, 9)
_ADJACENT = slice(1, 9)
_INNER = slice(0, 9)
_RING = slice(9, 25)
_MARGIN = MAX_TRACK_LENGTH + 1  # pixels; the farthest from a peak that is looked at


class Peaks(NamedTuple):
    """Bright and dark peaks. Heights are in σ of the ring, texture included, and positive for both."""

    places: AnyArray  # in the flattened images
    rows: AnyArray
    columns: AnyArray
    is_bright: AnyArray
    significance: AnyArray
    height: AnyArray
    raised: AnyArray  # the mean height of the four neighbours
    least_raised: AnyArray  # that of the two along the axis where it is less
    is_pit: AnyArray
    is_spike: AnyArray  # on a wider spot, which raises its diagonal neighbours nearly as much as the others
    fill: AnyArray

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, chosen: AnyArray) -> Self:
        return type(self)(*(values[chosen] for values in self))

    @property
    def raised_by_spot(self) -> AnyArray:
        """The height of the neighbours, if the peak were the sharpest spot."""
        return array_namespace(self.height).where(
            self.is_bright, SPOT_FLANK * self.height, DARK_SPOT_FLANK * self.height
        )

    @property
    def log_odds(self) -> AnyArray:
        """The log likelihood ratio of a faulty pixel against the sharpest spot."""
        expected = self.raised_by_spot
        return expected * (expected / 2 - self.raised) / FLANK_VARIANCE

    @property
    def is_plain(self) -> AnyArray:
        """Whether it is a lone pixel or a track, far out of the noise."""
        is_high = (self.significance > AMBIGUOUS_HEIGHT / 2) & (self.height > AMBIGUOUS_HEIGHT)
        return is_high & (self.least_raised < SPOT_FLANK / 4 * self.height)

    @property
    def is_track(self) -> AnyArray:
        """Whether it is bright, and goes on along one axis while it is sharp across that."""
        is_high = (self.significance > THRESHOLD) & (self.height > AMBIGUOUS_HEIGHT / 2)
        is_sharp = self.least_raised < SPOT_FLANK / 2 * self.height
        is_long = 2 * self.raised - self.least_raised > MIN_LINE_HEIGHT * self.height
        return self.is_bright & is_high & is_sharp & is_long

    @property
    def is_subtle(self) -> AnyArray:
        """Whether it is a track, or a hot or dead pixel in a texture. A specimen has such peaks too, if rarely."""
        return array_namespace(self.height).where(self.is_bright, self.is_track | self.is_spike, self.is_pit)


def find_peaks(images: AnyArray, model: NoiseModel, scale: AnyArray | None, threshold: float) -> Peaks:
    """Describe the pixels that may be over `threshold` σ, or pits, among others that are neither.

    `scale` is the map of σ over one image, if there is one.
    """
    xp = array_namespace(images)
    height, width = images.shape[-2:]
    padded = _mirror_edges(images)
    places, is_candidate = _find_candidates(padded, model, threshold / 2 if scale is None else threshold / 2 * scale)
    rows = places // width % height
    columns = places % width
    centres = places // (height * width) * math.prod(padded.shape[-2:]) + _flatten(padded, rows, columns)
    around = padded.reshape(-1)[centres[:, None] + _flat_offsets(padded, _OFFSETS)]
    scale = xp.ones_like(around[:, _CENTRE]) if scale is None else scale[rows, columns]
    ring = around[:, _RING]
    base = _quantile(_sort_rows(xp.where(xp.isfinite(ring), ring, _mean_of_finite(ring)[:, None])), 0.5)
    steps = xp.nan_to_num(around - base[:, None])
    noise = model.std(base) * scale
    if is_on_host(images):  # most are noise, and can be dropped before the costly part
        (kept,) = xp.where(_may_stand_out(steps, min(threshold, THRESHOLD) * noise))
        found = places, is_candidate, rows, columns, centres, around, scale, base, steps, noise
        places, is_candidate, rows, columns, centres, around, scale, base, steps, noise = (each[kept] for each in found)
    own = around[:, _CENTRE]
    ring = around[:, _RING]
    is_known = xp.isfinite(ring)
    steps = _remove_slope(steps)
    step = steps[:, _CENTRE]

    scatter = _quantile(_sort_rows(abs(steps[:, _RING])), 0.5) / NORMAL_MAD
    texture_variance = (scatter**2 - (MAX_RING_SCATTER * noise) ** 2).clip(0, None)
    sigma = xp.sqrt(noise**2 + TEXTURE_WEIGHT**2 * texture_variance)
    heights = steps * (xp.sign(step) / sigma)[:, None]
    own_height = heights[:, _CENTRE]

    # As after Anscombe's transform, so that the skewed tail of a few photons is not taken for faults.
    significance = own_height * 2 * sigma / (sigma + xp.maximum(model.std(own) * scale, sigma))
    is_on_line = _is_on_line(padded, centres, heights, base, step)
    is_on_flank = xp.amax(heights[:, _ADJACENT], 1) >= 2 * own_height
    is_ring_known = is_known.sum(1) > 2 / 3 * ring.shape[1]
    significance = xp.where(is_candidate & is_ring_known & ~is_on_line & ~is_on_flank, significance, 0)

    adjacent = steps[:, _ADJACENT]
    lowest = xp.amin(adjacent, 1)
    is_pit = lowest - step > xp.maximum(MIN_PIT_DEPTH * (xp.amax(adjacent, 1) - lowest), THRESHOLD * noise)
    along_y = heights[:, _ALONG_Y].mean(1)
    along_x = heights[:, _ALONG_X].mean(1)
    sound = xp.where(abs(heights[:, _ADJACENT]) < THRESHOLD, adjacent, 0)
    return Peaks(
        places=places,
        rows=rows,
        columns=columns,
        is_bright=own > base,
        significance=significance,
        height=own_height,
        raised=(along_y + along_x) / 2,
        least_raised=xp.minimum(abs(along_y), abs(along_x)),
        is_pit=is_pit & is_candidate,
        is_spike=_is_spike(steps, noise) & (significance > THRESHOLD),
        fill=base + sound.mean(1),
    )


def mean_of_neighbours(images: AnyArray, rows: AnyArray, columns: AnyArray) -> AnyArray:
    """Return for each image the mean of each pixel's neighbours, or of its ring where those are blank, or else NaN."""
    xp = array_namespace(images)
    padded = _mirror_edges(images)
    places = _flatten(padded, rows, columns)[:, None] + _flat_offsets(padded, _OFFSETS)
    around = padded.reshape(*padded.shape[:-2], -1)[..., places]
    near = _mean_of_finite(around[..., _ADJACENT])
    return xp.where(xp.isnan(near), _mean_of_finite(around[..., _RING]), near)


def _find_candidates(padded: AnyArray, noise: NoiseModel, min_height: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Sieve the pixels quickly. Return some flat places, and which lie some σ beyond both neighbours along an axis."""
    xp = array_namespace(padded)
    before, own, after = (slice(_MARGIN + shift, shift - _MARGIN) for shift in (-1, 0, 1))
    images = padded[..., own, own]
    pairs = (padded[..., before, own], padded[..., after, own]), (padded[..., own, before], padded[..., own, after])
    # The functions that pass over NaN take torch ten times as long.
    lesser, greater = (xp.fmin, xp.fmax) if may_have(xp.isnan(padded)) else (xp.minimum, xp.maximum)
    nearest = xp.maximum(images, greater(*(lesser(*pair) for pair in pairs)))
    above = (images - lesser(*(greater(*pair) for pair in pairs))).clip(0, None)
    scores = (xp.maximum(nearest - images, above) / (min_height * noise.std(nearest - above))).reshape(-1)
    if is_on_host(images):
        (places,) = xp.where(scores > 1)
    else:
        places = scores.nan_to_num().topk(int(CANDIDATE_FRACTION * len(scores)) + 1, sorted=False).indices
    return places, scores[places] > 1


def _may_stand_out(steps: AnyArray, min_height: AnyArray) -> AnyArray:
    """Return which pixels lie so far from their ring, or so far under the mean of their neighbours as a pit must."""
    own = steps[:, _CENTRE]
    return (abs(own) > min_height) | (steps[:, _ADJACENT].mean(1) - own > min_height)


def _is_on_line(padded: AnyArray, centres: AnyArray, heights: AnyArray, base: AnyArray, step: AnyArray) -> AnyArray:
    """Return whether a line passes through each pixel, or ends there and is longer than a track."""
    ring = abs(heights[:, _RING])
    crossings = (ring > (MIN_LINE_HEIGHT * heights[:, _CENTRE, None]).clip(THRESHOLD / 2, None)).sum(1)
    reach = MAX_TRACK_LENGTH // 2  # the ring is 2 pixels out
    onward = centres + _flat_offsets(padded, reach * _OFFSETS[_RING])[ring.argmax(1)]
    beyond = padded.reshape(-1)[onward[:, None] + _flat_offsets(padded, _OFFSETS[_INNER])]
    rises = (beyond - base[:, None]) * step[:, None]
    goes_on = (rises > MIN_LINE_HEIGHT * step[:, None] ** 2).any(1)
    return crossings + goes_on >= 2


def _is_spike(steps: AnyArray, noise: AnyArray) -> AnyArray:
    """Return whether a pixel stands far over its corners, while its sides hardly do."""
    corners = steps[:, _CORNERS].mean(1)
    height = steps[:, _CENTRE] - corners
    flank = steps[:, _SIDES].mean(1) - corners
    return (height > AMBIGUOUS_HEIGHT * noise) & (abs(flank) < SPOT_FLANK / 2.5 * height)


def _mirror_edges(images: AnyArray) -> AnyArray:
    """Return the images with a mirrored margin, so that the pixels around any place are a fixed step from it."""
    xp = array_namespace(images)
    rows, columns = (convert_like(np.pad(np.arange(side), _MARGIN, "reflect"), images) for side in images.shape[-2:])
    wider = xp.concatenate([images[..., columns[:_MARGIN]], images, images[..., columns[-_MARGIN:]]], -1)
    taller = xp.concatenate([wider[..., rows[:_MARGIN], :], wider, wider[..., rows[-_MARGIN:], :]], -2)
    return taller.reshape(-1).reshape(taller.shape)  # in row order, so that a lookup makes no copy


def _flatten(padded: AnyArray, rows: AnyArray, columns: AnyArray) -> AnyArray:
    """Return where an image's pixels lie in that image once it is padded and flattened."""
    return (rows + _MARGIN) * padded.shape[-1] + columns + _MARGIN


def _flat_offsets(padded: AnyArray, offsets: Array) -> AnyArray:
    """Return offsets of (row, column) as offsets in a flattened image."""
    return convert_like(offsets @ [padded.shape[-1], 1], padded)


def _remove_slope(steps: AnyArray) -> AnyArray:
    """Subtract the slope that the ring shows. An outlier in the ring counts only as much as most of it does."""
    ring = steps[:, _RING]
    limit = _quantile(_sort_rows(abs(ring)), 0.8)[:, None]
    slope_of_ring = _OFFSETS[_RING] @ _OFFSETS.T / np.square(_OFFSETS[_RING, 0]).sum()
    return steps - ring.clip(-limit, limit) @ convert_like(slope_of_ring, steps)


def _sort_rows(rows: AnyArray) -> AnyArray:
    return rows.sort(1).values if is_tensor(rows) else np.sort(np.ascontiguousarray(rows))


def _quantile(ordered: AnyArray, fraction: float) -> AnyArray:
    """Return a quantile of each sorted row. For short rows a sort is several times as quick as a selection."""
    place, rest = divmod(fraction * (ordered.shape[1] - 1), 1)
    return (1 - rest) * ordered[:, int(place)] + rest * ordered[:, int(place) + 1]


def _mean_of_finite(values: AnyArray) -> AnyArray:
    xp = array_namespace(values)
    count = xp.isfinite(values).sum(-1)
    return xp.where(count > 0, xp.nansum(values, -1) / count.clip(1, None), np.nan)
