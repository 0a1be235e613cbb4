"""A noise model from windows of one channel.

The trained estimator tells noise from specimen: it chooses the spectrum, and bounds the variance. Under that spectrum
the variance is also measured directly, in the finest detail of the flattest blocks. That is more precise, and exact for
counted photons, but a texture inflates it. So it is used unless it exceeds the estimator's bound. Two checks
(`grain` and `gaps`) guard against specimens that fool both.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import WHITE, Lags
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.cells import PLAIN_WIDTH, CellEstimates, estimate_cells
from napari_esure.noise.estimation.correlation import find_correlation
from napari_esure.noise.estimation.lags import autocorrelation_of_demosaicing
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad
from napari_esure.noise.estimation.specimen_checks import may_be_specimen, measure_gaps
from napari_esure.noise.estimation.stripes import find_stripes, without_stripes
from napari_esure.noise.estimation.variance import VarianceCurve, curve_of_cells, measure_curve
from napari_esure.noise.model import NoiseModel

logger = logging.getLogger(__name__)

# These are widths of the estimator's interval, from its 10% to its 90% quantile, in the logarithm of the variance.
MAX_ABOVE_LOW = 0.3  # how far above the low end a variance may lie, so that less is removed when the interval is wide
SLACK = 0.1  # by which a direct estimate may exceed the bound, since the estimator errs too
NORMAL_WIDTH = 2.563  # standard deviations between those quantiles of a normal distribution

AMBIGUOUS_RATIO = 1.6  # of the highest σ that the estimator allows over the one that is used; the user is then told

# The rest is for images that hold no whole block.
UNCERTAINTY_WITHOUT_BLOCKS = 0.1  # of σ
CLOSING_SIDE = 5  # pixels; gaps are scattered if closing them with this square adds the next factor to the pixels
SCATTERED_GROWTH = 1.1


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
        Images with NaN where they are blank.
    candidates
        Families of noise. The last that explains the data is chosen, and else the first.
    differences
        The windows less another exposure, scaled to the noise of one. They hold less of the specimen.
    lags, gain
        The correlation and the slope of the variance, if they are known already.

    Returns
    -------
    model : NoiseModel
    reading : Reading or None
        What the estimator said of each cell, if it was asked and can be believed.
    """
    for candidate in candidates:
        if len(candidates) > 1 and not candidate.recogniser.is_evident(windows):
            continue
        own: NoiseModel | None = candidate.fitter.measure_directly(windows, lags)
        if own is not None:
            logger.debug("The family %s has its own estimate: %s.", candidate.model, own)
            return own, None
    details = differences or windows
    values, detail_blocks = blocks.cut_overlapping([windows, details], blocks.SIDE)
    if len(values) == 0:
        logger.debug("There is no whole block of pixels, so σ comes from the steps between neighbours.")
        return _from_few_pixels(windows, candidates[0]), None

    lags = lags or autocorrelation_of_demosaicing(details[0])
    row_sigma, column_sigma = find_stripes(details)
    unstriped = without_stripes(details, rows=row_sigma > 0, columns=column_sigma > 0)
    reading = estimate_cells(windows, unstriped)
    summary = blocks.BlockStatistics.from_blocks(values, detail_blocks)
    correlation = lags or (find_correlation(reading.spectrum, windows, unstriped) if reading else WHITE)
    model, curve = _fit_directly(summary, candidates, gain, correlation)
    first = model
    suited = [each for each in candidates if each.traits.suits_trained_estimator]

    # A known spectrum or a count of photons settles what is noise. Otherwise the reading that removes less is taken.
    width = PLAIN_WIDTH
    if model.sigma > 0 and not (lags or model.is_exact):
        is_grain = differences is None and model.traits.suits_trained_estimator and may_be_specimen(model, windows)
        if is_grain:
            logger.debug("A specimen could have that grain, so only the white noise under it is removed.")
            model, curve = _fit_directly(summary, suited, gain, WHITE)
        if reading is not None and model.traits.suits_trained_estimator:
            width = max(reading.width, PLAIN_WIDTH)
            model, curve = _bound_by_estimator(model, curve, reading, suited, gain)
        gaps = measure_gaps(model, windows, details, allow_sparse_photons=not is_grain)
        if is_grain or (gaps and gaps.contradict_model):
            model = replace(model, alternative_sigma=first.sigma)
            reading = None  # the estimator took specimen for noise, so its cells give no map
        if model.alternative_sigma and suited and gaps and gaps.sigma < model.sigma:
            logger.debug("In that doubt, only the noise in the specimen's gaps is removed: σ = %.3g.", gaps.sigma)
            curve = replace(curve, variance=np.full_like(curve.variance, gaps.sigma**2))
            model = replace(suited[0].fitter.fit(curve, model.level, gain), alternative_sigma=model.alternative_sigma)
    own = model.fitter.measure_directly(windows, lags)
    if own is not None:
        return own, None

    model = replace(
        model,
        sigma_mad=sigma_mad(windows),
        uncertainty=_uncertainty(model, curve, width),
        points=tuple(zip(curve.brightness.tolist(), curve.variance.tolist(), strict=True)),
    )
    if model.sigma == 0:
        return model, reading
    model = replace(model, row_sigma=row_sigma, column_sigma=column_sigma)
    return model.fitter.refine(model, values[curve.flat]), reading


def _fit_directly(
    summary: blocks.BlockStatistics, candidates: Sequence[type[NoiseModel]], gain: float | None, lags: Lags
) -> tuple[NoiseModel, VarianceCurve]:
    """Fit the variance of the flattest blocks, in the frequencies where noise of this correlation prevails."""
    model = NoiseModel(float(summary.mean.mean()), 0.0, lags)
    for _ in range(2):  # the curve depends on the model's skewness
        curve = measure_curve(summary, Bands.for_noise(model, summary.squares), model.skewness(summary.mean))
        model = _fit_family(curve, model, candidates, gain)
    logger.debug("The flattest blocks show %s.", model)
    return model, curve


def _bound_by_estimator(
    model: NoiseModel,
    curve: VarianceCurve,
    reading: CellEstimates,
    candidates: Sequence[type[NoiseModel]],
    gain: float | None,
) -> tuple[NoiseModel, VarianceCurve]:
    """Take the estimator's variances if the direct ones exceed them, and note if it allows a far higher σ."""
    low, median, high = reading.log_variance
    bound = np.minimum(high, low + MAX_ABOVE_LOW)
    if _sigma_ratio(bound + SLACK, model, reading) < 1:
        curve = curve_of_cells(reading.brightness, np.minimum(median, bound), curve)
        model = _fit_family(curve, model, candidates, gain)
        logger.debug("That is more than the estimator allows, so its own figures are used: %s.", model)
    ratio = _sigma_ratio(high, model, reading)
    if ratio > AMBIGUOUS_RATIO:
        model = replace(model, alternative_sigma=ratio * model.sigma)
        logger.debug("The image does not tell noise from specimen; σ may be as much as %.3g.", model.alternative_sigma)
    return model, curve


def _fit_family(
    curve: VarianceCurve, before: NoiseModel, candidates: Sequence[type[NoiseModel]], gain: float | None
) -> NoiseModel:
    chosen = next((each for each in reversed(candidates[1:]) if each.recogniser.explains(curve, gain)), candidates[0])
    model: NoiseModel = chosen.fitter.fit(curve, before.level, gain)
    return replace(model, autocorrelation=before.autocorrelation)


def _sigma_ratio(log_variance: Array, model: NoiseModel, reading: CellEstimates) -> float:
    """Return the median over the cells of this σ over the model's."""
    return float(np.median(np.exp(log_variance / 2) / np.sqrt(model.variance(reading.brightness) + 1e-300)))


def _uncertainty(model: NoiseModel, curve: VarianceCurve, width: float) -> float:
    """Return the relative standard uncertainty of σ, which is half that of the variance."""
    fitted = model.variance(curve.brightness)
    deviation = (curve.count @ (curve.variance - fitted)) / (curve.count @ fitted + 1e-300)
    parts = {
        "sampling": np.sum(curve.error**-2) ** -0.5,
        "the family's fit": min(abs(float(deviation)), 1) / 2,
        "the estimator's interval": np.sqrt(width**2 - PLAIN_WIDTH**2) / NORMAL_WIDTH,
        "an uneven spectrum": curve.unevenness,
        "real detectors": model.systematic_error,
    }
    logger.debug("The variance is uncertain by: %s.", ", ".join(f"{name} {part:.1%}" for name, part in parts.items()))
    return float(np.linalg.norm([*parts.values()]) / 2)


def _from_few_pixels(windows: Sequence[Array], family: type[NoiseModel]) -> NoiseModel:
    """Estimate σ alone, for images that hold no whole block."""
    steps = np.concatenate([np.diff(window, axis=axis).ravel() for window in windows for axis in (0, 1)])
    steps = steps[np.isfinite(steps)]
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    level = float(values.mean()) if values.size else 0.0
    small = max(min(window.shape) for window in windows) < 2 * blocks.SIDE
    # A large image is a drawing, whose steps are edges, unless its gaps are too narrow to be flat regions.
    closed = sum(int(ndimage.binary_closing(np.isfinite(w), np.ones((CLOSING_SIDE,) * 2)).sum()) for w in windows)
    by_steps = steps.size and (small or closed > SCATTERED_GROWTH * values.size)
    sigma = float(np.median(np.abs(steps)) / NORMAL_MAD / np.sqrt(2)) if by_steps else sigma_mad(windows)
    uncertainty = UNCERTAINTY_WITHOUT_BLOCKS + 1 / np.sqrt(steps.size + 1)
    return family(level, sigma, sigma_mad=sigma, uncertainty=uncertainty)
