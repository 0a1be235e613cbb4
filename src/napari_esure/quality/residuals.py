"""Whether what was removed from the raw input looks like the noise, and not like the specimen.

The residual is cut into Haar wavelets. At no scale may it have more variance than the noise has there. That test
passes if σ is so wrong that the specimen fits into it, so the residual must not resemble the result either.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy import ndimage

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.corrections.evidence import SIGNIFICANT
from napari_esure.data.array_types import Array
from napari_esure.data.correction import CorrectedPlanes
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box, Stack
from napari_esure.noise.model import NoiseModel

MAX_VARIANCE_RATIO = 1.15  # of the residual to the noise; pure noise has at most 1, and the rest allows for error in σ
# The fraction of the residual's variance that may be a copy of the result's detail. Every denoiser shrinks faint
# detail, which gave up to 0.06 in fine textures with the right σ.
MAX_RESEMBLANCE = 0.08
MIN_RESULT_POWER = 0.05  # of the residual's, at one scale; a result with less holds only leftover noise there
SCALES = (2, 4, 8, 16, 32, 64)  # the sides of the wavelets, in pixels
PHOTON_VARIANCE_FLOOR = 0.02  # of one photon's variance; it keeps the darkest pixels from dominating
RMSE_SIDE = 768  # pixels, of the windows in which the true error is measured
MAX_RMSE_WINDOWS = 16  # for speed

# The three Haar wavelets of a scale, as the signs of a square's quadrants.
_WAVELETS = np.array([[[1, 1], [-1, -1]], [[1, -1], [1, -1]], [[1, -1], [-1, 1]]])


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
    """The raw input less the result, held against the noise model.

    Attributes
    ----------
    overall : float
        Its variance as a fraction of the noise's. What was removed on evidence is not counted.
    coarse : float
        The same at the scale where it is largest, less what chance explains.
    scale : int
        That scale, in pixels.
    resemblance : float
        The fraction of its variance that follows the result's own detail.
    roughness : float
        The power of the result's finest detail over the input's. Removing noise makes it less than 1.
    brightness : float
        The fraction by which the mean of a window changed, on average.
    removals : tuple of Removal
        What each kind of correction took.
    """

    overall: float
    coarse: float
    scale: int
    resemblance: float
    roughness: float
    brightness: float
    removals: tuple[Removal, ...] = ()

    @property
    def passed(self) -> bool:
        return max(self.overall, self.coarse) < MAX_VARIANCE_RATIO and self.resemblance < MAX_RESEMBLANCE

    @property
    def forced(self) -> list[Removal]:
        """What was removed without evidence that it is a fault."""
        return [removal for removal in self.removals if removal.is_forced]


def true_rmse(analyses: Sequence[ChannelAnalysis], result: Stack, reference: Stack) -> float:
    """Return the error against a clean image, per component, and on at most some millions of pixels a channel."""
    total = 0.0
    count = 0
    for analysis in analyses:
        for (index,), box in islice(shuffle_parts(analysis.channel, RMSE_SIDE), MAX_RMSE_WINDOWS):
            restored, clean = (
                analysis.channel.uncorrected().in_stack(stack).read(index, box) for stack in (result, reference)
            )
            stored = [analysis.channel.encoding.encode(plane) for plane in (restored, clean)]
            total += np.nansum(np.abs(stored[0] - stored[1]) ** 2)
            count += int(np.isfinite(restored - clean).sum())
    return float(np.sqrt(total / max(count, 1)))


@dataclass
class _Band:
    """Sums over the coefficients of one wavelet at one scale, in units of the local σ."""

    count: int = 0
    residual: float = 0.0  # squares, without what was removed on evidence
    fourth_powers: float = 0.0
    taken: float = 0.0  # squares of all that was taken from the raw input
    result: float = 0.0  # squares of the result's detail
    product: float = 0.0  # of those two

    def add(self, residual: Array, taken: Array, result: Array) -> None:
        self.count += len(residual)
        self.residual += residual @ residual
        self.fourth_powers += np.square(residual) @ np.square(residual)
        self.taken += taken @ taken
        self.result += result @ result
        self.product += taken @ result

    @property
    def least_variance(self) -> float:
        """The residual's variance, less what chance may have added to it."""
        scatter = math.sqrt(max(self.fourth_powers - self.residual**2 / self.count, 0))
        return (self.residual - SIGNIFICANT * scatter) / self.count

    @property
    def explained(self) -> float:
        """The sum of squares that a multiple of the result explains."""
        if self.product <= 0 or self.result <= MIN_RESULT_POWER * self.taken:
            return 0.0
        return self.product**2 / self.result


class Residuals:
    """Collects windows of one channel. The residual is judged on the first component."""

    def __init__(self, analysis: ChannelAnalysis) -> None:
        self._analysis = analysis
        self._bands: dict[tuple[int, int], _Band] = defaultdict(_Band)
        self._pixels = 0
        self._squares = 0.0
        self._light = 0.0
        self._lost_light = 0.0
        self._removed_squares: dict[str, float] = defaultdict(float)
        self._removed_pixels: dict[str, int] = defaultdict(int)
        self._forced: set[str] = set()

    def add(self, box: Box, planes: CorrectedPlanes, expected: Array) -> None:
        """Add a window of some planes. `expected` is the mean of the corrected data, if the result is true."""
        known = ~planes.invalid & np.isfinite(expected[:, 0])
        if self._analysis.keeps_outliers:  # the result holds them, and the corrected data do not
            known &= ~planes.filled
        expected = np.where(planes.invalid[:, None], np.nan, expected)  # and not a mark, which may be huge
        differences = np.where(known[:, None], planes.values - expected, 0)
        self._lost_light += np.abs(differences.sum((1, 2, 3))).sum()
        self._light += np.abs(expected).sum(where=known[:, None])

        residual = np.where(known, differences[:, 0], np.nan)
        taken = residual.copy()
        for correction, before, after in planes.steps:
            if correction.is_undone or (correction.fills and self._analysis.keeps_outliers):
                continue
            change = np.where(known, before - after, 0)
            self._removed_squares[correction.name] += np.sum(change**2)
            self._removed_pixels[correction.name] += int(np.count_nonzero(change))
            if correction.is_forced:
                self._forced.add(correction.name)
            if correction.component == 0 and correction.is_forced:
                residual += change
            if correction.component == 0 and not correction.fills:  # a few huge outliers would drown the rest
                taken += change

        sigma = self._local_sigma(expected[:, 0], box)
        self._pixels += int(known.sum())
        self._squares += np.nansum(np.square(residual / sigma))
        for key, coefficients in _transform(np.stack([residual, taken, expected[:, 0]]), sigma):
            self._bands[key].add(*coefficients)

    def check(self) -> ResidualCheck | None:
        """Return the figures, or None if the windows were too small."""
        bands = {key: band for key, band in self._bands.items() if band.count > SIGNIFICANT**2}
        if not bands:
            return None
        model = self._analysis.noise[0]
        ratio, scale = max((band.least_variance / _noise_variance(model, *key), key[0]) for key, band in bands.items())
        taken = sum(band.taken for band in bands.values())
        finest = [band for (side, _), band in bands.items() if side == SCALES[0]]
        input_power = sum(band.result + 2 * band.product + band.taken for band in finest)
        return ResidualCheck(
            overall=float(self._squares / self._pixels),
            coarse=max(float(ratio), 0.0),
            scale=scale,
            resemblance=float(sum(band.explained for band in bands.values()) / taken) if taken else 0.0,
            roughness=float(sum(band.result for band in finest) / input_power) if input_power > 0 else 0.0,
            brightness=self._lost_light / self._light if self._light else 0.0,
            removals=tuple(self._list_removals()),
        )

    def _list_removals(self) -> Iterator[Removal]:
        values = self._pixels * len(self._analysis.noise)
        for name, squares in self._removed_squares.items():
            if squares > 0:
                fraction = min(self._removed_pixels[name] / values, 1.0)
                yield Removal(name, math.sqrt(squares / values), fraction, name in self._forced)

    def _local_sigma(self, mean: Array, box: Box) -> Array:
        model = self._analysis.noise[0]
        if model.traits.has_typical_sigma:
            mean = ndimage.uniform_filter(np.nan_to_num(mean), (1, 3, 3))
        variance = model.variance(mean)
        if self._analysis.noise_map is not None:
            variance = variance * self._analysis.noise_map.at(box)[0] ** 2
        floor = model.row_sigma**2 + model.column_sigma**2 + PHOTON_VARIANCE_FLOOR * model.photon_value**2
        return np.asarray(np.sqrt(variance + floor + np.finfo(float).tiny))


def _transform(images: Array, sigma: Array) -> Iterator[tuple[tuple[int, int], Array]]:
    """Yield each scale and wavelet with the images' known coefficients, as (image, place), over the local σ."""
    means = np.concatenate([images, sigma[None] ** 2])
    for scale in SCALES:
        rows, columns = (side // 2 for side in means.shape[-2:])
        if min(rows, columns) == 0:
            return
        quadrants = np.stack([means[..., y : 2 * rows : 2, x : 2 * columns : 2] for y, x in np.ndindex(2, 2)])
        means = quadrants.mean(0)
        is_known = np.isfinite(means).all(0)
        scaled = quadrants[:, :-1, is_known] * (scale / 4 / np.sqrt(means[-1, is_known]))
        for number, signs in enumerate(_WAVELETS):
            yield (scale, number), np.tensordot(signs.ravel(), scaled, 1)


def _noise_variance(model: NoiseModel, scale: int, wavelet: int) -> float:
    """Return the variance that the noise gives a wavelet's coefficient, over that of a pixel."""
    kernel = np.kron(_WAVELETS[wavelet], np.ones((scale // 2,) * 2)) / scale
    correlated = np.sum(kernel * ndimage.convolve(kernel, model.autocorrelation, mode="constant"))
    rows = model.row_sigma**2 * np.sum(kernel.sum(1) ** 2)
    columns = model.column_sigma**2 * np.sum(kernel.sum(0) ** 2)
    # A spectrum is least certain where it is weak, so none is taken for weaker than white noise's.
    stripes = model.row_sigma**2 + model.column_sigma**2
    return float((max(correlated, 1) * model.sigma**2 + rows + columns) / (model.sigma**2 + stripes))
