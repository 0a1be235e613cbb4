"""The runs that made the starting weights, and the networks that they train."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from napari_esure.networks.model import SHIPPED_FOR_PLANES, SHIPPED_FOR_STACKS
from warm_start.synthesis.sources import Sources
from warm_start.training.denoiser import PLANES, STACKS, DenoiserTrainer
from warm_start.training.estimator import EstimatorTrainer
from warm_start.training.trainer import BatchSize, Trainer

PLANES_FILE = SHIPPED_FOR_PLANES.name
STACKS_FILE = SHIPPED_FOR_STACKS.name
ESTIMATOR_FILE = "noise_estimator.safetensors"


class Run(NamedTuple):
    """A stretch of training. It starts with new optimisers, from the weights that the run before it saved."""

    seconds: float  # on a GPU, with the time to set it up
    first: float  # where it starts in the learning-rate schedule, which goes from 0 to 1
    last: float  # and where it ends
    peak_rates: dict[str, float]  # Muon's, for each file of weights that is trained

    def interpolate_progress(self, fraction: float) -> float:
        """Return the point of the schedule after this fraction of the run."""
        return self.first + (self.last - self.first) * fraction


RUNS = (
    Run(seconds=90, first=0, last=1, peak_rates={PLANES_FILE: 0.005, STACKS_FILE: 0.005}),
    Run(seconds=560, first=0, last=0.5, peak_rates={PLANES_FILE: 0.005, STACKS_FILE: 0.005}),
    Run(seconds=560, first=0.5, last=1, peak_rates={PLANES_FILE: 0.005, STACKS_FILE: 0.005, ESTIMATOR_FILE: 0.014}),
    Run(seconds=530, first=0, last=1, peak_rates={PLANES_FILE: 0.0018, ESTIMATOR_FILE: 0.004}),
)


def prepare_folder(folder: Path, start: Path) -> None:
    """Make a new folder with the denoisers' weights from the folder `start`. The runs then overwrite them."""
    folder.mkdir(parents=True)
    for name in (PLANES_FILE, STACKS_FILE):
        shutil.copyfile(start / name, folder / name)


def make_trainers(run: Run, folder: Path, sources: Sources, batch_size: BatchSize | None = None) -> dict[Path, Trainer]:
    """Make a trainer for each file in `folder` that this run trains."""
    makers: dict[str, Callable[..., Trainer]] = {
        PLANES_FILE: partial(DenoiserTrainer, PLANES),
        STACKS_FILE: partial(DenoiserTrainer, STACKS),
        ESTIMATOR_FILE: EstimatorTrainer,
    }
    return {
        folder / name: makers[name](sources, folder / name, peak_rate, batch_size)
        for name, peak_rate in run.peak_rates.items()
    }
