"""Telling hot, dead and struck pixels from stars, Bragg peaks and small particles.

One peak seldom shows what it is, so all those of one sign are judged together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from napari_esure.corrections.evidence import (
    NO_EVIDENCE,
    SHARPER_THAN_OPTICS,
    SIGNIFICANT,
    SUGGESTIVE,
    Evidence,
    Finding,
)
from napari_esure.corrections.observation import READ_SIDE, Observation
from napari_esure.corrections.outliers import NO_SUSPICION, TAIL_THRESHOLD, FaultyPixels, Outliers
from napari_esure.corrections.peaks import (
    FLANK_VARIANCE,
    MAX_TRACK_LENGTH,
    SPOT_FLANK,
    THRESHOLD,
    Peaks,
    mean_of_neighbours,
)
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.correction import Kept
from napari_esure.data.sampling import map_by_box

MAX_FAULTY_FRACTION = 0.008  # of the pixels; more are signal, such as photons amplified far beyond the read noise
MAX_CROSSTALK = 0.02  # of a hot pixel, that reaches each neighbour through the electronics
MAX_LATTICE_PEAKS = 300  # of a window, whose distances are compared, for speed


def find_faulty_pixels(seen: Observation) -> Iterator[Finding]:
    """Yield the dark and the bright pixels that stand out in all planes of a stack."""
    if (mean := seen.mean) is None:
        return
    shape = seen.channel.plane_shape
    outliers = Outliers(noise=seen.noise, noise_map=seen.noise_map_of_mean)
    parts = []
    for box in cut_boxes(shape, READ_SIDE):
        part = outliers.find_peaks(mean[box], box, THRESHOLD)
        parts.append(part._replace(rows=part.rows + box[0].start, columns=part.columns + box[1].start))
    peaks = Peaks.join(parts)
    outliers = outliers.fit(peaks, mean.size)
    for is_bright in (False, True):
        own = peaks.select(peaks.is_bright == is_bright)
        faults = own.select(outliers.is_fault(own))
        if not len(faults.rows):
            continue
        evidence = _find_sign_of_specimen(own, [faults], mean.size) or seen.judge_fixed_pattern()
        places = np.stack([faults.rows, faults.columns], 1)
        yield Finding(FaultyPixels(places=places, component=seen.component), evidence)


def find_outliers(seen: Observation) -> Iterator[Finding]:
    """Yield the pixels that stand out in a plane, with the dark and the bright apart if their evidence differs."""
    outliers = Outliers(noise=seen.noise, noise_map=seen.noise_map, component=seen.component, spared=_mark_kept(seen))
    by_window = map_by_box(outliers.find_peaks_of_each, seen.windows, seen.boxes)
    pixels = sum(int(np.isfinite(window).sum()) for window in seen.windows)
    outliers = outliers.fit(Peaks.join(by_window), pixels)

    dark, on_dark = _judge(replace(outliers, bright=NO_SUSPICION), by_window, pixels, seen, is_bright=False)
    bright, on_bright = _judge(replace(outliers, dark=NO_SUSPICION), by_window, pixels, seen, is_bright=True)
    if on_dark.shows_fault and on_bright.shows_fault:  # one search then serves both
        count = (dark.count or 0.0) + (bright.count or 0.0)
        yield Finding(replace(outliers, count=count), on_bright if bright.count else on_dark)
    else:
        yield Finding(dark, on_dark)
        yield Finding(bright, on_bright)


def _judge(
    outliers: Outliers, by_window: Sequence[Peaks], pixels: int, seen: Observation, is_bright: bool
) -> tuple[Outliers, Evidence]:
    """Count the outliers of one sign, and return the evidence on them."""
    faults = [peaks.select(outliers.is_fault(peaks)) for peaks in by_window]
    count = sum(len(each.rows) for each in faults)
    outliers = replace(outliers, count=count / pixels * math.prod(seen.channel.plane_shape))
    peaks = Peaks.join(by_window)
    peaks = peaks.select(peaks.is_bright == is_bright)
    if sign := _find_sign_of_specimen(peaks, faults, pixels):
        return replace(outliers, is_noise=count > MAX_FAULTY_FRACTION * pixels), sign
    if seen.shows_blur:
        return outliers, SHARPER_THAN_OPTICS
    has_tail = min(outliers.dark.threshold, outliers.bright.threshold) == TAIL_THRESHOLD
    if has_tail and not peaks.is_plain.any():
        return outliers, Evidence(True, "they trail off from the noise, as its own heavy tail does")
    if _are_fleeting(faults, seen):
        return outliers, Evidence(True, "each is one pixel in just one plane")
    return outliers, NO_EVIDENCE


def _mark_kept(seen: Observation) -> Array | None:
    """Return the pixels that were kept on the evidence of all planes, which one plane must not overrule."""
    kept = (each for each in seen.channel.corrections if isinstance(each, Kept) and each.component == seen.component)
    places = [each.suspect.places for each in kept if isinstance(each.suspect, FaultyPixels)]
    if not places:
        return None
    marks = np.zeros(seen.channel.plane_shape, bool)
    marks[*np.concatenate(places).T] = True
    return marks


def _find_sign_of_specimen(peaks: Peaks, faults: Sequence[Peaks], pixels: int) -> Evidence | None:
    """Return what speaks against faults, if anything does. `faults` are the peaks to fill, window by window."""
    fraction = sum(len(each.rows) for each in faults) / pixels
    if fraction > MAX_FAULTY_FRACTION:
        return Evidence(False, f"they are {fraction:.1%} of the pixels")
    # Faint peaks may be noise, and must not outvote the strong ones.
    strong = peaks.select(peaks.significance > THRESHOLD)
    flanks = max(_score_flanks(each.select(each.raised < each.raised_by_spot)) for each in (peaks, strong))
    if flanks > -SUGGESTIVE:  # Unless they clearly have no flanks, they may be the sharpest of the other spots.
        flanks = max(flanks, _score_flanks(strong.select(strong.raised < 2 * SPOT_FLANK * strong.height)))
    if flanks > SUGGESTIVE:
        return Evidence(False, f"their neighbours are raised on the whole, by {flanks:.1f} standard errors")
    if any(map(_is_lattice, faults)):
        return Evidence(False, "they lie on a lattice")
    return None


def _score_flanks(peaks: Peaks) -> float:
    """Return, in standard errors, how far the neighbours of some peaks are raised beyond crosstalk.

    Optics that are too sharp for one spot to show them still spread some light, as spots fall between pixels.
    """
    # Tracks, and hot pixels on a wider spot, have raised neighbours for reasons of their own.
    is_on_spot = peaks.is_spike & (peaks.raised > SPOT_FLANK / 2 * peaks.height)
    sharp = peaks.select((peaks.significance > 0) & ~peaks.is_track & ~is_on_spot)
    # No spot is without flanks along an axis.
    is_flankless = sharp.least_raised < MAX_CROSSTALK * sharp.height - SIGNIFICANT
    raised = np.where(is_flankless, sharp.least_raised, sharp.raised)
    scores = (raised - MAX_CROSSTALK * sharp.height) / math.sqrt(FLANK_VARIANCE)
    # The clip gives each peak one vote, however bright it is.
    return float(scores.clip(-SIGNIFICANT, SIGNIFICANT).sum() / math.sqrt(max(len(scores), 1)))


def _is_lattice(peaks: Peaks) -> bool:
    """Return whether more pairs of peaks are the same step apart than random places would be."""
    places = (peaks.rows + 1j * peaks.columns)[:MAX_LATTICE_PEAKS]
    first, second = np.triu_indices(len(places), 1)
    steps = places[second] - places[first]
    steps = steps[np.abs(steps) > MAX_TRACK_LENGTH]
    if not len(steps):
        return False
    area = (np.ptp(places.real) + 1) * (np.ptp(places.imag) + 1)
    repeats = np.unique(steps, return_counts=True)[1].max()
    chance = area * special.pdtrc(repeats - 1, len(places) ** 2 / area)
    return bool(chance < special.ndtr(-SIGNIFICANT))


def _are_fleeting(faults: Sequence[Peaks], seen: Observation) -> bool:
    """Return whether the planes beside them hold none of these peaks, as far as the noise can tell."""
    if seen.neighbours is None:
        return False
    fractions = []
    for peaks, window, other in zip(faults, seen.windows, seen.neighbours, strict=True):
        at = peaks.rows, peaks.columns
        fractions.append((other[at] - mean_of_neighbours(other, *at)) / (window[at] - peaks.fill))
    remains = np.concatenate(fractions)
    # What lasts for two planes is in the one that is looked at half of the time.
    return bool(np.sum(remains > 1 / 2) <= len(remains) / 4)
