"""Write the report on a denoised image: one self-contained HTML page.

It shows the verdicts, pictures of each channel before and after, the recovery curves, the noise model, the training
curve, the settings, and a paragraph for a paper. This file gathers those for the Jinja template beside it,
`report.html`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.channel import list_channels
from napari_esure.data.display import choose_colours, is_composite
from napari_esure.data.stack import Stack
from napari_esure.io.guard import Output
from napari_esure.networks.model_header import Description
from napari_esure.noise.model import NoiseModel
from napari_esure.quality.recovery.curve import RELIABLE_FRACTION
from napari_esure.quality.verdict import Verdict
from napari_esure.results.outcome import Outcome
from napari_esure.results.restoration import read_result
from napari_esure.workflows.figures import (
    Picture,
    Plot,
    encode_png,
    find_contrast_limits,
    make_picture,
    make_plot,
    rescale,
)
from napari_esure.workflows.methods import compose_methods_paragraph, list_references, list_settings
from napari_esure.workflows.report_page import MAX_REPORTED_CHANNELS, describe_position, find_shown_window, write_page

OUTLIER_MARK_SIDE = 3  # pixels, so that a single outlier can be seen


class _Composite(NamedTuple):
    """All channels in their colours."""

    pngs: dict[str, str]  # by their captions
    legend: list[tuple[str, str]]  # each channel's name and colour
    position: str  # which plane, rows and columns are shown, in words


class _ChannelSection(NamedTuple):
    """The part of the page that is about one channel."""

    name: str
    position: str  # which plane, rows and columns are shown, in words
    pictures: Mapping[str, Picture]  # by their captions
    verdict: Verdict
    noise: list[object]  # the noise models and the detector's faults, each of which prints as a phrase
    recovery_plot: Plot | None
    variance_plot: Plot | None
    spectrum_plot: Plot | None


def write_report(output: Output, outcome: Outcome) -> None:
    """Write the report on an outcome."""
    restoration = outcome.restoration
    result = outcome.unregistered  # so that it lines up with the input
    error_map = restoration.without_registration().error_map()
    analyses = restoration.analyses[:MAX_REPORTED_CHANNELS]
    write_page(
        output,
        "report.html",
        restoration.stack,
        outcome=outcome,
        composite=_make_composite(restoration.stack, result),
        channels=[
            _make_channel_section(analysis, result, error_map, verdict)
            for analysis, verdict in zip(analyses, outcome.verdicts, strict=False)
        ],
        training_plot=_plot_training(restoration.description),
        methods=compose_methods_paragraph(outcome),
        references=list_references(restoration),
        settings=list_settings(restoration),
    )


def _make_composite(stack: Stack, result: Stack) -> _Composite | None:
    """Return the channels added together in their colours, or None if the stack is no such composite."""
    if not is_composite(stack):
        return None
    channels = list_channels(stack)
    tinted_before = []
    tinted_after = []
    legend = []
    for channel, colour in zip(channels, choose_colours(stack), strict=True):
        index, box = find_shown_window(channel)
        before = read_result(channel, stack, index, box)
        after = read_result(channel, result, index, box)
        low, high = find_contrast_limits(after)
        tint = np.frombuffer(bytes.fromhex(colour.removeprefix("#")), np.uint8)[:, None, None] / 255
        tinted_before.append(tint * rescale(before, low, high))
        tinted_after.append(tint * rescale(after, low, high))
        legend.append((channel.name, colour))
    pngs = {"Before": encode_png(np.sum(tinted_before, axis=0)), "After": encode_png(np.sum(tinted_after, axis=0))}
    return _Composite(pngs, legend, describe_position(channels[0]))


def _make_channel_section(
    analysis: ChannelAnalysis, result: Stack, error_map: Stack, verdict: Verdict
) -> _ChannelSection:
    position = describe_position(analysis.channel)
    if analysis.name != analysis.channel.name:  # one of several joined channels is shown
        position = f"{analysis.channel.name}, {position}"
    return _ChannelSection(
        name=analysis.name,
        position=position,
        pictures=_make_channel_pictures(analysis, result, error_map),
        verdict=verdict,
        noise=[*analysis.noise, *analysis.findings],
        recovery_plot=_plot_recovery(verdict),
        variance_plot=_plot_variance(analysis.noise[0]),
        spectrum_plot=_plot_spectrum(analysis.noise[0]),
    )


def _make_channel_pictures(analysis: ChannelAnalysis, result: Stack, error_map: Stack) -> dict[str, Picture]:
    """Return the pictures of one channel, by their captions."""
    channel = analysis.channel
    encoding = channel.encoding
    index, box = find_shown_window(channel)
    noisy = read_result(channel.without_corrections(), channel.stack, index, box)
    restored = read_result(channel.without_corrections(), result, index, box)
    after = encoding.to_display(restored)
    # The first axis holds the components, a pixel's real values. A complex image is displayed with one, not two, so
    # the residual is cut to as many. Only the first component of the error and of σ is shown.
    pictures = {
        "Before": make_picture(encoding.to_display(noisy), limits=find_contrast_limits(after)),
        "After": make_picture(after),
        encoding.residual_name: make_picture(encoding.residual(noisy, restored)[: len(after)]),
    }
    if analysis.can_estimate_error:
        errors = read_result(channel.without_corrections(), error_map, index, box)
        pictures["Local error, from the noise that remains"] = make_picture(errors[:1])
    if analysis.noise_map is not None:
        pictures["σ at the mean brightness"] = make_picture(analysis.sigmas(box)[:1])
    outliers = channel.inspect(index, box).replaced
    if outliers.any():
        marks = ndimage.maximum_filter(outliers, OUTLIER_MARK_SIDE)[None].astype(float)
        pictures[f"{outliers.sum()} hot, dead or struck pixels, enlarged"] = make_picture(marks, limits=(0.0, 1.0))
    return pictures


def _plot_recovery(verdict: Verdict) -> Plot | None:
    """Plot the percentage of a spot's or a transient's intensity that is kept, against its amplitude."""
    if not verdict.recovery:
        return None
    curves: dict[str, ArrayLike] = {
        kind: (curve.amplitudes, 100 * curve.kept) for kind, curve in verdict.recovery.items()
    }
    highest = max(curve.amplitudes[-1] for curve in verdict.recovery.values())
    percent = 100 * RELIABLE_FRACTION
    curves[f"{percent:.0f}%"] = ((0, highest), (percent, percent))
    return make_plot(curves, "peak above the background", "% of the intensity that is kept")


def _plot_variance(noise: NoiseModel) -> Plot | None:
    """Plot the measured variance against the brightness, with the model's."""
    brightness, variance = np.reshape(noise.points, (-1, 2)).T
    curves = {"measured": (brightness, variance), "model": (brightness, noise.variance(brightness))}
    return make_plot(curves, "brightness", "variance")


def _plot_spectrum(noise: NoiseModel) -> Plot | None:
    """Plot the power spectrum along each axis, if the noise is correlated."""
    if not any(noise.correlation.values()):
        return None
    profiles = noise.spectrum_by_axis()
    curves = {f"along {axis}": (profiles["frequency"], profiles[axis]) for axis in "YX"}
    return make_plot(curves, "cycles a pixel", "noise power")


def _plot_training(description: Description) -> Plot | None:
    """Plot the error against the training step, or the loss if no error was known."""
    history = description.history
    errors = {
        "estimated": np.transpose([(point.step, point.estimated_rmse) for point in history if point.estimated_rmse]),
        "true": np.transpose([(point.step, point.true_rmse) for point in history if point.true_rmse]),
    }
    loss = {"loss": np.transpose([(point.step, point.loss) for point in history])}
    return make_plot(errors, "step", "RMSE on held-out pixels") or make_plot(loss, "step", "held-out loss")
