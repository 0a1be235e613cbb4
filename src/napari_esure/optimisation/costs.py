"""About how long a job takes on the processor, from which `auto` tells whether a card is worth starting.

The figures were measured on two cores of an AMD EPYC.
"""

import torch

from napari_esure.optimisation.loop import Budget
from napari_esure.settings import Network

STEP_SECONDS = 0.035  # with its share of the checks; its four patches gain little from more cores
PIXEL_SECONDS = 3e-7  # for one pass, on one core
CONTEXT_FACTOR = 3  # by which neighbouring planes lengthen either
DNCNN_FACTOR = 10  # and by which DnCNN does
MAX_USEFUL_CORES = 8  # a job of a few seconds has too few blocks for more


def estimate_cpu_seconds(network: Network, has_context: bool, pixel_passes: int, budget: Budget | None = None) -> float:
    """Return the time to restore so many pixels, counted once for each pass, after any training."""
    factor = CONTEXT_FACTOR if has_context else 1
    if network != "unet":
        factor *= DNCNN_FACTOR
    restoring = factor * PIXEL_SECONDS * pixel_passes / min(torch.get_num_threads(), MAX_USEFUL_CORES)
    if budget is None:
        return restoring
    return restoring + min(factor * STEP_SECONDS * budget.steps, budget.seconds)
