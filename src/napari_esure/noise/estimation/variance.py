"""Measuring the variance of the noise as a function of brightness, and fitting a line or a parabola to it.

The image's blocks of 8 × 8 pixels (see `blocks.py`) are sorted into bins of brightness. A block's energy (its mean
squared cosine coefficient) in a fine band of frequencies measures the noise, and its energy in a coarser band reveals
texture. The flat blocks of a bin, those with the least texture, give its variance. Each family (kind) of noise then
fits its own law to the curve.

A texture's *leak* is the fraction of its coarser energy that reaches the fine band too. `OVERLAP` is the number of
overlapping blocks that are worth one independent block. Tiny constants such as 1e-300 only keep a division finite.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation.blocks import FINE_BAND_SIZE, MIN_POWER, OVERLAP, Bands, BlockStatistics

# The constants are empirical unless a derivation is given.

# The bins of brightness. More bins follow the curve better, but each is noisier.
MAX_BINS = 24  # the bins hold equal numbers of blocks
BLOCKS_PER_BIN = 96  # fewer bins are used if they would hold fewer blocks than this
BRIGHT_HALVINGS = 4  # times that the brightest bin is halved, since rare bright blocks cover a wide range
MIN_BLOCKS_IN_BIN = 36  # a bin is not split off if it would hold fewer

# Choosing the flat blocks of a bin.
QUIET_FRACTION = 0.2  # this fraction of the blocks, those with the lowest coarser energy, is always taken to be flat
FLAT_ROUNDS = 3  # times that the variance is measured in the flat blocks, and used to admit more blocks
# A block is admitted if its coarser energy is at most this many times the noise's variance. In Gaussian noise that
# energy scatters by √(2 / 28) = 0.27, so about 70% of the blocks without texture are admitted.
FLAT_RATIO = 1.15
FLAT_RATIO_PER_SKEWNESS = 0.9  # is added to that for each unit of skewness, since skewed noise scatters more

# The relative standard error of a bin's variance.
SKEWNESS_DIVISOR = 16  # the squared skewness over this adds to the relative variance of a block's energy
MIN_RELATIVE_ERROR = 0.02  # the part of the error that no number of blocks averages away
# Texture adds this times log(1 + texture) to the error, even if none is seen to leak into the fine band.
ERROR_PER_TEXTURE = 0.02
MAX_TEXTURE_ERROR = 2  # bounds the whole error that texture adds
# The log variance is lowered by this many times that error, since noise left in is better than texture lost.
TEXTURE_DISCOUNT = 2
MAX_LEAK = 0.5  # bounds the fraction of a texture's coarser energy that is taken to reach the fine band
MIN_BLOCKS_FOR_LEAK = 6  # the leak is measured between thirds of a bin, which need two blocks each
CELL_ERROR = 0.04  # the relative error of a bin whose variance comes from the trained noise estimator

# Clipping at either end of the range, which narrows the noise.
MAX_CLIPPED_FRACTION = 0.02  # a bin is clipped if more of its pixels than this lie at one end
MIN_UNCLIPPED_BINS = 4  # this many are needed for a first line, by which the dark clipped bins are judged
MIN_KEPT_VARIANCE = 0.9  # a dark clipped bin is still fitted if it has this fraction of that line's variance

# Robust fitting.
CAUCHY_SCALE = 2  # standard errors of deviation at which Cauchy's loss halves the weight of a bin
FIT_ROUNDS = 8  # the number of iterations of reweighted least squares
# The range of variances that counts, as a factor. In a fit, no variance counts as less than the typical one over this
# factor, so that dark bins get a bounded weight. In the mean that gives the typical variance, none counts as more than
# the median times this factor.
VARIANCE_RANGE = 30
CACHED_LINES = 8  # results of `fit_line` that are kept, since each family of noise asks for the same few lines

MAX_SKEW_BLOCKS = 8000  # the third moment is measured in this many blocks, which give the skewness to within 0.01

# The values of `VarianceCurve.clipping`.
CLIPPED_AT_BOTTOM = -1
UNCLIPPED = 0
CLIPPED_AT_TOP = 1


class Moments(NamedTuple):
    """The moments of the pixels within some blocks, averaged over the blocks.

    Attributes
    ----------
    variance, third
        The second and the third central moment.
    third_error
        The standard error of the third.
    """

    variance: float
    third: float
    third_error: float

    @classmethod
    def from_blocks(cls, blocks: Array) -> "Moments":
        """Measure overlapping blocks of the shape (block, y, x)."""
        thirds = third_moment(blocks)
        error = thirds.std() * np.sqrt(OVERLAP / len(thirds))
        return cls(float(blocks.var(axis=(1, 2)).mean()), float(thirds.mean()), float(error))


@dataclass(frozen=True, eq=False)
class VarianceCurve:
    """The noise's variance in each bin of brightness, darkest first, and what else the blocks showed.

    Attributes
    ----------
    brightness, variance
        The mean and the noise's variance of each bin's flat blocks, in the data's units.
    error
        The relative standard error of each variance.
    count
        The number of blocks in each bin.
    clipping
        For each bin, `CLIPPED_AT_BOTTOM`, `UNCLIPPED` or `CLIPPED_AT_TOP`.
    is_flat
        For each block, whether it was used.
    negative_fraction
        The fraction of all pixels that are negative.
    photon_value
        The value of one photon, if the pixels look like counts of them.
    moments
        The moments of the flat blocks.
    unevenness
        The relative scatter of the flat blocks' spectrum about the noise's, beyond what sampling explains.
    """

    brightness: Array
    variance: Array
    error: Array
    count: Array
    clipping: Array
    is_flat: Array
    negative_fraction: float
    photon_value: float | None
    moments: Moments
    unevenness: float

    def select_dimmer_half(self) -> "VarianceCurve":
        """Return the curve with only the darker half of its bins."""
        half = slice((len(self.brightness) + 1) // 2)
        return replace(
            self,
            brightness=self.brightness[half],
            variance=self.variance[half],
            error=self.error[half],
            count=self.count[half],
            clipping=self.clipping[half],
        )

    def chi_squared(self, variance: Array | float) -> float:
        """Return how badly a model's variance in each bin fits the curve.

        It is Cauchy's loss ``c² Σ log(1 + z² / c²)``, where z is the deviation in standard errors and c is
        `CAUCHY_SCALE`. That is χ² for small deviations, but a few textured or clipped bins do not dominate it.
        """
        min_variance = _typical_variance(self.variance) / VARIANCE_RANGE + 1e-300
        deviation = (self.variance - variance) / (self.error * np.maximum(self.variance, variance).clip(min_variance))
        return float(np.log1p(deviation**2 / CAUCHY_SCALE**2).sum() * CAUCHY_SCALE**2)


def measure_curve(blocks: BlockStatistics, bands: Bands, skewness: Array | float = 0.0) -> VarianceCurve:
    """Measure the variance by brightness, in the flat blocks.

    Parameters
    ----------
    blocks
        The image's blocks.
    bands
        The fine and the coarser band of frequencies, for the noise's correlation.
    skewness
        The noise's skewness, in each block or in all. The energy of skewed noise scatters more widely, and the
        variance would read low if that scatter were cut off as texture.
    """
    fine, coarser = bands.energies(blocks.squares)
    skewness = np.broadcast_to(skewness, blocks.mean.shape)
    is_flat = np.zeros(len(blocks.mean), bool)
    rows = []
    for members in _sort_into_bins(blocks.mean):
        members = members[np.argsort(coarser[members], kind="stable")]
        flat = members[: _count_flat(fine[members], coarser[members], skewness[members].mean())]
        leak = _measure_leak(fine[members], coarser[members])
        variance, error = _measure_variance(fine[flat], coarser[flat], skewness[flat].mean(), leak)
        rows.append((blocks.mean[flat].mean(), variance, error, len(members), _find_clipping(blocks, members)))
        is_flat[flat] = True
    brightness, variances, errors, counts, clipping = np.array(rows).T
    return VarianceCurve(
        brightness=brightness,
        variance=variances,
        error=errors,
        count=counts,
        clipping=clipping,
        is_flat=is_flat,
        negative_fraction=blocks.negative_fraction,
        photon_value=blocks.photon_value,
        moments=Moments.from_blocks(blocks.values[is_flat][:MAX_SKEW_BLOCKS]),
        unevenness=_measure_unevenness(blocks.squares[is_flat], bands),
    )


def make_curve_from_cells(brightness: Array, log_variance: Array, direct: VarianceCurve) -> VarianceCurve:
    """Bin the trained estimator's answers for each cell (a small square of the image) into a curve.

    What only the pixels show, such as their moments, is taken from the `direct` curve, which `measure_curve` gave.
    """
    bins = _sort_into_bins(brightness)
    return replace(
        direct,
        brightness=np.array([brightness[members].mean() for members in bins]),
        variance=np.array([np.exp(log_variance[members]).mean() for members in bins]),
        error=np.full(len(bins), CELL_ERROR),
        count=np.array([len(members) for members in bins], float),
        clipping=np.full(len(bins), UNCLIPPED, float),
        photon_value=None,
    )


def third_moment(blocks: Array) -> Array:
    """Return the third central moment of the noise in each block (block, y, x).

    It is measured on each pixel's difference from the mean of its eight neighbours, which a smooth specimen lacks.
    """
    rows = blocks[:, :-2] + blocks[:, 1:-1] + blocks[:, 2:]
    sums = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    detail = (9 * blocks[:, 1:-1, 1:-1] - sums) / 8
    sum_of_cubed_weights = 1 - 8 / 8**3  # the filter multiplies a third moment by this
    return np.asarray((detail * detail * detail).mean((1, 2)) / sum_of_cubed_weights)


def _sort_into_bins(brightness: Array) -> list[Array]:
    """Return the indices of the blocks in each bin. The bins are of equal size, but the brightest is cut finer."""
    total = len(brightness)
    bin_count = int(np.clip(total // BLOCKS_PER_BIN, 1, MAX_BINS))
    even_edges = np.arange(1, bin_count) / bin_count
    bright_edges = 1 - 0.5 ** np.arange(1, BRIGHT_HALVINGS + 1) / bin_count
    edges = np.concatenate([even_edges, bright_edges])
    cuts = [int(edge * total) for edge in edges if (1 - edge) * total >= MIN_BLOCKS_IN_BIN]
    return np.split(np.argsort(brightness, kind="stable"), cuts)


def _count_flat(fine: Array, coarser: Array, skewness: float) -> int:
    """Return how many of some blocks are flat. They are given in order of their `coarser` energy."""
    quiet_limit = coarser[int(QUIET_FRACTION * (len(coarser) - 1))]
    count = np.searchsorted(coarser, quiet_limit, "right")
    for _ in range(FLAT_ROUNDS):
        limit = fine[:count].mean() * (FLAT_RATIO + FLAT_RATIO_PER_SKEWNESS * skewness)
        count = max(count, np.searchsorted(coarser, limit, "right"))
    return int(count)


def _measure_leak(fine: Array, coarser: Array) -> float:
    """Return the fraction of a texture's coarser energy that reaches the fine band. It is 0 if optics blur the texture.

    The blocks are given in order of their coarser energy. The leak is the slope from their lowest third to the next.
    """
    count = len(coarser)
    if count < MIN_BLOCKS_FOR_LEAK:
        return 0.0
    lowest = slice((count + 2) // 3)
    middle = slice(lowest.stop, count - count // 3)
    coarser_rise = coarser[middle].mean() - coarser[lowest].mean()
    fine_rise = fine[middle].mean() - fine[lowest].mean()
    slope = float(fine_rise / (coarser_rise + 1e-300))
    return min(max(slope, 0.0), MAX_LEAK)


def _measure_variance(fine: Array, coarser: Array, skewness: float, leak: float) -> tuple[float, float]:
    """Return the noise's variance and its relative standard error, from the energies of a bin's flat blocks."""
    variance = fine.mean()
    texture = max(coarser.mean() / (variance + 1e-300) - 1.0, 0)  # the coarser band's relative excess of energy
    texture_error = min(texture * leak + ERROR_PER_TEXTURE * np.log1p(texture), MAX_TEXTURE_ERROR)
    variance *= np.exp(-TEXTURE_DISCOUNT * texture_error)
    sampling_variance = OVERLAP * (2 / FINE_BAND_SIZE + skewness**2 / SKEWNESS_DIVISOR) / len(fine)
    return variance, np.sqrt(sampling_variance + MIN_RELATIVE_ERROR**2 + texture_error**2)


def _find_clipping(blocks: BlockStatistics, members: Array) -> int:
    if blocks.at_top[members].mean() > MAX_CLIPPED_FRACTION:
        return CLIPPED_AT_TOP
    if blocks.at_bottom[members].mean() > MAX_CLIPPED_FRACTION:
        return CLIPPED_AT_BOTTOM
    return UNCLIPPED


def _measure_unevenness(squares: Array, bands: Bands) -> float:
    """Return the relative scatter of the fine band's power about the noise's spectrum, beyond that of sampling.

    A specimen's own grain passes for noise, but rarely has the same spectrum. The variance is uncertain by this much.
    """
    fine_band = bands.ranking[:FINE_BAND_SIZE]
    power = squares[:, fine_band] / np.maximum(bands.power[fine_band], MIN_POWER)
    fractions = power / (power.mean(axis=1, keepdims=True) + 1e-300)  # so that bright blocks count as dim ones do
    sampling_variance = OVERLAP * 2 / len(squares)
    return float(np.sqrt(max(fractions.mean(axis=0).var(ddof=1) - sampling_variance, 0)))


def _typical_variance(variances: Array, weights: Array | None = None) -> float:
    """Return the mean of the variances, each capped so that a few bins of outliers or sharp spots do not dominate."""
    cap = VARIANCE_RANGE * np.median(variances) or np.inf
    return float(np.average(np.minimum(variances, cap), weights=weights))


@functools.lru_cache(CACHED_LINES)
def fit_line(curve: VarianceCurve, sloped: bool, gain: float | None = None) -> tuple[float, float]:
    """Fit ``variance = gain * brightness + intercept`` robustly.

    Saturated bins are left out, and so are dark ones that clipping has narrowed.

    Parameters
    ----------
    curve
        The measured variances.
    sloped
        Whether the slope is fitted. If not, the slope is 0. This is ignored if `gain` is given.
    gain
        The slope, if it is known. Only the intercept is then fitted.

    Returns
    -------
    gain, intercept : float
        In the data's units. A fitted gain is never negative.
    """
    fixed_slope = gain
    if gain is None and not sloped:
        fixed_slope = 0.0
    is_usable = curve.clipping == UNCLIPPED
    if is_usable.sum() >= MIN_UNCLIPPED_BINS:
        line = np.polyval(_fit_robust_line(curve, is_usable, fixed_slope), curve.brightness)
        is_usable |= (curve.clipping == CLIPPED_AT_BOTTOM) & (curve.variance > MIN_KEPT_VARIANCE * line)
    else:
        is_saturated = curve.clipping == CLIPPED_AT_TOP
        is_usable = ~is_saturated | is_saturated.all()
    return _fit_robust_line(curve, is_usable, fixed_slope)


def _fit_robust_line(curve: VarianceCurve, is_usable: Array, fixed_slope: float | None) -> tuple[float, float]:
    """Return the slope and the intercept that minimise Cauchy's loss, by iteratively reweighted least squares."""
    x = curve.brightness[is_usable]
    y = curve.variance[is_usable]
    error = curve.error[is_usable]
    min_variance = _typical_variance(y, curve.count[is_usable]) / VARIANCE_RANGE + 1e-150
    fitted = _choose_starting_line(x, y, error, min_variance, fixed_slope)
    slope = fixed_slope or 0.0
    for _ in range(FIT_ROUNDS):
        std = error * np.maximum(fitted, min_variance)
        weight = (min_variance / std) ** 2 / (1 + ((y - fitted) / (CAUCHY_SCALE * std)) ** 2)
        weight /= weight.sum()
        x_mean = weight @ x
        y_mean = weight @ y
        if fixed_slope is None and np.ptp(x) > 0:
            covariance = weight @ ((x - x_mean) * (y - y_mean))
            slope = max(float(covariance / (weight @ (x - x_mean) ** 2)), 0.0)
        fitted = y_mean + slope * (x - x_mean)
    return slope, float(y_mean - slope * x_mean)


def _choose_starting_line(x: Array, y: Array, error: Array, min_variance: float, fixed_slope: float | None) -> Array:
    """Return the values at x of the best line through two bins, or through one bin if the slope is fixed.

    x and y are the bins' brightness and variance. A fit that starts from this line gives outlying bins little weight.
    """
    if fixed_slope is None:
        runs = np.subtract.outer(x, x)
        rises = np.subtract.outer(y, y)
        slopes = (rises / np.where(runs, runs, np.inf)).clip(0)
    else:
        slopes = np.full((len(x), 1), fixed_slope)
    lines = (y[:, None, None] + slopes[..., None] * (x - x[:, None, None])).reshape(-1, len(x))
    deviations = (y - lines) / (error * np.maximum(y, lines).clip(min_variance))
    losses = np.log1p((deviations / CAUCHY_SCALE) ** 2).sum(1)
    return np.asarray(lines[losses.argmin()])


def fit_looks(curve: VarianceCurve) -> float:
    """Fit speckle's law ``variance = brightness² / looks``. Return the looks, which are infinite without any noise."""
    is_lit = (curve.brightness > 0) & (curve.variance > 0)
    if not is_lit.any():
        return np.inf
    log_ratios = np.log(curve.variance[is_lit] / curve.brightness[is_lit] ** 2)
    return float(np.exp(-np.average(log_ratios, weights=curve.error[is_lit] ** -2)))
