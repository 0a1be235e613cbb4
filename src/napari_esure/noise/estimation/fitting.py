"""A noise model from windows of one channel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from napari_esure.data.stack import Array
from napari_esure.noise.estimation import blocks, spectrum, variance
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.mad import NORMAL_MAD, sigma_mad
from napari_esure.noise.estimation.speckle import estimate_speckle, is_single_look
from napari_esure.noise.estimation.stripes import row_sigma
from napari_esure.noise.estimation.variance import Curve
from napari_esure.noise.model import WHITE, Lags, NoiseModel

MOST_NEGATIVE = 0.005  # subtracting a noise floor leaves a few negative intensities
DETECTOR_DOUBT = 0.035  # in variance: how far real detectors stray from a line, judged against repeated exposures
MOST_LOOKS = 60  # smoother speckle is not told from texture


def estimate(
    windows: Sequence[Array],
    differences: Sequence[Array] | None = None,
    kind: str = "auto",
    lags: Lags | None = None,
    gain: float | None = None,
) -> NoiseModel:
    """Blank pixels are NaN. `differences` between exposures, scaled to the noise of one, hold less
    of the specimen than the windows do. `kind`, `lags` and `gain` fix what is known already;
    the kind "additive" allows all but speckle.
    """
    if kind == "speckle" or (kind == "auto" and is_single_look(windows)):
        return estimate_speckle(windows, lags)
    layers = [windows, differences or windows]
    values, details = blocks.cut(layers, blocks.SIDE)
    if len(values) == 0:
        return _from_few_pixels(windows, gain)
    summary = blocks.Summary.of(values, details)
    model = NoiseModel("gaussian", float(values.mean()), 0.0, autocorrelation=lags or WHITE)
    for _ in range(2):
        model, curve = _refitted(model, summary, kind, gain)
    if model.sigma > 0 and lags is None:
        large, large_details = blocks.cut(layers, spectrum.SIDE, 6000)
        mean = large.mean((1, 2), keepdims=True)
        spread = np.sqrt(np.maximum(model.variance(mean), 0 if model.looks else model.sigma**2 / 30) + 1e-300)
        tails = float(np.median(_tails(model, mean))) if len(mean) else 0.0
        model = replace(model, autocorrelation=spectrum.estimate_autocorrelation(large_details / spread, tails))
    for _ in range(0 if model.autocorrelation == WHITE else 2):
        model, curve = _refitted(model, summary, kind, gain)
    if model.model == "speckle":
        return estimate_speckle(windows, lags)
    if model.model == "photon":
        model = _with_skew(model, values[curve.flat])
    if model.sigma > 0:
        rows, columns = (row_sigma(planes, model.sigma) for planes in (layers[1], [w.T for w in layers[1]]))
        model = replace(model, row_sigma=rows, column_sigma=columns)
    points = tuple(zip(curve.brightness.tolist(), curve.variance.tolist(), strict=True))
    return replace(model, sigma_mad=sigma_mad(windows), uncertainty=_uncertainty(model, curve), points=points)


def _refitted(model: NoiseModel, summary: blocks.Summary, kind: str, gain: float | None) -> tuple[NoiseModel, Curve]:
    curve = variance.measure_curve(summary, Bands.of(model), _tails(model, summary.mean))
    level, brightness = model.level, curve.brightness
    _, constant = variance.fit_line(curve, sloped=False)
    slope, intercept = variance.fit_line(curve, sloped=True, gain=gain)
    line, looks = slope * brightness + intercept, variance.fit_looks(curve)
    if kind in ("auto", "additive"):
        could_be_speckle = (
            kind == "auto" and summary.negative < MOST_NEGATIVE and brightness.max() > 2 * brightness.min()
        )
        grows = slope * np.ptp(brightness) > 0.25 * constant
        kind = "photon" if grows and curve.misfit(line) + 12 < curve.misfit(line * 0 + constant) else "gaussian"
        if could_be_speckle and looks < MOST_LOOKS and curve.misfit(brightness**2 / looks) + 4 < curve.misfit(line):
            kind = "speckle"
    if kind == "speckle":
        fitted = NoiseModel("speckle", level, level / np.sqrt(looks), looks=min(looks, 1e6))
    elif kind == "photon" and slope * level + intercept > 0:
        fitted = NoiseModel("photon", level, float(np.sqrt(slope * level + intercept)), slope)
    else:
        fitted = NoiseModel("gaussian", level, float(np.sqrt(max(constant, 0))))
    return replace(fitted, autocorrelation=model.autocorrelation), curve


def _tails(model: NoiseModel, brightness: Array) -> Array:
    if model.looks:
        return np.full(brightness.shape, 2 / np.sqrt(model.looks))
    return np.asarray(model.gain / np.sqrt(model.variance(brightness) + model.gain**2 / 100 + 1e-300))


def _with_skew(model: NoiseModel, flat_blocks: Array) -> NoiseModel:
    """Fit third moment = 2 skew (variance - read noise²), since only the photons' share is skewed.

    The skew is kept between that of counted photons and that of gamma noise, which detectors span.
    """
    gain, variances = model.gain / model.sigma, model.variance(flat_blocks.mean((1, 2))) / model.sigma**2
    moments = variance.third_moment(flat_blocks / model.sigma)
    weight = (variances + gain**2 + 0.1) ** -3
    skews, reads = np.meshgrid(np.linspace(0.5, 1, 26) * gain, np.linspace(0, 1, 41) * np.quantile(variances, 0.05))
    misfit = skews**2 * (weight @ variances**2 - 2 * reads * (weight @ variances) + reads**2 * weight.sum())
    misfit -= skews * (weight @ (moments * variances) - reads * (weight @ moments))
    skew, read = skews.flat[misfit.argmin()], reads.flat[misfit.argmin()]
    return replace(model, skew=float(skew * model.sigma), read_noise=float(np.sqrt(read) * model.sigma))


def _uncertainty(model: NoiseModel, curve: Curve) -> float:
    """Sampling error, texture, the fit's own deviation, and a share of the spectrum's extrapolation."""
    weight = curve.error**-2
    fitted = model.variance(curve.brightness)
    deviation = (curve.count @ (curve.variance - fitted)) / (curve.count @ fitted + 1e-300)
    colour = 0.07 * sum(map(abs, model.correlation.values()))
    texture = np.sqrt(len(weight) / weight.sum())
    parts = [weight.sum() ** -0.5, 0.3 * texture, min(abs(float(deviation)), 1) / 2, colour]
    return float(np.linalg.norm([*parts, DETECTOR_DOUBT * (model.model == "photon")]) / 2)


def _from_few_pixels(windows: Sequence[Array], gain: float | None) -> NoiseModel:
    """For images that hold no whole block."""
    steps = np.concatenate([np.diff(window, axis=axis).ravel() for window in windows for axis in (0, 1)])
    steps = steps[np.isfinite(steps)]
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    level = float(values.mean()) if values.size else 0.0
    small = max(min(window.shape) for window in windows) < 2 * blocks.SIDE
    # A large image is a drawing, whose steps are edges, unless its gaps are too narrow to be flat regions.
    closed = sum(int(ndimage.binary_closing(np.isfinite(window), np.ones((5, 5))).sum()) for window in windows)
    by_steps = steps.size and (small or closed > 1.1 * values.size)
    sigma = float(np.median(np.abs(steps)) / NORMAL_MAD / np.sqrt(2)) if by_steps else sigma_mad(windows)
    uncertainty = 0.1 + 1 / np.sqrt(steps.size + 1)
    model = NoiseModel("gaussian", level, sigma, sigma_mad=sigma, uncertainty=uncertainty)
    return replace(model, model="photon", gain=gain, skew=gain / 2) if gain else model
