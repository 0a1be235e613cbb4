"""Splitting a mean spectrum into a specimen's and the noise's.

The noise is white, or white behind a short filter. Along each axis, such a filter passes the power
``(1 - c sin² πf) ** order``: of order 1 for linear interpolation or an amplifier's lag, 2 for demosaicing, and higher
as it nears a Gaussian blur. The high frequencies, which optics do not pass, then fix what the low ones hold.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, optimize

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.periodograms import Periodograms, taper

ORDERS = 1, 2, 4, 8
# The rest are empirical choices. A specimen's power is a mix of power laws with these exponents, and of Gaussians with
# these widths in cycles a pixel (those of blurs by 1.4 and 1 pixel). It is fitted from the last frequency on.
EXPONENTS, WIDTHS, LOWEST_FITTED = (2, 4), (0.08, 0.11), 0.1
# Errors: of any frequency's power, at least; of the specimen's, since its shape is rough; and of the noise's where a
# filter nearly stops it, as a share of its fall from the ring to the quantile.
LEAST_ERROR, SPECIMEN_ERROR, STOP_BAND_ERROR, PASSED_RING, STOPPED_QUANTILE = 0.02, 0.25, 0.1, (0.27, 0.35), 0.2
OVERLAP = 4  # blocks overlap by at most half, so that about this many are worth one, counting neighbouring frequencies
# A filter must lower the misfit by this much, and by a share that is larger unless it fits closely. Each doubling of
# its order must lower it by the last figure.
LEAST_GAIN, LEAST_SHARES_GAINED, ORDER_COST = 8, (0.1, 0.22), 2
CLOSE_MISFIT = 0.45  # for each frequency; true filters were seen to give 0.1 to 0.4, and textures 0.5 or more
MOST_SHARPENING = 1.3  # the power at a high frequency over that at zero, unless the fit is close
CAUCHY_SCALE = 2  # standard errors; lines and bands of the spectrum that nothing explains are discounted


class _Fit(NamedTuple):
    misfit: float
    variance: float


class Separation:
    def __init__(self, flat: Periodograms) -> None:
        self._flat = flat
        self._used = (flat.frequency > LOWEST_FITTED) & flat.off_axes & (np.arange(flat.side) <= flat.side // 2)
        frequency, self._power = flat.frequency[self._used], flat.mean[self._used]
        leak = np.broadcast_to(np.abs(fft.fft(taper(flat.side))) ** 2, flat.mean.shape)  # of stripes, off their axis
        shapes = [frequency**-exponent for exponent in EXPONENTS] + [leak[self._used], leak.T[self._used]]
        self._specimen = np.transpose(shapes + [np.exp(-((frequency / width) ** 2) / 2) for width in WIDTHS])
        fall = max(flat.level(PASSED_RING) - 2 * np.quantile(self._power, STOPPED_QUANTILE), 0)
        relative = np.sqrt(OVERLAP / len(flat.power) + LEAST_ERROR**2)
        self._error = np.hypot(relative * self._power, STOP_BAND_ERROR * fall)
        grid = fft.fftfreq(2 * flat.side)
        to_lags = np.exp(2j * np.pi * np.outer(np.arange(1 - flat.side, flat.side), grid)) / len(grid)
        self._through_window, self._sines = (flat.seen(flat.side - 1) @ to_lags).real, np.sin(np.pi * grid) ** 2

    def white_noise(self) -> float:
        """Its variance."""
        return self._fit(np.ones_like(self._flat.mean)).variance

    def filtered_noise(self) -> tuple[Array, bool] | None:
        """Its mean periodogram, and whether that fits closely; None if white noise fits about as well."""
        misfit, shape = min(map(self._best_filter, ORDERS), key=lambda pair: pair[0])
        white = self._fit(np.ones_like(shape)).misfit
        is_close = misfit < CLOSE_MISFIT * len(self._power)
        if not is_close and shape.max() > MOST_SHARPENING * shape[0, 0]:
            return None  # a fine texture, such as a weave, more likely than a filter that sharpens
        if misfit > (1 - LEAST_SHARES_GAINED[not is_close]) * white - LEAST_GAIN:
            return None
        return shape * self._fit(shape).variance, is_close

    def _best_filter(self, order: int) -> tuple[float, Array]:
        def shape(strengths: Array) -> Array:
            along = [self._through_window @ (1 - c * self._sines) ** order for c in strengths]
            return np.outer(*(each / each.mean() for each in along))

        def misfit(strengths: Array) -> float:
            return self._fit(shape(strengths)).misfit

        start = min((np.full(2, c) for c in np.linspace(0.1, 0.9, 9)), key=misfit)
        options = {"xatol": 0.01, "fatol": 0.3, "initial_simplex": [start, *(start - 0.1 * np.eye(2))]}
        best = optimize.minimize(misfit, start, method="Nelder-Mead", bounds=[(-1, 1)] * 2, options=options)
        return best.fun + ORDER_COST * np.log2(order), shape(best.x)

    def _fit(self, noise: Array) -> _Fit:
        terms, error = np.column_stack([noise[self._used], self._specimen]), self._error
        for _ in range(2):
            weighted = terms / error[:, None]
            norms = np.linalg.norm(weighted, axis=0) + 1e-300
            amounts = optimize.nnls(weighted / norms, self._power / error, maxiter=200)[0] / norms
            error = np.hypot(self._error, SPECIMEN_ERROR * np.minimum(self._specimen @ amounts[1:], self._power))
        deviations = (self._power - terms @ amounts) / error / CAUCHY_SCALE
        misfit = CAUCHY_SCALE**2 * np.log1p(deviations**2) + 2 * np.log(error / self._error)
        return _Fit(float(misfit.sum()), float(amounts[0]))
