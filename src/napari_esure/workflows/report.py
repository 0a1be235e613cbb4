"""One self-contained HTML page about a run. The template is beside this file."""

import base64
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import imagecodecs
import jinja2
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index, list_channels
from napari_esure.data.display import is_composite, shown_colours
from napari_esure.data.stack import Box, Stack
from napari_esure.inference.predictor import Predictor
from napari_esure.io.guard import Output
from napari_esure.noise.model import format_number
from napari_esure.quality.sure import local_error
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import read_result
from napari_esure.workflows.methods import methods_paragraph, references, settings_used

MAX_CHANNELS = 12  # each adds a megabyte to the page
SIDE = 512  # pixels of the middle of the middle plane, as wide as a figure is drawn
MARK_SIDE = 3  # pixels, so that one outlier can be seen
SHOWN = 0.001, 0.999  # the quantiles that become black and white
PLOT_X, PLOT_Y = (70, 430), (200, 30)  # where the template has room for the lines


def write_report(output: Output, outcome: Outcome) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("napari_esure", "workflows"), autoescape=True)
    templates.filters["number"] = format_number
    restoration, about, result = outcome.restoration, outcome.restoration.description, outcome.unregistered
    errors = {
        label: np.transpose([(point.step, value) for point in about.history if (value := getattr(point, name))])
        for label, name in (("estimated", "estimated_rmse"), ("true", "true_rmse"))
    }
    loss = {"loss": np.transpose([(point.step, point.loss) for point in about.history])}
    shown = zip(islice(restoration.predictors(), MAX_CHANNELS), outcome.verdicts, strict=False)
    page = templates.get_template("report.html").render(
        {"outcome": outcome, "name": restoration.stack.name, "bar": _scale_bar(restoration.stack)},
        composite=_composite(restoration.stack, result),
        channels=[{**_channel(predictor, result), "verdict": verdict} for predictor, verdict in shown],
        training=_plot(errors, "step", "RMSE on held-out pixels") or _plot(loss, "step", "held-out loss"),
        methods=methods_paragraph(outcome),
        references=references(restoration),
        settings=settings_used(restoration),
    )
    output.write_bytes(page.encode(errors="replace"))


def _middle(channel: Channel) -> tuple[Index, Box]:
    y, x = (slice(max((side - SIDE) // 2, 0), min((side + SIDE) // 2, side)) for side in channel.plane_shape)
    return tuple(size // 2 for size in channel.grid), (y, x)


def _position(channel: Channel) -> str:
    """Of what is shown. Planes and pixels count from 0, as in napari."""
    (index, (y, x)), stack, places = _middle(channel), channel.stack, []
    for axis, span, at in zip(channel.grid_axes, channel.ranges, index, strict=True):
        unit = stack.units.get(axis, "").replace("um", "µm")
        places.append(f"{axis} = {span[at]}" + (f" ({span[at] * stack.scale[axis]:.4g} {unit})" if unit else ""))
    return ", ".join([*places, f"rows {y.start} to {y.stop - 1}", f"columns {x.start} to {x.stop - 1}"])


def _scale_bar(stack: Stack) -> dict[str, Any]:
    """A round length of at most a quarter of the picture."""
    width = min(stack.size("X"), SIDE) * stack.scale.get("X", 1)
    decade = 10.0 ** math.floor(math.log10(width / 4))
    length = max(step * decade for step in (1, 2, 5) if step == 1 or step * decade <= width / 4)
    return {"share": 100 * length / width, "label": f"{length:g} {'µm' if 'X' in stack.scale else 'pixels'}"}


def _composite(stack: Stack, result: Stack) -> dict[str, Any] | None:
    if not is_composite(stack):
        return None
    channels, colours, pictures = list_channels(stack), shown_colours(stack), []
    for channel, colour in zip(channels, colours, strict=True):
        before, after = (read_result(channel, each, *_middle(channel)) for each in (stack, result))
        tint = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)[:, None, None] / 255
        pictures.append([tint * _scaled(plane, *_limits(after)) for plane in (before, after)])
    figures = dict(zip(("Before", "After"), map(_png, np.sum(pictures, 0)), strict=True))
    legend = [(channel.name, colour) for channel, colour in zip(channels, colours, strict=True)]
    return {"figures": figures, "legend": legend, "position": _position(channels[0])}


def _channel(predictor: Predictor, result: Stack) -> dict[str, Any]:
    analysis, channel = predictor.analysis, predictor.analysis.channel
    index, (y, x) = _middle(channel)
    noisy, restored = (read_result(channel.uncorrected(), stack, index, (y, x)) for stack in (channel.stack, result))
    before, after = map(channel.encoding.to_display, (noisy, restored))
    figures = {"Before": _figure(before, after), "After": _figure(after)}
    figures[channel.encoding.residual_name] = _figure(channel.encoding.residual(noisy, restored)[: len(after)])
    if analysis.has_error:
        figures["Local error, from the noise that remains"] = _figure(local_error(predictor, [index], (y, x))[0, :1])
    if analysis.noise_map is not None:
        figures["σ at the mean brightness"] = _figure(analysis.sigmas((y, x))[:1])
    if (outliers := channel.inspect(index, (y, x)).filled).any():
        marked = ndimage.maximum_filter(outliers, MARK_SIDE)[None] * 1.0
        figures[f"{outliers.sum()} hot, dead or struck pixels, enlarged"] = _figure(marked, np.array([0.0, 0, 1, 1]))
    brightness, _ = points = np.reshape(analysis.noise[0].points, (-1, 2)).T
    fit = _plot(
        {"measured": points, "model": (brightness, analysis.noise[0].variance(brightness))}, "brightness", "variance"
    )
    power = analysis.noise[0].profiles()
    curves = {f"along {axis}": (power["frequency"], power[axis]) for axis in "YX"}
    spectrum = _plot(curves, "cycles a pixel", "noise power") if any(analysis.noise[0].correlation.values()) else None
    found = {"noise": [*analysis.noise, *analysis.findings], "fit": fit, "spectrum": spectrum}
    return {"name": channel.name, "figures": figures, "position": _position(channel), **found}


def _figure(plane: Array, scaled_like: Array | None = None) -> dict[str, Any]:
    low, high = _limits(plane if scaled_like is None else scaled_like)
    return {"png": _png(_scaled(plane, low, high)), "low": low, "high": high}


def _limits(plane: Array) -> list[float]:
    values = np.ma.masked_invalid(plane).compressed()
    return np.quantile(values, SHOWN).tolist() if values.size else [0, 1]


def _scaled(plane: Array, low: float, high: float) -> Array:
    return np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1)


def _png(picture: Array) -> str:
    pixels = np.ascontiguousarray(np.moveaxis(picture.clip(0, 1) * 255, 0, -1), np.uint8)
    return base64.b64encode(imagecodecs.png_encode(pixels)).decode()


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
