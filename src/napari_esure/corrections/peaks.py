"""Find the pixels that stand out from their surroundings, and measure what tells a detector's fault from a small spot.

Each such pixel, bright or dark, is a peak. It is described by the 5 × 5 patch around it:

    r r r r r      P  the peak, whose height is taken from the background
    r c s c r      s  its sides, whose mean height is its flank
    r s P s r      c  its corners
    r c s c r      r  its ring, whose median is the background
    r r r r r

Optics give even the sharpest spot a flank, while a hot or dead pixel has none. Three other shapes have names. A track
is a cosmic ray's short, sharp line. A spike is a hot pixel on a wider spot. A pit is a dead pixel in a texture.
`outliers` decides from these measurements which peaks to fill in. σ is the noise's standard deviation.

Images are (..., y, x), as NumPy arrays or as tensors on any device. `xp` is their library, and `convert_like` brings an
array to their library and device. Looking at values on a GPU means waiting for it, so work is skipped only on the
processor: `is_on_host` tests for that, and `may_have_any` is always true on a GPU.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import AnyArray, array_namespace, convert_like, is_on_host, is_tensor, may_have_any
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import NoiseModel

# The sharpest spots that are always kept, by their flank as a fraction of their height.
BRIGHT_SPOT_FLANK = math.exp(-2)  # a Gaussian spot with a standard deviation of 0.5 pixels
DARK_SPOT_FLANK = math.exp(-1)  # one of 0.7 pixels; a shadow is rarely as sharp as a point of light
FLANK_VARIANCE = 0.35  # the variance of a measured flank in units of σ², as a mean of 4 pixels less a median of 16

# How high a peak is, in units of σ.
OUTLIER_THRESHOLD = 6.0  # an outlier stands out by at least this much
AMBIGUOUS_HEIGHT = 25  # under this height, the flank is too faint to tell a fault from a spot with certainty
# These four are judgements. Lower values would count more peaks as faults, and put more of a specimen at risk.
MIN_OBVIOUS_SIGNIFICANCE = AMBIGUOUS_HEIGHT / 2  # an obvious fault needs this besides a height of AMBIGUOUS_HEIGHT
MIN_TRACK_HEIGHT = AMBIGUOUS_HEIGHT / 2  # a lower peak is not taken for a track
MIN_SPIKE_HEIGHT = AMBIGUOUS_HEIGHT  # a spike stands this far over its corners
MIN_PIT_HEIGHT = OUTLIER_THRESHOLD  # a pit lies this far under its lowest neighbour

# The ring around a peak.
MAX_RING_SCATTER = 1.4  # in units of σ; a ring that scatters more is textured, and the excess is added to the noise
TEXTURE_WEIGHT = 2.5  # the factor on that excess, since a texture has longer tails than noise
MIN_VALID_RING_FRACTION = 2 / 3  # with fewer valid pixels in its ring, a peak is not judged
SLOPE_CLIP_QUANTILE = 0.8  # the ring is clipped here before its slope is fitted, so that another outlier cannot tilt it

# The shapes of faults. Their flanks must be well under the sharpest spot's; by how much is empirical. Each limit on a
# flank is a fraction of the peak's height.
MAX_OBVIOUS_FLANK = BRIGHT_SPOT_FLANK / 4  # along at least one axis
MAX_TRACK_FLANK = BRIGHT_SPOT_FLANK / 2  # across the track
MAX_SPIKE_FLANK = BRIGHT_SPOT_FLANK / 2.5  # with flank and height both measured from the corners
MIN_PIT_DEPTH = 0.7  # a pit lies under all its 8 neighbours by this fraction of their range

# The shapes of a specimen.
# A line that goes on through the ring at this fraction of a peak's height is the specimen's.
MIN_LINE_HEIGHT = 0.3
MIN_CROSSING_HEIGHT = OUTLIER_THRESHOLD / 2  # in units of σ; a lower pixel of the ring may be noise, and is no line
MAX_TRACK_LENGTH = 6  # pixels; a line that is still there at this distance is no cosmic ray
MAX_NEIGHBOUR_RATIO = 2  # a pixel with a neighbour this many times as high lies on that neighbour's flank

# A quick first test, the sieve, picks the candidates for peaks. A GPU cannot say how many pixels passed without being
# waited for, so there a fixed number is taken: the strongest, up to this fraction of all. Fewer than that pass in pure
# noise. More can pass in a sharp texture, and then a faint fault may be missed.
CANDIDATE_FRACTION = 1 / 16

# The (row, column) offsets of a patch's 25 pixels, from the middle outwards, so that each group of them is a slice.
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
    """A table of peaks, with one element of each array for each peak.

    Heights are in units of the local σ, with any texture of the ring counted as noise. They are positive for bright
    and dark peaks alike.

    Attributes
    ----------
    flat_indices
        The peak's index in the flattened images.
    rows, columns
        Its position in its own image.
    is_bright
        Whether it lies above the background.
    significance
        Its height, allowing for the noise at its own brightness. This is 0 if the peak cannot be a fault.
    height
        How far it lies from the background.
    flank
        The mean height of its four sides.
    min_flank
        The lesser of its flanks along Y and along X, each being the absolute mean height of two opposite sides.
    is_pit
        Whether it lies far under all its neighbours.
    is_spike
        Whether it sits on a wider spot, which raises its corners nearly as much as its sides.
    fill
        The value, in the data's units, that would replace it.
    """

    flat_indices: AnyArray
    rows: AnyArray
    columns: AnyArray
    is_bright: AnyArray
    significance: AnyArray
    height: AnyArray
    flank: AnyArray
    min_flank: AnyArray
    is_pit: AnyArray
    is_spike: AnyArray
    fill: AnyArray

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """Concatenate several tables of NumPy arrays."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, chosen: AnyArray) -> Self:
        """Return the peaks that a boolean mask marks."""
        return type(self)(*(values[chosen] for values in self))

    @property
    def spot_flank(self) -> AnyArray:
        """The flank that each peak would have if it were the sharpest spot."""
        return array_namespace(self.height).where(
            self.is_bright, BRIGHT_SPOT_FLANK * self.height, DARK_SPOT_FLANK * self.height
        )

    @property
    def log_odds(self) -> AnyArray:
        """The log likelihood ratio of a faulty pixel, which has no flank, against the sharpest spot.

        These are the log odds of a fault before any prior is added, and are positive if a fault is the likelier.
        """
        expected = self.spot_flank
        return expected * (expected / 2 - self.flank) / FLANK_VARIANCE

    @property
    def is_obvious(self) -> AnyArray:
        """Whether each peak is a lone pixel or a track, far out of the noise."""
        is_high = (self.significance > MIN_OBVIOUS_SIGNIFICANCE) & (self.height > AMBIGUOUS_HEIGHT)
        return is_high & (self.min_flank < MAX_OBVIOUS_FLANK * self.height)

    @property
    def is_track(self) -> AnyArray:
        """Whether each peak is bright, and goes on along one axis while it is sharp across that."""
        is_high = (self.significance > OUTLIER_THRESHOLD) & (self.height > MIN_TRACK_HEIGHT)
        is_sharp = self.min_flank < MAX_TRACK_FLANK * self.height
        max_flank = 2 * self.flank - self.min_flank
        is_long = max_flank > MIN_LINE_HEIGHT * self.height
        return self.is_bright & is_high & is_sharp & is_long

    @property
    def is_subtle(self) -> AnyArray:
        """Whether each peak is a track, a spike or a pit. A specimen has such peaks too, if rarely."""
        return array_namespace(self.height).where(self.is_bright, self.is_track | self.is_spike, self.is_pit)


class _Patches(NamedTuple):
    """The 5 × 5 patches around some pixels, with one row of each array for each pixel.

    Attributes
    ----------
    flat_indices, rows, columns
        Where the pixel lies, as in `Peaks`.
    padded_indices
        Its index in the padded and flattened images.
    is_candidate
        Whether it passed the sieve. On a GPU, some that did not are carried along.
    values : array of (pixel, 25)
        The patch, in the order of `_OFFSETS`.
    background
        The median of the ring.
    deviations : array of (pixel, 25)
        The patch less the background, with 0 at invalid pixels.
    scale
        The factor on σ at the pixel, which is 1 unless σ varies across the image.
    noise_std
        σ at the background's brightness, in the data's units.
    """

    flat_indices: AnyArray
    rows: AnyArray
    columns: AnyArray
    padded_indices: AnyArray
    is_candidate: AnyArray
    values: AnyArray
    background: AnyArray
    deviations: AnyArray
    scale: AnyArray
    noise_std: AnyArray

    def select(self, chosen: AnyArray) -> Self:
        return type(self)(*(values[chosen] for values in self))


def find_peaks(images: AnyArray, model: NoiseModel, scale: AnyArray | None, threshold: float) -> Peaks:
    """Find and measure the pixels that may stand out.

    Parameters
    ----------
    images : array of (..., y, x)
        The images, with NaN at invalid pixels.
    model
        Their noise.
    scale : array of (y, x), or None
        The factor on σ at each pixel, if σ varies across the image.
    threshold
        The significance, in σ, down to which peaks are wanted.

    Returns
    -------
    Peaks
        The peaks over the threshold and the pits, among other pixels that are neither. The caller tells them apart
        by `significance` and `is_pit`, so that a GPU need not be waited for here.
    """
    xp = array_namespace(images)
    padded = _mirror_edges(images)
    patches = _cut_patches(padded, model, scale, threshold)
    if is_on_host(images):  # most candidates are noise, and can be dropped before the costly part
        (kept,) = xp.where(_may_stand_out(patches.deviations, min(threshold, MIN_PIT_HEIGHT) * patches.noise_std))
        patches = patches.select(kept)
    patches = patches._replace(deviations=_remove_slope(patches.deviations))

    local_std = _add_texture(patches)
    heights = patches.deviations * (xp.sign(patches.deviations[:, _CENTRE]) / local_std)[:, None]
    significance = _measure_significance(patches, heights[:, _CENTRE], local_std, model)
    significance = xp.where(_may_be_fault(padded, patches, heights), significance, 0)
    flank_y = heights[:, _ALONG_Y].mean(1)
    flank_x = heights[:, _ALONG_X].mean(1)
    # A neighbour that is an outlier itself counts as background in the fill.
    sound_neighbours = xp.where(abs(heights[:, _ADJACENT]) < OUTLIER_THRESHOLD, patches.deviations[:, _ADJACENT], 0)
    return Peaks(
        flat_indices=patches.flat_indices,
        rows=patches.rows,
        columns=patches.columns,
        is_bright=patches.values[:, _CENTRE] > patches.background,
        significance=significance,
        height=heights[:, _CENTRE],
        flank=(flank_y + flank_x) / 2,
        min_flank=xp.minimum(abs(flank_y), abs(flank_x)),
        is_pit=_is_pit(patches.deviations, patches.noise_std) & patches.is_candidate,
        is_spike=_is_spike(patches.deviations, patches.noise_std) & (significance > OUTLIER_THRESHOLD),
        fill=patches.background + sound_neighbours.mean(1),
    )


def mean_of_neighbours(images: AnyArray, rows: AnyArray, columns: AnyArray) -> AnyArray:
    """Return in each image the mean of some pixels' valid neighbours; failing those, of their rings; or else NaN."""
    xp = array_namespace(images)
    padded = _mirror_edges(images)
    indices = _flatten(padded, rows, columns)[:, None] + _flat_offsets(padded, _OFFSETS)
    around = padded.reshape(*padded.shape[:-2], -1)[..., indices]
    near = _mean_of_finite(around[..., _ADJACENT])
    return xp.where(xp.isnan(near), _mean_of_finite(around[..., _RING]), near)


def _cut_patches(padded: AnyArray, model: NoiseModel, scale: AnyArray | None, threshold: float) -> _Patches:
    """Return the patches around the pixels that pass a quick sieve."""
    xp = array_namespace(padded)
    height = padded.shape[-2] - 2 * _MARGIN
    width = padded.shape[-1] - 2 * _MARGIN
    # The sieve compares a pixel with single neighbours, which are noisy, so it has half the threshold.
    min_height = threshold / 2 if scale is None else threshold / 2 * scale
    flat_indices, is_candidate = _sieve(padded, model, min_height)
    rows = flat_indices // width % height
    columns = flat_indices % width
    image_numbers = flat_indices // (height * width)
    padded_indices = image_numbers * math.prod(padded.shape[-2:]) + _flatten(padded, rows, columns)

    values = padded.reshape(-1)[padded_indices[:, None] + _flat_offsets(padded, _OFFSETS)]
    ring = values[:, _RING]
    complete_ring = xp.where(xp.isfinite(ring), ring, _mean_of_finite(ring)[:, None])
    background = _quantile(_sort_rows(complete_ring), 0.5)
    scale = xp.ones_like(values[:, _CENTRE]) if scale is None else scale[rows, columns]
    return _Patches(
        flat_indices=flat_indices,
        rows=rows,
        columns=columns,
        padded_indices=padded_indices,
        is_candidate=is_candidate,
        values=values,
        background=background,
        deviations=xp.nan_to_num(values - background[:, None]),
        scale=scale,
        noise_std=model.std(background) * scale,
    )


def _sieve(padded: AnyArray, model: NoiseModel, min_height: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Find the pixels that lie `min_height` σ above or below both their neighbours along an axis.

    Return some flat indices of the unpadded images, and a mask of those that passed. On the processor only those that
    passed are returned. On a GPU the strongest `CANDIDATE_FRACTION` of all pixels are, whether they passed or not.
    """
    xp = array_namespace(padded)
    before, own, after = (slice(_MARGIN + shift, shift - _MARGIN) for shift in (-1, 0, 1))
    images = padded[..., own, own]
    up = padded[..., before, own]
    down = padded[..., after, own]
    left = padded[..., own, before]
    right = padded[..., own, after]
    # `fmin` and `fmax` ignore NaN, but take torch ten times as long, so they are used only if there may be any.
    has_nan = may_have_any(xp.isnan(padded))
    lesser = xp.fmin if has_nan else xp.minimum
    greater = xp.fmax if has_nan else xp.maximum
    # A dark pixel is raised to the level of its neighbours, and a bright one is lowered by its excess over them.
    raised = xp.maximum(images, greater(lesser(up, down), lesser(left, right)))
    excess = (images - lesser(greater(up, down), greater(left, right))).clip(0, None)
    scores = (xp.maximum(raised - images, excess) / (min_height * model.std(raised - excess))).reshape(-1)
    if is_on_host(images):
        (indices,) = xp.where(scores > 1)
    else:
        indices = scores.nan_to_num().topk(int(CANDIDATE_FRACTION * len(scores)) + 1, sorted=False).indices
    return indices, scores[indices] > 1


def _may_stand_out(deviations: AnyArray, min_height: AnyArray) -> AnyArray:
    """Return which pixels lie so far from their ring, or so far under the mean of their neighbours as a pit must."""
    own = deviations[:, _CENTRE]
    return (abs(own) > min_height) | (deviations[:, _ADJACENT].mean(1) - own > min_height)


def _add_texture(patches: _Patches) -> AnyArray:
    """Return the noise's σ at each patch, enlarged by any texture that its ring shows."""
    xp = array_namespace(patches.values)
    scatter = _quantile(_sort_rows(abs(patches.deviations[:, _RING])), 0.5) / NORMAL_MAD
    texture_variance = (scatter**2 - (MAX_RING_SCATTER * patches.noise_std) ** 2).clip(0, None)
    return xp.sqrt(patches.noise_std**2 + TEXTURE_WEIGHT**2 * texture_variance)


def _measure_significance(patches: _Patches, height: AnyArray, local_std: AnyArray, model: NoiseModel) -> AnyArray:
    """Return each peak's height in units of the mean of two σ: that at the background, and that at the peak.

    This is the height after Anscombe's variance-stabilising transform, so that the skewed tail of a few photons is not
    taken for faults.
    """
    xp = array_namespace(height)
    peak_std = xp.maximum(model.std(patches.values[:, _CENTRE]) * patches.scale, local_std)
    return height * 2 * local_std / (local_std + peak_std)


def _may_be_fault(padded: AnyArray, patches: _Patches, heights: AnyArray) -> AnyArray:
    """Return which candidates have enough valid pixels in their ring, and are no part of a line or a higher peak."""
    xp = array_namespace(heights)
    ring = patches.values[:, _RING]
    is_ring_valid = xp.isfinite(ring).sum(1) > MIN_VALID_RING_FRACTION * ring.shape[1]
    is_on_flank = xp.amax(heights[:, _ADJACENT], 1) >= MAX_NEIGHBOUR_RATIO * heights[:, _CENTRE]
    return patches.is_candidate & is_ring_valid & ~_is_on_line(padded, patches, heights) & ~is_on_flank


def _is_on_line(padded: AnyArray, patches: _Patches, heights: AnyArray) -> AnyArray:
    """Return whether a line passes through each pixel, or ends there and is longer than a track."""
    ring = abs(heights[:, _RING])
    crossings = (ring > (MIN_LINE_HEIGHT * heights[:, _CENTRE, None]).clip(MIN_CROSSING_HEIGHT, None)).sum(1)
    # Look at the 3 × 3 pixels that lie a track's length away, in the direction of the ring's highest pixel.
    reach = MAX_TRACK_LENGTH // 2  # the ring is 2 pixels out
    onward = patches.padded_indices + _flat_offsets(padded, reach * _OFFSETS[_RING])[ring.argmax(1)]
    beyond = padded.reshape(-1)[onward[:, None] + _flat_offsets(padded, _OFFSETS[_INNER])]
    # Multiplying by the peak's own deviation makes the comparison hold for either sign.
    own = patches.deviations[:, _CENTRE, None]
    goes_on = ((beyond - patches.background[:, None]) * own > MIN_LINE_HEIGHT * own**2).any(1)
    # A line crosses the ring twice, or crosses it once and goes on.
    return crossings + goes_on >= 2


def _is_pit(deviations: AnyArray, noise_std: AnyArray) -> AnyArray:
    """Return whether a pixel lies under all its neighbours by more than their range and the noise explain."""
    xp = array_namespace(deviations)
    adjacent = deviations[:, _ADJACENT]
    lowest = xp.amin(adjacent, 1)
    min_depth = xp.maximum(MIN_PIT_DEPTH * (xp.amax(adjacent, 1) - lowest), MIN_PIT_HEIGHT * noise_std)
    return lowest - deviations[:, _CENTRE] > min_depth


def _is_spike(deviations: AnyArray, noise_std: AnyArray) -> AnyArray:
    """Return whether a pixel stands far over its corners, while its sides hardly do."""
    corners = deviations[:, _CORNERS].mean(1)
    height = deviations[:, _CENTRE] - corners
    flank = deviations[:, _SIDES].mean(1) - corners
    return (height > MIN_SPIKE_HEIGHT * noise_std) & (abs(flank) < MAX_SPIKE_FLANK * height)


def _mirror_edges(images: AnyArray) -> AnyArray:
    """Return the images with a mirrored margin, so that the pixels around any position are a fixed step from it."""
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


def _remove_slope(deviations: AnyArray) -> AnyArray:
    """Subtract from each patch the linear slope that fits its ring, by least squares."""
    ring = deviations[:, _RING]
    limit = _quantile(_sort_rows(abs(ring)), SLOPE_CLIP_QUANTILE)[:, None]
    slope_of_ring = _OFFSETS[_RING] @ _OFFSETS.T / np.square(_OFFSETS[_RING, 0]).sum()
    return deviations - ring.clip(-limit, limit) @ convert_like(slope_of_ring, deviations)


def _sort_rows(rows: AnyArray) -> AnyArray:
    return rows.sort(1).values if is_tensor(rows) else np.sort(np.ascontiguousarray(rows))


def _quantile(ordered: AnyArray, fraction: float) -> AnyArray:
    """Return a quantile of each sorted row. For short rows a sort is several times as quick as a selection."""
    index, rest = divmod(fraction * (ordered.shape[1] - 1), 1)
    return (1 - rest) * ordered[:, int(index)] + rest * ordered[:, int(index) + 1]


def _mean_of_finite(values: AnyArray) -> AnyArray:
    xp = array_namespace(values)
    count = xp.isfinite(values).sum(-1)
    return xp.where(count > 0, xp.nansum(values, -1) / count.clip(1, None), np.nan)
