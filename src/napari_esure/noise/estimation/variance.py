"""How the variance of the noise depends on brightness."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.noise.estimation.blocks import FINE, VARIANCE_RANGE, Bands, BlockStatistics

# The figures are empirical choices unless a derivation is given.
# More bins follow the curve better, but each is noisier. The brightest is halved a few times, while blocks remain.
MAX_BINS, BLOCKS_A_BIN, BRIGHT_HALVINGS, MIN_IN_BIN = 24, 96, 4, 36
# A bin's quietest blocks are flat. In a few rounds others join, whose coarser energy is at most this many times the
# noise's, or more if that is skewed. In Gaussian noise it scatters by √(2 / 28) = 0.27, so about 70% do.
QUIET_SHARE, QUIET_ROUNDS, FLAT_RATIO, FLAT_RATIO_PER_SKEWNESS = 0.2, 3, 1.15, 0.9
# A bin's relative error. Overlapping blocks that are worth one independent block (white noise gives 3.3); the divisor
# of what squared skewness adds to a block's variance; and what no number of blocks averages away.
OVERLAP, SKEWNESS_DIVISOR, MIN_ERROR = 3, 16, 0.02
# Texture adds to it: a little even if none is seen to leak into the fine band, and at most so much. The leak is
# bounded too, and needs two blocks in each third of a bin.
DOUBT_PER_TEXTURE, MAX_DOUBT, MAX_LEAK, MIN_FOR_LEAK = 0.02, 2, 0.5, 6
# A bin is clipped if this share of its pixels is at an end of the range. Given enough unclipped bins for a line, a dark
# clipped one counts too if it keeps this share of the line's variance.
CLIPPED_SHARE, MIN_UNCLIPPED, MIN_KEPT = 0.02, 4, 0.9
# Fits are robust by Cauchy's loss, which halves a bin's weight at this many standard errors; and rounds of reweighting.
CAUCHY_SCALE, FIT_ROUNDS = 2, 8
CELL_ERROR = 0.04  # of the variance; how far the estimator's mean over many cells strays from the truth
MAX_SKEW_BLOCKS = 8000  # whose third moment is measured; they give the skewness to within 0.01


class Moments(NamedTuple):
    """The variance and the third moment of the pixels within some blocks, and the latter's standard error."""

    variance: float
    third: float
    third_error: float

    @classmethod
    def from_blocks(cls, blocks: Array) -> "Moments":
        thirds = third_moment(blocks)
        error = thirds.std() * np.sqrt(OVERLAP / len(thirds))
        return cls(float(blocks.var(axis=(1, 2)).mean()), float(thirds.mean()), float(error))


@dataclass(frozen=True, eq=False)
class VarianceCurve:
    """Variance by brightness, from the least textured blocks of each brightness."""

    brightness: Array
    variance: Array
    error: Array  # relative
    count: Array
    clipped: Array
    flat: Array  # which blocks were used
    negative: float  # the share of all pixels
    photon: float | None  # the value of one, if the values look like counts of them
    moments: Moments  # of the flat blocks
    unevenness: float  # of their spectrum; see `_unevenness`

    def dimmer_half(self) -> "VarianceCurve":
        bins = {name: getattr(self, name) for name in ("brightness", "variance", "error", "count", "clipped")}
        return replace(self, **{name: values[: (len(values) + 1) // 2] for name, values in bins.items()})

    def chi_squared(self, variance: Array | float) -> float:
        """Robust, so that a few textured or clipped bins do not decide between models."""
        least = _typical(self.variance) / VARIANCE_RANGE + 1e-300
        deviation = (self.variance - variance) / (self.error * np.maximum(self.variance, variance).clip(least))
        return float(np.log1p(deviation**2 / CAUCHY_SCALE**2).sum() * CAUCHY_SCALE**2)


def _typical(variances: Array, weights: Array | None = None) -> float:
    """Their mean, unless a few bins of outliers or sharp spots make that up."""
    return float(np.average(np.minimum(variances, VARIANCE_RANGE * np.median(variances) or np.inf), weights=weights))


def measure_curve(blocks: BlockStatistics, bands: Bands, skewness: Array | float = 0.0) -> VarianceCurve:
    """`skewness` is each block's skewness. The energy of skewed noise scatters more widely, and
    cutting that scatter off as texture would read low.
    """
    mean, at_top, at_bottom = blocks.mean, blocks.at_top, blocks.at_bottom
    fine, coarser = bands.energies(blocks.squares)
    skewness = np.broadcast_to(skewness, mean.shape)
    flat, rows = np.zeros(len(mean), bool), []
    for members in _bins(mean):
        members = members[np.argsort(coarser[members], kind="stable")]
        used = members[: _count_flat(fine[members], coarser[members], skewness[members].mean())]
        variance = fine[used].mean()
        texture = max(coarser[used].mean() / (variance + 1e-300) - 1.0, 0)
        leak = _leak(fine[members], coarser[members])
        doubt = min(texture * leak + DOUBT_PER_TEXTURE * np.log1p(texture), MAX_DOUBT)
        variance *= np.exp(-2 * doubt)  # leaning low: noise left in is better than texture taken out
        sampling = OVERLAP * (2 / FINE + skewness[used].mean() ** 2 / SKEWNESS_DIVISOR) / len(used)
        error = np.sqrt(sampling + MIN_ERROR**2 + doubt**2)
        clipped = int(at_top[members].mean() > CLIPPED_SHARE) or -int(at_bottom[members].mean() > CLIPPED_SHARE)
        rows.append((mean[used].mean(), variance, error, len(members), clipped))
        flat[used] = True
    brightness, variances, errors, counts, clippings = np.array(rows).T
    moments = Moments.from_blocks(blocks.values[flat][:MAX_SKEW_BLOCKS])
    unevenness = _unevenness(blocks.squares[flat], bands)
    return VarianceCurve(
        brightness, variances, errors, counts, clippings, flat, blocks.negative, blocks.photon, moments, unevenness
    )


def _count_flat(fine: Array, coarser: Array, skewness: float) -> int:
    """Return how many of some blocks are flat. They are given in order of their `coarser` energy."""
    quietest = coarser[int(QUIET_SHARE * (len(coarser) - 1))]
    count = np.searchsorted(coarser, quietest, "right")
    for _ in range(QUIET_ROUNDS):
        limit = fine[:count].mean() * (FLAT_RATIO + FLAT_RATIO_PER_SKEWNESS * skewness)
        count = max(count, np.searchsorted(coarser, limit, "right"))
    return int(count)


def _unevenness(squares: Array, bands: Bands) -> float:
    """Return the relative scatter of the finest coefficients' power about the noise's spectrum, beyond chance.

    A specimen's own grain passes for noise, but rarely has the same spectrum. So this much of the variance is in doubt.
    """
    finest = bands.ranking[:FINE]
    power = squares[:, finest] / np.maximum(bands.power[finest], 1e-6)
    fractions = power / (power.mean(axis=1, keepdims=True) + 1e-300)  # so that bright blocks count as dim ones do
    chance = OVERLAP * 2 / len(squares)
    return float(np.sqrt(max(fractions.mean(axis=0).var(ddof=1) - chance, 0)))


def curve_of_cells(brightness: Array, log_variance: Array, direct: VarianceCurve) -> VarianceCurve:
    """Return the curve of the estimator's cells. What only pixels show is taken from the `direct` curve."""
    bins = _bins(brightness)
    return replace(
        direct,
        brightness=np.array([brightness[members].mean() for members in bins]),
        variance=np.array([np.exp(log_variance[members]).mean() for members in bins]),
        error=np.full(len(bins), CELL_ERROR),
        count=np.array([len(members) for members in bins], float),
        clipped=np.zeros(len(bins)),
        photon=None,
    )


def _leak(fine: Array, coarser: Array) -> float:
    """Return the fraction of a texture's coarser energy that reaches the fine band; optics pass none.

    The blocks are given in order of that energy.
    """
    count = len(coarser)
    if count < MIN_FOR_LEAK:
        return 0.0
    low = slice((count + 2) // 3)
    high = slice(low.stop, count - count // 3)
    rise = coarser[high].mean() - coarser[low].mean()
    return min(max(float((fine[high].mean() - fine[low].mean()) / (rise + 1e-300)), 0.0), MAX_LEAK)


def _bins(mean: Array) -> list[Array]:
    """Equal shares of the blocks, with the rare bright ones cut finer."""
    order = np.argsort(mean, kind="stable")
    count = int(np.clip(len(mean) // BLOCKS_A_BIN, 1, MAX_BINS))
    shares = np.concatenate([np.arange(1, count) / count, 1 - 0.5 ** np.arange(1, BRIGHT_HALVINGS + 1) / count])
    cuts = [int(share * len(mean)) for share in shares if (1 - share) * len(mean) >= MIN_IN_BIN]
    return np.split(order, cuts)


@functools.lru_cache(8)  # each family asks for the same lines
def fit_line(curve: VarianceCurve, sloped: bool, gain: float | None = None) -> tuple[float, float]:
    """Gain and intercept. Saturated bins are left out, and so are dark ones that clipping has narrowed."""
    usable = curve.clipped == 0
    if usable.sum() >= MIN_UNCLIPPED:
        line = np.polyval(_robust_line(curve, usable, sloped, gain), curve.brightness)
        usable |= (curve.clipped < 0) & (curve.variance > MIN_KEPT * line)
    else:
        usable = (curve.clipped <= 0) | (curve.clipped > 0).all()
    return _robust_line(curve, usable, sloped, gain)


def _robust_line(curve: VarianceCurve, usable: Array, sloped: bool, gain: float | None) -> tuple[float, float]:
    x, y, error = curve.brightness[usable], curve.variance[usable], curve.error[usable]
    least = _typical(y, curve.count[usable]) / VARIANCE_RANGE + 1e-150
    fitted, slope = (
        _best_through_bins(x, y, error, least, None if sloped and gain is None else gain or 0.0),
        gain or 0.0,
    )
    for _ in range(FIT_ROUNDS):
        std = error * np.maximum(fitted, least)
        weight = (least / std) ** 2 / (1 + ((y - fitted) / (CAUCHY_SCALE * std)) ** 2)
        weight /= weight.sum()
        x0 = weight @ x
        y0 = weight @ y
        if sloped and gain is None and np.ptp(x) > 0:
            slope = max(float(weight @ ((x - x0) * (y - y0)) / (weight @ (x - x0) ** 2)), 0.0)
        fitted = y0 + slope * (x - x0)
    return slope, float(y0 - slope * x0)


def _best_through_bins(x: Array, y: Array, error: Array, least: float, slope: float | None) -> Array:
    """Of the lines through one or two bins, the one that fits best. From there, bins of outliers get no say."""
    slopes = np.full((len(x), 1), slope or 0.0)
    if slope is None:
        slopes = (np.subtract.outer(y, y) / np.where(run := np.subtract.outer(x, x), run, np.inf)).clip(0)
    lines = (y[:, None, None] + slopes[..., None] * (x - x[:, None, None])).reshape(-1, len(x))
    deviations = (y - lines) / (error * np.maximum(y, lines).clip(least))
    return np.asarray(lines[np.log1p((deviations / CAUCHY_SCALE) ** 2).sum(1).argmin()])


def fit_looks(curve: VarianceCurve) -> float:
    lit = (curve.brightness > 0) & (curve.variance > 0)
    if not lit.any():
        return np.inf
    contrast = np.average(np.log(curve.variance[lit] / curve.brightness[lit] ** 2), weights=curve.error[lit] ** -2)
    return float(np.exp(-contrast))


def third_moment(blocks: Array) -> Array:
    """Each block's third moment, from how pixels differ from the mean of their eight neighbours."""
    rows = blocks[:, :-2] + blocks[:, 1:-1] + blocks[:, 2:]
    sums = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    detail = (9 * blocks[:, 1:-1, 1:-1] - sums) / 8
    return np.asarray((detail * detail * detail).mean((1, 2)) / (1 - 8 / 8**3))
