"""One self-contained HTML page about a run. The template is beside this file."""

import base64
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice
from typing import Any

import imagecodecs
import jinja2
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from napari_esure.data.stack import Array, Stack
from napari_esure.inference.outcome import Outcome
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.residuals import check_residual
from napari_esure.inference.restoration import read_result
from napari_esure.inference.terms import local_error
from napari_esure.io.guard import Output
from napari_esure.networks.model_file import STARTS
from napari_esure.noise.model import number
from napari_esure.settings import METHODS, NETWORKS

MOST_CHANNELS = 12  # each adds a megabyte to the page
SIDE = 512  # pixels of the middle of the middle plane, as wide as a figure is drawn
MARK_SIDE = 3  # pixels, so that one outlier can be seen
SHOWN = 0.001, 0.999  # the quantiles that become black and white
PLOT_X, PLOT_Y = (70, 430), (200, 30)  # where the template has room for the lines


def write_report(output: Output, outcome: Outcome) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("napari_esure", "workflows"), autoescape=True)
    templates.filters["number"] = number
    restoration, about = outcome.restoration, outcome.restoration.description
    errors = {
        label: np.transpose([(point.step, value) for point in about.history if (value := getattr(point, name))])
        for label, name in (("estimated", "estimated_rmse"), ("true", "true_rmse"))
    }
    loss = {"loss": np.transpose([(point.step, point.loss) for point in about.history])}
    page = templates.get_template("report.html").render(
        {"outcome": outcome, "restoration": restoration, "about": about, "settings": asdict(about.settings)},
        channels=[
            _channel(predictor, outcome.unsteadied) for predictor in islice(restoration.predictors(), MOST_CHANNELS)
        ],
        training=_plot(errors, "step", "RMSE on held-out pixels") or _plot(loss, "step", "held-out loss"),
        **{"version": version("napari-esure"), "methods": METHODS, "networks": NETWORKS, "starts": STARTS},
    )
    output.write_bytes(page.encode(errors="replace"))


def _channel(predictor: Predictor, result: Stack) -> dict[str, Any]:
    survey, channel = predictor.survey, predictor.survey.channel
    index = tuple(size // 2 for size in channel.grid)
    y, x = (slice(max((side - SIDE) // 2, 0), min((side + SIDE) // 2, side)) for side in channel.plane_shape)
    noisy, restored = (read_result(channel.uncorrected(), stack, index, (y, x)) for stack in (channel.stack, result))
    before, after = map(channel.encoding.displayed, (noisy, restored))
    figures = {"Before": _figure(before, after), "After": _figure(after)}
    figures[channel.encoding.residual_name] = _figure(channel.encoding.residual(noisy, restored)[: len(after)])
    if survey.has_error:
        figures["Local error, from the noise that remains"] = _figure(local_error(predictor, index, (y, x))[:1])
    if survey.noise_map is not None:
        figures["σ at the mean brightness"] = _figure(survey.sigmas((y, x))[:1])
    if (outliers := channel.inspect(index, (y, x)).filled).any():
        marked = ndimage.maximum_filter(outliers, MARK_SIDE)[None] * 1.0
        figures[f"{outliers.sum()} hot, dead or struck pixels, enlarged"] = _figure(marked, np.array([0.0, 0, 1, 1]))
    brightness, _ = points = np.reshape(survey.noise[0].points, (-1, 2)).T
    fit = _plot(
        {"measured": points, "model": (brightness, survey.noise[0].variance(brightness))}, "brightness", "variance"
    )
    check = check_residual(survey, result)
    power = survey.noise[0].profiles()
    curves = {f"along {axis}": (power["frequency"], power[axis]) for axis in "YX"}
    spectrum = _plot(curves, "cycles a pixel", "noise power") if any(survey.noise[0].correlation.values()) else None
    found = {"noise": [*survey.noise, *survey.findings], "fit": fit, "spectrum": spectrum}
    return {"name": channel.name, "figures": figures, "check": check, **found}


def _figure(plane: Array, scaled_like: Array | None = None) -> dict[str, Any]:
    values = np.ma.masked_invalid(plane if scaled_like is None else scaled_like).compressed()
    low, high = np.quantile(values, SHOWN) if values.size else (0, 1)
    pixels = np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1) * 255
    png = imagecodecs.png_encode(np.ascontiguousarray(np.moveaxis(pixels, 0, -1), np.uint8))
    return {"png": base64.b64encode(png).decode(), "low": low, "high": high}


def _plot(given: Mapping[str, ArrayLike], x_label: str, y_label: str) -> dict[str, Any] | None:
    """Each curve is a row of x and a row of y."""
    if not (curves := {label: np.asarray(curve) for label, curve in given.items() if np.size(curve)}):
        return None
    x, y = np.concatenate([*curves.values()], 1)

    def points(across: Array, up: Array) -> str:
        placed = np.interp(across, [x.min(), x.max()], PLOT_X), np.interp(up, [y.min(), y.max()], PLOT_Y)
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(*placed, strict=True))

    lines = {label: points(*curve) for label, curve in curves.items()}
    return {"lines": lines, "x": x, "y": y, "x_label": x_label, "y_label": y_label}
