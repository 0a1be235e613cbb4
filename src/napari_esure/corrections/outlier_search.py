"""Search for hot, dead and struck pixels, and tell them from stars, Bragg peaks and small particles.

A peak is a pixel that stands out from its surroundings, above or below, and its flank is the mean height of its four
neighbours. Light that has passed through optics has flanks, and a fault of one pixel has none. One peak seldom shows
what it is, so all the bright ones are judged together, and so are all the dark ones. A struck pixel is one that a
cosmic ray has hit; the ray may leave a short line, or track. A spike is a hot pixel on a wider spot.

`peaks` measures the peaks, in units of the noise's standard deviation σ, and `outliers` has the corrections that fill
them in. An `Observation` holds windows (sampled parts of the image) and the mean of many planes. A suspected fault that
may be the specimen is *kept*, that is, left in the image.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from napari_esure.corrections.evidence import (
    NO_EVIDENCE,
    SHARPER_THAN_OPTICS,
    SIGNIFICANT_Z_SCORE,
    SUGGESTIVE_Z_SCORE,
    Evidence,
    Finding,
)
from napari_esure.corrections.observation import MEAN_TILE_SIDE, Observation
from napari_esure.corrections.outliers import FILL_NOTHING, TAIL_THRESHOLD, FaultyPixels, Outliers
from napari_esure.corrections.peaks import (
    BRIGHT_SPOT_FLANK,
    FLANK_VARIANCE,
    MAX_TRACK_LENGTH,
    OUTLIER_THRESHOLD,
    Peaks,
    mean_of_neighbours,
)
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.correction import KeptFault
from napari_esure.data.sampling import map_by_box

# At most this fraction of the pixels may be faulty. More are signal, such as photons amplified far beyond the read
# noise.
MAX_FAULTY_FRACTION = 0.008
MAX_CROSSTALK = 0.02  # the fraction of a hot pixel's height that may reach each neighbour through the electronics
MAX_LATTICE_PEAKS = 300  # the search for a lattice compares at most this many peaks of a window, to bound the time

# Which peaks vote on whether there are flanks. The limits are fractions of a peak's height, and empirical.
# BRIGHT_SPOT_FLANK is the flank of the sharpest spot that optics are taken to give.
MAX_SIMILAR_FLANK = 2 * BRIGHT_SPOT_FLANK  # spots up to this flank vote too, unless the sharpest clearly have none
MIN_UNDERLYING_FLANK = BRIGHT_SPOT_FLANK / 2  # a spike with more flank has it from the spot under it, and does not vote
MAX_VOTE = SIGNIFICANT_Z_SCORE  # in standard errors; the most that one peak counts for, however bright it is

# Outliers are fleeting, as cosmic rays are, if the adjacent plane lacks them.
MIN_LASTING_HEIGHT = 1 / 2  # a peak lasts if the adjacent plane has this fraction of its height
# At most this fraction of the peaks may last. An event that lasts for only two planes still shows in the adjacent plane
# half of the time, so the limit lies midway between that and none.
MAX_LASTING_FRACTION = 1 / 4


def find_faulty_pixels(observation: Observation) -> Iterator[Finding]:
    """Yield the dark and the bright pixels that stand out in all planes of a stack."""
    mean = observation.mean
    if mean is None:
        return
    shape = observation.channel.plane_shape
    outliers = Outliers(noise=observation.noise, noise_map=observation.noise_map_of_mean)
    parts = []
    for box in cut_boxes(shape, MEAN_TILE_SIDE):
        part = outliers.find_peaks(mean[box], box, OUTLIER_THRESHOLD)
        parts.append(part._replace(rows=part.rows + box[0].start, columns=part.columns + box[1].start))
    peaks = Peaks.join(parts)
    outliers = outliers.fit(peaks, mean.size)
    for is_bright in (False, True):
        own = peaks.select(peaks.is_bright == is_bright)
        faults = own.select(outliers.is_fault(own))
        if not len(faults.rows):
            continue
        evidence = _find_sign_of_specimen(own, [faults], mean.size) or observation.judge_fixed_pattern()
        positions = np.stack([faults.rows, faults.columns], 1)
        yield Finding(FaultyPixels(positions=positions, component=observation.component), evidence)


def find_outliers(observation: Observation) -> Iterator[Finding]:
    """Yield the pixels that stand out in single planes.

    The dark and the bright ones are one finding if both are shown to be faults, and are otherwise two findings.
    """
    outliers = Outliers(
        noise=observation.noise,
        noise_map=observation.noise_map,
        component=observation.component,
        spared=_mark_kept(observation),
    )
    by_window = map_by_box(outliers.find_peaks_of_each, observation.windows, observation.boxes)
    pixels = sum(int(np.isfinite(window).sum()) for window in observation.windows)
    outliers = outliers.fit(Peaks.join(by_window), pixels)

    dark, dark_evidence = _judge(
        replace(outliers, bright=FILL_NOTHING), by_window, pixels, observation, is_bright=False
    )
    bright, bright_evidence = _judge(
        replace(outliers, dark=FILL_NOTHING), by_window, pixels, observation, is_bright=True
    )
    if dark_evidence.shows_fault and bright_evidence.shows_fault:  # one search then serves both
        count = (dark.count or 0.0) + (bright.count or 0.0)
        yield Finding(replace(outliers, count=count), bright_evidence if bright.count else dark_evidence)
    else:
        yield Finding(dark, dark_evidence)
        yield Finding(bright, bright_evidence)


def _judge(
    outliers: Outliers, by_window: Sequence[Peaks], pixels: int, observation: Observation, *, is_bright: bool
) -> tuple[Outliers, Evidence]:
    """Return the correction for the outliers of one sign, with their number in a plane, and the evidence on them."""
    faults = [peaks.select(outliers.is_fault(peaks)) for peaks in by_window]
    count = sum(len(each.rows) for each in faults)
    outliers = replace(outliers, count=count / pixels * math.prod(observation.channel.plane_shape))
    peaks = Peaks.join(by_window)
    peaks = peaks.select(peaks.is_bright == is_bright)
    sign = _find_sign_of_specimen(peaks, faults, pixels)
    if sign is not None:
        return replace(outliers, is_noise=count > MAX_FAULTY_FRACTION * pixels), sign
    if observation.shows_blur:
        return outliers, SHARPER_THAN_OPTICS
    # The lower threshold is in use only if `Outliers.fit` found that the noise has a heavy tail.
    has_tail = min(outliers.dark.threshold, outliers.bright.threshold) == TAIL_THRESHOLD
    if has_tail and not peaks.is_obvious.any():
        return outliers, Evidence(True, "they trail off from the noise, as its own heavy tail does")
    if _are_fleeting(faults, observation):
        return outliers, Evidence(True, "each is one pixel in just one plane")
    return outliers, NO_EVIDENCE


def _mark_kept(observation: Observation) -> Array | None:
    """Return a mask of the pixels that the mean of many planes showed may be the specimen, or None if there are none.

    The weaker evidence of a single plane must not overrule that, so the search for outliers spares them.
    """
    kept = (
        each
        for each in observation.channel.corrections
        if isinstance(each, KeptFault) and each.component == observation.component
    )
    positions = [each.suspect.positions for each in kept if isinstance(each.suspect, FaultyPixels)]
    if not positions:
        return None
    marks = np.zeros(observation.channel.plane_shape, bool)
    rows, columns = np.concatenate(positions).T
    marks[rows, columns] = True
    return marks


def _find_sign_of_specimen(peaks: Peaks, faults: Sequence[Peaks], pixels: int) -> Evidence | None:
    """Return what speaks against faults, if anything does. `faults` are the peaks to fill, window by window."""
    fraction = sum(len(each.rows) for each in faults) / pixels
    if fraction > MAX_FAULTY_FRACTION:
        return Evidence(False, f"they are {fraction:.1%} of the pixels")
    # Faint peaks may be noise, and must not outvote the strong ones.
    strong = peaks.select(peaks.significance > OUTLIER_THRESHOLD)
    flanks = max(_score_flanks(each.select(each.flank < each.spot_flank)) for each in (peaks, strong))
    # Unless the sharpest peaks clearly have no flanks, they may be the sharpest of a population of spots.
    if flanks > -SUGGESTIVE_Z_SCORE:
        flanks = max(flanks, _score_flanks(strong.select(strong.flank < MAX_SIMILAR_FLANK * strong.height)))
    if flanks > SUGGESTIVE_Z_SCORE:
        return Evidence(False, f"their neighbours are raised on the whole, by {flanks:.1f} standard errors")
    if any(map(_is_lattice, faults)):
        return Evidence(False, "they lie on a lattice")
    return None


def _score_flanks(peaks: Peaks) -> float:
    """Return, in standard errors, how far the neighbours of some peaks are raised beyond crosstalk.

    Optics that are too sharp for one spot to show them still spread some light, as spots fall between pixels.
    """
    # Tracks, and hot pixels on a wider spot, have raised neighbours for reasons of their own.
    is_on_spot = peaks.is_spike & (peaks.flank > MIN_UNDERLYING_FLANK * peaks.height)
    sharp = peaks.select((peaks.significance > 0) & ~peaks.is_track & ~is_on_spot)
    # A real spot has flanks along both axes. So a peak whose lesser flank lies significantly under the allowance for
    # crosstalk votes with that flank, and not with the mean. Only a very high peak can meet this test.
    is_flankless = sharp.min_flank < MAX_CROSSTALK * sharp.height - SIGNIFICANT_Z_SCORE
    flanks = np.where(is_flankless, sharp.min_flank, sharp.flank)
    scores = (flanks - MAX_CROSSTALK * sharp.height) / math.sqrt(FLANK_VARIANCE)
    return float(scores.clip(-MAX_VOTE, MAX_VOTE).sum() / math.sqrt(max(len(scores), 1)))


def _is_lattice(peaks: Peaks) -> bool:
    """Return whether more pairs of peaks are the same step apart than they would be at random positions."""
    positions = (peaks.rows + 1j * peaks.columns)[:MAX_LATTICE_PEAKS]  # complex, so that a step is one number
    first, second = np.triu_indices(len(positions), 1)
    steps = positions[second] - positions[first]
    steps = steps[np.abs(steps) > MAX_TRACK_LENGTH]  # shorter ones may lie within one cosmic ray
    if not len(steps):
        return False
    area = (np.ptp(positions.real) + 1) * (np.ptp(positions.imag) + 1)
    _, counts = np.unique(steps, return_counts=True)
    # At random, the count of each step is Poisson, and there are about as many possible steps as the area has pixels.
    p_value = area * special.pdtrc(counts.max() - 1, len(positions) ** 2 / area)
    return bool(p_value < special.ndtr(-SIGNIFICANT_Z_SCORE))


def _are_fleeting(faults: Sequence[Peaks], observation: Observation) -> bool:
    """Return whether few enough of these peaks show in the adjacent plane. It is False if there is only one plane."""
    if observation.neighbours is None:
        return False
    remaining: list[float] = []  # of each peak's height
    for peaks, window, adjacent in zip(faults, observation.windows, observation.neighbours, strict=True):
        if not len(peaks.rows):
            continue
        height = window[peaks.rows, peaks.columns] - peaks.fill
        adjacent_height = adjacent[peaks.rows, peaks.columns] - mean_of_neighbours(adjacent, peaks.rows, peaks.columns)
        remaining.extend(adjacent_height / height)
    return bool(np.sum(np.greater(remaining, MIN_LASTING_HEIGHT)) <= MAX_LASTING_FRACTION * len(remaining))
