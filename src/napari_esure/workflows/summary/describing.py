"""Turn a result that has just been made into the figures and thumbnails that the summary keeps of it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.inference.output import blend
from napari_esure.quality.error import ErrorEstimate
from napari_esure.results.outcome import Outcome
from napari_esure.workflows.summary.figures import ChannelFigures, ResultFigures, StoredError
from napari_esure.workflows.summary.specimen import measure_structure, read_window, survey_channel
from napari_esure.workflows.summary.thumbnails import make_thumbnail

# In a stack, a specimen shows although it is under the noise of each plane. More planes than this are not counted on,
# since the specimen changes, and since a camera's fixed pattern does not average out.
MAX_AVERAGED_PLANES = 9


def describe_outcome(outcome: Outcome, warnings: Sequence[str]) -> ResultFigures:
    """Return the figures of a denoised result. `warnings` are those that were given while it was made."""
    restoration = outcome.restoration
    denoised_stack = outcome.unregistered  # so that it lines up with the input
    if restoration.strength != 1:  # noise that was blended back in must not pass for a specimen
        denoised_stack = replace(restoration, strength=1.0).without_registration().result()

    described = describe_warnings(warnings)
    for analysis, verdict in zip(restoration.analyses, outcome.verdicts, strict=True):
        channel = analysis.channel.without_corrections()
        survey = survey_channel(channel)
        before = read_window(channel, survey.plane, survey.box)
        denoised = read_window(channel.in_stack(denoised_stack), survey.plane, survey.box)
        after = denoised if restoration.strength == 1 else blend(denoised, before, restoration.strength)
        with np.errstate(invalid="ignore"):  # a negative intensity has no amplitude, and is shown as black
            thumbnail = make_thumbnail(*map(channel.encoding.to_display, (before, after, denoised)))
        structure = measure_structure(denoised)
        figures: ChannelFigures = {
            "name": analysis.name,
            "kind": _name_kind(analysis),
            "pixels": channel.pixels,
            "noise": _find_typical_sigma(analysis),
            "error": None if verdict.error is None else _store_error(verdict.error),
            "reliable_above": verdict.reliable_above,
            "brightness": survey.brightness,
            "contrast": structure.contrast,
            "prominence": structure.prominence,
            "averaged_planes": _count_averaged_planes(analysis),
            "saturated": survey.saturated,
            "shown_range": thumbnail.shown_range,
            "corrections": analysis.findings,
            "lost_specimen": bool(verdict.is_doubtful),
            "warnings": _select_warnings(described["warnings"], analysis, restoration.analyses),
        }
        described["channels"].append(figures)
        described["thumbnails"].append(thumbnail.jpeg)
    return described


def describe_warnings(warnings: Sequence[str]) -> ResultFigures:
    """Return what the summary keeps of a result that has only warnings, and no figures."""
    return {"channels": [], "thumbnails": [], "warnings": list(dict.fromkeys(warnings))}


def _name_kind(analysis: ChannelAnalysis) -> str:
    """Return a label for the same stain in the same units. It leaves out which of the stack's planes a channel has."""
    channel = analysis.channel
    name = analysis.name if len(analysis.channels) > 1 else replace(channel, part=None).name
    return f"{name} ({channel.encoding.name}, {channel.stack.dtype.name})"


def _find_typical_sigma(analysis: ChannelAnalysis) -> float:
    """Return σ at the channel's own brightness. A noise model from training states σ at the training data's."""
    models = zip(analysis.noise, analysis.measured, strict=True)
    variance = np.mean([used.variance(np.array(measured.level)) for used, measured in models])
    return math.sqrt(max(float(variance), 0.0))


def _count_averaged_planes(analysis: ChannelAnalysis) -> int:
    """Return roughly how many planes lend their light to each plane of the result."""
    axis = analysis.context.axis
    return 1 if axis is None else min(analysis.channel.grid[axis], MAX_AVERAGED_PLANES)


def _store_error(error: ErrorEstimate) -> StoredError:
    return {"value": error.value, "low": error.low, "high": error.high, "peak": float(error.peak)}


def _select_warnings(warnings: Sequence[str], own: ChannelAnalysis, analyses: Sequence[ChannelAnalysis]) -> list[str]:
    """Return the warnings on one channel and on its whole file. One on a channel begins with that channel's title."""
    selected = []
    for warning in warnings:
        titles = [each.title for each in analyses if warning.startswith((f"{each.title}:", f"{each.title} "))]
        if not titles:
            selected.append(warning)
        elif max(titles, key=len) == own.title:  # "GFP" is also the beginning of "GFP 2"
            selected.append(warning.removeprefix(f"{own.title}: "))
    return selected
