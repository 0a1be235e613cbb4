"""The recipe at a small size, which tries it out on a processor."""

from pathlib import Path

import torch

from warm_start.banks import fill_banks
from warm_start.recipe import RUNS, make_trainers
from warm_start.synthesis.sources import make_sources
from warm_start.training.trainer import BatchSize

SCENES_PER_KIND = 2
TABLE_ROWS = 64
BATCH_SIZE = BatchSize(patches=4, side=32)  # the smallest side at which the noise's spectrum can be measured


def train_on_processor(folder: Path, steps: int, seed: int) -> None:
    """Take `steps` steps for each network in each run, on the weights in `folder`."""
    torch.manual_seed(seed)
    sources = make_sources(fill_banks(SCENES_PER_KIND, seed), TABLE_ROWS, seed)
    for run in RUNS:
        for path, trainer in make_trainers(run, folder, sources, BATCH_SIZE).items():
            for index in range(steps):
                progress = run.interpolate_progress(index / steps)
                trainer.advance_schedule(progress)
                trainer.take_step(trainer.choose_step(progress))
            trainer.save(path)
