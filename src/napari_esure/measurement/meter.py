"""Summing the regions of one channel's planes, in the raw image and in the result."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.sample import Sample
from napari_esure.analysis.saturation import search_saturation_level
from napari_esure.corrections.noisy_pixels import NoisyPixels
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape, clip_box, intersect_boxes, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.correction import Correction, undo_corrections
from napari_esure.data.stack import WHOLE_PLANE, Box, Stack
from napari_esure.data.validity import find_missing, mask_invalid
from napari_esure.errors import InputError
from napari_esure.measurement import pairing
from napari_esure.measurement.following import Following, read_moved
from napari_esure.measurement.regions import Footprint, Footprints, move_box
from napari_esure.measurement.sums import Sums, add_sums
from napari_esure.measurement.variance import LineCounts, count_pairs_in_lines, sum_correlations
from napari_esure.noise.autocorrelation import variance_of_box_mean


class _Planes(NamedTuple):
    """A box of one plane, as arrays of (y, x), which are NaN beyond the plane. `Sums` explains them."""

    raw: Array
    restored: Array
    faults: Array
    expected: Array


class _Geometry(NamedTuple):
    """What follows from the valid pixels of a footprint alone, and so serves many planes.

    Attributes
    ----------
    is_valid : array of (y, x)
        Which pixels of the footprint's box were valid.
    pixels, members
        As in `Footprint`, without the invalid pixels.
    counts, invalid_counts
        The numbers of each region's pixels that are valid, and that are not.
    weights
        Each valid pixel's summed correlations, as `variance.py` explains.
    lines
        The counts in rows and in columns, or None where the noise has no such stripes.
    """

    is_valid: Array
    pixels: Array
    members: Array
    counts: Array
    invalid_counts: Array
    weights: Array
    lines: tuple[LineCounts | None, ...]


class Meter:
    """The sums of regions in the planes that share one analysis of the noise.

    Attributes
    ----------
    analysis : ChannelAnalysis
        The raw channel, which must have one component, and its noise.
    """

    def __init__(self, analysis: ChannelAnalysis, result: Stack, following: Following) -> None:
        self.analysis = analysis
        self._noise = analysis.noise[0]
        self._stripe_sigmas = (self._noise.row_sigma, self._noise.column_sigma)
        self._following = following
        self._raw = replace(analysis.channel, corrections=tuple(filter(self._is_fault, analysis.channel.corrections)))
        self._result = pairing.view_result(analysis.channel, result)
        self._geometries: WeakKeyDictionary[Footprint, _Geometry] = WeakKeyDictionary()

    def check_scene(self) -> None:
        """Refuse a result that shows another scene than the raw image does."""
        sample = Sample.from_channel(self._raw)
        if not sample.windows:
            return
        restored = [mask_invalid(self._read_aligned_result(index, box))[0] for index, box in sample.positions]
        pixel_variance = self._noise.variance(np.concatenate(sample.windows, axis=None))
        block_variance = np.nanmean(pixel_variance) * variance_of_box_mean(
            self._noise.autocorrelation, pairing.BLOCK_SIDE
        )
        block_variance += np.sum(np.square(self._stripe_sigmas)) / pairing.BLOCK_SIDE
        if pairing.shows_other_scene(sample.images(0), restored, block_variance):
            raise InputError(
                f"{self._result.stack.name} does not show the same scene as {self.analysis.title}. "
                "Give the result that was made from it."
            )

    def sum_plane(self, index: Index, footprints: Footprints) -> Sums | None:
        """Return the sums of the regions in one plane of the channel, or None if it has none."""
        parts = []
        lines_by_part = []
        for footprint in footprints.in_plane(self._raw.key(index, WHOLE_PLANE)):
            sums, lines = self._sum_footprint(index, footprint)
            parts.append(sums)
            lines_by_part.append(lines)
        if not parts:
            return None
        sums = add_sums(parts)
        for sigma, counts in zip(self._stripe_sigmas, zip(*lines_by_part, strict=True), strict=True):
            if sigma:
                sums = sums.add_variance(sigma**2 * count_pairs_in_lines(counts, sums.labels))
        return sums

    def _is_fault(self, correction: Correction) -> bool:
        """Return whether a correction deals with a fault of the recorded values, or only with their noise."""
        is_kept = correction.replaces_pixels and self.analysis.keeps_outliers
        return not is_kept and not isinstance(correction, NoisyPixels)

    @cached_property
    def _saturation_level(self) -> float:
        """The value on which pixels pile up, or else the highest that an integer type holds."""
        channel = self._raw.without_corrections()
        level = search_saturation_level(channel) if self.analysis.is_noisy else None
        if level is not None:
            return level
        if channel.stack.dtype.kind in "iu":
            return float(channel.encoding.decode(np.array(np.iinfo(channel.stack.dtype).max, float)))
        return np.inf

    def _sum_footprint(self, index: Index, footprint: Footprint) -> tuple[Sums, tuple[LineCounts | None, ...]]:
        shift_y, shift_x = np.round(self._following.get_shift(self._raw, index)).astype(int).tolist()
        box = move_box(footprint.box, (shift_y, shift_x))
        planes = self._read(index, box, footprint.box)
        geometry = self._get_geometry(footprint, ~find_missing(np.stack(planes)))
        values = _Planes(*(plane.ravel()[geometry.pixels] for plane in planes))

        def add_up(pixel_values: Array) -> Array:
            return np.bincount(geometry.members, pixel_values, len(footprint.labels)).astype(float)

        raw, restored, faults, expected = map(add_up, values)
        # The recorded brightness is too noisy in single pixels to give their variance. So the result supplies the
        # pattern within each region, and the raw image its level.
        excess = (raw - faults - expected) / geometry.counts.clip(1)
        brightness = np.stack([values.expected + excess[geometry.members], values.expected])
        variances = self._find_variances(brightness, box, geometry.pixels) * geometry.weights
        saturated = add_up(values.raw >= self._saturation_level)
        counts = (geometry.counts, geometry.invalid_counts, saturated)
        return Sums(footprint.labels, *counts, raw, restored, faults, expected, *map(add_up, variances)), geometry.lines

    def _read(self, index: Index, box: Box, given_box: Box) -> _Planes:
        """Read a `box` that the regions have moved to from their `given_box`. It may reach beyond the plane."""
        inside = clip_box(box, self._raw.plane_shape)
        inspected = self._raw.inspect(index, inside)
        corrected = undo_corrections(inspected.values.copy(), inside, self._raw.corrections)
        aligned = self._read_aligned_result(index, inside)
        expected = self._noise.expected_value(aligned)
        with np.errstate(invalid="ignore"):  # an infinite pixel gives NaN
            faults = inspected.recorded - corrected
        if self._following.is_result_registered:
            restored = self._result.read(index, given_box)[0]
        else:
            restored = _extend(aligned[0], inside, box)
        raw, faults, expected = (_extend(plane[0], inside, box) for plane in (inspected.recorded, faults, expected))
        return _Planes(raw, restored, faults, expected)

    def _read_aligned_result(self, index: Index, box: Box) -> Array:
        """Read the result where it lies over a box of the raw plane, to a fraction of a pixel."""
        if self._following.is_result_registered:
            return read_moved(self._result, index, box, self._following.get_shift(self._raw, index))
        return self._result.read(index, box)

    def _get_geometry(self, footprint: Footprint, is_valid: Array) -> _Geometry:
        """Return the geometry of a footprint, which is worked out again only if other pixels have become invalid."""
        geometry = self._geometries.get(footprint)
        if geometry is None or not np.array_equal(geometry.is_valid, is_valid):
            geometry = self._find_geometry(footprint, is_valid)
            self._geometries[footprint] = geometry
        return geometry

    def _find_geometry(self, footprint: Footprint, is_valid: Array) -> _Geometry:
        is_counted = is_valid.ravel()[footprint.pixels]
        pixels = footprint.pixels[is_counted]
        members = footprint.members[is_counted]
        counts = np.bincount(members, minlength=len(footprint.labels))
        invalid_counts = np.bincount(footprint.members) - counts
        weights = sum_correlations(footprint.sheet * is_valid, self._noise.autocorrelation).ravel()[pixels]
        positions = np.unravel_index(pixels, is_valid.shape)
        lines = tuple(
            LineCounts.from_pixels(footprint.labels, members, in_box + extent.start) if sigma else None
            for sigma, in_box, extent in zip(self._stripe_sigmas, positions, footprint.box, strict=True)
        )
        return _Geometry(is_valid, pixels, members, counts, invalid_counts, weights, lines)

    def _find_variances(self, brightness: Array, box: Box, pixels: Array) -> Array:
        """Return the noise's variance at some `pixels` of a flattened box, given their `brightness` as (..., pixel)."""
        corrections = self.analysis.channel.corrections
        inside = clip_box(box, self._raw.plane_shape)

        def pick(plane: Array) -> Array:
            return np.asarray(_extend(plane, inside, box).ravel()[pixels])

        if any(correction.is_undone for correction in corrections):
            # The noise was measured without the sensor's pattern of gains and offsets.
            dark, lit = (np.full((1, *box_shape(inside)), value) for value in (0.0, 1.0))
            offsets = pick(undo_corrections(dark, inside, corrections)[0])
            gains = pick(undo_corrections(lit, inside, corrections)[0]) - offsets
            variances = self._noise.variance((brightness - offsets) / gains) * gains**2
        else:
            variances = self._noise.variance(brightness)
        if self.analysis.noise_map is not None:
            variances = variances * pick(self.analysis.noise_map.crop_component(0, inside)) ** 2
        for correction in corrections:
            if isinstance(correction, NoisyPixels):
                variances = variances + pick(correction.excess[inside])
        return np.asarray(variances)


def _extend(plane: Array, inside: Box, box: Box) -> Array:
    """Return a `box` of a plane that is known only `inside` another, with NaN elsewhere."""
    if inside == box:
        return plane
    extended = np.full(box_shape(box), np.nan)
    shared = intersect_boxes(inside, box)
    if min(box_shape(shared)) > 0:
        extended[relative_box(shared, box)] = plane[relative_box(shared, inside)]
    return extended
