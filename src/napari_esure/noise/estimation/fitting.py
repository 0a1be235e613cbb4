"""A noise model from windows of one channel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Array
from napari_esure.noise.estimation import blocks, spectrum, tail, variance
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad
from napari_esure.noise.estimation.stripes import row_sigma
from napari_esure.noise.estimation.variance import Curve
from napari_esure.noise.model import WHITE, Lags, NoiseModel

# The uncertainty of the variance, for each unit of correlation and of a bin's typical error; and the least uncertainty
# of a σ that comes from no blocks. Empirical choices: higher ones widen the estimated error's interval.
DOUBT_PER_CORRELATION, DOUBT_PER_TEXTURE, DOUBT_WITHOUT_BLOCKS = 0.07, 0.3, 0.1
# Pure noise gives this fine energy at the quantile (χ² of 21 degrees); the doubt for each e-fold more, and its bound.
GRAIN_QUANTILE, NOISE_AT_QUANTILE, DOUBT_PER_GRAIN, MOST_GRAIN = 0.75, 1.19, 0.3, 3
# The spectrum overrules the curve if it allows less than this share of its variance, which is beyond their usual
# disagreement. The quietest blocks of noise that is more skewed than this read low by chance.
MOST_OF_CURVE, MOST_SKEWNESS = 0.82, 0.3
LEAST_RIVAL = 3  # times σ; the textures of photographs were seen to give less when they are read as correlated noise
# Gaps are scattered if closing them with a square of this side adds a tenth to the pixels; also empirical.
CLOSING_SIDE, SCATTERED_GROWTH = 5, 1.1


def estimate(
    windows: Sequence[Array],
    candidates: Sequence[type[NoiseModel]],
    differences: Sequence[Array] | None = None,
    lags: Lags | None = None,
    gain: float | None = None,
    is_compressed: bool = False,
) -> NoiseModel:
    """Of the last candidate family that explains the data, or else of the first. Blank pixels are NaN.

    `differences` between exposures, scaled to the noise of one, hold less of the specimen than the windows do.
    `lags` and `gain` fix what is known already. Noise that `is_compressed` is uneven, and is no texture for that.
    """
    for candidate in candidates:
        if (len(candidates) == 1 or candidate.is_evident(windows)) and (own := candidate.measured_apart(windows, lags)):
            return own
    layers = [windows, differences or windows]
    values, details = blocks.cut(layers, blocks.SIDE)
    if len(values) == 0:
        return _from_few_pixels(windows, candidates[0])
    summary = blocks.Summary.of(values, details)

    def refitted(model: NoiseModel, colour: Lags, share: float = 1.0) -> tuple[NoiseModel, Curve]:
        """Twice, since the curve depends on the model's skewness. Only `share` of what it measures is noise."""
        model = replace(model, autocorrelation=colour)
        for _ in range(2):
            curve = variance.measure_curve(summary, Bands.of(model, summary.squares), model.skewness(summary.mean))
            curve = replace(curve, variance=share * curve.variance)
            chosen = next((each for each in candidates[:0:-1] if each.explains(curve, gain)), candidates[0])
            model = replace(chosen.fit(curve, model.level, gain), autocorrelation=colour)
        return model, curve

    # The curve is measured where the spectrum says that noise prevails, and the spectrum is standardised by the curve.
    model, curve = white = refitted(NoiseModel(float(values.mean()), 0.0), lags or WHITE)
    share, rival = 1.0, 0.0
    if model.sigma > 0 and lags is None:
        if (found := _spectrum(model, layers)).lags != WHITE:
            model, curve = refitted(model, found.lags)
            found = _spectrum(model, layers)
            if not (found.is_noise or is_compressed) or found.lags == WHITE:
                rival = model.sigma if model.sigma > LEAST_RIVAL * white[0].sigma else 0.0
                model, curve = white
                found = _spectrum(model, layers, may_correlate=False)
        if found.lags != WHITE:
            longer = tail.with_tail(found.lags, *_standardised(model, layers, tail.SIDE, tail.MOST_BLOCKS))
            model, curve = refitted(model, longer)
        elif found.variance < MOST_OF_CURVE and np.median(model.skewness(summary.mean)) < MOST_SKEWNESS:
            model, curve = refitted(model, WHITE, share := found.variance)
    if own := model.measured_apart(windows, lags):
        return own
    if model.sigma > 0:
        rows, columns = (row_sigma(planes, model.sigma) for planes in (layers[1], [w.T for w in layers[1]]))
        model = replace(model, row_sigma=rows, column_sigma=columns)
    points = tuple(zip(curve.brightness.tolist(), curve.variance.tolist(), strict=True))
    uncertainty = _uncertainty(model, curve, summary, share)
    model = replace(model, sigma_mad=sigma_mad(windows), uncertainty=uncertainty, points=points, rival_sigma=rival)
    return model.refined(values[curve.flat]) if model.sigma > 0 else model


def _standardised(model: NoiseModel, layers: Sequence[Sequence[Array]], side: int, most: int) -> tuple[Array, Array]:
    """Blocks in units of the noise's standard deviation, and their brightness."""
    values, details = blocks.cut(layers, side, most)
    mean, least = values.mean((1, 2), keepdims=True), model.is_additive * model.sigma**2 / blocks.VARIANCE_RANGE
    return details / np.sqrt(np.maximum(model.variance(mean), least) + 1e-300), mean.ravel()


def _spectrum(model: NoiseModel, layers: Sequence[Sequence[Array]], may_correlate: bool = True) -> spectrum.Reading:
    cut, brightness = _standardised(model, layers, spectrum.SIDE, spectrum.MOST_BLOCKS)
    return spectrum.read(cut, float(np.median(model.skewness(brightness))) if len(cut) else 0.0, may_correlate)


def _uncertainty(model: NoiseModel, curve: Curve, summary: blocks.Summary, share: float) -> float:
    """Sampling error, texture, the fit's own deviation, the spectrum's extrapolation, and its overruling."""
    weight = curve.error**-2
    fitted = model.variance(curve.brightness)
    deviation = (curve.count @ (curve.variance - fitted)) / (curve.count @ fitted + 1e-300)
    colour = DOUBT_PER_CORRELATION * sum(map(abs, model.correlation.values()))
    texture = np.sqrt(len(weight) / weight.sum())
    parts = [weight.sum() ** -0.5, DOUBT_PER_TEXTURE * texture, min(abs(float(deviation)), 1) / 2, colour]
    # A scene with detail at the scale of a pixel may have some in its flattest blocks too.
    fine = Bands.of(model, summary.squares).energies(summary.squares)[0] / (model.spread(summary.mean) ** 2 + 1e-300)
    grain = DOUBT_PER_GRAIN * np.log(np.clip(np.quantile(fine, GRAIN_QUANTILE) / NOISE_AT_QUANTILE, 1, MOST_GRAIN))
    return float(np.linalg.norm([*parts, grain, DOUBT_PER_TEXTURE * np.log(share), model.systematic_error]) / 2)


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
