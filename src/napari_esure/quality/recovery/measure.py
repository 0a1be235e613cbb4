"""Measure the recovery curves of one channel, within the same sample of windows as its error.

A window is a rectangle, or box, of one or more planes. A site is a box in which targets are tried. A plane's context is
the neighbouring planes that help to restore it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape, cut_tiles, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box, Stack
from napari_esure.inference.predictor import Predictor
from napari_esure.quality.recovery import spots, transients
from napari_esure.quality.recovery.curve import MIN_TARGET_COUNT, RecoveryCurve, Trials
from napari_esure.quality.recovery.size import measure_spot_sigma
from napari_esure.quality.recovery.targets import Site, map_noise

TargetKind: TypeAlias = Literal["spots", "transients"]
RecoveryCurves: TypeAlias = dict[TargetKind, RecoveryCurve]

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))  # a Gaussian's full width at half maximum
SIZED_PIXELS = 100_000  # on which the size of the finest detail is measured; more would hardly change it
NOISE_STRIDE = 4  # pixels between the places at which the noise is looked up; it varies slowly

WANTED_TARGETS = 600  # in planes that are restored alone; the limit then varies by about a tenth between samples
MAX_ROUNDS = 6  # of the sample; an image of 32 × 32 pixels needs this many

# With a context, a site has to read its box in many planes, so there are fewer and smaller ones.
WANTED_SPOTS_WITH_CONTEXT = 64
MAX_CONTEXT_SIDE = 128  # pixels
MAX_CONTEXT_PIXELS = 6_500_000  # read for one curve, unless it takes more to reach `MIN_TARGET_COUNT`
MAX_CONTEXT_SITES = 8


class RestoredWindow(NamedTuple):
    """A box of some restored planes, as (plane, component, y, x), with NaN for invalid pixels."""

    indices: Sequence[Index]
    box: Box
    restored: Array


class _Place(NamedTuple):
    """A box of one restored plane, the anchor, as (component, y, x)."""

    anchor: Index
    box: Box
    restored: Array


def measure_recovery(
    predictor: Predictor, result: Stack | None, windows: Sequence[RestoredWindow], effort: float
) -> RecoveryCurves:
    """Return a channel's recovery curve for spots and, if it is a movie, that for transients.

    Parameters
    ----------
    predictor : Predictor
        The model, set up for the channel.
    result : Stack or None
        The result, if it is in memory.
    windows : sequence of RestoredWindow
        A random sample of the result.
    effort : float
        The fraction of the usual work that may be spent.

    Returns
    -------
    dict
        The curves by their kinds. One is left out if the sample has no room for enough targets. Speckle has none,
        since it multiplies the signal, so that no one amplitude is the limit.
    """
    analysis = predictor.analysis
    if not windows or not analysis.noise[0].traits.has_typical_sigma:
        return {}
    # One pass dims targets as much as several do.
    sample = _Sample(predictor.with_one_pass(), result, windows, effort)
    curves: dict[TargetKind, RecoveryCurve | None] = {"spots": sample.measure_spots()}
    if analysis.has_context_in_time:
        curves["transients"] = sample.measure_transients()
    elif analysis.channel.stack.size("T") > 1:  # each time point is restored alone, so a transient fares like any spot
        curves["transients"] = curves["spots"]
    return {kind: curve for kind, curve in curves.items() if curve is not None}


class _Sample:
    """A sample of a channel's result, in which sites are chosen."""

    def __init__(
        self, predictor: Predictor, result: Stack | None, windows: Sequence[RestoredWindow], effort: float
    ) -> None:
        self._predictor = predictor
        self._analysis = predictor.analysis
        self._effort = effort
        self._result = result
        self._windows = windows
        # The windows take turns, so that the first few places lie all over the channel.
        by_window = [
            [_Place(index, window.box, plane) for index, plane in zip(window.indices, window.restored, strict=True)]
            for window in windows
        ]
        self._places = _interleave(by_window)

    def measure_spots(self) -> RecoveryCurve | None:
        """Return the curve of spots that are as small as the finest detail."""
        sized_count = math.ceil(SIZED_PIXELS / self._places[0].restored.size)
        sigma = measure_spot_sigma(place.restored for place in self._places[:sized_count])
        axis = self._analysis.context.axis
        if axis is None:
            trials = self._try_flat_spots(sigma)
        else:
            try_spots = spots.try_steady_spots if self._analysis.has_context_in_time else spots.try_spots_in_volume
            trials = self._try_sites(
                self._cut_places(), WANTED_SPOTS_WITH_CONTEXT, lambda site: try_spots(site, sigma, axis)
            )
        noise = [
            map_noise(self._analysis, place.restored, place.box)[:, ::NOISE_STRIDE, ::NOISE_STRIDE].ravel()
            for place in self._places
        ]
        return RecoveryCurve.fit(trials, np.concatenate(noise), FWHM_PER_SIGMA * sigma)

    def measure_transients(self) -> RecoveryCurve | None:
        """Return the curve of transients, from the places with the most contrast, since those hold the cells."""
        axis = self._analysis.context.axis
        assert axis is not None
        places = sorted(self._cut_places(), key=lambda place: -np.nanstd(place.restored))
        noise = []
        widths = []

        def try_transients(site: Site) -> list[Trials]:
            structures = transients.find_structures(site)
            if structures is None:
                return []
            noise.append(site.measure_noise(structures, site.scene))
            widths.append(transients.measure_width(structures))
            return transients.try_transients(site, structures, axis)

        trials = self._try_sites(places, transients.WANTED_TRANSIENTS, try_transients)
        if not trials:
            return None
        return RecoveryCurve.fit(trials, np.concatenate(noise), float(np.mean(widths)))

    def _try_flat_spots(self, sigma: float) -> list[Trials]:
        trials: list[Trials] = []
        untried: list[spots.FlatSpots] = []  # small windows are gathered, so that they share a call of the network
        # A small image has no room for enough spots, so it is used again with other amplitudes.
        wanted_of_repeats = max(round(self._effort * WANTED_TARGETS), MIN_TARGET_COUNT)
        for number, window in enumerate(MAX_ROUNDS * list(self._windows)):
            wanted = WANTED_TARGETS if number < len(self._windows) else wanted_of_repeats
            # Spots on invalid pixels do not count, so only trying them shows whether there are really enough.
            if _count_targets(trials) + _count_spots(untried) >= wanted:
                trials += spots.try_flat_spots(untried)
                untried = []
            missing = wanted - _count_targets(trials) - _count_spots(untried)
            if missing <= 0:
                break
            site = Site(self._predictor, self._result, window.indices[0], window.box, seed=number)
            group = spots.add_flat_spots(site, sigma, window.indices, missing)
            if group is not None:
                untried.append(group)
        return trials + spots.try_flat_spots(untried)

    def _cut_places(self) -> list[_Place]:
        """Return the sample in boxes that suit a site with a context. Those without a valid pixel are left out."""
        by_place = []
        for place in self._places[:MAX_CONTEXT_SITES]:
            boxes = [tile.kept for tile in cut_tiles(place.box, MAX_CONTEXT_SIDE)]
            parts = [_Place(place.anchor, box, place.restored[:, *relative_box(box, place.box)]) for box in boxes]
            by_place.append([part for part in parts if np.isfinite(part.restored).any()])
        return _interleave(by_place)

    def _try_sites(
        self, places: Iterable[_Place], wanted: int, try_targets: Callable[[Site], list[Trials]]
    ) -> list[Trials]:
        """Try targets at one place after another, until there are `wanted` or too much context has been read."""
        planes_read = self._analysis.context.count_planes_read(self._analysis.channel)
        pixels_read = 0
        trials: list[Trials] = []
        for number, place in enumerate(itertools.islice(itertools.cycle(places), MAX_CONTEXT_SITES)):
            pixels_read += planes_read * math.prod(box_shape(place.box))
            enough = wanted if pixels_read <= self._effort * MAX_CONTEXT_PIXELS else MIN_TARGET_COUNT
            if _count_targets(trials) >= enough:
                break
            trials += try_targets(Site(self._predictor, self._result, place.anchor, place.box, seed=number))
        return trials


def _count_targets(trials: Iterable[Trials]) -> int:
    return sum(int(np.isfinite(each.kept).sum()) for each in trials)


def _count_spots(groups: Iterable[spots.FlatSpots]) -> int:
    return sum(group.snr.size for group in groups)


def _interleave(groups: Iterable[Sequence[_Place]]) -> list[_Place]:
    """Return the first of each group, then the second of each, and so on."""
    return [place for row in itertools.zip_longest(*groups) for place in row if place is not None]
