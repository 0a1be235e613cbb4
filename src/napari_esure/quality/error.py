"""Estimate the error of a denoised result, with a 95% interval, without a clean image.

Two estimates of the mean squared error (MSE) are combined by Bayes' rule.

- Stein's unbiased risk estimate (SURE) gives the likelihood. It is unbiased, but it is a small difference of large
  terms, so an error of 1% in σ can halve it.
- The propagated noise gives the prior. It is the noise that passes through the denoiser h, ``σ² div h``, where the
  divergence ``div h`` is the derivative of each output pixel with respect to the same input pixel. It equals the MSE
  if the denoiser is the best possible (Tweedie's formula). An error in σ hardly changes it, but for a real denoiser
  the equality holds only roughly.

`sure.py` measures both at each pixel. A component is one of a pixel's real values, such as one colour of RGB. The
detector corrections are what is done to the input before denoising, such as replacing hot pixels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.events import Notice, Task
from napari_esure.networks.optimism import Optimism
from napari_esure.quality.mismatch import ModelMismatch
from napari_esure.quality.sure import SureTerms

# The values are empirical, unless they are derived.

# The prior distribution of log(MSE / propagated noise).
PRIOR_LOG_STD = 0.37  # its standard deviation; a larger one trusts the propagated noise less
# The prior's upper tail falls only as the squared z-score to minus this power, to allow for a poor network.
PRIOR_TAIL_POWER = 3
LOG_RATIO_RANGE = (-2.5, 7)  # over which the posterior is integrated; the prior is negligible beyond
LOG_RATIO_POINTS = 20_000  # of the grid on that range

# The standard error of SURE.
MIN_RELATIVE_STANDARD_ERROR = 0.05  # as a fraction of SURE; the estimate is never taken to be more precise than this
MIN_STANDARD_ERROR = 1e-30  # only prevents a division by zero
MIN_SENSITIVITY = 0.3  # an error in σ is taken to act on at least this fraction of the noise's variance
ERROR_PER_MISMATCH = 0.5  # the fraction of the residual's mismatch with the noise model that counts as a standard error

# The squared error that the detector corrections add is known only roughly. It is multiplied by these factors for the
# lower and the upper end of the interval.
CORRECTION_ERROR_LOW = 0.5
CORRECTION_ERROR_HIGH = 2

# When no estimate is given.
MIN_ESTIMATE_PIXELS = 1000  # fewer give no useful estimate
# The unnormalised log posterior at its peak is about -z² / 2, if the two estimates are z standard errors apart. Below
# this value, which is 4.5 standard errors, they conflict.
MIN_LOG_DENSITY = -10
MAX_INTERVAL_RATIO = 3.0  # of the highest RMSE in the interval to the lowest; a wider one says nothing useful
MAX_MISMATCH = 0.35  # of the noise's variance; a residual that is further from the noise model shows it to be wrong

INTERVAL_QUANTILES = (0.025, 0.5, 0.975)  # the median, and the central 95%
ROUNDING_VARIANCE = 1 / 12  # the variance that rounding to integers adds: that of a uniform distribution of width 1


@dataclass(frozen=True)
class ErrorEstimate:
    """The estimated RMSE (per component, for complex data) with its 95% interval, in the data's units.

    Attributes
    ----------
    value : float
        The estimate.
    low, high : float
        The ends of the interval.
    peak : float
        The range of the input's values.
    """

    value: float
    low: float
    high: float
    peak: float

    @property
    def psnr(self) -> float:
        """The peak signal-to-noise ratio in dB, with the input's range as the peak."""
        return 20 * math.log10(self.peak / self.value)

    def with_rounding(self) -> ErrorEstimate:
        """Return the error of the same result once it is rounded to integers."""
        value, low, high = (math.sqrt(rmse**2 + ROUNDING_VARIANCE) for rmse in (self.value, self.low, self.high))
        return ErrorEstimate(value, low, high, self.peak)

    def __str__(self) -> str:
        return f"RMSE {self.value:.3g} (95% interval {self.low:.3g} to {self.high:.3g}), PSNR {self.psnr:.1f} dB"


class ChannelRisk(NamedTuple):
    """What the error of one channel is estimated from. All are means over its pixels, in squared data units.

    Attributes
    ----------
    sure : float
        Stein's unbiased estimate of the MSE.
    propagated : float
        The noise that reaches the result.
    variance : float
        The variance of the noise in the input.
    faults : float
        The square of what the detector corrections took out.
    systematic_error : float
        The part of SURE's standard error that does not average out over channels, such as that from an uncertain σ.
    sampling_error : float
        The part of SURE's standard error that is independent between channels.
    forced : float
        The square of what was corrected only because the user asked, without evidence of a fault. It may have been
        the specimen, so it raises the upper end of the interval.
    """

    sure: float
    propagated: float
    variance: float
    faults: float
    systematic_error: float
    sampling_error: float
    forced: float = 0.0


class _MseInterval(NamedTuple):
    """The median of the MSE, and the ends of its 95% interval."""

    low: float
    median: float
    high: float


def standard_error_from_sigma(uncertainty: float, variance: float, propagated: float) -> float:
    """Return the standard error of SURE that comes from this relative `uncertainty` of σ.

    SURE is ``residual² - variance + 2 * propagated``, and its last two terms are both in proportion to σ². The
    relative uncertainty of σ² is twice that of σ.
    """
    return 2 * uncertainty * max(abs(variance - 2 * propagated), MIN_SENSITIVITY * variance)


def estimate_mse(sure: float, propagated: float, standard_error: float) -> float | None:
    """Return the posterior median of the MSE, or None if the two estimates conflict; see `_infer_mse`."""
    interval = _infer_mse(sure, propagated, standard_error)
    return None if interval is None else interval.median


def _infer_mse(sure: float, propagated: float, standard_error: float, uncertainty: float = 0.0) -> _MseInterval | None:
    """Return the posterior of the MSE, or None if the two estimates of it conflict.

    Parameters
    ----------
    sure : float
        The centre of the Gaussian likelihood.
    propagated : float
        The centre of the prior. It is the propagated noise, which the caller has multiplied by the usual ratio of the
        MSE to it (`NoiseModel.error_ratio`). The prior is log-normal below its centre, and like Student's t above.
    standard_error : float
        The standard error of `sure`.
    uncertainty : float
        The relative uncertainty of σ. The propagated noise goes as σ², so twice this widens the prior.
    """
    if not propagated > 0:
        return None
    log_ratios = np.linspace(*LOG_RATIO_RANGE, LOG_RATIO_POINTS)
    errors = propagated * np.exp(log_ratios)
    squared_z_scores = (log_ratios / math.hypot(PRIOR_LOG_STD, 2 * uncertainty)) ** 2
    heavy_tail = -PRIOR_TAIL_POWER * np.log1p(squared_z_scores / (2 * PRIOR_TAIL_POWER))
    log_prior = np.where(log_ratios < 0, -squared_z_scores / 2, heavy_tail)

    standard_error = max(standard_error, MIN_RELATIVE_STANDARD_ERROR * abs(sure), MIN_STANDARD_ERROR)
    log_likelihood = -(((errors - sure) / standard_error) ** 2) / 2
    log_density = log_prior + log_likelihood
    # SURE may be far above the prior, for a poor network. Only a wrong noise model puts it far below.
    if log_density.max() < MIN_LOG_DENSITY and sure < propagated:
        return None
    cumulative = np.exp(log_density - log_density.max()).cumsum()
    low, median, high = np.interp(INTERVAL_QUANTILES, cumulative / cumulative[-1], errors).tolist()
    return _MseInterval(low, median, high)


def combine_risks(
    analyses: Sequence[ChannelAnalysis], risks: Sequence[ChannelRisk], strength: float = 1.0
) -> ErrorEstimate | None:
    """Return the error of some channels together, or None if nothing useful can be said.

    With a `strength` s, the result is ``s * restored + (1 - s) * input``. Its MSE is::

        s² MSE(restored) + 2 s (1 - s) propagated + (1 - s)² (variance + faults)

    since the propagated noise is the covariance between the errors of the restored image and of the input.
    """
    pixel_counts = np.array([analysis.channel.pixels for analysis in analyses])
    if pixel_counts.sum() < MIN_ESTIMATE_PIXELS:
        return None
    weights = pixel_counts / pixel_counts.sum()
    mean = ChannelRisk._make(weights @ np.array(risks))
    prior_mse = weights @ [
        risk.propagated * analysis.noise[0].error_ratio for risk, analysis in zip(risks, analyses, strict=True)
    ]
    sampling_errors = weights * [risk.sampling_error for risk in risks]
    standard_error = math.hypot(mean.systematic_error, *sampling_errors)
    uncertainty = max(analysis.noise[0].uncertainty for analysis in analyses)
    denoising = _infer_mse(mean.sure, prior_mse, standard_error, uncertainty)
    if denoising is None:
        return None

    # A fault that was removed on evidence is no error, but the uncertainty of its removal is.
    correction_error = weights @ [analysis.correction_error for analysis in analyses]
    mse = _MseInterval(
        low=denoising.low + correction_error * CORRECTION_ERROR_LOW,
        median=denoising.median + correction_error,
        high=denoising.high + correction_error * CORRECTION_ERROR_HIGH + mean.forced,
    )
    if mse.high > MAX_INTERVAL_RATIO**2 * mse.low:
        return None

    input_weight = 1 - strength
    from_input = 2 * strength * input_weight * mean.propagated + input_weight**2 * (mean.variance + mean.faults)
    # `from_input` goes as σ², whose relative standard error is 2 * uncertainty. The interval reaches two of those
    # standard errors to each side.
    variance_factors = np.exp(2 * uncertainty * np.array([-2, 0, 2]))
    low, value, high = np.sqrt(strength**2 * np.array(mse) + from_input * variance_factors).tolist()
    return ErrorEstimate(value, low, high, peak=max(analysis.value_range for analysis in analyses))


class RiskAccumulator:
    """Sums of the terms of SURE over windows of one channel, in squared data units."""

    def __init__(self, analysis: ChannelAnalysis) -> None:
        self._analysis = analysis
        self._mismatch = ModelMismatch(analysis.noise[0])
        self._pixel_count = 0
        self._total_weight = 0.0  # of all pixels
        self._sure = 0.0
        self._propagated = 0.0
        self._variance = 0.0
        self._output_variance = 0.0
        self._faults = 0.0
        self._sure_variance = 0.0  # the variance of SURE from pixel to pixel, times the number of pixels

    def add(self, terms: SureTerms, weight: float) -> None:
        """Add the terms of one window, with a weight. Each pixel counts with the mean of its components."""
        network = terms.network
        self._mismatch.add(
            terms.valid,
            restored=network.restored[:, 0],
            residual=network.residual[:, 0],
            propagated=network.propagated[:, 0],
            variance=network.variance[:, 0],
        )
        # The terms are in standard units, in which σ is 1. `units` converts each component to the data's units.
        squared_units = self._analysis.units**2
        valid_count = int(terms.valid.sum())

        def at_valid_pixels(term: Array) -> Array:
            """Return a term in squared data units, as (component, valid pixel)."""
            return (term * squared_units).swapaxes(0, 1)[:, terms.valid]

        sure = at_valid_pixels(terms.sure)
        self._pixel_count += valid_count
        self._total_weight += weight * valid_count
        self._sure += weight * float(sure.mean(axis=0).sum())
        self._propagated += weight * float(at_valid_pixels(terms.propagated).mean(axis=0).sum())
        self._variance += weight * float(at_valid_pixels(terms.variance).mean(axis=0).sum())
        self._output_variance += weight * float(at_valid_pixels(terms.output_variance).mean(axis=0).sum())
        self._faults += weight * float((terms.faults * squared_units).mean(axis=1).sum())
        self._sure_variance += weight * float(sure.var() * valid_count)

    @property
    def relative_sure(self) -> float:
        """SURE as a multiple of the noise's variance, which is the input's own error."""
        return self._sure / self._variance if self._variance > 0 else 0.0

    def to_risk(self, optimism: Optimism) -> Task[ChannelRisk | None]:
        """Return the channel's means, or warn and return None if the residual shows that the noise model is wrong.

        `optimism` is how much too low SURE reads on pixels that the network was trained on. It is added back.
        """
        analysis = self._analysis
        mismatches = self._mismatch.measure()
        aspect = max(mismatches, key=lambda name: mismatches[name], default="")
        mismatch = mismatches.get(aspect, 0.0)
        if mismatch > MAX_MISMATCH:
            yield Notice(
                f"{analysis.title}: what was removed differs from the noise model by {mismatch:.0%} with {aspect}, "
                "so no error is estimated. Look at the residual; a second exposure would show the noise itself.",
                warning=True,
            )
            return None

        noise = analysis.noise[0]
        count = self._total_weight or 1
        propagated = self._propagated / count
        variance = self._variance / count
        squared_unit = float(np.mean(analysis.units**2))
        systematic_error = math.hypot(
            standard_error_from_sigma(noise.uncertainty, variance, propagated),
            ERROR_PER_MISMATCH * mismatch * variance,
            optimism.standard_error * squared_unit,
        )
        # Correlated noise has one independent value in each `correlation_area` pixels.
        correlation_area = np.square(noise.autocorrelation).sum()
        value_count = max(self._pixel_count * len(analysis.noise), 1)
        return ChannelRisk(
            sure=self._sure / count + optimism.value * squared_unit,
            propagated=max(propagated, self._output_variance / count),  # no error is below the result's variance
            variance=variance,
            faults=self._faults / count,
            systematic_error=systematic_error,
            sampling_error=math.sqrt(self._sure_variance / count * correlation_area / value_count),
        )
