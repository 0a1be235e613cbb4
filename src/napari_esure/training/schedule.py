"""How long and how fast to train. By default the data alone decide, so a run repeats on a quiet or a busy machine."""

import math
from dataclasses import dataclass

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.noise.autocorrelation import correlation_area
from napari_esure.optimisation.loop import Budget
from napari_esure.settings import Network, Settings

# More data bear more steps, and a higher learning rate, before the network learns their noise. The figures come from
# trials on ten real microscopy frames, and on simulated stacks, speckle, colour and complex data.
FRAME_PIXELS = 512**2  # the unit of the amount of data
STEPS_PER_FRAME = 200
MIN_STEPS = 200
MIN_SPECKLE_STEPS = 150  # longer runs leave more speckle in real radar
MAX_STEPS = 800  # twice as many gain only hundredths of a dB
MAX_CONTEXT_STEPS = 150  # a step with a context costs several of those without
GREY_STEPS_SAVED = 140  # the starting weights suit grey images with additive noise best

# These are Muon's learning rates.
LEARNING_RATE_PER_FRAME = 1e-3
MIN_LEARNING_RATE = 1.2e-3
MIN_GREY_LEARNING_RATE = 2e-3  # makes up for the steps that are saved
SAFE_CORRELATION_AREA = 1.5  # pixels; milder correlation leaves the low frequencies little room to be wrong
MAX_LEARNING_RATE = 2e-3  # a higher one undoes more of the starting weights than a short run wins back

FROM_SCRATCH_STEPS = 2000
UNET_FROM_SCRATCH_LEARNING_RATE = 0.04
# At a high rate, DnCNN learns a small image by heart within a hundred steps, and its loss diverges.
DNCNN_LEARNING_RATE_PER_FRAME = 1.5e-3
MAX_DNCNN_LEARNING_RATE = 0.02

CPU_BATCH = 4  # patches a step; more gain little
GPU_BATCH = 16  # patches a step, which cost a GPU no more than fewer


@dataclass(frozen=True)
class Schedule:
    """The length of a training run, its peak learning rate, and its patches a step."""

    budget: Budget
    learning_rate: float
    batch: int


def choose_schedule(
    settings: Settings, analysis: ChannelAnalysis, pixels: int, from_scratch: bool, on_cpu: bool
) -> Schedule:
    """Return the schedule for so many training pixels. Asking for the default number of steps changes nothing."""
    frames = pixels / FRAME_PIXELS
    if from_scratch:
        steps = FROM_SCRATCH_STEPS
        learning_rate = _learning_rate_from_scratch(settings.network, frames)
    else:
        steps = _default_steps(analysis, frames)
        learning_rate = _default_learning_rate(analysis, frames)
    if settings.steps and settings.steps > steps:  # so that the weights wander no further in a longer run
        learning_rate *= math.sqrt(steps / settings.steps)
    batch = settings.batch or (CPU_BATCH if on_cpu else GPU_BATCH)
    return Schedule(Budget.from_settings(settings, steps), learning_rate, batch)


def _default_steps(analysis: ChannelAnalysis, frames: float) -> int:
    min_steps = MIN_STEPS if analysis.noise[0].traits.sure_holds else MIN_SPECKLE_STEPS
    steps = max(round(STEPS_PER_FRAME * frames), min_steps)
    if _is_grey_under_sure(analysis):
        steps -= GREY_STEPS_SAVED
    return min(steps, MAX_STEPS if analysis.context_axis is None else MAX_CONTEXT_STEPS)


def _default_learning_rate(analysis: ChannelAnalysis, frames: float) -> float:
    learning_rate = max(LEARNING_RATE_PER_FRAME * frames, MIN_LEARNING_RATE)
    if _is_grey_under_sure(analysis):
        # Correlated noise is easier to overfit, since its pixels count as fewer.
        area = correlation_area(analysis.noise[0].autocorrelation)
        learning_rate = max(learning_rate, MIN_GREY_LEARNING_RATE) / area
        if analysis.is_spectrum_uncertain:  # and SURE exploits whatever the estimate gets wrong
            learning_rate /= max(area / SAFE_CORRELATION_AREA, 1)
    return min(learning_rate, MAX_LEARNING_RATE)


def _learning_rate_from_scratch(network: Network, frames: float) -> float:
    if network == "unet":
        return UNET_FROM_SCRATCH_LEARNING_RATE
    return min(DNCNN_LEARNING_RATE_PER_FRAME * max(frames, 1), MAX_DNCNN_LEARNING_RATE)


def _is_grey_under_sure(analysis: ChannelAnalysis) -> bool:
    return analysis.noise[0].traits.sure_holds and analysis.channel.encoding.components == 1
