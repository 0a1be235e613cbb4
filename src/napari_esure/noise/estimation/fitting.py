"""A noise model from windows of one channel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Array
from napari_esure.noise.estimation import blocks, spectrum, variance
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad
from napari_esure.noise.estimation.stripes import row_sigma
from napari_esure.noise.estimation.variance import Curve
from napari_esure.noise.model import WHITE, Lags, NoiseModel

# The uncertainty of the variance, for each unit of correlation and of a bin's typical error; and the least uncertainty
# of a σ that comes from no blocks. Empirical choices: higher ones widen the estimated error's interval.
DOUBT_PER_CORRELATION, DOUBT_PER_TEXTURE, DOUBT_WITHOUT_BLOCKS = 0.07, 0.3, 0.1
# Gaps are scattered if closing them with a square of this side adds a tenth to the pixels; also empirical.
CLOSING_SIDE, SCATTERED_GROWTH = 5, 1.1


def estimate(
    windows: Sequence[Array],
    candidates: Sequence[type[NoiseModel]],
    differences: Sequence[Array] | None = None,
    lags: Lags | None = None,
    gain: float | None = None,
) -> NoiseModel:
    """Of the last candidate family that explains the data, or else of the first. Blank pixels are NaN.

    `differences` between exposures, scaled to the noise of one, hold less of the specimen than the windows do.
    `lags` and `gain` fix what is known already.
    """
    for candidate in candidates:
        if (len(candidates) == 1 or candidate.is_evident(windows)) and (own := candidate.measured_apart(windows, lags)):
            return own
    layers = [windows, differences or windows]
    values, details = blocks.cut(layers, blocks.SIDE)
    if len(values) == 0:
        return _from_few_pixels(windows, candidates[0])
    summary = blocks.Summary.of(values, details)

    def refitted(model: NoiseModel) -> tuple[NoiseModel, Curve]:
        """Twice, since the curve depends on the model's skewness."""
        for _ in range(2):
            curve = variance.measure_curve(summary, Bands.of(model), model.skewness(summary.mean))
            chosen = next((each for each in candidates[:0:-1] if each.explains(curve, gain)), candidates[0])
            model = replace(chosen.fit(curve, model.level, gain), autocorrelation=model.autocorrelation)
        return model, curve

    model, curve = refitted(NoiseModel(float(values.mean()), 0.0, lags or WHITE))
    if model.sigma > 0 and lags is None:
        model = replace(model, autocorrelation=_autocorrelation(model, layers))
    if model.autocorrelation != WHITE:
        model, curve = refitted(model)
    if own := model.measured_apart(windows, lags):
        return own
    if model.sigma > 0:
        rows, columns = (row_sigma(planes, model.sigma) for planes in (layers[1], [w.T for w in layers[1]]))
        model = replace(model.refined(values[curve.flat]), row_sigma=rows, column_sigma=columns)
    points = tuple(zip(curve.brightness.tolist(), curve.variance.tolist(), strict=True))
    return replace(model, sigma_mad=sigma_mad(windows), uncertainty=_uncertainty(model, curve), points=points)


def _autocorrelation(model: NoiseModel, layers: Sequence[Sequence[Array]]) -> Lags:
    values, details = blocks.cut(layers, spectrum.SIDE, spectrum.MOST_BLOCKS)
    mean, least = values.mean((1, 2), keepdims=True), model.is_additive * model.sigma**2 / blocks.VARIANCE_RANGE
    skewness = float(np.median(model.skewness(mean))) if len(mean) else 0.0
    spread = np.sqrt(np.maximum(model.variance(mean), least) + 1e-300)
    return spectrum.estimate_autocorrelation(details / spread, skewness)


def _uncertainty(model: NoiseModel, curve: Curve) -> float:
    """Sampling error, texture, the fit's own deviation, and a share of the spectrum's extrapolation."""
    weight = curve.error**-2
    fitted = model.variance(curve.brightness)
    deviation = (curve.count @ (curve.variance - fitted)) / (curve.count @ fitted + 1e-300)
    colour = DOUBT_PER_CORRELATION * sum(map(abs, model.correlation.values()))
    texture = np.sqrt(len(weight) / weight.sum())
    parts = [weight.sum() ** -0.5, DOUBT_PER_TEXTURE * texture, min(abs(float(deviation)), 1) / 2, colour]
    return float(np.linalg.norm([*parts, model.systematic_error]) / 2)


def _from_few_pixels(windows: Sequence[Array], family: type[NoiseModel]) -> NoiseModel:
    """For images that hold no whole block."""
    steps = np.concatenate([np.diff(window, axis=axis).ravel() for window in windows for axis in (0, 1)])
    steps = steps[np.isfinite(steps)]
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    level = float(values.mean()) if values.size else 0.0
    small = max(min(window.shape) for window in windows) < 2 * blocks.SIDE
    # A large image is a drawing, whose steps are edges, unless its gaps are too narrow to be flat regions.
    closed = sum(int(ndimage.binary_closing(np.isfinite(w), np.ones((CLOSING_SIDE,) * 2)).sum()) for w in windows)
    by_steps = steps.size and (small or closed > SCATTERED_GROWTH * values.size)
    sigma = float(np.median(np.abs(steps)) / NORMAL_MAD / np.sqrt(2)) if by_steps else sigma_mad(windows)
    uncertainty = DOUBT_WITHOUT_BLOCKS + 1 / np.sqrt(steps.size + 1)
    return family(level, sigma, sigma_mad=sigma, uncertainty=uncertainty)
