"""How the variance of the noise depends on brightness."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.blocks import FINE, Bands, Summary

BINS = 24
FEWEST_BLOCKS = 12
OVERLAP = 3  # overlapping blocks that are worth one independent block
SYSTEMATIC = 0.02


@dataclass(frozen=True)
class Curve:
    """Variance by brightness, from the least textured blocks of each brightness."""

    brightness: Array
    variance: Array
    error: Array  # relative
    count: Array
    clipped: Array
    flat: Array  # which blocks were used
    negative: float  # the share of all pixels

    def misfit(self, variance: Array | float) -> float:
        """Robust, so that a few textured or clipped bins do not decide between models."""
        least = self.variance.mean() / 30 + 1e-300
        deviation = (self.variance - variance) / (self.error * np.maximum(self.variance, variance).clip(least))
        return float(np.log1p(deviation**2 / 4).sum() * 4)


def measure_curve(blocks: Summary, bands: Bands, skewness: Array | float = 0.0) -> Curve:
    """`skewness` is each block's skewness. The energy of skewed noise scatters more widely, and
    cutting that scatter off as texture would read low.
    """
    mean, at_top, at_bottom = blocks.mean, blocks.at_top, blocks.at_bottom
    fine, coarser = bands.energies(blocks.squares)
    skewness = np.broadcast_to(skewness, mean.shape)
    flat, rows = np.zeros(len(mean), bool), []
    for members in _bins(mean):
        quiet = coarser[members] <= np.quantile(coarser[members], 0.2)
        for _ in range(3):
            limit = fine[members][quiet].mean() * (1.15 + 0.9 * skewness[members].mean())
            quiet |= coarser[members] <= limit
        used = members[quiet]
        variance = fine[used].mean()
        texture = max(coarser[used].mean() / (variance + 1e-300) - 1.0, 0)
        leak = _leak(fine[members], coarser[members])
        doubt = min(texture * leak + 0.02 * np.log1p(texture), 2)
        variance *= np.exp(-2 * doubt)  # leaning low: noise left in is better than texture taken out
        sampling = OVERLAP * (2 / FINE + skewness[used].mean() ** 2 / 16) / len(used)
        error = np.sqrt(sampling + SYSTEMATIC**2 + doubt**2)
        clipped = int(at_top[members].mean() > 0.02) or -int(at_bottom[members].mean() > 0.02)
        rows.append((mean[used].mean(), variance, error, len(members), clipped))
        flat[used] = True
    brightness, variances, errors, counts, clippings = np.array(rows).T
    return Curve(brightness, variances, errors, counts, clippings, flat, blocks.negative)


def _leak(fine: Array, coarser: Array) -> float:
    """The share of a texture's coarser energy that reaches the fine band; optics pass none."""
    order = np.argsort(coarser, kind="stable")
    if len(order) < 6:
        return 0.0
    low, high = np.array_split(order, 3)[:2]
    rise = coarser[high].mean() - coarser[low].mean()
    return float(np.clip((fine[high].mean() - fine[low].mean()) / (rise + 1e-300), 0, 0.5))


def _bins(mean: Array) -> list[Array]:
    """Equal shares of the blocks, with the rare bright ones cut finer."""
    order = np.argsort(mean, kind="stable")
    count = int(np.clip(len(mean) // (8 * FEWEST_BLOCKS), 1, BINS))
    shares = np.concatenate([np.arange(1, count) / count, 1 - 0.5 ** np.arange(1, 5) / count])
    cuts = [int(share * len(mean)) for share in shares if (1 - share) * len(mean) >= 3 * FEWEST_BLOCKS]
    return np.split(order, cuts)


def fit_line(curve: Curve, sloped: bool, gain: float | None = None) -> tuple[float, float]:
    """Gain and intercept. Saturated bins are left out, and so are dark ones that clipping has narrowed."""
    usable = curve.clipped == 0
    if usable.sum() >= 4:
        line = np.polyval(_robust_line(curve, usable, sloped, gain), curve.brightness)
        usable |= (curve.clipped < 0) & (curve.variance > 0.9 * line)
    else:
        usable = (curve.clipped <= 0) | (curve.clipped > 0).all()
    return _robust_line(curve, usable, sloped, gain)


def _robust_line(curve: Curve, usable: Array, sloped: bool, gain: float | None) -> tuple[float, float]:
    x, y, error = curve.brightness[usable], curve.variance[usable], curve.error[usable]
    least = np.average(y, weights=curve.count[usable]) / 30 + 1e-150
    fitted, trust, slope = y, np.ones_like(y), gain or 0.0
    for _ in range(8):
        spread = error * np.maximum(fitted, least)
        weight = trust * (least / spread) ** 2
        x0, y0 = np.average(x, weights=weight), np.average(y, weights=weight)
        if sloped and gain is None and np.ptp(x) > 0:
            slope = max(float(np.sum(weight * (x - x0) * (y - y0)) / np.sum(weight * (x - x0) ** 2)), 0.0)
        fitted = y0 + slope * (x - x0)
        trust = 1 / (1 + ((y - fitted) / (2 * error * np.maximum(fitted, least))) ** 2)
    return slope, float(y0 - slope * x0)


def fit_looks(curve: Curve) -> float:
    lit = (curve.brightness > 0) & (curve.variance > 0)
    if not lit.any():
        return np.inf
    contrast = np.average(np.log(curve.variance[lit] / curve.brightness[lit] ** 2), weights=curve.error[lit] ** -2)
    return float(np.exp(-contrast))


def third_moment(blocks: Array) -> Array:
    """Each block's third moment, from how pixels differ from the mean of their eight neighbours."""
    detail = 9 / 8 * (blocks - ndimage.uniform_filter(blocks, (1, 3, 3)))[:, 1:-1, 1:-1]
    return np.asarray((detail * detail * detail).mean((1, 2)) / (1 - 8 / 8**3))
