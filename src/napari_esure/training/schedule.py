"""Choosing how long and how fast to train: the number of steps, the learning rate and the batch size.

By default the data alone decide, and not the clock, so a run gives the same result on a quiet or a busy machine. More
data allow more steps, and a higher learning rate, before the network learns their noise. All values here are empirical.
They were tuned on real microscopy frames, and on simulated stacks, speckle, colour and complex data.
"""

import math
from dataclasses import dataclass

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.noise.autocorrelation import correlation_area
from napari_esure.optimisation.loop import Budget
from napari_esure.settings import Network, Settings

FRAME_PIXELS = 512**2  # the amount of data is counted in frames of this size

# The number of steps, when training starts from pretrained weights.
STEPS_PER_FRAME = 200  # between the bounds below, the steps grow in proportion to the data
MIN_STEPS = 200  # less than a frame is trained on for as long as a whole one
MIN_SPECKLE_STEPS = 150  # the same bound for speckle; longer runs leave more of it in real radar
MAX_STEPS = 800  # twice as many gain only hundredths of a dB
MAX_CONTEXT_STEPS = 150  # with neighbouring planes, which make each step several times as slow
# Grey images with additive noise suit the starting weights best, so they get this many steps fewer. That comes after
# the lower bound, so such an image may get fewer than MIN_STEPS.
GREY_STEPS_SAVED = 140

# The learning rate of the Muon optimiser, when training starts from pretrained weights.
LEARNING_RATE_PER_FRAME = 1e-3  # between the bounds below, it grows in proportion to the data
MIN_LEARNING_RATE = 1.2e-3  # so that the weights still adapt to a small image
MIN_GREY_LEARNING_RATE = 2e-3  # the same bound for grey images with additive noise; it makes up for the saved steps
MAX_LEARNING_RATE = 2e-3  # a higher one undoes more of the starting weights than a short run wins back
# The correlation area is the number of pixels that are worth one independent pixel. If it exceeds this value and the
# noise's spectrum is uncertain, the learning rate is lowered further. With milder correlation, the estimate of the low
# frequencies cannot be far wrong.
SAFE_CORRELATION_AREA = 1.5

# Training from random weights, which has everything to learn and nothing to undo.
FROM_SCRATCH_STEPS = 2000
UNET_FROM_SCRATCH_LEARNING_RATE = 0.04
# DnCNN's rate grows with the data. At a high one it learns a small image by heart, and its loss diverges.
DNCNN_LEARNING_RATE_PER_FRAME = 1.5e-3
MAX_DNCNN_LEARNING_RATE = 0.02

CPU_BATCH_SIZE = 4  # patches a step; more gain little
GPU_BATCH_SIZE = 16  # patches a step; a GPU is no quicker with fewer


@dataclass(frozen=True)
class Schedule:
    """The plan of a training run.

    Attributes
    ----------
    budget : Budget
        Its length, in steps or seconds.
    learning_rate : float
        Its nominal learning rate, which is about the peak between the warm-up and the decay.
    batch_size : int
        The number of patches in a step.
    """

    budget: Budget
    learning_rate: float
    batch_size: int


def choose_schedule(
    settings: Settings, analysis: ChannelAnalysis, pixels: int, from_scratch: bool, on_cpu: bool
) -> Schedule:
    """Return the schedule that suits the data.

    If the user asks for more steps than the default, the learning rate is lowered to suit. Otherwise it is unchanged.

    Parameters
    ----------
    settings : Settings
        The user's settings, whose steps, time and batch size override the defaults.
    analysis : ChannelAnalysis
        A channel that stands for the training data.
    pixels : int
        The number of pixels to train on.
    from_scratch : bool
        Whether training starts from random weights.
    on_cpu : bool
        Whether it runs on the processor.
    """
    frames = pixels / FRAME_PIXELS
    if from_scratch:
        steps = FROM_SCRATCH_STEPS
        learning_rate = _choose_learning_rate_from_scratch(settings.network, frames)
    else:
        steps = _choose_steps(analysis, frames)
        learning_rate = _choose_learning_rate(analysis, frames)
    if settings.steps and settings.steps > steps:  # so that the weights wander no further in a longer run
        learning_rate *= math.sqrt(steps / settings.steps)
    batch_size = settings.batch or (CPU_BATCH_SIZE if on_cpu else GPU_BATCH_SIZE)
    return Schedule(Budget.from_settings(settings, steps), learning_rate, batch_size)


def _choose_steps(analysis: ChannelAnalysis, frames: float) -> int:
    # Speckle is the family of noise for which Stein's unbiased risk estimate does not hold.
    min_steps = MIN_STEPS if analysis.noise[0].traits.sure_holds else MIN_SPECKLE_STEPS
    steps = max(round(STEPS_PER_FRAME * frames), min_steps)
    if _is_grey_with_additive_noise(analysis):
        steps -= GREY_STEPS_SAVED
    return min(steps, MAX_STEPS if analysis.context_axis is None else MAX_CONTEXT_STEPS)


def _choose_learning_rate(analysis: ChannelAnalysis, frames: float) -> float:
    learning_rate = max(LEARNING_RATE_PER_FRAME * frames, MIN_LEARNING_RATE)
    if _is_grey_with_additive_noise(analysis):
        # Correlated noise is easier to overfit, since its pixels count as fewer.
        area = correlation_area(analysis.noise[0].autocorrelation)
        learning_rate = max(learning_rate, MIN_GREY_LEARNING_RATE) / area
        if analysis.is_spectrum_uncertain:  # training exploits any error in the estimated spectrum of the noise
            learning_rate /= max(area / SAFE_CORRELATION_AREA, 1)
    return min(learning_rate, MAX_LEARNING_RATE)


def _choose_learning_rate_from_scratch(network: Network, frames: float) -> float:
    if network == "unet":
        return UNET_FROM_SCRATCH_LEARNING_RATE
    return min(DNCNN_LEARNING_RATE_PER_FRAME * max(frames, 1), MAX_DNCNN_LEARNING_RATE)


def _is_grey_with_additive_noise(analysis: ChannelAnalysis) -> bool:
    return analysis.noise[0].traits.sure_holds and analysis.channel.encoding.components == 1
