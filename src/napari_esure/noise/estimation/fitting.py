"""Estimating the noise model of one channel, from windows (2-D parts of its images). σ is the standard deviation.

Two estimates are combined:

- A trained network, the estimator (`cells.py`), tells noise from specimen. It gives the noise's spectrum, and an
  interval for its variance in each cell of 8 × 8 pixels.
- Under that spectrum the variance is also measured directly, in the finest detail of the flattest blocks of pixels
  (`variance.py`). That is more precise, and exact for counted photons, but a texture inflates it.

So the direct estimate is used unless it exceeds a bound that the estimator's interval gives. `specimen_checks.py`
guards against specimens that fool both. Where an image is ambiguous the lower σ is taken, since noise left in is better
than specimen removed.

A family is a kind of noise, such as Gaussian or Rician, and is a subclass of `NoiseModel`. Stripes are random offsets
that a whole row or column shares. `lags` is a table of the noise's correlation by the distance between two pixels.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import WHITE, Lags
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.cells import PLAIN_WIDTH, CellEstimates, estimate_cells
from napari_esure.noise.estimation.correlation import find_correlation
from napari_esure.noise.estimation.lags import detect_demosaicing
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad
from napari_esure.noise.estimation.specimen_checks import may_be_specimen, measure_quietest_gaps
from napari_esure.noise.estimation.stripes import find_stripes, remove_stripes
from napari_esure.noise.estimation.variance import VarianceCurve, make_curve_from_cells, measure_curve
from napari_esure.noise.model import NoiseModel

logger = logging.getLogger(__name__)

# The bound on the direct estimate. The estimator's interval runs from a 10% to a 90% quantile of the log variance.
# The bound is the high end, but at most this far above the low end, so that less is removed when the interval is wide.
MAX_ABOVE_LOW = 0.3
BOUND_TOLERANCE = 0.1  # a direct log variance may exceed the bound by this much, since the estimator errs too
NORMAL_INTERVAL_WIDTH = 2.563  # standard deviations between those quantiles of a normal distribution
AMBIGUOUS_SIGMA_RATIO = 1.6  # users are told if the estimator allows a σ this many times the one that is used

DIRECT_FIT_ROUNDS = 2  # the choice of flat blocks depends on the noise's skewness, which only a first fit gives

# Images that hold no whole block of valid pixels.
UNCERTAINTY_WITHOUT_BLOCKS = 0.1  # the relative uncertainty of σ, to which its sampling error is added
CLOSING_SIDE = 5  # pixels; a morphological closing with this square fills narrow holes of invalid pixels
SCATTERED_GROWTH = 1.1  # the invalid pixels are scattered if that closing multiplies the valid area by more than this


@dataclass(frozen=True)
class _Fit:
    """A noise model and the evidence for it.

    Attributes
    ----------
    model, curve
        The model, and the variance by brightness that it was fitted to.
    cells
        The estimator's answer, if there is one that can be believed.
    interval_width
        The typical width of the estimator's interval of the log variance. If the model was not compared with the
        estimator's, it is `PLAIN_WIDTH`, the width for noise without a specimen, which adds no uncertainty.
    """

    model: NoiseModel
    curve: VarianceCurve
    cells: CellEstimates | None
    interval_width: float = PLAIN_WIDTH


def estimate_model(
    windows: Sequence[Array],
    candidates: Sequence[type[NoiseModel]],
    differences: Sequence[Array] | None = None,
    lags: Lags | None = None,
    gain: float | None = None,
) -> NoiseModel:
    """Return the noise model alone; see `estimate_model_and_cells`."""
    return estimate_model_and_cells(windows, candidates, differences, lags, gain)[0]


def estimate_model_and_cells(
    windows: Sequence[Array],
    candidates: Sequence[type[NoiseModel]],
    differences: Sequence[Array] | None = None,
    lags: Lags | None = None,
    gain: float | None = None,
) -> tuple[NoiseModel, CellEstimates | None]:
    """Measure the noise of some images.

    Parameters
    ----------
    windows
        Images with NaN at invalid pixels.
    candidates
        Families (kinds) of noise. The last that explains the data is chosen, and else the first.
    differences
        The windows less another exposure, scaled to the noise of one exposure. If given, the noise is measured in them,
        since they hold less of the specimen.
    lags, gain
        The correlation and the slope of the variance, if they are known already. Given `lags`, the checks for a
        specimen that passes for noise are skipped.

    Returns
    -------
    model : NoiseModel
        The noise, in the units of the windows.
    cells : CellEstimates or None
        What the estimator said of each cell, if it was asked and can be believed.
    """
    own_model = _measure_evident_family(windows, candidates, lags)
    if own_model is not None:
        return own_model, None
    details = differences or windows
    values, detail_blocks = blocks.cut_overlapping([windows, details], blocks.DCT_BLOCK_SIDE)
    if len(values) == 0:
        logger.debug("There is no whole block of pixels, so σ comes from the steps between neighbours.")
        return _estimate_without_blocks(windows, candidates[0]), None

    lags = lags or detect_demosaicing(details[0])
    row_sigma, column_sigma = find_stripes(details)
    unstriped = remove_stripes(details, rows=row_sigma > 0, columns=column_sigma > 0)
    cells = estimate_cells(windows, unstriped)
    if lags:
        correlation = lags
    elif cells is not None:
        correlation = find_correlation(cells.spectrum, windows, unstriped)
    else:
        correlation = WHITE
    statistics = blocks.BlockStatistics.from_blocks(values, detail_blocks)
    model, curve = _fit_directly(statistics, candidates, gain, correlation)
    fit = _Fit(model, curve, cells)

    # A known spectrum or a count of photons settles what is noise.
    if model.sigma > 0 and not lags and not model.is_exact:
        fit = _exclude_specimen(fit, windows, differences, statistics, candidates, gain)
    own_model = fit.model.fitter.measure_directly(windows, lags)
    if own_model is not None:
        return own_model, None

    model = replace(
        fit.model,
        sigma_mad=sigma_mad(windows),
        uncertainty=_estimate_uncertainty(fit.model, fit.curve, fit.interval_width),
        points=tuple(zip(fit.curve.brightness.tolist(), fit.curve.variance.tolist(), strict=True)),
    )
    if model.sigma == 0:
        return model, fit.cells
    model = replace(model, row_sigma=row_sigma, column_sigma=column_sigma)
    return model.fitter.refine(model, values[fit.curve.is_flat]), fit.cells


def _measure_evident_family(
    windows: Sequence[Array], candidates: Sequence[type[NoiseModel]], lags: Lags | None
) -> NoiseModel | None:
    """Return the model of a family that has its own way to measure, if it is the only candidate or is evident."""
    for candidate in candidates:
        if len(candidates) > 1 and not candidate.recogniser.is_evident(windows):
            continue
        model: NoiseModel | None = candidate.fitter.measure_directly(windows, lags)
        if model is not None:
            logger.debug("The family %s has its own estimate: %s.", candidate.model, model)
            return model
    return None


def _exclude_specimen(
    direct: _Fit,
    windows: Sequence[Array],
    differences: Sequence[Array] | None,
    statistics: blocks.BlockStatistics,
    candidates: Sequence[type[NoiseModel]],
    gain: float | None,
) -> _Fit:
    """Lower a direct fit by whatever may be the specimen. The higher σ that is possible becomes `alternative_sigma`.

    There are three checks. Correlated noise may be the specimen's grain (an even, fine texture). The estimator may
    allow less variance. And the gaps (the quietest small patches) may hold less noise than the model says.
    """
    model = direct.model
    curve = direct.curve
    cells = direct.cells
    suited = [each for each in candidates if each.traits.suits_trained_estimator]

    is_grain = differences is None and model.traits.suits_trained_estimator and may_be_specimen(model, windows)
    if is_grain:
        logger.debug("A specimen could have that grain, so only the white noise under it is removed.")
        model, curve = _fit_directly(statistics, suited, gain, WHITE)

    interval_width = PLAIN_WIDTH
    if cells is not None and model.traits.suits_trained_estimator:
        interval_width = max(cells.width, PLAIN_WIDTH)
        model, curve = _bound_by_estimator(model, curve, cells, suited, gain)

    gaps = measure_quietest_gaps(model, windows, differences or windows, allow_sparse_photons=not is_grain)
    if is_grain or (gaps and gaps.contradict_model):
        model = replace(model, alternative_sigma=direct.model.sigma)
        cells = None  # the estimator took specimen for noise, so no map of the noise may be made from its cells
    if model.alternative_sigma and suited and gaps and gaps.sigma < model.sigma:
        logger.debug("The image is ambiguous, so only the noise in its gaps is removed: σ = %.3g.", gaps.sigma)
        curve = replace(curve, variance=np.full_like(curve.variance, gaps.sigma**2))
        model = replace(suited[0].fitter.fit(curve, model.level, gain), alternative_sigma=model.alternative_sigma)
    return _Fit(model, curve, cells, interval_width)


def _fit_directly(
    statistics: blocks.BlockStatistics, candidates: Sequence[type[NoiseModel]], gain: float | None, lags: Lags
) -> tuple[NoiseModel, VarianceCurve]:
    """Fit the variance of the flattest blocks, in the frequencies where noise of this correlation prevails."""
    # The base model has no skewness, and serves only to start the first round.
    model = NoiseModel(level=float(statistics.mean.mean()), sigma=0.0, autocorrelation=lags)
    for _ in range(DIRECT_FIT_ROUNDS):
        curve = measure_curve(statistics, Bands.for_noise(model, statistics.squares), model.skewness(statistics.mean))
        model = _fit_family(curve, model, candidates, gain)
    logger.debug("The flattest blocks show %s.", model)
    return model, curve


def _bound_by_estimator(
    model: NoiseModel,
    curve: VarianceCurve,
    cells: CellEstimates,
    candidates: Sequence[type[NoiseModel]],
    gain: float | None,
) -> tuple[NoiseModel, VarianceCurve]:
    """Take the estimator's variances if the direct ones exceed them, and note if it allows a far higher σ."""
    low, median, high = cells.log_variance
    bound = np.minimum(high, low + MAX_ABOVE_LOW)
    if _sigma_ratio(bound + BOUND_TOLERANCE, model, cells) < 1:
        curve = make_curve_from_cells(cells.brightness, np.minimum(median, bound), curve)
        model = _fit_family(curve, model, candidates, gain)
        logger.debug("That is more than the estimator allows, so its own variances are used: %s.", model)
    ratio = _sigma_ratio(high, model, cells)
    if ratio > AMBIGUOUS_SIGMA_RATIO:
        model = replace(model, alternative_sigma=ratio * model.sigma)
        logger.debug("The image does not tell noise from specimen; σ may be as much as %.3g.", model.alternative_sigma)
    return model, curve


def _fit_family(
    curve: VarianceCurve, before: NoiseModel, candidates: Sequence[type[NoiseModel]], gain: float | None
) -> NoiseModel:
    """Fit the last candidate that explains the curve, or else the first, at the level and correlation of `before`."""
    chosen = candidates[0]
    for candidate in reversed(candidates[1:]):
        if candidate.recogniser.explains(curve, gain):
            chosen = candidate
            break
    model: NoiseModel = chosen.fitter.fit(curve, before.level, gain)
    return replace(model, autocorrelation=before.autocorrelation)


def _sigma_ratio(log_variance: Array, model: NoiseModel, cells: CellEstimates) -> float:
    """Return the median over the cells of the σ that `log_variance` gives, divided by the model's σ."""
    return float(np.median(np.exp(log_variance / 2) / np.sqrt(model.variance(cells.brightness) + 1e-300)))


def _estimate_uncertainty(model: NoiseModel, curve: VarianceCurve, width: float) -> float:
    """Return the relative standard uncertainty of σ, which is half that of the variance.

    The independent parts of the variance's uncertainty add in quadrature. `width` is the width of the estimator's
    interval of the log variance.
    """
    fitted = model.variance(curve.brightness)
    deviation = (curve.count @ (curve.variance - fitted)) / (curve.count @ fitted + 1e-300)
    parts = {
        "sampling": np.sum(curve.error**-2) ** -0.5,
        # Half of the fit's mean relative deviation counts, up to 50%. Both numbers are a judgement.
        "the family's fit": min(abs(float(deviation)), 1) / 2,
        "the estimator's interval": np.sqrt(width**2 - PLAIN_WIDTH**2) / NORMAL_INTERVAL_WIDTH,
        "an uneven spectrum": curve.unevenness,
        "real detectors": model.systematic_error,
    }
    logger.debug("The variance is uncertain by: %s.", ", ".join(f"{name} {part:.1%}" for name, part in parts.items()))
    return float(np.linalg.norm(list(parts.values())) / 2)


def _estimate_without_blocks(windows: Sequence[Array], family: type[NoiseModel]) -> NoiseModel:
    """Estimate σ alone, for images that hold no whole block."""
    steps = np.concatenate([np.diff(window, axis=axis).ravel() for window in windows for axis in (0, 1)])
    steps = steps[np.isfinite(steps)]
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    level = float(values.mean()) if values.size else 0.0
    is_small = max(min(window.shape) for window in windows) < 2 * blocks.DCT_BLOCK_SIDE
    square = np.ones((CLOSING_SIDE, CLOSING_SIDE))
    closed_area = sum(int(ndimage.binary_closing(np.isfinite(window), square).sum()) for window in windows)
    has_scattered_holes = closed_area > SCATTERED_GROWTH * values.size
    # Regions of one value count as invalid. So a large image without a whole block of valid pixels is probably a
    # drawing, in which the steps between neighbours are edges and not noise. That does not follow if the invalid pixels
    # are only scattered, narrow holes.
    if steps.size and (is_small or has_scattered_holes):
        sigma = float(np.median(np.abs(steps)) / NORMAL_MAD / np.sqrt(2))  # a step holds the noise of two pixels
    else:
        sigma = sigma_mad(windows)
    uncertainty = UNCERTAINTY_WITHOUT_BLOCKS + 1 / np.sqrt(steps.size + 1)
    return family(level, sigma, sigma_mad=sigma, uncertainty=uncertainty)
