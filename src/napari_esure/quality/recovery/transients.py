"""Try transients on a movie: its own bright structures light up at once, and fade within a few frames.

A transient is measured as a user would: by the mean of its structure in the first frames, less that shortly before.
The structures are the blobs of a restored frame, found as maxima of the scale-normalised Laplacian of Gaussian
(Lindeberg, 1998, International Journal of Computer Vision 30, 79).
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.noise.autocorrelation import correlation_area
from napari_esure.quality.recovery.curve import Trials
from napari_esure.quality.recovery.targets import Site, Targets

# The time course, in frames. It is that of a fast calcium indicator at 15 to 30 frames a second.
DECAY_FRAMES = 5  # the time constant
ONSET_INTERVAL = 24  # between the onsets of successive groups
# The structures take turns in this many groups. So each has faded before it lights up again, and its neighbours have
# faded before its baseline. A transient then fares as a lone one does.
GROUP_COUNT = 2
# The frames that are measured, counted from the onset.
PEAK_FRAMES = (0, 1, 2)
BASELINE_FRAMES = (-9, -4)  # these two stand for the ten frames before it, over which users average
WANTED_TRANSIENTS = 150  # the limit then varies by about a fifth between samples
MAX_ONSETS = 16  # at one site; each costs five restored frames

Z_RANGE = (1.5, 15.0)  # of the amplitudes that are tried; see `Site.draw_snr`. Dimming usually begins near 5

# A structure's own activity.
RESTING_QUANTILE = 0.25  # of its intensities, which is taken as that at rest
MIN_ACTIVE_Z_SCORE = 2.0  # above that, in standard errors of a raw frame; a lower one would select on the noise

# The structures.
BLOB_SCALES = (1.4, 2.0, 2.8, 4.0, 5.6)  # pixels; from a bouton to a cell body of 16 pixels across
MIN_BLOB_Z_SCORE = 1.0  # that a blob has in one raw frame; the ripples that denoising leaves have much less
STRONG_RANK = 5  # the blob of this rank stands for the strong ones, so that a few specks of dirt do not
MIN_RELATIVE_CONTRAST = 0.25  # of that blob's contrast; a weaker one is a part of the background
# Distances from a blob's centre, in units of its scale. A disc of radius r has the scale r / √2.
CORE_RADIUS = 1.0  # within which its brightness is measured
FULL_RADIUS = 1.7  # within which it lights up fully
OUTER_RADIUS = 2.3  # where it has faded out; between the two lies its background
BACKGROUND_QUANTILE = 0.25  # of those pixels; low, since other structures may lie there
# Fractions of a structure's highest pixel.
TOP_FRACTION = 0.9  # the mean of the pixels above this is its peak, since the highest one is high partly by chance
MIN_MEASURED_HEIGHT = 0.6  # a region that a user draws lies a little inside the half maximum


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
    for row, column, scale in _find_blobs(image, site.analysis.noise[0].sigma):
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
        profiles += profile / profile[profile >= TOP_FRACTION * profile.max()].mean()
        peaks.append((row, column))
    if not peaks:
        return None
    rows, columns = np.transpose(peaks)
    return Targets(owners, profiles, apertures=(profiles >= MIN_MEASURED_HEIGHT).astype(float), peaks=(rows, columns))


def try_transients(site: Site, structures: Targets, axis: int) -> list[Trials]:
    """Light the structures up again and again, in a movie whose frames lie along an `axis` of the channel's grid."""

    def to_index(frame: int) -> Index:
        return replace_coordinate(site.anchor, axis, frame)

    count = min(math.ceil(WANTED_TRANSIENTS * GROUP_COUNT / len(structures)), MAX_ONSETS)
    onsets = _choose_onsets(site.analysis.channel.grid[axis], site.anchor[axis], count)
    if not onsets:
        return []
    # These arrays are (onset, structure).
    is_lit = np.add.outer(range(len(onsets)), range(len(structures))) % GROUP_COUNT == 0
    snr = np.stack([site.draw_snr(structures, to_index(onset), Z_RANGE) for onset in onsets])
    peaks = np.where(is_lit, snr * site.measure_noise(structures, site.scene), 0)

    def get_amplitudes(index: Index) -> Array:
        elapsed = index[axis] - np.array(onsets)
        is_under_way = (elapsed >= 0) & (elapsed < GROUP_COUNT * ONSET_INTERVAL)
        return np.asarray(np.exp(-elapsed[is_under_way] / DECAY_FRAMES) @ peaks[is_under_way])

    indices = [to_index(onset + offset) for onset in onsets for offset in BASELINE_FRAMES + PEAK_FRAMES]
    by_onset = (len(onsets), -1, len(structures))  # the shape that gives each onset's frames an axis of their own
    # A transient starts from rest, so a trial does not count if its structure was active by itself.
    counts = is_lit & ~_find_activity(site, structures, indices).reshape(by_onset).any(axis=1)

    def measure_rises(intensities: Array) -> Array:
        baseline, peak = np.split(intensities.reshape(by_onset), [len(BASELINE_FRAMES)], axis=1)
        return np.asarray(peak.mean(axis=1) - baseline.mean(axis=1))[counts]

    added, recovered = site.try_targets(structures, get_amplitudes, indices)
    return [Trials(snr[counts], measure_rises(recovered) / measure_rises(added))]


def measure_width(structures: Targets) -> float:
    """Return the diameter of a typical structure where it is measured, in pixels."""
    return 2 * math.sqrt(np.median(structures.areas) / math.pi)


def _find_activity(site: Site, structures: Targets, indices: Sequence[Index]) -> Array:
    """Return whether each structure is brighter than at rest in some frames without targets, as (frame, structure)."""
    intensities = np.stack([structures.sum_apertures(frame.mean(axis=0)) for frame in site.read_restored(indices)])
    resting = np.quantile(intensities, RESTING_QUANTILE, axis=0)
    independent_variance = structures.areas * site.measure_noise(structures, site.scene) ** 2
    standard_errors = np.sqrt(independent_variance * correlation_area(site.analysis.noise[0].autocorrelation))
    return np.asarray(intensities > resting + MIN_ACTIVE_Z_SCORE * standard_errors)


def _choose_onsets(frame_count: int, anchor: int, count: int) -> range:
    """Return up to `count` frames at which transients begin, around the anchor frame. A very short movie has none."""
    # The anchor also sets their phase, so that two sites in one box meet different noise.
    earliest = -BASELINE_FRAMES[0]
    phase = anchor % max(min(frame_count - PEAK_FRAMES[-1] - earliest, ONSET_INTERVAL), 1)
    onsets = range(earliest + phase, frame_count - PEAK_FRAMES[-1], ONSET_INTERVAL)
    first = np.clip(anchor // ONSET_INTERVAL - count // 2, 0, max(len(onsets) - count, 0))
    return onsets[first : first + count]


def _find_blobs(image: Array, noise: float) -> list[tuple[int, int, float]]:
    """Return the row, the column and the scale of each distinct blob, the strongest first.

    `noise` is the standard deviation of the noise in a raw frame.
    """
    centred = image - image.mean()  # the filter is cut off, and so does not quite ignore an offset
    contrast = np.stack([-(scale**2) * ndimage.gaussian_laplace(centred, scale) for scale in BLOB_SCALES])
    filtered_noise = noise / (math.sqrt(2 * math.pi) * np.array(BLOB_SCALES))  # what that filter leaves of white noise
    is_above_noise = contrast > MIN_BLOB_Z_SCORE * filtered_noise[:, None, None]
    is_peak = (contrast == ndimage.maximum_filter(contrast, size=3)) & is_above_noise
    order = np.argsort(-contrast[is_peak])
    if not order.size:
        return []
    contrasts = contrast[is_peak][order]
    is_distinct = contrasts >= MIN_RELATIVE_CONTRAST * contrasts[:STRONG_RANK][-1]
    return [(row, column, BLOB_SCALES[level]) for level, row, column in np.argwhere(is_peak)[order][is_distinct]]
