"""One self-contained HTML page about a run."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from importlib.metadata import version

import imagecodecs
import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.stack import Array, Stack
from napari_esure.denoiser import Denoiser
from napari_esure.inference.error import ErrorEstimate, local_error
from napari_esure.inference.predictor import Predictor
from napari_esure.inference.residuals import check_residual
from napari_esure.inference.restoration import Restoration, read_result
from napari_esure.io.guard import Output
from napari_esure.networks.model_file import METHODS, STARTS
from napari_esure.noise.model import number

MOST_CHANNELS = 12
SIDE = 512
STYLE = """body{font:15px/1.5 system-ui,sans-serif;max-width:70em;margin:2em auto;padding:0 1em;color:#222}
.row{display:flex;flex-wrap:wrap;gap:1em}figure{margin:0;flex:0 1 32em}img{width:100%;image-rendering:pixelated}
svg{font-size:12px}td{padding:0 2em 0 0}"""


def write_report(
    output: Output, denoiser: Denoiser, restoration: Restoration, result: Stack, quality: ErrorEstimate | None
) -> None:
    about, name = denoiser.description, escape(restoration.stack.name)
    points = about.history
    curves = {
        label: ([p.step for p in points if getattr(p, field)], [getattr(p, field) for p in points if getattr(p, field)])
        for label, field in (("estimated", "estimated_rmse"), ("true", "true_rmse"))
    }
    curves = {label: curve for label, curve in curves.items() if curve[0]}
    loss = {"loss": ([p.step for p in points], [p.loss for p in points])}
    settings = "".join(
        f"<tr><td>{key}<td>{escape(str(value))}" for key, value in asdict(about.settings).items() if value is not None
    )
    start = f" starting from {STARTS[about.start]}," if about.start else ""
    network = "U-Net" if denoiser.model.network == "unet" else "DnCNN"
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8"><title>{name}: napari-esure</title>
<style>{STYLE}</style><h1>{name}</h1>
<p>Job: {restoration.job}. Estimated error: <b>{quality or "no useful estimate exists for these data"}</b>.</p>
{"".join(_channel(predictor, result) for predictor in restoration.predictors()[:MOST_CHANNELS])}
<h2>Training</h2>{_plot(curves or loss, "step", "RMSE on held-out pixels" if curves else "held-out loss")}
<h2>For a methods section</h2>
<p>Images were restored with napari-esure
{version("napari-esure")}. The network, a {network}, was trained by {METHODS[about.method]} on noisy data,{start}
for {about.steps} steps ({about.seconds:.0f} s on {escape(about.device)}).
The result is the mean of {restoration.passes} flipped or transposed passes.</p>
<table>{settings}</table></html>"""
    output.write_bytes(page.encode(errors="replace"))


def _channel(predictor: Predictor, result: Stack) -> str:
    survey, channel = predictor.survey, predictor.survey.channel
    index = tuple(size // 2 for size in channel.grid)
    y, x = (slice(max((side - SIDE) // 2, 0), min((side + SIDE) // 2, side)) for side in channel.plane_shape)
    noisy, restored = channel.read(index, (y, x)), read_result(channel, result, index, (y, x))
    residual = channel.encoding.residual(noisy, restored)
    noisy, restored = map(channel.encoding.displayed, (noisy, restored))
    residual = residual[: len(noisy)]
    figures = _figure(noisy, restored, "Before") + _figure(restored, restored, "After")
    figures += _figure(residual, residual, channel.encoding.residual_name)
    if survey.has_error:
        error = local_error(predictor, index, (y, x))[:1]
        figures += _figure(error, error, "Local error, from the noise that remains")
    model = survey.noise[0]
    brightness, variance = np.reshape(model.points, (-1, 2)).T
    fit = _plot(
        {"measured": (brightness, variance), "model": (brightness, model.variance(brightness))},
        "brightness",
        "variance",
    )
    return f"""<h2>{escape(channel.name or "Image")}</h2><div class="row">{figures}</div>
<p>{check_residual(survey, result) or ""}</p>
<p>Noise: {"; ".join(dict.fromkeys(map(str, survey.noise)))}.</p>{fit}"""


def _figure(plane: Array, scaled_like: Array, caption: str) -> str:
    values = scaled_like[np.isfinite(scaled_like)]
    low, high = np.quantile(values, [0.001, 0.999]) if values.size else (0, 1)
    pixels = np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1) * 255
    png = imagecodecs.png_encode(np.ascontiguousarray(np.moveaxis(pixels, 0, -1), np.uint8))
    return f"""<figure><img alt="{caption}" src="data:image/png;base64,{base64.b64encode(png).decode()}">
<figcaption>{caption} ({number(low)} to {number(high)})</figcaption></figure>"""


def _plot(curves: Mapping[str, tuple[ArrayLike, ArrayLike]], x_label: str, y_label: str) -> str:
    xs, ys = (np.concatenate([np.ravel(curve[part]) for curve in curves.values()]) for part in (0, 1))
    if xs.size == 0:
        return ""

    def scaled(values: ArrayLike, extent: Array, ends: Sequence[float]) -> Array:
        return np.asarray(ends[0] + (np.asarray(values) - extent.min()) / (np.ptp(extent) or 1) * (ends[1] - ends[0]))

    shapes = ""
    for row, ((label, (x, y)), colour) in enumerate(zip(curves.items(), ("#0072b2", "#d55e00"), strict=False)):
        points = " ".join(
            f"{a:.1f},{b:.1f}" for a, b in zip(scaled(x, xs, (70, 430)), scaled(y, ys, (200, 30)), strict=True)
        )
        shapes += f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        shapes += f'<text x="440" y="{40 + 16 * row}" fill="{colour}">{label}</text>'
    return f"""<svg width="520" height="245" role="img"><path d="M65 25V205H435" fill="none" stroke="#888"/>{shapes}
<text x="65" y="16">{y_label}</text><g text-anchor="end"><text x="60" y="34">{number(ys.max())}</text>
<text x="60" y="204">{number(ys.min())}</text></g><g text-anchor="middle"><text x="70" y="220">{number(xs.min())}</text>
<text x="430" y="220">{number(xs.max())}</text><text x="250" y="236">{x_label}</text></g></svg>"""
