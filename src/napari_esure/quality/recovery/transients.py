"""Try transients on a movie: its own bright structures light up at once, and fade within a few frames.

A transient is measured as a user would: by the mean of its structure in the first frames, less that shortly before.
The structures are the blobs of a restored frame, found as maxima of the scale-normalised Laplacian of Gaussian
(Lindeberg, 1998, International Journal of Computer Vision 30, 79).
"""

import math

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.quality.recovery.curve import Trials
from napari_esure.quality.recovery.targets import Site, Targets, draw_snr

# The time course, in frames. It is that of a fast calcium indicator at 15 to 30 frames a second.
DECAY_FRAMES = 5  # the time constant
PERIOD_FRAMES = 30  # between onsets, so that one transient has faded before the next
PEAK_FRAMES = 3  # from the onset on, in which a transient is measured
BASELINE_LEAD = 6  # the baseline is this long before the onset, where the result does not yet rise ahead of it
MAX_ONSETS = 10  # at one site; each costs four restored frames

SNR_RANGE = (0.2, 15.0)  # the peak signal-to-noise ratios that are tried; they reach to both sides of the usual limits

# The structures.
BLOB_SCALES = (1.4, 2.0, 2.8, 4.0, 5.6)  # pixels; from a bouton to a cell body of 16 pixels across
STRONG_RANK = 5  # the blob of this rank stands for the strong ones, so that a few specks of dirt do not
MIN_RELATIVE_CONTRAST = 0.25  # of that blob's contrast; a weaker one may be a ripple of the background
# Distances from a blob's centre, in units of its scale. A disc of radius r has the scale r / √2.
CORE_RADIUS = 1.0  # within which its brightness is measured
FULL_RADIUS = 1.7  # within which it lights up fully
OUTER_RADIUS = 2.3  # where it has faded out; between the two lies its background
BACKGROUND_QUANTILE = 0.25  # of those pixels; low, since other structures may lie there


def find_structures(site: Site) -> Targets | None:
    """Return the bright structures in a site's anchor frame as targets, or None if it has none."""
    image = site.scene.mean(axis=0)
    if np.isnan(image).all():
        return None
    image = np.nan_to_num(image, nan=np.nanmedian(image))
    y, x = np.indices(site.shape)
    owners = np.zeros(site.shape, int)
    profiles = np.zeros(site.shape)
    peaks: list[tuple[int, int]] = []
    for row, column, scale in _find_blobs(image):
        distances = np.hypot(y - row, x - column) / scale
        core = distances <= CORE_RADIUS
        rim = (distances > FULL_RADIUS) & (distances <= OUTER_RADIUS)
        if profiles[core].any() or not rim.any():  # it is a part of a stronger one, or as large as the frame
            continue
        excess = image - np.quantile(image[rim], BACKGROUND_QUANTILE)
        taper = np.interp(distances, (FULL_RADIUS, OUTER_RADIUS), (1, 0))
        profile = excess.clip(0) * taper * (profiles == 0)
        if not profile.any():
            continue
        owners[profile > 0] = len(peaks)
        profiles += profile / profile.max()
        peaks.append((row, column))
    if not peaks:
        return None
    rows, columns = np.transpose(peaks)
    return Targets(owners, profiles, apertures=(profiles >= 0.5).astype(float), peaks=(rows, columns))


def try_transients(site: Site, structures: Targets, axis: int) -> list[Trials]:
    """Light the structures up again and again, in a movie whose frames lie along an `axis` of the channel's grid."""

    def to_index(frame: int) -> Index:
        return replace_coordinate(site.anchor, axis, frame)

    onsets = _choose_onsets(site.analysis.channel.grid[axis], site.anchor[axis])
    if not onsets:
        return []
    noise = site.measure_noise(structures, site.scene)
    snr = np.stack([draw_snr(site, to_index(onset), len(structures), SNR_RANGE) for onset in onsets])

    def get_amplitudes(index: Index) -> Array:
        number, elapsed = divmod(index[axis] - onsets.start, PERIOD_FRAMES)
        if not 0 <= number < len(onsets):
            return np.zeros(len(structures))
        return np.asarray(snr[number] * noise * math.exp(-elapsed / DECAY_FRAMES))

    offsets = (-BASELINE_LEAD, *range(PEAK_FRAMES))
    indices = [to_index(onset + offset) for onset in onsets for offset in offsets]
    intensities = np.reshape(site.try_targets(structures, get_amplitudes, indices), (2, len(onsets), len(offsets), -1))
    added, recovered = intensities[:, :, 1:].mean(axis=2) - intensities[:, :, 0]
    return [Trials(each, kept) for each, kept in zip(snr, recovered / added, strict=True)]


def measure_width(structures: Targets) -> float:
    """Return the diameter of a typical structure at half of its peak, in pixels."""
    areas = structures.sum_apertures(np.ones_like(structures.profiles))
    return 2 * math.sqrt(np.median(areas) / math.pi)


def _choose_onsets(frame_count: int, anchor: int) -> range:
    """Return the frames at which the transients begin, near the anchor frame. A very short movie has none."""
    possible = range(BASELINE_LEAD, frame_count - PEAK_FRAMES + 1)
    onsets = possible[(len(possible) - 1) % PERIOD_FRAMES // 2 :: PERIOD_FRAMES]
    first = np.clip(anchor // PERIOD_FRAMES - MAX_ONSETS // 2, 0, max(len(onsets) - MAX_ONSETS, 0))
    return onsets[first : first + MAX_ONSETS]


def _find_blobs(image: Array) -> list[tuple[int, int, float]]:
    """Return the row, the column and the scale of each distinct blob, the strongest first."""
    centred = image - image.mean()  # the filter is cut off, and so does not quite ignore an offset
    contrast = np.stack([-(scale**2) * ndimage.gaussian_laplace(centred, scale) for scale in BLOB_SCALES])
    is_peak = (contrast == ndimage.maximum_filter(contrast, size=3)) & (contrast > 0)
    order = np.argsort(-contrast[is_peak])
    if not order.size:
        return []
    contrasts = contrast[is_peak][order]
    is_distinct = contrasts >= MIN_RELATIVE_CONTRAST * contrasts[:STRONG_RANK][-1]
    return [(row, column, BLOB_SCALES[level]) for level, row, column in np.argwhere(is_peak)[order][is_distinct]]
