"""Estimating how long a job takes on the processor, so that the device "auto" can tell if a GPU is worth starting.

The times were measured on two cores of an AMD EPYC. They need to be only roughly right.
"""

import torch

from napari_esure.optimisation.loop import Budget
from napari_esure.settings import Network

STEP_SECONDS = 0.035  # for a training step, validation included; its four patches gain little from more cores
PIXEL_SECONDS = 3e-7  # for one pixel to pass through the U-Net once, on one core
CONTEXT_FACTOR = 3  # training and restoring take this many times as long with neighbouring planes
DNCNN_FACTOR = 10  # DnCNN takes this many times as long as the U-Net
MAX_USEFUL_CORES = 8  # a job of a few seconds is divided into too few pieces to keep more cores busy


def estimate_cpu_seconds(network: Network, has_context: bool, pixel_passes: int, budget: Budget | None = None) -> float:
    """Return the seconds that the processor would take to train a network and to restore an image with it.

    Parameters
    ----------
    network : {"unet", "dncnn"}
        The architecture.
    has_context : bool
        Whether each plane is restored with the help of its neighbouring planes.
    pixel_passes : int
        The number of pixels, times the number of flips and transposes that are averaged.
    budget : Budget, optional
        The length of training, in steps or seconds. Without it, only restoring is counted.
    """
    factor = CONTEXT_FACTOR if has_context else 1
    if network != "unet":
        factor *= DNCNN_FACTOR
    cores = min(torch.get_num_threads(), MAX_USEFUL_CORES)
    restoring_seconds = factor * PIXEL_SECONDS * pixel_passes / cores
    if budget is None:
        return restoring_seconds
    training_seconds = min(factor * STEP_SECONDS * budget.steps, budget.seconds)
    return restoring_seconds + training_seconds
