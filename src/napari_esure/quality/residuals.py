"""Check that the residual, which is what denoising removed from the input, looks like noise and not like the specimen.

The residual is split into Haar wavelets. At no scale may it have more variance than the noise has there. That test
alone would pass if σ were so high that the specimen fitted into it, so the residual must not resemble the result
either.

Corrections of a detector's faults, such as hot pixels or stripes, also remove something, which is reported separately.
A correction counts in the test of the variance only if it was forced: asked for by the user, without evidence of a
fault.

A component is one of a pixel's real values, such as one colour of RGB. A window is a rectangle of some planes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.corrections.evidence import SIGNIFICANT_Z_SCORE
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Index
from napari_esure.data.correction import CorrectedPlanes
from napari_esure.data.stack import Box
from napari_esure.noise.model import NoiseModel

# The test of the variance.
WAVELET_SCALES = (2, 4, 8, 16, 32, 64)  # the sides of the wavelets, in pixels
MAX_VARIANCE_RATIO = 1.15  # of the residual to the noise; pure noise has at most 1, and the rest allows for error in σ
PHOTON_VARIANCE_FLOOR = 0.02  # in photons², added to each variance; it keeps the darkest pixels from dominating

# The test of the resemblance. Every denoiser shrinks faint detail, so even with the right σ the residual of a fine
# texture has a resemblance of 0.06.
MAX_RESEMBLANCE = 0.08  # the fraction of the residual's variance that may be a copy of the result's detail
# At a scale where the result has less than this fraction of the residual's power, it holds only leftover noise, and
# no resemblance is counted.
MIN_RESULT_POWER = 0.05

# The three Haar wavelets of a scale, as the signs of a square's quadrants.
_WAVELET_SIGNS = {
    "horizontal": np.array([[1, 1], [-1, -1]]),
    "vertical": np.array([[1, -1], [1, -1]]),
    "diagonal": np.array([[1, -1], [-1, 1]]),
}


@dataclass(frozen=True)
class Removal:
    """What the corrections of one kind took from the raw input.

    Attributes
    ----------
    name : str
        The kind of fault.
    rms : float
        The RMS of the change, over all pixels.
    fraction : float
        The fraction of the pixels that it changed.
    is_forced : bool
        Whether some of it was taken on request alone, without evidence that it is a fault.
    """

    name: str
    rms: float
    fraction: float
    is_forced: bool


@dataclass(frozen=True)
class ResidualCheck:
    """The residual, which is the raw input less the result, compared with the noise model.

    Attributes
    ----------
    variance_ratio : float
        The residual's variance as a fraction of the noise's. Faults that were corrected on evidence are not counted.
    worst_variance_ratio : float
        A lower confidence bound on that ratio, at the wavelet scale where the bound is largest.
    worst_scale : int
        That scale, in pixels.
    resemblance : float
        The fraction of the residual's variance that follows the result's own detail.
    roughness : float
        The power of the result's finest detail over the input's. Removing noise makes it less than 1.
    brightness_change : float
        The fraction by which the mean of a window changed, on average.
    removals : tuple of Removal
        What each kind of correction took.
    """

    variance_ratio: float
    worst_variance_ratio: float
    worst_scale: int
    resemblance: float
    roughness: float
    brightness_change: float
    removals: tuple[Removal, ...] = ()

    @property
    def looks_like_noise(self) -> bool:
        """Whether the residual passes both tests: of its variance, and of its resemblance to the result."""
        return not self.exceeds_noise and self.resemblance < MAX_RESEMBLANCE

    @property
    def exceeds_noise(self) -> bool:
        """Whether the residual has more variance than the noise, over all or at any scale."""
        return not max(self.variance_ratio, self.worst_variance_ratio) < MAX_VARIANCE_RATIO

    @property
    def forced_removals(self) -> list[Removal]:
        """What was removed without evidence that it is a fault."""
        return [removal for removal in self.removals if removal.is_forced]


class _Wavelet(NamedTuple):
    scale: int  # its side, in pixels
    direction: str  # its key in `_WAVELET_SIGNS`


@dataclass
class _Band:
    """Sums over the coefficients of one wavelet, in units of the local σ.

    There are three images. `result` is the denoised one. `removed` is what was taken from the raw input, apart from
    replaced outliers. `residual` is what denoising and any forced corrections took, without the other corrections.
    """

    count: int = 0
    residual_squares: float = 0.0
    residual_fourth_powers: float = 0.0
    removed_squares: float = 0.0
    result_squares: float = 0.0
    removed_times_result: float = 0.0

    def add(self, residual: Array, removed: Array, result: Array) -> None:
        self.count += len(residual)
        self.residual_squares += residual @ residual
        self.residual_fourth_powers += np.square(residual) @ np.square(residual)
        self.removed_squares += removed @ removed
        self.result_squares += result @ result
        self.removed_times_result += removed @ result

    @property
    def min_variance(self) -> float:
        """A lower confidence bound on the residual's variance."""
        standard_error = math.sqrt(max(self.residual_fourth_powers - self.residual_squares**2 / self.count, 0))
        return (self.residual_squares - SIGNIFICANT_Z_SCORE * standard_error) / self.count

    @property
    def explained_squares(self) -> float:
        """The part of `removed_squares` that a positive multiple of the result explains."""
        if self.removed_times_result <= 0 or self.result_squares <= MIN_RESULT_POWER * self.removed_squares:
            return 0.0
        return self.removed_times_result**2 / self.result_squares

    @property
    def input_squares(self) -> float:
        """The sum of squares of the input, which is the result plus what was removed."""
        return self.result_squares + 2 * self.removed_times_result + self.removed_squares


class ResidualAccumulator:
    """Sums over windows of one channel, from which its residual is checked. Only the first component is tested."""

    def __init__(self, analysis: ChannelAnalysis) -> None:
        self._analysis = analysis
        self._bands: dict[_Wavelet, _Band] = defaultdict(_Band)
        self._pixel_count = 0
        self._residual_squares = 0.0
        self._flux = 0.0  # the summed intensity of the result
        self._flux_change = 0.0  # by how much each plane's summed intensity differs from the input's, in total
        # The keys of these are the names of the corrections.
        self._corrected_squares: dict[str, float] = defaultdict(float)
        self._corrected_pixels: dict[str, int] = defaultdict(int)
        self._forced_names: set[str] = set()

    def add(self, indices: Sequence[Index], box: Box, planes: CorrectedPlanes, expected: Array) -> None:
        """Add a window of some planes.

        `expected` is the mean that the corrected data would have if the result were true, as (plane, component, y, x).
        """
        valid = ~planes.invalid & np.isfinite(expected[:, 0])
        if self._analysis.keeps_outliers:  # they are put back in the result, but `planes.values` has them replaced
            valid &= ~planes.replaced
        expected = np.where(planes.invalid[:, None], np.nan, expected)  # a no-data value there may be huge
        differences = np.where(valid[:, None], planes.values - expected, 0)
        self._flux_change += np.abs(differences.sum((1, 2, 3))).sum()
        self._flux += np.abs(expected).sum(where=valid[:, None])

        result = expected[:, 0]
        residual = np.where(valid, differences[:, 0], np.nan)
        removed = residual.copy()
        for correction, before, after in planes.steps:
            # Some corrections only help the network, and are reversed afterwards. They remove nothing in the end.
            is_in_result = correction.is_undone or (correction.replaces_pixels and self._analysis.keeps_outliers)
            if is_in_result:
                continue
            change = np.where(valid, before - after, 0)
            self._corrected_squares[correction.name] += np.sum(change**2)
            self._corrected_pixels[correction.name] += int(np.count_nonzero(change))
            if correction.is_forced:
                self._forced_names.add(correction.name)
            if correction.component == 0 and correction.is_forced:
                residual += change
            if correction.component == 0 and not correction.replaces_pixels:  # a few huge outliers would drown the rest
                removed += change

        sigma = self._local_sigma(result, indices, box)
        self._pixel_count += int(valid.sum())
        self._residual_squares += np.nansum(np.square(residual / sigma))
        for wavelet, coefficients in _haar_transform(np.stack([residual, removed, result]), sigma):
            of_residual, of_removed, of_result = coefficients
            self._bands[wavelet].add(of_residual, of_removed, of_result)

    def check(self) -> ResidualCheck | None:
        """Return the check of all windows so far, or None if they were too small."""
        # The relative standard error of a variance from n coefficients is over 1 / √n. So with fewer than z² of them,
        # the lower confidence bound is not above 0.
        bands = {wavelet: band for wavelet, band in self._bands.items() if band.count > SIGNIFICANT_Z_SCORE**2}
        if not bands:
            return None
        model = self._analysis.noise[0]
        worst_ratio, worst_scale = max(
            (band.min_variance / _noise_variance(model, wavelet), wavelet.scale) for wavelet, band in bands.items()
        )
        removed_power = sum(band.removed_squares for band in bands.values())
        explained_power = sum(band.explained_squares for band in bands.values())
        finest = [band for wavelet, band in bands.items() if wavelet.scale == min(WAVELET_SCALES)]
        input_power = sum(band.input_squares for band in finest)
        result_power = sum(band.result_squares for band in finest)
        return ResidualCheck(
            variance_ratio=float(self._residual_squares / self._pixel_count),
            worst_variance_ratio=max(float(worst_ratio), 0.0),
            worst_scale=worst_scale,
            resemblance=float(explained_power / removed_power) if removed_power else 0.0,
            roughness=float(result_power / input_power) if input_power > 0 else 0.0,
            brightness_change=self._flux_change / self._flux if self._flux else 0.0,
            removals=tuple(self._list_removals()),
        )

    def _list_removals(self) -> Iterator[Removal]:
        value_count = self._pixel_count * len(self._analysis.noise)
        for name, squares in self._corrected_squares.items():
            if squares > 0:
                fraction = min(self._corrected_pixels[name] / value_count, 1.0)
                yield Removal(name, math.sqrt(squares / value_count), fraction, is_forced=name in self._forced_names)

    def _local_sigma(self, mean: Array, indices: Sequence[Index], box: Box) -> Array:
        """Return the noise's standard deviation, with that of any stripes, at each pixel of (plane, y, x)."""
        model = self._analysis.noise[0]
        # Unless the noise is multiplicative, its variance is taken at the mean brightness of 3 × 3 pixels.
        if model.traits.has_typical_sigma:
            mean = ndimage.uniform_filter(np.nan_to_num(mean), size=(1, 3, 3))
        variance = model.variance(mean)
        if self._analysis.noise_map is not None:
            variance = variance * self._analysis.noise_map.crop_planes(indices, box)[:, 0] ** 2
        # `row_sigma` and `column_sigma` are those of the stripes. `photon_value` is one photon in the data's units.
        constant_part = model.row_sigma**2 + model.column_sigma**2 + PHOTON_VARIANCE_FLOOR * model.photon_value**2
        return np.asarray(np.sqrt(variance + constant_part + np.finfo(float).tiny))


def _haar_transform(images: Array, sigma: Array) -> Iterator[tuple[_Wavelet, Array]]:
    """Yield each orthonormal Haar wavelet with its coefficients, divided by the local σ.

    `images` is (image, plane, y, x), and `sigma` is (plane, y, x). The coefficients are (image, position). A position
    at which any of the images has a NaN is left out.
    """
    means = images
    mean_variance = sigma**2
    for scale in WAVELET_SCALES:
        if min(means.shape[-2:]) < 2:
            return
        quadrants = _split_into_quadrants(means)
        means = quadrants.mean(axis=0)
        mean_variance = _split_into_quadrants(mean_variance).mean(axis=0)
        valid = np.isfinite(means).all(axis=0) & np.isfinite(mean_variance)
        # A quadrant is the mean of (scale / 2)² pixels, each of which the wavelet weights by 1 / scale.
        scaled = quadrants[:, :, valid] * (scale / 4 / np.sqrt(mean_variance[valid]))
        for direction, signs in _WAVELET_SIGNS.items():
            yield _Wavelet(scale, direction), np.tensordot(signs.ravel(), scaled, axes=1)


def _split_into_quadrants(images: Array) -> Array:
    """Return the four pixels of each whole 2 × 2 square of (..., y, x), along a new first axis."""
    rows, columns = (side // 2 for side in images.shape[-2:])
    return np.stack([images[..., y : 2 * rows : 2, x : 2 * columns : 2] for y, x in np.ndindex(2, 2)])


def _noise_variance(model: NoiseModel, wavelet: _Wavelet) -> float:
    """Return the variance that the noise gives a wavelet's coefficient, divided by the variance of a pixel."""
    quadrant = np.ones((wavelet.scale // 2, wavelet.scale // 2))
    kernel = np.kron(_WAVELET_SIGNS[wavelet.direction], quadrant) / wavelet.scale
    relative_power = np.sum(kernel * ndimage.convolve(kernel, model.autocorrelation, mode="constant"))
    # A spectrum is least certain where it is weak, so the power is taken to be at least 1, that of white noise.
    from_pixels = max(relative_power, 1) * model.sigma**2
    from_rows = model.row_sigma**2 * np.sum(kernel.sum(axis=1) ** 2)
    from_columns = model.column_sigma**2 * np.sum(kernel.sum(axis=0) ** 2)
    stripe_variance = model.row_sigma**2 + model.column_sigma**2
    return float((from_pixels + from_rows + from_columns) / (model.sigma**2 + stripe_variance))
